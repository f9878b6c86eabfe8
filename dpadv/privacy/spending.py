"""What has been spent on a set of weights: the steps of every training that led to them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dpadv.gradients import PrivacyError
from dpadv.privacy.accounting import History, history_epsilon, round_up

Entry = tuple[float, float, int]  # noise_multiplier, sample_rate, steps
Steps = Counter[tuple[float, float]]  # how many were taken at each (noise_multiplier, sample_rate)

WITHOUT_PRIVACY: Entry = (0.0, 1.0, 1)
_REMEDY = (
    "Start from new or public weights; or, if none of the people in this data were in that training's, "
    "say so with pretrained_on_others=True (--pretrained-on-others)."
)


@dataclass(frozen=True)
class Spending:
    """The steps of each training, under a name of its own, so that one that is met twice counts once.

    It holds only settings and names that say nothing about the records, so it may be released.

    >>> first = Spending.of("a", [(2.0, 0.01, 100)])
    >>> (first | Spending.of("b", [(2.0, 0.01, 50)]) | first).history
    [(2.0, 0.01, 150)]
    """

    runs: Mapping[str, Steps] = field(default_factory=dict)
    on_others: frozenset[str] = frozenset()  # trainings that the user said were on other people's records

    @classmethod
    def of(cls, name: str, history: History) -> Spending:
        steps = count_steps(history)
        return cls({name: steps} if steps else {})

    @property
    def history(self) -> list[Entry]:
        """Every step that counts, as the accountant takes them."""
        return _entries(count_steps(entry for steps in self.runs.values() for entry in _entries(steps)))

    @property
    def private(self) -> bool:
        return all(noise > 0 for steps in self.runs.values() for noise, _ in steps)

    def after(self, name: str, total: History) -> Spending:
        """With the steps of `total` that are not here yet, as the training `name`."""
        return self.plus(Spending.of(name, _entries(count_steps(total) - count_steps(self.history))))

    def plus(self, other: Spending) -> Spending:
        """Every step of both."""
        runs = dict(self.runs)
        for name, steps in other.runs.items():
            runs[name] = runs.get(name, Counter()) | steps  # the same training, seen at two moments
        return Spending(runs, (self.on_others | other.on_others) - runs.keys())

    def __or__(self, other: Spending) -> Spending:
        """For a model with parts of both. Frozen layers may come from a training that the rest has set aside."""
        if other in (self, NOTHING):
            return self
        ours, theirs = self.on_others & other.runs.keys(), other.on_others & self.runs.keys()
        return self.plus(other).set_aside(() if ours and theirs else ours | theirs)

    def set_aside(self, names: Iterable[str] | None = None) -> Spending:
        """Without the trainings that were on other people's records: all of them, unless some are named."""
        aside = frozenset(self.runs if names is None else names)
        return Spending({name: steps for name, steps in self.runs.items() if name not in aside}, self.on_others | aside)

    def check_private(self) -> None:
        if not self.private:
            raise PrivacyError(
                "dpadv trained these starting weights without privacy, so no ε holds for the records that it used "
                f"then, however much noise is added now. {_REMEDY}"
            )

    def check_leaves_room(self, epsilon: float, delta: float, accountant: str = "pld") -> None:
        """Refuse a target for the total that the weights have already reached."""
        self.check_private()
        # Calibration stops a little short of its target, and that sliver is no budget to train on.
        if (spent := history_epsilon(self.history, delta, accountant)) > 0.99 * epsilon:
            raise PrivacyError(
                f"Earlier training has spent ε = {round_up(spent, 4):g} on these starting weights, and ε = {epsilon:g} "
                f"is for the total, so nothing is left. Raise ε. {_REMEDY.replace('Start', 'Or start', 1)}"
            )

    def check_labels_unseen(self) -> None:
        if self.runs:
            raise PrivacyError(
                "dpadv trained these starting weights before, on the true labels or on another draw of them, "
                f"so label_epsilon would not hold. {_REMEDY}"
            )

    def to_json(self) -> str:
        runs = {name: _entries(steps) for name, steps in sorted(self.runs.items())}
        return json.dumps({"runs": runs, "on_others": sorted(self.on_others)})

    @classmethod
    def from_json(cls, text: str) -> Spending:
        try:
            saved = json.loads(text)
            runs = {name: count_steps(history) for name, history in saved["runs"].items()}
            return cls(runs, frozenset(saved["on_others"]))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the record of the privacy spent is damaged ({error}): restore a copy") from error


NOTHING = Spending()


def count_steps(history: History) -> Steps:
    counts: Steps = Counter()
    for noise_multiplier, sample_rate, steps in history:
        counts[noise_multiplier, sample_rate] += steps
    return +counts


def _entries(steps: Steps) -> list[Entry]:
    return [(*kind, count) for kind, count in steps.items()]
