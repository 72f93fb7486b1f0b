"""Indexing: resolved at compile time where the indices are known, else by a chain of selects."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Unsupported
from ude.kernel.scalar_rules import select_n

_LONGEST_CHOICE = 64


def _starts(a: Arrays, start: Cells, last: int) -> list[int]:
    """The places at which a window may start, once its index is clamped."""
    known = a.values(start)
    if known is not None:
        return [int(np.clip(known, 0, last))]
    if last >= _LONGEST_CHOICE:
        raise Unsupported(f"a computed index runs over more than {_LONGEST_CHOICE} entries")
    return list(range(last + 1))


def _choose(a: Arrays, index: Cells, cases: list[Cells]) -> Cells:
    if len(cases) == 1:
        return cases[0]
    index = a.op("max", index, a.constant(np.zeros(())))
    return a.map(functools.partial(select_n, a.graph), index, *cases)


def dynamic_slice(a: Arrays, x: Cells, *starts: Cells, slice_sizes: tuple) -> Cells:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        places = _starts(a, start, x.shape[axis] - size)
        x = _choose(a, start, [np.take(x, range(p, p + size), axis) for p in places])
    return x


def dynamic_update_slice(a: Arrays, x: Cells, update: Cells, *starts: Cells) -> Cells:
    def place(window: tuple[slice, ...]) -> Cells:
        axis = len(window)
        if axis == x.ndim:
            result = x.copy()
            result[window] = update
            return result
        size = update.shape[axis]
        places = _starts(a, starts[axis], x.shape[axis] - size)
        return _choose(a, starts[axis], [place((*window, slice(p, p + size))) for p in places])

    return place(())


def _windows(
    a: Arrays,
    shape: tuple[int, ...],
    indices: Cells,
    sizes: list[int],
    indexed: tuple,
    batching: tuple[tuple, tuple],
    mode: Any,
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...] | None]]:
    """For each index vector, its position and its window, or None where that is dropped."""
    known = a.values(indices)
    if known is None:
        raise Unsupported("an array of indices is only known at run time")
    for position in np.ndindex(indices.shape[:-1]):
        starts = np.zeros(len(shape), int)
        starts[list(indexed)] = known[position]
        starts[list(batching[0])] = [position[axis] for axis in batching[1]]
        clamped = np.clip(starts, 0, np.subtract(shape, sizes))
        dropped = mode.name == "FILL_OR_DROP" and np.any(clamped != starts)
        yield position, None if dropped else tuple(map(slice, clamped, clamped + sizes))


def gather(
    a: Arrays,
    x: Cells,
    indices: Cells,
    *,
    dimension_numbers: Any,
    slice_sizes: tuple,
    **params: Any,
) -> Cells:
    dims = dimension_numbers
    hidden = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    kept = [size for axis, size in enumerate(slice_sizes) if axis not in hidden]
    fill = np.nan if params["fill_value"] is None else params["fill_value"]
    result = np.full((*indices.shape[:-1], *kept), a.constant(np.array(fill)))
    batching = (dims.operand_batching_dims, dims.start_indices_batching_dims)
    for position, window in _windows(
        a, x.shape, indices, list(slice_sizes), dims.start_index_map, batching, params["mode"]
    ):
        if window is not None:
            result[position] = x[window].reshape(kept)
    return np.moveaxis(result, range(indices.ndim - 1, result.ndim), dims.offset_dims)


def scatter(
    op: str | None, a: Arrays, x: Cells, indices: Cells, updates: Cells, **params: Any
) -> Cells:
    if op is None and params["update_jaxpr"] is not None:
        raise Unsupported("it applies a function at an index")
    dims = params["dimension_numbers"]
    updates = np.moveaxis(updates, dims.update_window_dims, range(indices.ndim - 1, updates.ndim))
    kept = iter(updates.shape[indices.ndim - 1 :])
    hidden = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    sizes = [1 if axis in hidden else next(kept) for axis in range(x.ndim)]
    batching = (dims.operand_batching_dims, dims.scatter_indices_batching_dims)
    result = x.copy()
    for position, window in _windows(
        a, x.shape, indices, sizes, dims.scatter_dims_to_operand_dims, batching, params["mode"]
    ):
        if window is not None:
            update = np.reshape(updates[position], sizes)
            result[window] = a.op(op, np.asarray(result[window]), update) if op else update
    return result
