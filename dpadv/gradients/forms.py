"""The forms that one parameter's per-example gradients take.

Each has `sq_norms()`, an upper bound that rounding cannot undercut; `add_weighted(factors, out)`;
and `dense()`. `combine` adds up the uses of one parameter, so cross terms count in the norm.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import dpadv_kernels as kernels
from dpadv.gradients.costs import Route, cheapest_route


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class Dense:
    grads: Tensor  # [B, *shape]

    def sq_norms(self) -> Tensor:
        return kernels.dense_sq_norms([self.grads])[0]

    def add_weighted(self, factors: Tensor, out: Tensor) -> None:
        kernels.dense_weighted_sum([self.grads], factors, [out])

    def dense(self) -> Tensor:
        return self.grads


@dataclass(frozen=True)
class Outer:
    """Sums of outer products, GᵀA: a linear layer's gradient or, with a window, a convolution's."""

    a: Tensor  # [B, T, D], or [B, V, C_in, *size]
    g: Tensor  # [B, T, P], or [B, V, C_out, *size]
    window: kernels.Window | None = None
    tf32: bool = False  # whether the kernels round fp32 operands to TF32, alike for the norm and the sum

    def cheapest_route(self, gram_allowed: bool = True) -> Route:
        return cheapest_route(self.a, self.g, self.window, self.tf32, gram_allowed)

    def sq_norms(self) -> Tensor:
        norms = kernels.gram_sq_norms if self.cheapest_route() == "gram" else kernels.direct_sq_norms
        return norms(self.a, self.g, self.window, tf32=self.tf32)

    def add_weighted(self, factors: Tensor, out: Tensor) -> None:
        kernels.outer_weighted_sum(self.a, self.g, factors, out, self.window, tf32=self.tf32)

    def dense(self) -> Tensor:
        return kernels.outer_products(self.a, self.g, self.window, tf32=self.tf32)


@dataclass(frozen=True)
class Rows:
    """An embedding's gradient: row `ids[b, t]` of the table gets `g[b, t]`."""

    ids: Tensor  # [B, T]
    g: Tensor  # [B, T, D]
    num_rows: int

    def merged(self) -> Rows:
        """The same gradient with each id's rows added up in one slot and zeros in the rest."""
        ids = self.ids.sort(1).values
        slots = torch.searchsorted(ids, self.ids.contiguous())
        slots = slots + torch.arange(len(ids), device=ids.device)[:, None] * ids.shape[1]
        g = widened(self.g).flatten(0, 1)
        return Rows(ids, _add_rows(g.new_zeros(g.shape), slots.flatten(), g).view(self.g.shape), self.num_rows)

    def sq_norms(self) -> Tensor:
        """Only right once merged."""
        return kernels.dense_sq_norms([self.g])[0]

    def add_weighted(self, factors: Tensor, out: Tensor) -> None:
        factors = factors[:, None, None]
        scaled = (self.g * factors).masked_fill_(factors == 0, 0)
        _add_rows(out, self.ids.flatten(), scaled.flatten(0, 1).to(out.dtype))

    def dense(self) -> Tensor:
        g = widened(self.g)
        return g.new_zeros(len(g), self.num_rows, g.shape[2]).scatter_add_(1, self.ids[..., None].expand_as(g), g)


