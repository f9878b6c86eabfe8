"""The progress bar. It counts expected batch sizes, because the realised ones are private."""

import math
from collections.abc import Callable
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from dpadv.training.plan import Plan
from dpadv.training.statement import rounded_up


class ProgressBar:
    """A bar in a terminal, and one line an epoch in a log. Both go to stderr."""

    def __init__(self, plan: Plan, first_step: int, epsilon_after: Callable[[int], float] | None, shown: bool) -> None:
        self._plan, self._first_step, self._epsilon_after, self._shown = plan, first_step, epsilon_after, shown
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=not shown)
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        live = shown and self._console.is_terminal
        self._bar = Progress(*columns, console=self._console, refresh_per_second=2, disable=not live)
        self._task = self._bar.add_task("starting", total=plan.steps, completed=first_step)
        self._started = monotonic()
        self._epsilon, self._epsilon_epoch = 0.0, 0

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def show(self, steps_done: int) -> None:
        plan = self._plan
        if not self._shown or (self._bar.disable and steps_done % plan.steps_per_epoch):
            return
        rate = (steps_done - self._first_step) / max(1e-9, monotonic() - self._started)  # steps a second
        epoch = math.ceil(steps_done / plan.steps_per_epoch)
        parts = [f"epoch {epoch}/{plan.recipe.epochs}"]
        if self._epsilon_after is not None:
            if epoch != self._epsilon_epoch:  # the accountant is too slow to ask at every step
                self._epsilon, self._epsilon_epoch = self._epsilon_after(epoch * plan.steps_per_epoch), epoch
            parts.append(f"ε spent ≤ {rounded_up(self._epsilon)}")
        parts.append(f"{rate * plan.batch_size:,.0f} examples/s")
        parts.append(f"{timedelta(seconds=round((plan.steps - steps_done) / rate))} left")
        if self._bar.disable:
            self.say("  ".join(parts))
        else:
            self._bar.update(self._task, completed=steps_done, description="  ".join(parts))
