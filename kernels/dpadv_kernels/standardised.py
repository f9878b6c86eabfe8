"""Norms of per-example gradients through weight standardisation, without pulling each gradient back.

Standardisation maps a filter w to f(‖d‖²) d, with d = w − mean(w). Its Jacobian sends a gradient G to
α (G − mean(G)) + ρ e (eᵀG), with e = d / ‖d‖, so the norm needs only three moments of G: ‖G‖², 1ᵀG and eᵀG.
The rounding allowance is derived in docs/engine.md.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dpadv_kernels.allowance import kappa, slack, underflow_floor
from dpadv_kernels.backend import uses_triton
from dpadv_kernels.pairs import Pair, Window, make_pair, matrix_chunks
from dpadv_kernels.precision import LONGEST_RUN, full_precision, product_in_runs, result_dtype, sum_of_squares


@dataclass(frozen=True)
class Jacobian:
    """The map G ↦ scale (G − mean(G)) + radial e (eᵀG), for each of P filters of D entries.

    The norms bound this very map, whatever it holds: e need not have length 1 or mean 0.
    """

    directions: Tensor  # e, [P, D], as `centred_filters` orders it
    scale: Tensor  # α, [P]
    radial: Tensor  # ρ, [P]


class Masses(NamedTuple):
    """weight (inputs² + floor) (grads² + floor) is at least κ (Σₜ ‖aₜ‖ |gₜₚ|)², for each example and filter."""

    inputs: Tensor  # [B, groups]
    grads: Tensor  # [B, P]
    floor: float
    weight: float


def centred_filters(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return each filter less its mean as a unit vector or zeros, [P, D], and its squared length, [P]."""
    rows = _filter_rows(weight.detach()[None])[0]
    if rows.numel() and uses_triton(rows):
        from dpadv_kernels import standardised_triton

        return standardised_triton.centred_filters(rows, 1.0, 0.0)[:2]
    rows = rows.to(result_dtype(rows))
    centred = (rows - rows.mean(1, keepdim=True)).contiguous()
    centred -= centred.mean(1, keepdim=True)  # a large mean leaves its rounding error behind
    sq_lengths = sum_of_squares(centred, centred.dtype)
    return centred.mul_(sq_lengths.rsqrt().nan_to_num_(posinf=0)[:, None]), sq_lengths


def inverse_root_jacobian(weight: Tensor, gain: float, offset: float) -> Jacobian:
    """Return the Jacobian for the usual f(q) = gain / √(q + offset), which takes one launch."""
    if weight.numel() and uses_triton(weight):
        from dpadv_kernels import standardised_triton

        directions, _, *slopes = standardised_triton.centred_filters(
            _filter_rows(weight.detach()[None])[0], gain, offset
        )
        return Jacobian(directions, *slopes)
    directions, q = centred_filters(weight)
    scale = (q + offset).rsqrt_().mul_(gain)
    return Jacobian(directions, scale, -scale * (q / (q + offset)))


def add_pulled_back(grads: Tensor, jacobian: Jacobian, out: Tensor, finite: bool = False) -> None:
    """Add the Jacobian's image of each of `grads`, [B, *weight shape], to the same row of `out`.

    `finite` adds 0 in place of NaN. A Jacobian that is not finite drops every example, and 0 × inf is NaN.
    """
    _check(grads.shape[1:], jacobian)
    if out.shape != grads.shape:
        raise ValueError(f"Gradients {list(grads.shape)} cannot be added to {list(out.shape)}.")
    rows, target = _filter_rows(grads.detach()), out.movedim(2, -1)
    if rows.numel() and uses_triton(rows, out, jacobian.directions):
        from dpadv_kernels import standardised_triton

        return standardised_triton.add_pulled_back(rows, jacobian, target, finite)
    rows = rows.to(result_dtype(rows, jacobian.directions))
    pulled = rows * jacobian.directions
    along = pulled.sum(2, keepdim=True).mul_(jacobian.radial[:, None])
    torch.sub(rows, rows.mean(2, keepdim=True), out=pulled)
    pulled.mul_(jacobian.scale[:, None]).addcmul_(along, jacobian.directions)
    target += (pulled.nan_to_num_() if finite else pulled).view(target.shape)


