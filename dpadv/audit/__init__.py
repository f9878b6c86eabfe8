"""What a trained model leaks, and how robust it is. Names load on first use."""

from importlib import import_module
from typing import Any

_HOMES = {
    "AuditOptions": "options",
    "audit_gradient_canaries": "canaries",
    "audit_membership": "classifier",
    "audit_robustness": "robustness",
    "audit_run": "run",
    "bound_from_scores": "bounds",
    "epsilon_lower_bound": "bounds",
    "lira_scores": "scores",
    "rmia_scores": "scores",
    "run_study": "study",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"dpadv.audit has no {name!r}: it offers {', '.join(__all__)}")
    return getattr(import_module(f"dpadv.audit.{_HOMES[name]}"), name)
