"""Opacus's ModuleValidator. Far less needs fixing here: attention and recurrent layers stay as they are."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from dpadv.gradients import PrivacyError
from dpadv.privacy.validation import refuse_batch_statistics, replace_batch_norm, unsupported_layers

UnsupportedModuleError = PrivacyError


class ModuleValidator:
    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[PrivacyError]:
        """An error for each layer that cannot be trained privately in its present mode. `strict` raises the first."""
        if strict:
            refuse_batch_statistics(module)
        return unsupported_layers(module)

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        return not unsupported_layers(module)

    @classmethod
    def fix(cls, module: nn.Module, *, num_groups: int | None = None, replace_bn_with_in: bool = False) -> nn.Module:
        """A copy with GroupNorm for BatchNorm (one channel a group with `replace_bn_with_in`), and no running stats."""
        return replace_batch_norm(copy.deepcopy(module), num_groups, per_channel=replace_bn_with_in)

    @classmethod
    def fix_and_validate(cls, module: nn.Module, **options: Any) -> nn.Module:
        fixed = cls.fix(module, **options)
        refuse_batch_statistics(fixed)
        return fixed
