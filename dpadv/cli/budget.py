"""`dpadv budget`."""

from typing import Annotated

from typer import Option, echo


def budget(
    epsilon: Annotated[float | None, Option(help="Find the noise that gives this ε.")] = None,
    noise_multiplier: Annotated[float | None, Option(help="Find the ε that this noise, σ, gives.")] = None,
    delta: Annotated[float | None, Option(help="δ.  [default: 1e-5, or 0.5 / records from 100,000 records]")] = None,
    records: Annotated[int | None, Option(min=1, help="Number of training records.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Expected batch size.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Passes over the data.")] = None,
    sample_rate: Annotated[float | None, Option(help="Instead of --records and --batch-size.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Instead of --epochs.")] = None,
) -> None:
    """Work out ε from the noise multiplier, or the noise multiplier from ε."""
    if (epsilon is None) == (noise_multiplier is None):
        raise ValueError("give either --epsilon, to find the noise, or --noise-multiplier, to find ε")
    if sample_rate is None and records is not None and batch_size is not None:
        sample_rate = batch_size / records
    elif sample_rate is None or batch_size is not None:
        raise ValueError("give either --records with --batch-size, or --sample-rate")
    if not 0 < sample_rate <= 1:
        raise ValueError(f"the sample rate, batch size / records, is {sample_rate:g}, but should be in (0, 1]")
    if steps is None and epochs is not None:
        steps = epochs * round(records / batch_size if records and batch_size else 1 / sample_rate)  # as in training
    elif steps is None or epochs is not None:
        raise ValueError("give either --epochs or --steps")
    if delta is None:  # 1e-5 would let whole records of a large set leak, so training lowers it too
        delta = 0.5 / records if records is not None and records >= 100_000 else 1e-5

    from dpadv.privacy.accounting import calibrate_noise, compute_epsilon, round_up

    if noise_multiplier is None:
        assert epsilon is not None
        noise_multiplier = round_up(calibrate_noise(epsilon=epsilon, delta=delta, sample_rate=sample_rate, steps=steps))
    spent = compute_epsilon(noise_multiplier=noise_multiplier, sample_rate=sample_rate, steps=steps, delta=delta)
    # People copy these figures, so none may be rounded towards a claim that does not hold.
    echo(f"epsilon           {round_up(spent):g}")
    echo(f"delta             {round_up(delta):g}")
    echo(f"noise_multiplier  {round_up(noise_multiplier):g}")
    echo(f"sample_rate       {sample_rate:.6g}")
    echo(f"steps             {steps}")
    if records is not None and delta * records >= 1:
        echo(f"warning: δ is not below 1 / records = {1 / records:.2g}, so it allows whole records to leak", err=True)