def standardised_dense_sq_norms(grads: Tensor, jacobian: Jacobian) -> Tensor:
    """Return [B]: a bound on the squared norm of what each of `grads`, [B, *weight shape], adds once pulled back."""
    _check(grads.shape[1:], jacobian)
    rows = _filter_rows(grads.detach())
    dtype = result_dtype(rows, jacobian.directions)
    if not rows.numel():
        return rows.new_zeros(len(rows), dtype=dtype)
    if uses_triton(rows, jacobian.directions):
        from dpadv_kernels import standardised_triton

        return standardised_triton.bound(
            standardised_triton.dense_moments(rows, jacobian.directions), jacobian, None, 1.0
        )
    size = max(1, _CHUNK_ENTRIES // rows[0].numel()) if rows.device.type == "cpu" else len(rows)
    moments = [_moments(chunk.to(dtype), jacobian.directions) for chunk in rows.split(size)]
    return _bound(torch.cat(moments), jacobian, None)


def standardised_sq_norms(
    a: Tensor, g: Tensor, jacobian: Jacobian, window: Window | None = None, *, tf32: bool = False
) -> Tensor:
    """Return [B]: the same bound for a pair's gradients, which are never stored."""
    pair = make_pair(a, g, window)
    _check(pair.weight_shape, jacobian)
    dtype = result_dtype(a, g, jacobian.directions)
    if pair.is_empty:
        return a.new_zeros(pair.batch, dtype=dtype)
    masses = _masses(pair, dtype)
    if uses_triton(a, g, jacobian.directions):
        from dpadv_kernels import standardised_triton

        parts = standardised_triton.pair_moments(pair, jacobian.directions, tf32)
        return standardised_triton.bound(parts, jacobian, masses, slack(pair.rows, dtype))
    moments, buffer = [], None
    with full_precision(a.device):
        for _, inputs, grads in matrix_chunks(pair, dtype, scratch=pair.outputs * pair.inputs):
            if pair.rows > LONGEST_RUN or buffer is None:
                products = buffer = product_in_runs(grads.mT, inputs)
            else:  # fresh memory for each chunk measured 30% slower
                products = torch.bmm(grads.mT, inputs, out=buffer[: len(inputs)])
            moments.append(_moments(products.view(-1, *jacobian.directions.shape), jacobian.directions, overwrite=True))
    return _bound(torch.cat(moments), jacobian, masses).mul_(slack(pair.rows, dtype))


def cancellation(dtype: torch.dtype) -> float:
    """λ: the share of ‖G‖², at the Jacobian's largest gain, that covers the rounding of the moments and pull-back."""
    return 17 * 128 * torch.finfo(dtype).eps / 2


_CHUNK_ENTRIES = 1 << 17  # read three times, so it should stay in a CPU's cache


def _check(weight_shape: tuple[int, ...], jacobian: Jacobian) -> None:
    """The kernels trust these shapes, and would read out of bounds."""
    parts, filters = (jacobian.directions, jacobian.scale, jacobian.radial), weight_shape[0]
    shapes, expected = [list(x.shape) for x in parts], [[filters, math.prod(weight_shape[1:])], [filters], [filters]]
    if shapes != expected or not all(x.is_contiguous() and x.device == parts[0].device for x in parts):
        raise ValueError(f"Got a Jacobian of shapes {shapes}; expected {expected}, contiguous and on one device.")


def _filter_rows(weights: Tensor) -> Tensor:
    """[B, P, C, *kernel] as [B, P, D], in the order of a pair's columns: a view if it is channels-last."""
    return weights.movedim(2, -1).flatten(2)


def _moments(rows: Tensor, directions: Tensor, overwrite: bool = False) -> Tensor:
    """Return [B, 3, P]: ‖G‖², 1ᵀG and eᵀG of rows [B, P, D]."""
    squares, sums = sum_of_squares(rows, rows.dtype), rows.sum(2)
    return torch.stack([squares, sums, (rows.mul_(directions) if overwrite else rows * directions).sum(2)], 1)


def _masses(pair: Pair, dtype: torch.dtype) -> Masses:
    a, g = pair.a.unflatten(2, (pair.groups, -1)), pair.g
    norms = (torch.linalg.vector_norm(x, dim=(1, *range(3, x.ndim)), dtype=dtype).contiguous() for x in (a, g))
    taps = pair.inputs // pair.weight_shape[1]  # no pixel lies in more patches than this
    floor = underflow_floor(max(math.prod(a.shape[1:]), pair.rows), dtype)
    # The 2% is for the rounding of these norms, and of the operands to TF32.
    return Masses(next(norms), next(norms), floor, 1.02 * taps * kappa(dtype))


def _bound(moments: Tensor, jacobian: Jacobian, masses: Masses | None) -> Tensor:
    """Return [B] from moments [B, 3, P]. Materialised gradients need no masses: norm and sum read the same numbers."""
    dtype, width = moments.dtype, jacobian.directions.shape[1]
    squares, sums, along = moments.unbind(1)
    squares = squares + underflow_floor(width, dtype)
    scale, radial, directions = jacobian.scale, jacobian.radial, jacobian.directions
    sq_length, drift = sum_of_squares(directions, directions.dtype), directions.mean(1)
    # Coefficients multiply before anything is squared, so that their own squares cannot underflow.
    flat, bent = scale * sums, radial * along
    sq_norms = scale * squares * scale - flat * flat / width
    sq_norms += bent * (2 * (scale * along - flat * drift) + bent * sq_length)
    stretch = radial * sq_length
    gain = torch.stack([scale, stretch, scale + stretch]).abs_().amax(0)
    allowance = squares * cancellation(dtype)
    if masses is not None:
        inputs = (masses.inputs.square() + masses.floor) * masses.weight
        allowance += (
            (masses.grads.square() + masses.floor).unflatten(1, (inputs.shape[1], -1)) * inputs[..., None]
        ).flatten(1)
    return sq_norms.addcmul_(gain * allowance, gain).sum(1)
