"""Products of integer matrices, and elimination on small matrices, unrolled into elementwise steps.

An engine cannot raise an error, so a singular matrix gives infinities or NaN where torch would.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import Undecomposable, decomposition, require, widened

_MAX_ORDER = 8
_MAX_TERMS = 1 << 28


@decomposition(aten.mm.default, aten.bmm.default)
def integer_product(a: Tensor, b: Tensor) -> Tensor:
    require(not a.is_floating_point(), "only products of integers are spelled out")
    require(a.numel() * b.shape[-1] <= _MAX_TERMS, f"a product of integers has over {_MAX_TERMS} terms")
    return (a[..., None] * b[..., None, :, :]).sum(-2, dtype=a.dtype)


@decomposition(aten.dot.default, aten.vdot.default, aten.mv.default)
def dot(a: Tensor, b: Tensor) -> Tensor:
    require(not a.is_complex(), "it is complex")
    return (widened(a) * widened(b) if a.is_floating_point() else a * b).sum(-1)


@decomposition(aten.addbmm.default)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition(aten.bilinear.default)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = (a @ weight.transpose(0, 1).flatten(1)).unflatten(-1, (weight.shape[0], weight.shape[2]))
    result = (halfway * b[..., None, :]).sum(-1)
    return result if bias is None else result + bias


def _order(matrix: Tensor) -> int:
    order = matrix.shape[-1]
    if not isinstance(order, int) or not 0 < order <= _MAX_ORDER or matrix.is_complex():
        raise Undecomposable(f"only real matrices of a fixed order up to {_MAX_ORDER} are unrolled")
    return order


def _eliminate(rows: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting on the first `order` columns. Also gives the pivots, negated by each swap."""
    place, pivots = torch.arange(order, device=rows.device)[:, None], []
    for step in range(order):
        best = torch.where(place >= step, rows[..., step : step + 1].abs(), -1).argmax(-2, keepdim=True)
        chosen = torch.where(place == best, rows, 0).sum(-2, keepdim=True)
        rows = torch.where(place == best, rows[..., step : step + 1, :], rows)
        pivot = chosen[..., step : step + 1]
        pivots.append(torch.where(best == step, pivot, -pivot)[..., 0])
        factors = torch.where(pivot == 0, 0, rows[..., step : step + 1] / pivot)
        rows = torch.where(place == step, chosen / pivot, rows - factors * chosen)
    return rows, torch.cat(pivots, -1)


@decomposition(aten.linalg_det.default, aten.det.default)
def det(matrix: Tensor) -> Tensor:
    return _eliminate(matrix, _order(matrix))[1].prod(-1)


@decomposition(aten.linalg_slogdet.default, aten.slogdet.default)
def slogdet(matrix: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _eliminate(matrix, _order(matrix))[1]
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@decomposition(aten.logdet.default)
def logdet(matrix: Tensor) -> Tensor:
    sign, size = slogdet(matrix)
    return torch.where(sign < 0, math.nan, size)


def _solved(matrix: Tensor, columns: Tensor) -> Tensor:
    order, batch = _order(matrix), torch.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2])
    joined = torch.cat([part.expand(*batch, -1, -1) for part in (matrix, columns)], -1)
    return _eliminate(joined, order)[0][..., order:]


@decomposition(aten.linalg_inv.default, aten.inverse.default)
def inverse(matrix: Tensor) -> Tensor:
    return _solved(matrix, torch.eye(_order(matrix), dtype=matrix.dtype, device=matrix.device))


@decomposition(aten.linalg_inv_ex.default)
def inverse_and_status(matrix: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """The status counts from 1 to the first zero pivot."""
    is_zero = _eliminate(matrix, _order(matrix))[1] == 0
    return inverse(matrix), torch.where(is_zero.any(-1), is_zero.int().argmax(-1) + 1, 0)


@decomposition(aten.linalg_solve.default)
def solve(matrix: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    if b.ndim == 1 or (b.ndim == matrix.ndim - 1 and b.shape == matrix.shape[:-1]):
        return _solved(matrix, b[..., None])[..., 0]
    return _solved(matrix, b) if left else _solved(matrix.mT, b.mT).mT


@decomposition(aten.linalg_solve_triangular.default)
def solve_triangular(
    matrix: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(matrix.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    order = _order(matrix)
    place = torch.arange(order, device=b.device)[:, None]
    for step in reversed(range(order)) if upper else range(order):
        column, row = matrix[..., step : step + 1], b[..., step : step + 1, :]
        row = row if unitriangular else row / column[..., step : step + 1, :]
        b = torch.where(place == step, row, torch.where(place < step if upper else place > step, b - column * row, b))
    return b


@decomposition(aten.linalg_cholesky.default, aten.cholesky.default)
def cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    order, columns = _order(matrix), []
    place, rest = torch.arange(order, device=matrix.device)[:, None], matrix.mT if upper else matrix
    for step in range(order):
        column = rest[..., step : step + 1]
        columns.append(torch.where(place >= step, column / column[..., step : step + 1, :].sqrt(), 0))
        rest = rest - columns[-1] * columns[-1].mT
    return torch.cat(columns, -1).mT if upper else torch.cat(columns, -1)


@decomposition(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@decomposition(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(torch.eye(_order(factor), dtype=factor.dtype, device=factor.device), factor, upper)
