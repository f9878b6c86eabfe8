"""Tries a program on made-up records: each must come out the same beside other records, and in a batch of any size."""

from __future__ import annotations

import heapq
import math
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from dpadv.gradients import PrivacyError
from dpadv.loop_check import blame, op_kinds
from dpadv.loop_check.draws import SharedDraws
from dpadv.loop_check.graph import Fault, Op
from dpadv.loop_check.made_up import Lineup, Style
from dpadv.loop_check.program import ENOUGH_ROWS, Choice, Guess, Program
from dpadv.loop_check.replay import ReplayError
from dpadv.loop_check.trial import Trial, count_alike

_MAX_GUESSES, _MAX_SPECIALS, _ATTEMPTS = 48, 6, 8
_MAX_ENTRIES = 2**22  # computed by one trial, which limits its rows
_RESIZED_ROWS = 24
_ROWS_FOR_A_STYLE, _MAX_REPEATS = 48, 6  # a smaller batch is tried several times
_LEVELS = (0.5, 0.9, 0.1)

_ROUNDING = 1e-8
# Between sizes, a 1e-8 that guards a division counts too. In an attack that normalises the gradient of a mean, it
# moves the model's inputs a little, and the stand-in's gradients by more.
_GUARD, _GUARDED_INPUTS, _GUARDED_GRADIENTS = 1e-6, 1e-3, 0.05


def probe(program: Program) -> Guess | None:
    """Raises PrivacyError unless the program treats each record alone.

    Returns what its sizes turned out to be, or None if the batch is too small to find that out.
    """
    search = _Search(program)
    found: Fault | None = None
    stuck: ReplayError | None = None
    with _made_up_world():
        for guess in search:
            try:
                trials = _Trials(program, guess)
                resized = trials.across_sizes()
                if not (fault := trials.across_companions() or resized):
                    return guess
                found, failed_at = found or fault, program.ops[-1]
            except ReplayError as error:
                stuck, failed_at = stuck or error, error.op
            search.failed(guess, failed_at)
        found = found or _Trials(program, {}).across_companions(must_run=False)
    if not found and stuck and program.size >= ENOUGH_ROWS // 2:
        reason = f"cannot be checked, because it fails on a made-up batch of another size ({stuck}). {blame.REMEDY}"
        found = Fault(stuck.op.site, reason)
    if found:
        raise PrivacyError(str(found))
    return None


class _Search:
    """Guesses at a program's sizes: first those that build on the guess that got furthest, with the fewest changes."""

    def __init__(self, program: Program) -> None:
        self._choices = program.choices
        self._waiting: list[tuple[int, int, int, Guess]] = [(0, 0, 0, {})]
        self._seen: set[frozenset[tuple[Choice, int]]] = set()

    def __iter__(self) -> Iterator[Guess]:
        for _ in range(_MAX_GUESSES):
            if self._waiting:
                yield heapq.heappop(self._waiting)[-1]

    def failed(self, guess: Guess, at: Op) -> None:
        for choice, (order, options) in reversed(self._choices.items()):
            for option in range(1, options if order <= at.order and choice not in guess else 0):
                if (key := frozenset((changed := guess | {choice: option}).items())) not in self._seen:
                    self._seen.add(key)
                    heapq.heappush(self._waiting, (-at.order, len(changed), len(self._seen), changed))