def _add_rows(out: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    # On CUDA index_add_ uses atomics, whose order varies from run to run; index_put_ sorts first.
    return out.index_put_((index,), rows, accumulate=True) if out.is_cuda else out.index_add_(0, index, rows)


@dataclass(frozen=True)
class Tied:
    """A table that is both an embedding and an output layer."""

    rows: Rows
    outer: Outer

    def sq_norms(self) -> Tensor:
        rows, a, g = self.rows, self.outer.a, self.outer.g
        # The outer part's own rows at the embedded ids. Float64 is out of reach of TF32 and autocast.
        picked = g.gather(2, rows.ids[:, None, :].expand(-1, g.shape[1], -1)).double()  # [B, S, T]
        cross = (picked.mT @ a.double() * rows.g).sum((1, 2))
        alone = rows.sq_norms()
        # The parts can cancel, which turns the rounding of each into a large share of what is left.
        allowance = kernels.rounding_allowance(a, g) + 64 * torch.finfo(alone.dtype).eps * alone
        return (alone.double() + self.outer.sq_norms() + 2 * cross + allowance).to(alone.dtype)

    def add_weighted(self, factors: Tensor, out: Tensor) -> None:
        self.rows.add_weighted(factors, out)
        self.outer.add_weighted(factors, out)

    def dense(self) -> Tensor:
        return self.rows.dense() + self.outer.dense()


@dataclass(frozen=True)
class Blocks:
    """Gradients of disjoint row ranges of one matrix, as in attention's packed projections."""

    parts: tuple[tuple[range, Form], ...]
    num_rows: int

    def sq_norms(self) -> Tensor:
        return torch.stack([form.sq_norms() for _, form in self.parts]).sum(0)

    def add_weighted(self, factors: Tensor, out: Tensor) -> None:
        for rows, form in self.parts:
            form.add_weighted(factors, out[rows.start : rows.stop])

    def dense(self) -> Tensor:
        pad = torch.nn.functional.pad
        padded = [pad(form.dense(), (0, 0, rows.start, self.num_rows - rows.stop)) for rows, form in self.parts]
        return functools.reduce(torch.add, padded)


@dataclass(frozen=True)
class Standardised:
    """A parameter's gradient, kept as that of its standardised filters and pulled back once, after the sum."""

    inner: Dense | Outer
    jacobian: kernels.Jacobian

    @classmethod
    def of(cls, uses: list[Form], jacobian: kernels.Jacobian) -> Standardised:
        inner = combine(uses, gram_allowed=False)  # Gram matrices cannot give a filter's moments
        return cls(inner if isinstance(inner, Dense | Outer) else Dense(inner.dense()), jacobian)

    def sq_norms(self) -> Tensor:
        if isinstance(inner := self.inner, Dense):
            return kernels.standardised_dense_sq_norms(inner.grads, self.jacobian)
        return kernels.standardised_sq_norms(inner.a, inner.g, self.jacobian, inner.window, tf32=inner.tf32)

    def add_weighted(self, factors: Tensor, out: Tensor) -> None:
        self.inner.add_weighted(factors, total := self.blank_sum(out))
        self.pull_back(total, out)

    @staticmethod
    def blank_sum(out: Tensor) -> Tensor:
        """Room for the inner form's weighted sum, laid out as its products are."""
        return out.new_zeros(out.movedim(1, -1).shape).movedim(-1, 1)

    def pull_back(self, total: Tensor, out: Tensor) -> None:
        kernels.add_pulled_back(total[None], self.jacobian, out[None], finite=True)

    def dense(self) -> Tensor:
        grads = self.inner.dense()
        pulled = torch.zeros_like(grads, dtype=torch.promote_types(grads.dtype, self.jacobian.scale.dtype))
        kernels.add_pulled_back(grads, self.jacobian, pulled)
        return pulled


Form = Dense | Outer | Rows | Tied | Blocks | Standardised


def settled(form: Form, gram_allowed: bool = True) -> Form:
    """The form, materialised if that is its cheapest route."""
    return Dense(form.dense()) if isinstance(form, Outer) and form.cheapest_route(gram_allowed) == "dense" else form


def combine(uses: list[Form], gram_allowed: bool = True) -> Form:
    """One form for the sum of all the uses of a parameter."""
    outers = [use for use in uses if isinstance(use, Outer)]
    rows = [use for use in uses if isinstance(use, Rows)]
    blocks = [use for use in uses if isinstance(use, Blocks)]
    if len(blocks) == len(uses) and (joined := _join_blocks(blocks)):
        return joined
    if len(outers) + len(rows) == len(uses) and len({(o.window, o.a.shape[2:]) for o in outers}) <= 1:
        if not rows:
            return settled(_join_outers(outers), gram_allowed)
        table = Rows(_join([r.ids for r in rows]), _join([r.g for r in rows]), rows[0].num_rows).merged()
        # The cross term reads the operands as they are, so the other terms must not round them.
        return Tied(table, replace(_join_outers(outers), tf32=False)) if outers else table
    if len(uses) == 1:
        return uses[0]
    alike = [use for use in uses if isinstance(use, Standardised)]
    if len(alike) == len(uses) and all(use.jacobian is alike[0].jacobian for use in alike):
        return Standardised.of([use.inner for use in alike], alike[0].jacobian)
    return Dense(functools.reduce(torch.add, (widened(use.dense()) for use in uses)))


def _join(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors, 1) if len(tensors) > 1 else tensors[0]


def _join_outers(uses: list[Outer]) -> Outer:
    a, g = _join([use.a for use in uses]), _join([use.g for use in uses])
    return Outer(a, g, uses[0].window, all(use.tf32 for use in uses))


def _join_blocks(uses: list[Blocks]) -> Blocks | None:
    by_range = defaultdict(list)
    for use in uses:
        for rows, form in use.parts:
            by_range[rows].append(form)
    ranges = sorted(by_range, key=lambda rows: rows.start)
    if any(left.stop > right.start for left, right in itertools.pairwise(ranges)):
        return None
    return Blocks(tuple((rows, combine(by_range[rows])) for rows in ranges), uses[0].num_rows)


def spread(pieces: list[tuple[Tensor, Form]], size: int) -> list[Form]:
    """Uses that each cover some rows of a batch, as uses of the whole batch that are zero elsewhere."""
    alike: dict[object, list[tuple[Tensor, Form]]] = defaultdict(list)
    seen: dict[object, int] = defaultdict(int)
    for rows, piece in pieces:
        form: Form = piece if isinstance(piece, Dense | Outer | Rows) else Dense(piece.dense())
        kind = tuple((v.shape[1:], v.dtype) if isinstance(v, Tensor) else v for v in vars(form).values())
        # The nth use of this kind by each group shares one tensor, because the groups are disjoint.
        seen[id(rows), kind] += 1
        alike[kind, seen[id(rows), kind]].append((rows, form))
    whole = []
    for group in alike.values():
        first = group[0][1]
        full = {name: v.new_zeros(size, *v.shape[1:]) for name, v in vars(first).items() if isinstance(v, Tensor)}
        for (rows, form), name in itertools.product(group, full):
            full[name][rows] = getattr(form, name)
        whole.append(replace(first, **full))  # type: ignore[arg-type]
    return whole
