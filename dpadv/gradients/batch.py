"""The per-example gradients of one batch, over all parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import dpadv_kernels as kernels
from dpadv.gradients.forms import Dense, Form, Standardised
from dpadv_kernels.precision import without_autocast


@dataclass(frozen=True)
class ExampleGradients:
    """Example b's gradient of a parameter is row b of its form, or zero if it has none."""

    forms: dict[Tensor, Form]
    size: int

    @classmethod
    def from_dense(cls, grads: dict[Tensor, Tensor]) -> ExampleGradients:
        return cls({param: Dense(rows) for param, rows in grads.items()}, len(next(iter(grads.values()))))

    def sq_norms(self, params: Sequence[Tensor]) -> Tensor:
        """Upper bounds on the squared norms, [len(params), B]."""
        dtype = torch.float64 if all(param.dtype == torch.float64 for param in params) else torch.float32
        rows = [torch.zeros(self.size, dtype=dtype, device=params[0].device)] * len(params)
        dense, structured = _by_launch(params, [self.forms.get(param) for param in params])
        with without_autocast(params[0].device.type):
            for places, grads in dense:
                for place, row in zip(places, kernels.dense_sq_norms(grads).to(rows[0]), strict=True):
                    rows[place] = row
            for place, form in structured:
                rows[place] = form.sq_norms().to(rows[0])
        return torch.stack(rows)

    def add_weighted(self, params: Sequence[Tensor], factors: Tensor, sums: Sequence[Tensor]) -> None:
        """sums[p] += Σ_b factors[p, b] × gradient[p, b]. A factor of 0 drops even a non-finite gradient."""
        forms, targets, standardised = [self.forms.get(param) for param in params], list(sums), []
        for place, form in enumerate(forms):
            if isinstance(form, Standardised) and isinstance(form.inner, Dense):  # so that it shares their launch
                forms[place], targets[place] = form.inner, form.blank_sum(sums[place])
                standardised.append((place, form))
        dense, structured = _by_launch(params, forms)
        with without_autocast(params[0].device.type):
            for places, grads in dense:
                out = [targets[place] for place in places]
                # Stacked, because indexing with a list would copy it to the device and wait.
                kernels.dense_weighted_sum(grads, torch.stack([factors[place] for place in places]).to(out[0]), out)
            for place, form in structured:
                form.add_weighted(factors[place].to(sums[place]), sums[place])
            for place, form in standardised:
                form.pull_back(targets[place], sums[place])

    def dense(self, param: Tensor) -> Tensor:
        """The gradients of one parameter, [B, *param.shape]."""
        if param not in self.forms:
            return param.new_zeros(self.size, *param.shape)
        with without_autocast(param.device.type):
            grads = self.forms[param].dense()
        return grads.to(param.dtype).contiguous()


def _by_launch(
    params: Sequence[Tensor], forms: Sequence[Form | None]
) -> tuple[Iterable[tuple[list[int], list[Tensor]]], list[tuple[int, Form]]]:
    """The dense gradients that can share a launch, and the other forms, with their places in `params`."""
    dense: dict[object, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
    structured: list[tuple[int, Form]] = []
    for place, (param, form) in enumerate(zip(params, forms, strict=True)):
        if isinstance(form, Dense):
            places, grads = dense[form.grads.device, form.grads.dtype, param.dtype]
            places.append(place)
            grads.append(form.grads)
        elif form is not None:
            structured.append((place, form))
    return dense.values(), structured
