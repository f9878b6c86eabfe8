"""The kernels of `standardised.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpadv_kernels.allowance import underflow_floor
from dpadv_kernels.backend import OPTIONS, block_size, cdiv
from dpadv_kernels.pairs import Pair
from dpadv_kernels.standardised import Jacobian, Masses, cancellation
from dpadv_kernels.tiles_triton import (
    Operand,
    count_tiles,
    is_aligned,
    layer_key,
    load_tile,
    locate_tile,
    multiply,
    operands,
    precision_of,
    product_configs,
    rows_per_step,
)
from dpadv_kernels.tuning_triton import Plan, best_config

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def centred_filters(rows: Tensor, gain: float, offset: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the directions, their squared lengths, and the scale and radial parts for gain / √(q + offset)."""
    filters, width = rows.shape
    directions = rows.new_empty(rows.shape, dtype=torch.float32)
    sq_lengths, scale, radial = (directions.new_empty(filters) for _ in range(3))
    with torch.cuda.device_of(rows):
        _centre_kernel[(filters,)](
            directions=directions,
            sq_lengths=sq_lengths,
            scale=scale,
            radial=radial,
            gain=float(gain),
            softening=float(offset),
            rows=rows.contiguous(),
            width=width,
            BLOCK=block_size(width, 128, 1024),
            **OPTIONS,
        )
    return directions, sq_lengths, scale, radial


