"""Recognising weights that dpadv has trained, so that what was spent on them is counted when they train again.

A tensor is known by its values, in whichever module of this process they turn up. A layer also keeps a mark, made of
built-in types only, which follows it through copies and pickles and holds when its values are changed by other means.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from dpadv.privacy.spending import NOTHING, Spending

_MARK = "_dpadv_spent"  # {a tensor's name: (its Spending as JSON, a sample of its values)}
_SAMPLE = 256
_ENOUGH_TO_COMPARE = 32
_MAX_KNOWN = 2**19  # about 100 MB, which only a loop that copies its weights at every step reaches

# These belong to the process because a state_dict can pass between any two runs in it.
_known: OrderedDict[bytes, Spending] = OrderedDict()
_keepers: weakref.WeakKeyDictionary[nn.Module, Custody] = weakref.WeakKeyDictionary()


def spent_on(model: nn.Module) -> Spending:
    """What dpadv is known to have spent on any part of `model`. Call it before training, and `mark` after.

    >>> spent_on(nn.Linear(2, 2)).history
    []
    """
    found = {id(spent): spent for layer in model.modules() for _, _, spent in _recognise(layer)}
    return functools.reduce(operator.or_, found.values(), NOTHING)


def mark(model: nn.Module, spent: Spending, names: Collection[str], trained_here: bool = False) -> None:
    """Note that `spent` went into the tensors that have these `names` in the model's state_dict.

    With `trained_here`, `spent_on` saw the starting values, so a tensor that still has them is left out.
    """
    text = spent.to_json()
    for prefix, layer in model.named_modules():
        for name, sample in _samples(layer):
            if f"{prefix}.{name}".lstrip(".") in names:
                if (known := _known.get(_fingerprint(sample))) == NOTHING and trained_here:
                    continue  # no gradient reached it
                _learn(sample, _earliest(known or NOTHING, spent))
                vars(layer).setdefault(_MARK, {})[name] = text, sample.tobytes()


def spent_names(model: nn.Module) -> list[str]:
    """The names of the tensors that anything has been spent on."""
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, layer in model.named_modules()
        for name, _, spent in _recognise(layer)
        if spent.runs
    ]


def end_custody(model: nn.Module) -> None:
    """Take the model over from a loop that trained it before, so that its changes are not put down to that loop."""
    for layer in model.modules():
        if layer in _keepers:
            _recognise(layer)
            keeper = _keepers.pop(layer)
            keeper._stale = True
            if keeper.undo and (undo := keeper.undo()):
                undo()


class Account(Protocol):
    @property
    def spent(self) -> Spending: ...

    def inherit(self, spent: Spending) -> None: ...


class Custody:
    """Ties a model to the account of a loop that trains it, where dpadv cannot tell which step is the last.

    The account inherits what was spent on the weights, and copies taken at any step inherit the account.
    With `pretrained_on_others`, trainings that the account does not already hold are set aside.
    """

    def __init__(self, model: nn.Module, account: Account, pretrained_on_others: bool = False) -> None:
        self._layers = weakref.WeakSet(layer for layer in model.modules() if _tensors(layer))
        self._account, self._pretrained_on_others = account, pretrained_on_others
        self._stale = True
        # Makes the model plain again, for a trainer that takes it over. Weak, so that the model can be freed.
        self.undo: weakref.WeakMethod[Callable[[], None]] | None = None

    def incoming(self) -> Spending:
        """What was spent on the weights as they are now, outside the account."""
        found = spent_on(nn.ModuleList(self._layers))
        held = self._account.spent.runs
        new = Spending({name: steps for name, steps in found.runs.items() if steps != held.get(name)}, found.on_others)
        return new.set_aside(new.runs.keys() - held.keys()) if self._pretrained_on_others else new

    def take(self) -> None:
        """Count the weights as they are now, and again before the first step, in case they are replaced by then."""
        self._account.inherit(self.incoming())
        for layer in self._layers:
            if keeper := _keepers.get(layer):
                keeper._stale = True
            else:
                layer.register_state_dict_pre_hook(_Hook(layer, _note_values))
                layer.register_load_state_dict_pre_hook(_Hook(layer, _note_replacement))
                vars(layer).setdefault(_MARK, {})
            _keepers[layer] = self

    def before_step(self) -> None:
        """Count weights that were loaded, or trained by another account, since the last step."""
        if self._stale:
            self.take()
            self._stale = False


class _Hook:
    """Acts on a layer whenever it is called. A copy or a pickle of the layer gets the mark, and no use for dpadv."""

    def __init__(self, layer: nn.Module, action: Callable[[nn.Module], None]) -> None:
        self._layer, self._action = weakref.ref(layer), action

    def __call__(self, layer: nn.Module, *_: Any) -> None:
        if layer in _keepers:
            self._action(layer)

    def __reduce__(self) -> tuple[Any, ...]:
        # A layer's hooks are copied before its mark is, so the copy gets the mark that is made here.
        if (layer := self._layer()) is not None and self._action is _note_values:
            marks = {name: (spent.to_json(), sample.tobytes()) for name, sample, spent in _recognise(layer)}
            vars(layer)[_MARK].update(marks)
        return getattr, ("", "format")  # takes any arguments and does nothing


def _note_values(layer: nn.Module) -> None:
    _recognise(layer)


def _note_replacement(layer: nn.Module) -> None:
    _keepers[layer]._stale = True


def _recognise(layer: nn.Module) -> list[tuple[str, np.ndarray, Spending]]:
    """Each of the layer's own tensors, with what was spent on it. From now on its values are known."""
    samples = dict(_samples(layer))
    marks = vars(layer).get(_MARK, {})
    # The largest tensor decides, because a little more training can change a small bias out of recognition.
    largest = max(samples.keys() & marks.keys(), key=lambda name: (getattr(layer, name).numel(), name), default=None)
    if largest is not None and _drawn_afresh(samples[largest], marks[largest][1]):
        marks.clear()
    found = []
    for name, sample in samples.items():
        spent = _known.get(_fingerprint(sample))
        if spent == NOTHING:
            marks.pop(name, None)  # the starting values have been put back
        elif spent is None:
            spent = _parsed(marks[name][0]) if name in marks else NOTHING
            if keeper := _keepers.get(layer):
                spent = keeper._account.spent | spent
            _learn(sample, spent)
        found.append((name, sample, spent))
    return found


