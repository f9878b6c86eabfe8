"""`dpadv train`."""

import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from dpadv.data import locate


def train(
    data: Annotated[
        str, Option(help="digits, mnist, fashion-mnist, cifar10, an .npz file or an image folder.")
    ] = "digits",
    strategy: Annotated[str | None, Option(help="none, adv, dp or dp-adv.  [default: dp-adv]")] = None,
    out: Annotated[Path | None, Option(help="The run's folder.  [default: runs/DATA-STRATEGY]")] = None,
    recipe: Annotated[
        str, Option(help="fast, best, paper, large-batch, a TOML file, or a run's or study's folder.")
    ] = "fast",
    epochs: Annotated[int | None, Option(help="Instead of the recipe's.")] = None,
    batch_size: Annotated[int | None, Option(help="Expected batch size, instead of the recipe's.")] = None,
    epsilon: Annotated[float | None, Option(help="The privacy budget ε, instead of the recipe's.")] = None,
    delta: Annotated[float | None, Option(help="δ, instead of the recipe's. Keep it below 1 / records.")] = None,
    model: Annotated[str | None, Option(help="A built-in or torchvision model, or package.module:factory.")] = None,
    weights: Annotated[str | None, Option(help="A safetensors file of starting weights.")] = None,
    pretrained_on_others: Annotated[
        bool,
        Option("--pretrained-on-others", help="The starting weights were trained on none of the people in this data."),
    ] = False,
    batch_norm: Annotated[str | None, Option(help="frozen or group, for a model with BatchNorm.")] = None,
    precision: Annotated[str | None, Option(help="bf16 or fp32.  [default: bf16 on a GPU that has it]")] = None,
    image_size: Annotated[int | None, Option(help="Resize an image folder's pictures to this side.")] = None,
    pixel_max: Annotated[float | None, Option(help="The value of white, if the test images do not show it.")] = None,
    seed: Annotated[int | None, Option(help="Makes the run repeatable. Privacy then needs it to be secret.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the folder's checkpoint.")] = False,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.  [default: cuda if there is one]")] = None,
    replay: Annotated[bool, Option(help="Record a step once and replay it: as a CUDA graph, on a GPU.")] = True,
) -> None:
    """Train a classifier, and say what its privacy guarantee is."""
    from dpadv.training.files import RunFolder
    from dpadv.training.recipe import Recipe
    from dpadv.training.recipe_files import read_table, run_folder_at
    from dpadv.training.recipe_origin import passed_over

    source = locate(data)
    given = {"strategy": strategy, "epochs": epochs, "batch_size": batch_size, "epsilon": epsilon, "delta": delta}
    given |= {"model": model, "weights": weights, "batch_norm": batch_norm, "precision": precision}
    given |= {"pretrained_on_others": pretrained_on_others or None}
    chosen = Recipe.load(recipe, source, **{key: value for key, value in given.items() if value is not None})
    out = out or Path("runs") / f"{Path(source).stem}-{chosen.strategy}"
    leads = os.environ.get("RANK", "0") == "0"
    if leads and not run_folder_at(recipe, chosen.strategy):
        for sentence in passed_over(read_table(recipe, source)[1], chosen.strategy):
            echo(f"note: {sentence}", err=True)
    if "WORLD_SIZE" not in os.environ:  # under torchrun the trainer checks, so that all ranks stop together
        RunFolder(out.expanduser()).check_available(resume)

    from dpadv.models import names_code
    from dpadv.training.run_data import data_for
    from dpadv.training.trainer import Trainer

    if names_code(chosen.model):
        sys.path.append(os.getcwd())  # an installed script, unlike `python -m`, does not look here
    with _process_group(device):
        loaded = data_for(source, RunFolder(out.expanduser()) if resume else None, image_size, pixel_max)
        options: dict[str, Any] = {"out": out, "seed": seed, "resume": resume, "device": device}
        figures = Trainer(chosen, loaded, progress=True, cuda_graphs=replay, **options).fit().figures
    if leads:
        _report(figures, out)
        if loaded.legacy_fault:
            echo(f"warning: dpadv 0.3 began this run on data with a fault: {loaded.legacy_fault}", err=True)


@contextmanager
def _process_group(device: str | None) -> Iterator[None]:
    """Join the other processes, if torchrun started this one."""
    import torch
    import torch.distributed as dist

    from dpadv.training.hardware import pick_device

    if "WORLD_SIZE" not in os.environ:
        yield
        return
    on_gpu = pick_device(device).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(pick_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}"))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def _report(figures: dict[str, Any], out: Path) -> None:
    attack = figures["recipe"]["attack"]
    if figures["test_accuracy"] is None:
        echo("There are no test figures, because the test set holds training records.")
    else:
        echo(f"test accuracy    {figures['test_accuracy']:.2%}")
        echo(
            f"robust accuracy  {figures['robust_accuracy']:.2%}  "
            f"(PGD, {attack['steps']} steps, {attack['norm']} radius {attack['radius']:.3g})"
        )
    for paragraph in figures["privacy_statement"]:
        echo("\n" + textwrap.fill(paragraph, 100))
    echo(f"\nSaved in {str(out)!r}.")