class _Trials:
    def __init__(self, program: Program, guess: Guess) -> None:
        self._program, self._guess = program, guess
        self._row_dims: dict[Hashable, int | None] = {}
        entries = sum(shape.numel() for op in program.ops for shape, _ in op.results) + sum(
            value.shape.numel() for goal in program.goals for value in goal.operands
        )
        self._affordable = max(4, _MAX_ENTRIES * program.size // max(1, entries))

    def across_sizes(self) -> Fault | None:
        rows = min(self._program.size, self._affordable, _RESIZED_ROWS)
        kept = tuple(range(rows // 2))
        styles = [Style("unit"), Style("own"), Style("wild")]
        pairs = [(Lineup(style, len(kept), kept), Lineup(style, rows, kept)) for style in styles]
        for small, large in self._run(pairs, must_run=True, enough=1 if self._affordable < ENOUGH_ROWS else 2):
            if _agree(small, large, _GUARD):
                continue
            only_guarded = not _agree(small, large, _GUARD, "inputs") and _agree(
                small, large, _GUARDED_INPUTS, "inputs"
            )
            if not (only_guarded and _agree(small, large, _GUARDED_GRADIENTS)):
                return blame.for_size(self._program, inputs_agree=_agree(small, large, _GUARDED_INPUTS, "inputs"))
        return None

    def across_companions(self, must_run: bool = True) -> Fault | None:
        program = self._program
        # A position that is written out, as in x[:32], must be inside the batch.
        positions = program.numbers_given_to(op_kinds.TAKE_POSITIONS)
        furthest = max((int(abs(each)) for each in positions if abs(each) < program.size), default=0)
        rows = min(program.size, max(self._affordable, 2 * furthest))
        kept = tuple(range(rows // 2))
        pairs = []
        repeats = min(_MAX_REPEATS, math.ceil(min(_ROWS_FOR_A_STYLE, self._affordable) / rows))
        for seed, style in enumerate(self._styles() * repeats):
            # From the other end, and every other time shifted, so that no record keeps its place or its parity.
            moved = tuple(rows - 1 - (seed % 2 and rows > 3) - place for place in kept)
            # A Python loop over the rows may have taken another branch for each, so there they stay in place.
            places = [(kept, moved)[seed % 2]] * 2 if program.loops_over_rows else (kept, moved)
            pairs.append((Lineup(style, rows, places[0], 0, seed), Lineup(style, rows, places[1], 1, seed)))
        for first, second in self._run(pairs, must_run):
            if not _agree(first, second, _ROUNDING):
                return blame.for_companions(program, self._guess, first.lineup, self._draws(first.lineup.seed))
        return None

    def _styles(self) -> list[Style]:
        equal, bounds = map(self._program.numbers_given_to, (op_kinds.EQUALITIES, op_kinds.INEQUALITIES))
        specials = [(each,) for each in equal] + [(each - 1, each, each + 1) for each in bounds]
        return [
            Style("unit", far_others=True),
            Style("own"),
            Style("wild", far_others=True),
            Style("wild"),
            *(Style("unit", special=(gap,)) for gap in (math.nan, math.inf) if self._program.looks_for_gaps),
            *(Style("own", special=special) for special in specials[:_MAX_SPECIALS]),
        ]

    def _draws(self, seed: int) -> SharedDraws:
        return SharedDraws(_LEVELS[seed % len(_LEVELS)] if self._program.reorders_rows else None, self._row_dims)

    def _run(
        self, pairs: list[tuple[Lineup, Lineup]], must_run: bool, enough: float = math.inf
    ) -> Iterator[tuple[Trial, Trial]]:
        """A style whose values an op rejects is left out: real records with such values would fail too."""
        errors, ran = [], 0
        for pair in pairs:
            # A program that selects rows by their values may fail when it happens to select too few.
            for attempt in range(_ATTEMPTS if self._program.reorders_rows else 1):
                lineups = [replace(lineup, seed=lineup.seed + 100 * attempt) for lineup in pair]
                draws = self._draws(lineups[0].seed)
                first, second = (Trial(self._program, self._guess, lineup, draws) for lineup in lineups)
                try:
                    first.run()
                    second.run()
                except ReplayError as error:
                    errors.append(error)
                    continue
                yield first, second
                ran += 1
                break
            if ran >= enough:
                return
        if must_run and not ran:
            raise max(errors, key=lambda error: error.op.order)


def _agree(first: Trial, second: Trial, tolerance: float, on: str = "everything") -> bool:
    left, right = getattr(first, on), getattr(second, on)
    if left.shape[1] != right.shape[1]:
        return False
    if torch.allclose(left[list(first.lineup.kept)], right[list(second.lineup.kept)], rtol=0, atol=tolerance):
        return True
    return count_alike(left, right, tolerance) >= len(first.lineup.kept)  # the loop may sort or shuffle its rows


@contextmanager
def _made_up_world() -> Iterator[None]:
    dtype = torch.get_default_dtype()
    with (
        torch.random.fork_rng([]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # the loop's own ops have given theirs already
        try:
            torch.default_generator.manual_seed(0)
            torch.set_default_dtype(torch.float64)
            with torch.inference_mode(False):
                yield
        finally:
            torch.set_default_dtype(dtype)