@triton.jit
def _centre_kernel(
    directions: tl.tensor,
    sq_lengths: tl.tensor,
    scale: tl.tensor,
    radial: tl.tensor,
    gain: tl.tensor,
    softening: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * width
    mean = _centred_sum(rows + offset, width, 0.0, 0.0, False, BLOCK) / width
    residue = _centred_sum(rows + offset, width, mean, 0.0, False, BLOCK) / width
    sq_length = _centred_sum(rows + offset, width, mean, residue, True, BLOCK)
    tl.store(sq_lengths + tl.program_id(0), sq_length)
    alpha = gain * tl.rsqrt(sq_length + softening)
    tl.store(scale + tl.program_id(0), alpha)
    tl.store(radial + tl.program_id(0), -alpha * (sq_length / (sq_length + softening)))
    inverse = tl.rsqrt(sq_length)
    inverse = tl.where(inverse <= _LARGEST, inverse, 0.0)
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        centred = tl.load(rows + offset + i, i < width, 0.0).to(tl.float32) - mean - residue
        tl.store(directions + offset + i, centred * inverse, i < width)


@triton.jit
def _centred_sum(
    row: tl.tensor, width: tl.tensor, mean: tl.tensor, residue: tl.tensor, SQUARED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        centred = tl.where(i < width, tl.load(row + i, i < width, 0.0).to(tl.float32) - mean - residue, 0.0)
        total += centred * centred if SQUARED else centred
    return tl.sum(total)


def add_pulled_back(rows: Tensor, jacobian: Jacobian, out: Tensor, finite: bool) -> None:
    """For rows [B, P, D], and an `out` of as many entries in that order."""
    batch, filters, width = rows.shape
    in_place = out.is_contiguous() and out.dtype == torch.float32
    target = out if in_place else out.new_zeros(out.shape, dtype=torch.float32)
    with torch.cuda.device_of(out):
        _pull_back_kernel[(batch * filters,)](
            out=target,
            rows=rows.contiguous(),
            directions=jacobian.directions,
            scale=jacobian.scale,
            radial=jacobian.radial,
            filters=filters,
            width=width,
            FINITE=finite,
            BLOCK=block_size(width, 128, 1024),
            **OPTIONS,
        )
    if in_place:
        torch.autograd.graph.increment_version(out)
    else:
        out += target


@triton.jit
def _pull_back_kernel(
    out: tl.tensor,
    rows: tl.tensor,
    directions: tl.tensor,
    scale: tl.tensor,
    radial: tl.tensor,
    filters: tl.tensor,
    width: tl.tensor,
    FINITE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset, p = tl.program_id(0).to(tl.int64) * width, tl.program_id(0) % filters
    directions += p.to(tl.int64) * width
    sums, along = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(rows + offset + i, i < width, 0.0).to(tl.float32)
        sums += values
        along += values * tl.load(directions + i, i < width, 0.0)
    mean, bent = tl.sum(sums) / width, tl.sum(along) * tl.load(radial + p)
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(rows + offset + i, i < width, 0.0).to(tl.float32)
        pulled = (values - mean) * tl.load(scale + p) + bent * tl.load(directions + i, i < width, 0.0)
        if FINITE:
            pulled = tl.where(pulled == pulled, pulled, 0.0)
        tl.store(out + offset + i, tl.load(out + offset + i, i < width, 0.0) + pulled, i < width)


def dense_moments(rows: Tensor, directions: Tensor) -> Tensor:
    """Return [B, 1, 3, P] for rows [B, P, D]."""
    batch, filters, width = rows.shape
    out = rows.new_empty((batch, 1, 3, filters), dtype=torch.float32)
    block_d = block_size(width, 16, 256 if width <= 8192 else 2048)  # no thread may add a long run in sequence
    block_p = 2048 // block_d
    with torch.cuda.device_of(out):
        _dense_moments_kernel[(batch * cdiv(filters, block_p),)](
            out=out,
            rows=rows.contiguous(),
            directions=directions,
            filters=filters,
            width=width,
            BLOCK_P=block_p,
            BLOCK_D=block_d,
            **OPTIONS,
        )
    return out


@triton.jit
def _dense_moments_kernel(
    out: tl.tensor,
    rows: tl.tensor,
    directions: tl.tensor,
    filters: tl.tensor,
    width: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    blocks = tl.cdiv(filters, BLOCK_P)
    example = (tl.program_id(0) // blocks).to(tl.int64)
    p = tl.program_id(0) % blocks * BLOCK_P + tl.arange(0, BLOCK_P)
    rows += example * filters * width
    squares = tl.zeros((BLOCK_P, BLOCK_D), tl.float32)
    sums, along = tl.zeros_like(squares), tl.zeros_like(squares)
    for start in range(0, width, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)[None, :]
        at, inside = p.to(tl.int64)[:, None] * width + d, (p < filters)[:, None] & (d < width)
        values = tl.load(rows + at, inside, 0.0).to(tl.float32)
        squares += values * values
        sums += values
        along += values * tl.load(directions + at, inside, 0.0)
    out += example * 3 * filters + p
    tl.store(out, tl.sum(squares, 1), p < filters)
    tl.store(out + filters, tl.sum(sums, 1), p < filters)
    tl.store(out + 2 * filters, tl.sum(along, 1), p < filters)


def pair_moments(pair: Pair, directions: Tensor, tf32: bool) -> Tensor:
    """Return [B, parts, 3, groups × P], with a part for each tile across a filter."""
    filters = pair.groups * pair.outputs

    def plan(constants: dict[str, Any]) -> Plan:
        parts = cdiv(pair.inputs, constants["BLOCK_D"])
        return Plan(pair.batch * count_tiles(pair, constants), pair.batch * parts * 3 * filters)

    a, g = operands(pair, tf32)
    precision, aligned = precision_of(pair, tf32), is_aligned(pair)
    large = precision == "half" and aligned
    block_t = rows_per_step(pair.rows, large)
    arguments = {"a": a, "g": g, "directions": directions, "groups": pair.groups, "rows": pair.rows}
    arguments |= {"PRECISION": precision, "BLOCK_T": block_t}
    configs, key = product_configs(pair.inputs, pair.outputs, large), layer_key(pair, precision, aligned)
    flops = 2 * pair.batch * pair.rows * filters * pair.inputs
    with torch.cuda.device_of(pair.a):
        config = best_config(_pair_moments_kernel, configs, plan, arguments, device=pair.a.device, key=key, flops=flops)
        programs, out_size = plan(config.kwargs)
        out = pair.a.new_empty(out_size, dtype=torch.float32)
        _pair_moments_kernel[(programs,)](out=out, **arguments, **config.all_kwargs(), **OPTIONS)
    return out.view(pair.batch, -1, 3, filters)


@triton.jit
def _pair_moments_kernel(
    out: tl.tensor,
    a: Operand,
    g: Operand,
    directions: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Compute one tile of one example's gradient, as the weighted sum will, and store each filter's moments."""
    _, example, group, d, p = locate_tile(a, g, groups, BLOCK_D, BLOCK_P)
    tile = tl.zeros((BLOCK_D, BLOCK_P), tl.float32)
    for start in range(0, rows, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        inputs = load_tile(a, example, group, t, d, t < rows)
        tile = multiply(tl.trans(inputs), load_tile(g, example, group, t, p, t < rows), tile, PRECISION)
    across = (a.width + BLOCK_D - 1) // BLOCK_D
    filters, own = groups * g.width, group * g.width + p
    out += (example.to(tl.int64) * across + tl.program_id(0) % across) * 3 * filters + own
    tl.store(out, tl.sum(tile * tile, 0), p < g.width)
    tl.store(out + filters, tl.sum(tile, 0), p < g.width)
    inside = (d < a.width)[:, None] & (p < g.width)[None, :]
    direction = tl.load(directions + own.to(tl.int64)[None, :] * a.width + d[:, None], inside, 0.0)
    tl.store(out + 2 * filters, tl.sum(tile * direction, 0), p < g.width)


def bound(moments: Tensor, jacobian: Jacobian, masses: Masses | None, slack: float) -> Tensor:
    """`standardised._bound`, for moments in parts."""
    batch, parts, _, filters = moments.shape
    width = jacobian.directions.shape[1]
    out = moments.new_empty(batch)
    with torch.cuda.device_of(out):
        _bound_kernel[(batch,)](
            out=out,
            moments=moments,
            own_moments=dense_moments(jacobian.directions[None], jacobian.directions),
            scale=jacobian.scale,
            radial=jacobian.radial,
            masses=masses,
            groups=masses.inputs.shape[1] if masses else 1,
            parts=parts,
            filters=filters,
            width=float(width),
            floor=underflow_floor(width, torch.float32),
            cancellation=cancellation(torch.float32),
            slack=slack,
            BLOCK=block_size(filters, 32, 256),
            **OPTIONS,
        )
    return out


@triton.jit(do_not_specialize=["parts"])
def _bound_kernel(
    out: tl.tensor,
    moments: tl.tensor,
    own_moments: tl.tensor,
    scale: tl.tensor,
    radial: tl.tensor,
    masses: Masses,
    groups: tl.tensor,
    parts: tl.tensor,
    filters: tl.tensor,
    width: tl.tensor,
    floor: tl.tensor,
    cancellation: tl.tensor,
    slack: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """In float64, so that adding many parts in sequence loses nothing."""
    example = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, filters, BLOCK):
        p = start + tl.arange(0, BLOCK)
        inside = p < filters
        squares, sums, along = tl.zeros_like(total) + floor, tl.zeros_like(total), tl.zeros_like(total)
        for part in range(parts):
            at = moments + (example * parts + part) * 3 * filters + p
            squares += _wide(at, inside)
            sums += _wide(at + filters, inside)
            along += _wide(at + 2 * filters, inside)
        alpha, rho = _wide(scale + p, inside), _wide(radial + p, inside)
        sq_length, drift = _wide(own_moments + p, inside), _wide(own_moments + filters + p, inside) / width
        flat, bent, stretch = alpha * sums, rho * along, rho * sq_length
        total += alpha * alpha * squares - flat * flat / width
        total += bent * (2 * (alpha * along - flat * drift) + bent * sq_length)
        gain = tl.maximum(tl.maximum(tl.abs(alpha), tl.abs(stretch)), tl.abs(alpha + stretch))
        allowance = cancellation * squares
        if masses is not None:
            inputs = _wide(masses.inputs + example * groups + p // (filters // groups), inside)
            grads = _wide(masses.grads + example * filters + p, inside)
            allowance += (inputs * inputs + masses.floor) * (grads * grads + masses.floor) * masses.weight
        total += gain * gain * allowance
    tl.store(out + example, (slack * tl.sum(total)).to(tl.float32))


@triton.jit
def _wide(addresses: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(addresses, inside, 0.0).to(tl.float64)
