"""JAX's primitives that move, combine or reduce elements, by name, as functions of cells."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ude.kernel import indexing
from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Unsupported

Rule = Callable[..., Cells | list[Cells]]
"""`(arrays, *operands, **the primitive's parameters) -> results`."""
_FEW = 256  # A longer reduction is over a grid, which is one vector.


def _broadcast(
    a: Arrays, x: Cells, *, shape: tuple, broadcast_dimensions: tuple, **_: Any
) -> Cells:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(a: Arrays, x: Cells, *, new_sizes: tuple, dimensions: tuple | None, **_: Any) -> Cells:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(a: Arrays, x: Cells, *, start_indices: Any, limit_indices: Any, strides: Any) -> Cells:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(a: Arrays, x: Cells, filler: Cells, *, padding_config: tuple) -> Cells:
    for axis, (low, high, between) in enumerate(padding_config):
        rows = np.moveaxis(x, axis, 0)
        length = low + high + len(rows) + max(len(rows) - 1, 0) * between
        places = low + np.arange(len(rows)) * (between + 1)
        inside = (places >= 0) & (places < length)
        padded = np.full((length, *rows.shape[1:]), filler)
        padded[places[inside]] = rows[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _iota(a: Arrays, *, shape: tuple, dimension: int, **_: Any) -> Cells:
    return a.constant(np.indices(shape)[dimension])


def _reduction(op: str, empty: float) -> Rule:
    def rule(a: Arrays, x: Cells, *, axes: tuple, **_: Any) -> Cells:
        grid = a.grid_axes(x) if len(axes) > 1 else []
        whole = set(axes) == set(grid)
        if len(axes) > 1 and (whole or math.prod(x.shape[axis] for axis in axes) > _FEW):
            x = np.moveaxis(x, grid if whole else axes, range(len(axes)))
            return a.reduce(op, x.reshape(-1, *x.shape[len(axes) :]), 0, empty)
        for axis in sorted(axes, reverse=True):
            x = a.reduce(op, x, axis, empty)
        return x

    return rule


def _best_index(beats: str) -> Rule:
    def rule(a: Arrays, x: Cells, *, axes: tuple, **_: Any) -> Cells:
        best, *rows = map(np.asarray, np.moveaxis(x, axes[0], 0))
        index = a.constant(np.zeros(best.shape))
        for i, row in enumerate(rows, 1):
            first_nan = a.op("and", a.op("ne", row, row), a.op("eq", best, best))
            better = a.op("or", a.op(beats, row, best), first_nan)
            best = a.op("select", better, row, best)
            index = a.op("select", better, a.constant(np.array(i)), index)
        return index

    return rule


def _running(op: str) -> Rule:
    def rule(a: Arrays, x: Cells, *, axis: int, reverse: bool) -> Cells:
        step = -1 if reverse else 1
        rows = np.moveaxis(x, axis, 0)[::step].copy()
        for i in range(1, len(rows)):
            rows[i] = a.op(op, np.asarray(rows[i - 1]), np.asarray(rows[i]))
        return np.moveaxis(rows[::step], 0, axis)

    return rule


def _dot_general(a: Arrays, x: Cells, y: Cells, *, dimension_numbers: tuple, **_: Any) -> Cells:
    def blocks(array: Cells, summed: tuple, batch: tuple) -> tuple[Cells, list[int]]:
        free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(array.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        moved = array.transpose([*batch, *free, *summed])
        return moved.reshape(sizes), [array.shape[axis] for axis in free]

    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    (left, rows), (right, columns) = blocks(x, x_summed, x_batch), blocks(y, y_summed, y_batch)
    products = [a.matmul(u, v.T) for u, v in zip(left, right, strict=True)]
    return np.array(products, np.int64).reshape([*(x.shape[i] for i in x_batch), *rows, *columns])


def _unchanged(a: Arrays, x: Cells, **_: Any) -> Cells:
    return x


def convolve(
    a: Arrays,
    x: Cells,
    filters: Cells,
    *,
    window_strides: tuple,
    padding: tuple,
    lhs_dilation: tuple,
    rhs_dilation: tuple,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Cells:
    x_axes, filter_axes, result_axes = dimension_numbers
    x, filters = x.transpose(x_axes), filters.transpose(filter_axes)
    rank, zero = x.ndim - 2, a.constant(np.zeros(()))
    for axis, ((low, high), gap) in enumerate(zip(padding, lhs_dilation, strict=True), 2):
        sources = np.arange(-low, (x.shape[axis] - 1) * gap + 1 + high)
        real = (sources % gap == 0) & (sources >= 0) & (sources // gap < x.shape[axis])
        taken = np.moveaxis(x, axis, -1)[..., np.where(real, sources // gap, 0)]
        x = np.moveaxis(np.where(real, taken, zero), -1, axis)

    spans = [(n - 1) * gap + 1 for n, gap in zip(filters.shape[2:], rhs_dilation, strict=True)]
    windows = sliding_window_view(x, spans, tuple(range(2, 2 + rank)))  # pyright: ignore
    windows = windows[:, :, *(slice(None, None, n) for n in (*window_strides, *rhs_dilation))]
    groups = feature_group_count * batch_group_count
    if windows.size * len(filters) > a.most_products * groups:
        raise Unsupported("a convolution is too large to unroll")

    results = []
    parts = np.split(windows, groups, axis=int(batch_group_count == 1))
    for part, own in zip(parts, np.split(filters, groups), strict=True):
        rows = np.moveaxis(part, 1, 1 + rank)  # batch, position, channel, place in the window
        product = a.matmul(own.reshape(len(own), -1), rows.reshape(-1, own[0].size).T)
        results.append(np.reshape(product, (len(own), *rows.shape[: 1 + rank])).swapaxes(0, 1))
    return np.concatenate(results, axis=1).transpose(np.argsort(result_axes))


ARRAY_RULES: dict[str, Rule] = {
    "add_any": lambda a, x, y: a.add(x, y),
    "argmax": _best_index("gt"),
    "argmin": _best_index("lt"),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda a, *xs, dimension: np.concatenate(xs, dimension),
    "conv_general_dilated": convolve,
    "copy": _unchanged,
    "cummax": _running("max"),
    "cummin": _running("min"),
    "cumprod": _running("mul"),
    "cumsum": _running("add"),
    "dot_general": _dot_general,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "iota": _iota,
    "name": _unchanged,
    "pad": _pad,
    "pvary": _unchanged,
    "real": _unchanged,
    "reduce_and": _reduction("and", 1),
    "reduce_max": _reduction("max", -math.inf),
    "reduce_min": _reduction("min", math.inf),
    "reduce_or": _reduction("or", 0),
    "reduce_prod": _reduction("mul", 1),
    "reduce_sum": _reduction("add", 0),
    "reshape": _reshape,
    "rev": lambda a, x, *, dimensions: np.flip(x, dimensions),
    "scatter": functools.partial(indexing.scatter, None),
    "scatter-add": functools.partial(indexing.scatter, "add"),
    "scatter-max": functools.partial(indexing.scatter, "max"),
    "scatter-min": functools.partial(indexing.scatter, "min"),
    "scatter-mul": functools.partial(indexing.scatter, "mul"),
    "scatter-sub": functools.partial(indexing.scatter, "sub"),
    "slice": _slice,
    "split": lambda a, x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, x, *, dimensions: np.squeeze(x, tuple(dimensions)),
    "stack": lambda a, *xs, axis: np.stack(xs, axis),
    "stop_gradient": _unchanged,
    "tile": lambda a, x, *, reps: np.tile(x, reps),
    "transpose": lambda a, x, *, permutation: x.transpose(permutation),
    "unstack": lambda a, x, *, axis: list(np.moveaxis(x, axis, 0)),
}
