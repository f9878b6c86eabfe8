"""Where a recipe's settings came from, which decides what becomes of them when others change."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dpadv.training.defaults import (
    ADVERSARIAL,
    PRIVATE,
    rate_carries_over,
    usual_batch_size,
    usual_delta,
    usual_learning_rate,
)
from dpadv.training.recipe_changes import Settings, changed, dotted_keys
from dpadv.training.recipe_checks import PRIVACY_KEYS, refuse_conflicts, refuse_unused
from dpadv.training.recipe_files import shipped_tables

Validator = Callable[[Settings], Settings]
_STRATEGIES = ("none", "adv", "dp", "dp-adv")
_FOR_ALL = "all"  # the table that ends a printed recipe, so that a line typed after it applies to every strategy
_RADIUS = "training_attack.radius"
_STEP_KEYS = ("reach", "step_size")


@dataclass(frozen=True)
class Origin:
    by_strategy: dict[str, Settings] = field(default_factory=dict)  # how each strategy's settings differ from these
    pinned: tuple[str, ...] = ()  # what the user chose for themselves
    derived: tuple[str, ...] = ()  # what was scaled to the data, and not chosen at all
    num_records: int | None = None  # of that data
    weights_sha256: str | None = None  # of the starting weights, for the recipe of a run


def revised(old: Settings, origin: Origin, changes: Mapping[str, Any], validated: Validator) -> tuple[Settings, Origin]:
    """Make `changes` to every strategy's settings, and return those of the strategy that is now chosen."""
    strategy = validated(old | {"strategy": changes.get("strategy", old["strategy"])})["strategy"]
    chosen = old | dict.fromkeys(origin.derived)
    variants = {}
    for name in _STRATEGIES:
        before = chosen | origin.by_strategy.get(name, {}) | {"strategy": name}
        if name not in origin.by_strategy and _across(name, old["strategy"]) and not rate_carries_over(before):
            before["learning_rate"] = None
        own = {key: value for key, value in changes.items() if key != "strategy"}
        variants[name] = changed(before, own, validated, origin.pinned)
        if "learning_rate" in own and _across(name, strategy) and not rate_carries_over(variants[name]):
            del own["learning_rate"]
            variants[name] = changed(before, own, validated, origin.pinned)
    new = variants[strategy]
    refuse_unused(changes, strategy)
    refuse_conflicts(new, changes)

    stale = set(changes)
    if _across(strategy, old["strategy"]):
        stale |= {"batch_size", "learning_rate"}
    if any(new[key] != chosen[key] for key in ("optimizer", "max_grad_norm", "batch_size")) or "batch_size" in stale:
        stale.add("learning_rate")
    kept = {key: old[key] for key in origin.derived if new[key] is None and key not in stale}
    return new | kept, replace(
        origin,
        by_strategy=_differences(variants, strategy),
        pinned=tuple(sorted({*origin.pinned, *dotted_keys(changes)})),
        derived=tuple(kept),
        weights_sha256=None if "weights" in changes or new["weights"] != old["weights"] else origin.weights_sha256,
    )


def from_table(
    table: Mapping[str, Any], overrides: Mapping[str, Any], defaults: Settings, validated: Validator
) -> tuple[Settings, Origin]:
    """The settings that a file gives its own strategy. `overrides` are only consulted: the caller applies them."""
    common = {key: value for key, value in table.items() if key not in (*_STRATEGIES, _FOR_ALL)}
    tables = {name: table.get(name, {}) for name in (*_STRATEGIES, _FOR_ALL)}
    for name, own in tables.items():
        if not isinstance(own, dict) or ("strategy" in own and name != _FOR_ALL):
            raise ValueError(f"{name} must be a table of settings other than strategy")
    last = tables.pop(_FOR_ALL)
    base = changed(defaults, common, validated)
    usual = changed(base, last, validated)["strategy"]
    variants = {}
    for name, own in tables.items():
        try:
            # Whoever wrote a strategy's table saw the rate and the training radius above it.
            settings = changed(base | {"strategy": name}, own, validated, ["learning_rate", _RADIUS])
            refuse_unused(own, name, "move it above the first table")
        except ValueError as error:
            raise ValueError(f"in [{name}], {error}") from None
        variants[name] = changed(settings, last | {"strategy": name}, validated)

    wanted = overrides.get("strategy", usual)
    for name, own in tables.items():
        if name == wanted:
            for written in (common, own, last):
                refuse_conflicts(changed(variants[name], overrides, validated), written)
        if _across(name, usual) and "learning_rate" not in own and not rate_carries_over(variants[name]):
            if name == wanted and not overrides.keys() & {"learning_rate", "optimizer"}:
                raise ValueError(
                    f"learning_rate {variants[name]['learning_rate']:g} was set for {usual}, and {name} would learn "
                    f"little or nothing at it, since only one of them clips: give [{name}] a rate of its own"
                )
            variants[name]["learning_rate"] = None
    if "strategy" not in overrides:
        refuse_unused(_edited(common) | last, usual)
    shipped = dict(table) in shipped_tables()
    pinned = set() if shipped else dotted_keys(common | last) & {_RADIUS, "width", "batch_norm"}
    return variants[usual], Origin(_differences(variants, usual), tuple(sorted(pinned)))