_parsed = functools.lru_cache(maxsize=16)(Spending.from_json)


def _earliest(known: Spending, spent: Spending) -> Spending:
    """A frozen tensor passes unchanged through later trainings, and owes its values to the first."""
    for first, later in ((known, spent), (spent, known)):
        if first.runs and first.runs.keys() <= later.runs.keys() | later.on_others:
            return first
    return known.plus(spent)


def _learn(sample: np.ndarray, spent: Spending) -> None:
    _known[_fingerprint(sample)] = spent
    if len(sample) >= _ENOUGH_TO_COMPARE:  # fewer could be another tensor's by chance, once rounded
        for dtype in (torch.float16, torch.bfloat16):
            _known.setdefault(_fingerprint(torch.from_numpy(sample).to(dtype).float().numpy()), spent)
    while len(_known) > _MAX_KNOWN:
        _known.popitem(last=False)


def _tensors(layer: nn.Module) -> list[tuple[str, Tensor]]:
    return [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]


def _samples(layer: nn.Module) -> Iterator[tuple[str, np.ndarray]]:
    """Evenly spaced values of each tensor that could hold anything learnt."""
    for name, tensor in _tensors(layer):
        ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
        if ordinary and tensor.is_floating_point() and (size := tensor.numel()):
            count = min(size, _SAMPLE)
            places = torch.arange(count, device=tensor.device) * (size - 1) // max(1, count - 1)
            sample = tensor.detach().take(places).float().cpu().numpy()
            # Untrained layers share their zeros and ones, and diverged ones their NaNs.
            if np.isfinite(sample).any() and (count == 1 or (sample != sample[0]).any()):
                yield name, sample


def _fingerprint(sample: np.ndarray) -> bytes:
    return hashlib.blake2b(sample.tobytes(), digest_size=16).digest()


def _drawn_afresh(now: np.ndarray, marked: bytes) -> bool:
    """Whether the values have nothing to do with the marked ones, as after `reset_parameters`."""
    before = np.frombuffer(marked, np.float32)
    if len(now) != len(before) or len(now) < _ENOUGH_TO_COMPARE:
        return False
    with np.errstate(all="ignore"):
        # Unrelated values correlate by about 1 / √n.
        return bool(abs(np.corrcoef(now, before)[0, 1]) < 4 / np.sqrt(len(now)))
