"""JAX's primitives for small matrices, written with the operations that a kernel has.

Each function takes a primitive's operands and parameters. Its loops are unrolled, and known zeros
fold away. Derivatives come from JAX's own rules, which end in these primitives again.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.kernel.graph import Unsupported
from ude.switching.dataflow import REWRITES

LARGEST = 32  # rows or columns


def _of_matrices(function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Maps a function of matrices over the leading axes."""

    def mapped(*operands: Array, **params: Any) -> list[Array]:
        if max(operands[0].shape[-2:]) > LARGEST:
            raise Unsupported(f"a kernel factors matrices of up to {LARGEST} rows")
        lead = operands[0].shape[:-2]
        each = [function(*(x[i] for x in operands), **params) for i in np.ndindex(lead)]
        return [jnp.stack(x).reshape((*lead, *x[0].shape)) for x in zip(*each, strict=True)]

    return mapped


def _exchanged(rows: Array, k: int, other: Array) -> Array:
    """Row `k` changes places with one at or below it."""
    chosen = (np.arange(k + 1, len(rows)) == other)[:, None]
    new = functools.reduce(
        lambda row, i: jnp.where(chosen[i], rows[k + 1 + i], row), range(len(chosen)), rows[k]
    )
    return jnp.vstack([rows[:k], new, jnp.where(chosen, rows[k], rows[k + 1 :])])


def _lu(a: Array) -> list[Array]:
    """With partial pivoting. The rows' numbers travel in a last column."""
    (n, m), pivots = a.shape, []
    rows = jnp.column_stack([a, np.arange(n, dtype=a.dtype)])
    for k in range(min(n, m)):
        pivots.append(k + jnp.argmax(jnp.abs(rows[k:, k])))
        rows = _exchanged(rows, k, pivots[-1])
        factors = rows[k + 1 :, k : k + 1] * (1 / jnp.where(rows[k, k] == 0, 1, rows[k, k]))
        rest = rows[k + 1 :, k + 1 : m] - factors * rows[k, k + 1 : m]
        below = jnp.hstack([rows[k + 1 :, :k], factors, rest, rows[k + 1 :, m:]])
        rows = jnp.vstack([rows[: k + 1], below])
    return [rows[:, :m], jnp.stack(pivots).astype(np.int32), rows[:, m].astype(np.int32)]


def _permutation(pivots: Array, *, permutation_size: int) -> list[Array]:
    def one(pivots: Array) -> Array:
        rows = jnp.arange(permutation_size, dtype=np.int32)[:, None]
        for k in range(len(pivots)):
            rows = _exchanged(rows, k, pivots[k])
        return rows[:, 0]

    lead = pivots.shape[:-1]
    return [jnp.stack([one(pivots[i]) for i in np.ndindex(lead)]).reshape((*lead, -1))]


def _cholesky(a: Array) -> list[Array]:
    columns = []
    for k in range(len(a)):
        column = a[:, 0] * (1 / jnp.sqrt(a[0, 0]))
        columns.append(jnp.pad(column, (k, 0)))
        a = a[1:, 1:] - column[1:, None] * column[1:]
    return [jnp.stack(columns, axis=1)]


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> list[Array]:
    if transpose_a == left_side:
        a, lower = a.T, not lower
    way = 1 if lower else -1
    a, rest, rows = a[::way, ::way], (b if left_side else b.T)[::way], []
    for k in range(len(a)):
        rows.append(rest[0] if unit_diagonal else rest[0] * (1 / a[k, k]))
        rest = rest[1:] - a[k + 1 :, k : k + 1] * rows[-1]
    x = jnp.stack(rows[::way])
    return [x if left_side else x.T]


def _rotations(size: int, dtype: Any) -> list[tuple[int, int]]:
    """The pairs of Jacobi's method, in enough sweeps for it to converge."""
    sweeps = 1 if size == 2 else 3 + size.bit_length() + (dtype == np.float64)
    return list(itertools.combinations(range(size), 2)) * sweeps


def _rotation(first: Array, second: Array, between: Array) -> tuple[Array, Array]:
    """The cosine and sine that make a symmetric 2 x 2 matrix diagonal."""
    half = (second - first) / 2
    scale = jnp.where(between == 0, 1, jnp.abs(half) + jnp.abs(between))
    half, between = half / scale, between / scale
    root = jnp.abs(half) + jnp.sqrt(half**2 + between**2)
    tangent = jnp.where(between == 0, 0, jnp.where(half < 0, -between, between) / root)
    cosine = 1 / jnp.sqrt(1 + tangent**2)
    return cosine, cosine * tangent


def _rotated(rows: Array, i: int, j: int, cosine: Array, sine: Array) -> Array:
    one, other = cosine * rows[i] - sine * rows[j], sine * rows[i] + cosine * rows[j]
    return jnp.vstack([rows[:i], one, rows[i + 1 : j], other, rows[j + 1 :]])


def _eigh(a: Array, *, lower: bool, subset_by_index: Any, **_: Any) -> list[Array]:
    if subset_by_index not in (None, (0, len(a))):
        raise Unsupported("a kernel finds all of a matrix's eigenvalues, not some")
    a, vectors = (
        jnp.where(np.tri(len(a), dtype=bool) == lower, a, a.T),
        jnp.eye(len(a), dtype=a.dtype),
    )
    for i, j in _rotations(len(a), a.dtype):
        turn = (i, j, *_rotation(a[i, i], a[j, j], a[i, j]))
        a, vectors = _rotated(_rotated(a, *turn).T, *turn), _rotated(vectors, *turn)
    values = jnp.stack([a[i, i] for i in range(len(a))])
    order = jnp.argsort(values)
    return [vectors[order].T, values[order]]


def _svd(a: Array, *, full_matrices: bool, compute_uv: bool, **_: Any) -> list[Array]:
    """Hestenes' one-sided method. A left vector whose value is exactly zero is zero too."""
    if compute_uv and full_matrices and a.shape[0] != a.shape[1]:
        raise Unsupported("a kernel has the thin singular vectors only; pass full_matrices=False")
    tall, (size, length) = a.shape[0] >= a.shape[1], sorted(a.shape)
    rows = jnp.hstack([a.T if tall else a, np.eye(size, dtype=a.dtype)])
    for i, j in _rotations(size, a.dtype) * (1 + (size == 2)):
        u, v = rows[i, :length], rows[j, :length]
        rows = _rotated(rows, i, j, *_rotation(u @ u, v @ v, u @ v))
    values = jnp.sqrt(jnp.sum(rows[:, :length] ** 2, axis=1))
    order = jnp.argsort(-values)
    values, rows = values[order], rows[order]
    long, short = rows[:, :length] / jnp.where(values > 0, values, 1)[:, None], rows[:, length:]
    return [values, *((long.T, short) if tall else (short.T, long))][: 3 if compute_uv else 1]


EXPANSIONS: dict[str, Callable[..., list[Array]]] = {
    "cholesky": _of_matrices(_cholesky),
    "eigh": _of_matrices(_eigh),
    "lu": _of_matrices(_lu),
    "lu_pivots_to_permutation": _permutation,
    "svd": _of_matrices(_svd),
    "triangular_solve": _of_matrices(_triangular_solve),
    **{name: REWRITES[name] for name in ("sort", "top_k")},
}