def passed_over(table: Mapping[str, Any], strategy: str) -> Iterator[str]:
    """A sentence for each setting that the user wrote in a valid file, and that a run of `strategy` does not use."""
    written, printed = _lines(table), [line for shipped in shipped_tables() for line in _lines(shipped)]
    order = ["", strategy, _FOR_ALL]
    for place, key, _ in (line for line in written if line not in printed):
        if place not in order:
            yield f"{key} is in the recipe's [{place}] table, so this {strategy} run does not use it"
        elif later := [other for other, same, _ in written if same == key and other in order[order.index(place) + 1 :]]:
            yield f"the recipe's [{later[-1]}] table sets {key} again, and this run uses that value"
        elif (key in PRIVACY_KEYS and strategy not in PRIVATE) or (
            key.startswith("training_attack.") and strategy not in ADVERSARIAL
        ):
            yield f"the recipe's {key} has no effect on a run of strategy {strategy}"


def from_record(
    settings: Settings,
    defaults: Settings,
    validated: Validator,
    *,
    origin: Mapping[str, Any] | None = None,
    data: str | None = None,
    num_records: int | None = None,
    weights_sha256: str | None = None,
) -> Origin:
    """The `origin` that a run saved or, without it, what can be told from the shipped recipe that the run is like."""
    if origin is not None:
        lists = {key: tuple(origin[key]) for key in ("pinned", "derived")}
        return Origin(origin["by_strategy"], **lists, num_records=origin["num_records"], weights_sha256=weights_sha256)
    usual = {"learning_rate": usual_learning_rate(settings, settings["batch_size"] or 1)}
    if num_records is not None:
        usual |= {"batch_size": usual_batch_size(settings, num_records), "delta": usual_delta(num_records)}
    derived = {key for key, value in usual.items() if settings[key] == value}
    candidates = []
    for table in shipped_tables(data or ""):
        shipped, its = revised(
            *from_table(table, {}, defaults, validated), {"strategy": settings["strategy"]}, validated
        )
        left_out = {key for key in derived if shipped[key] is None}
        edited = {key for key in settings if settings[key] != shipped[key]} - left_out
        if "model" in edited:
            edited.add("pixel_threshold")
        if not edited & {"learning_rate", "optimizer"}:
            by_strategy = {
                name: {key: value for key, value in own.items() if key not in edited}
                for name, own in its.by_strategy.items()
            }
            candidates.append((len(edited), by_strategy, left_out))
    _, by_strategy, derived = min(candidates, key=lambda each: each[0], default=(0, {}, derived))
    return Origin(by_strategy, (), tuple(sorted(derived)), num_records, weights_sha256)


def _lines(table: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Each setting of a file as (the strategy's table or "", its dotted key, its value)."""
    places = {name: table[name] for name in (*_STRATEGIES, _FOR_ALL) if name in table}
    places[""] = {key: value for key, value in table.items() if key not in places}
    return [
        (place, key + inner, each)
        for place, own in places.items()
        for key, value in own.items()
        for inner, each in ({f".{k}": v for k, v in value.items()} if isinstance(value, dict) else {"": value}).items()
    ]


def _across(strategy: str, other: str) -> bool:
    """Whether one clips its gradients and the other does not."""
    return (strategy in PRIVATE) != (other in PRIVATE)


def _differences(variants: Mapping[str, Settings], strategy: str) -> dict[str, Settings]:
    return {
        name: {key: value for key, value in each.items() if value != variants[strategy][key] and key != "strategy"}
        for name, each in variants.items()
    }


def _edited(common: Mapping[str, Any]) -> Settings:
    """A file's settings for privacy and for the attack in training, unless they are as `dpadv recipe` printed them."""

    def parts(table: Mapping[str, Any]) -> tuple[Settings, Settings]:
        attack = {key: each for key, each in table.get("training_attack", {}).items() if key not in _STEP_KEYS}
        return {key: table[key] for key in PRIVACY_KEYS if key in table}, attack

    (privacy, attack), printed = parts(common), [parts(table) for table in shipped_tables()]
    edited = {} if any(privacy == each for each, _ in printed) else privacy
    if not (attack and any(attack == each for _, each in printed)):
        edited["training_attack"] = common.get("training_attack")
    return edited
