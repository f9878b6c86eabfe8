"""How much work an audit does. The command line reads this before it imports torch."""

from dataclasses import dataclass

MAX_GRADIENT_CANARIES = 10_000


@dataclass(frozen=True)
class AuditOptions:
    """docs/audit.md describes each. 0 leaves out references, either kind of canary, or AutoAttack."""

    references: int = 2
    input_canaries: int = 500
    gradient_canaries: int = 2000
    autoattack: int = 100
    restarts: int = 3
    records: int = 10_000
    paper_protocol: bool = False

    def __post_init__(self) -> None:
        rules = {
            "references": (self.references >= 0 and self.references % 2 == 0, "0 or even, as they come in pairs"),
            "input_canaries": (self.input_canaries == 0 or self.input_canaries >= 2, "0, or at least 2"),
            "gradient_canaries": (
                self.gradient_canaries == 0 or 2 <= self.gradient_canaries <= MAX_GRADIENT_CANARIES,
                f"0, or from 2 to {MAX_GRADIENT_CANARIES:,}",
            ),
            "autoattack": (self.autoattack >= 0, "a number of test images, or 0"),
            "restarts": (self.restarts >= 1, "at least 1"),
            "records": (self.records >= 1, "at least 1"),
        }
        for name, (holds, allowed) in rules.items():
            if not holds:
                raise ValueError(f"{name} is {getattr(self, name)}, but should be {allowed}")


DEFAULT_OPTIONS = AuditOptions()
