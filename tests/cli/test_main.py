"""`dpadv train`, `budget` and `recipe`, and what every command does with a bad argument."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dpadv
from dpadv.cli import main
from dpadv.privacy.accounting import compute_epsilon
from dpadv.training import algorithm, open_run
from tests.data.test_folders import write_folder
from tests.data.test_named import mirror  # noqa: F401
from tests.training.helpers import contents, run_children, tiny_arrays

QUICK = ["--data", "tiny.npz", "--epochs", "2", "--batch-size", "8", "--device", "cpu", "--out", "run"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.savez("tiny.npz", **dict(zip(["x_train", "y_train", "x_test", "y_test"], tiny_arrays(), strict=True)))


@pytest.fixture
def dpadv_command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        return ended.value.code, *capsys.readouterr()

    return run


def test_train_reports_and_saves(dpadv_command):
    status, out, err = dpadv_command("train", *QUICK, "--epsilon", "2", "--delta", "0.05")
    figures = json.loads(Path("run/run.json").read_text())
    assert status == 0 and (figures["strategy"], figures["delta"], figures["steps"]) == ("dp-adv", 0.05, 6)
    assert f"{figures['robust_accuracy']:.2%}" in out and "ε = 2 and δ = 0.05" in out and "not below 1/N" in out
    assert "epoch 2/2" in err and "tiny.npz" not in json.dumps(figures)


def test_a_printed_recipe_an_image_folder_and_a_local_model_work_together(dpadv_command):
    write_folder(Path("my photos"))
    Path("my_net.py").write_text(
        "from torch import nn\ndef make(num_classes): return nn.Sequential(nn.Flatten(), nn.Linear(25, num_classes))"
    )
    Path("mine.toml").write_text(dpadv_command("recipe")[1].replace("epochs = 20", "epochs = 1"))
    options = "--recipe mine.toml --model my_net:make --image-size 5 --strategy adv".split()  # noqa: SIM905
    assert dpadv_command("train", "--data", "my photos", *options)[0] == 0
    run = open_run("runs/my photos-adv")
    assert run.recipe.epochs == 1 and run.load_data().shape == (1, 5, 5) and run.figures["classes"][2] == "été"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--epsilon 0", "epsilon is 0.0, but should be greater than 0"),
        ("--epsilon -1", "epsilon is -1.0"),
        ("--epsilon nan", "epsilon is nan"),
        ("--epsilon one", "Invalid value for '--epsilon'"),
        ("--delta 0", "delta is 0.0"),
        ("--delta 1", "delta is 1.0"),
        ("--epochs 0", "epochs is 0"),
        ("--batch-size 25", "only 24 training records"),
        ("--strategy dpadv", "strategy is 'dpadv', but should be 'none', 'adv', 'dp' or 'dp-adv'"),
        ("--strategy adv --epsilon 1", "gives no privacy"),
        ("--data minst", "unknown data 'minst'"),
        ("--data mnist", "could not be downloaded"),
        ("--model resnet19", "unknown model"),
        ("--model shufflenet_v2_x0_5", "--batch-norm"),
        ("--recipe best", "no recipe 'best' is shipped"),
        ("--recipe absent.toml", "cannot read the recipe"),
        ("--image-size 5", "image folders only"),
        ("--out tiny.npz", "is a file"),
        ("--out tiny.npz/run", "Not a directory"),
        ("--epsilom 1", "No such option"),
    ],
)
@pytest.mark.usefixtures("mirror")
def test_a_bad_argument_gets_one_line_before_any_work(dpadv_command, arguments, cause):
    before = contents(Path())
    status, out, err = dpadv_command("train", *QUICK, *arguments.split())
    (line,) = (line for line in err.splitlines() if not line.startswith("127.0.0.1"))  # the mirror's own log
    assert status != 0 and not out and line.startswith("error: ") and cause in line
    assert contents(Path()) == before and not Path("run").exists()


def test_a_folder_that_holds_a_run_is_left_alone(dpadv_command):
    dpadv_command("train", *QUICK, "--strategy", "none")
    before = contents(Path("run"))
    for more, cause in (([], "already holds a run"), (["--resume"], "strategy was 'none' and is now 'dp-adv'")):
        status, _, err = dpadv_command("train", *QUICK, *more)
        assert status == 1 and cause in err and err.count("\n") == 1
    assert contents(Path("run")) == before


def test_file_names_stay_text_on_one_line(dpadv_command):
    root = write_folder(Path("photos"))
    (root / "test" / "[red]a\nb\x1b[2J").mkdir()
    (root / "test" / "[red]a\nb\x1b[2J" / "1.png").write_bytes(b"")
    (root / "train" / "[red]a\nb\x1b[2J").mkdir()
    Image.new("L", (3, 3)).save(root / "train" / "[red]a\nb\x1b[2J" / "1.png")
    _, _, err = dpadv_command("train", "--data", "photos", "--out", "run")
    assert "[red]a b\\x1b[2J" in err and err[:-1].isprintable()


def test_sigterm_says_how_to_go_on(dpadv_command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(algorithm, "make_views", lambda _, x, *rest: signal.raise_signal(signal.SIGTERM) or x[:, None])
        status, _, err = dpadv_command("train", *QUICK, "--batch-size", "24")
    assert status == 130 and "--resume" in err
    status, _, err = dpadv_command("train", *QUICK, "--batch-size", "24", "--resume")
    assert status == 0 and "epoch 1/2" not in err and "epoch 2/2" in err


def as_torchrun_starts_it(folder, rank, port):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with open(f"rank{rank}.log", "w") as sys.stdout:
        main(["train", *QUICK])


def test_train_joins_the_processes_that_torchrun_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    assert run_children(*[(as_torchrun_starts_it, tmp_path, rank, port) for rank in range(2)]) == [0, 0]
    assert "robust accuracy" in Path("rank0.log").read_text() and not Path("rank1.log").read_text()
    assert open_run("run").figures["steps"] == 6


def test_budget_agrees_with_train_in_both_directions(dpadv_command):
    def budget(*arguments):
        return {key: float(value) for key, value in map(str.split, dpadv_command("budget", *arguments)[1].splitlines())}

    dpadv_command("train", *QUICK, "--epsilon", "2")
    found = budget("--epsilon", "2", "--records", "24", "--batch-size", "8", "--epochs", "2")
    assert found == pytest.approx({key: open_run("run").figures[key] for key in found}, rel=1e-5) and len(found) == 5
    found = budget("--noise-multiplier", "2", "--sample-rate", "0.1", "--steps", "30", "--delta", "1e-6")
    expected = compute_epsilon(noise_multiplier=2, sample_rate=0.1, steps=30, delta=1e-6)
    assert found["epsilon"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--sample-rate 0.1 --steps 5", "give either --epsilon"),
        ("--epsilon 1 --noise-multiplier 1 --sample-rate 0.1 --steps 5", "give either --epsilon"),
        ("--epsilon 1 --records 5 --steps 5", "--records with --batch-size"),
        ("--epsilon 1 --records 5 --batch-size 6 --epochs 1", "is 1.2, but should be in (0, 1]"),
        ("--epsilon 1 --sample-rate 0.1 --steps 5 --epochs 1", "either --epochs or --steps"),
        ("--epsilon 0 --sample-rate 0.1 --steps 5", "epsilon is 0"),
        ("--epsilon 1 --delta 2 --sample-rate 0.1 --steps 5", "delta is 2"),
        ("--noise-multiplier -1 --sample-rate 0.1 --steps 5", "noise_multiplier is -1"),
    ],
)
def test_budget_refuses_in_one_line(dpadv_command, arguments, cause):
    status, out, err = dpadv_command("budget", *arguments.split())
    assert status != 0 and not out and cause in err and err.count("\n") == 1


def test_help_budget_and_early_errors_do_not_import_torch():
    script = """
import sys
from dpadv.cli import main
for line in ["--help", "train --help", "recipe paper --data mnist", "train --out a --epsilon 0",
             "train --out a --data minst", "train --out tiny.npz",
             "budget --noise-multiplier 1 --sample-rate 0.1 --steps 1"]:
    try:
        main(line.split())
    except SystemExit as ended:
        print("status", ended.code, "torch" in sys.modules)
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(dpadv.__file__).parents[1])}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
    found = [line for line in output.splitlines() if line.startswith("status")]
    assert found == [f"status {status} False" for status in (0, 0, 0, 1, 1, 1, 0)]
