import pytest

from dpadv.cli import main
from tests.audit.helpers import strict_json


def dpadv(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def test_a_run_is_audited_from_its_folder_alone(tmp_path, capsys):
    assert dpadv("train", "--strategy", "none", "--epochs", 1, "--out", tmp_path) == 0
    capsys.readouterr()
    assert dpadv("audit", tmp_path, "--autoattack", 0, "--records", 50, "--input-canaries", 0) == 0
    printed = capsys.readouterr()
    assert printed.err.startswith("Models to train, each as slow as the run itself unless cached: 2")
    figures = strict_json(tmp_path / "confidential" / "audit.json")
    assert (figures["membership"]["pairs"], figures["membership"]["paper_protocol"]) == (50, {})
    assert all(finding["headline"] in " ".join(printed.out.split()) for finding in figures["verdict"]["findings"])


@pytest.mark.parametrize(
    ("options", "message"),
    [((), "no finished run"), (("--references", 3), "even"), (("--restarts", 0), "restarts is 0")],
)
def test_a_mistake_gets_one_line_and_writes_nothing(tmp_path, capsys, options, message):
    assert dpadv("audit", tmp_path, *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
