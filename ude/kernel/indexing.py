"""Indexing. Known indices are resolved at compile time, and a computed one with few choices by a
chain of selects. Any other is a look-up in a table, whose gradient is added at that index."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ude.kernel.arrays import Arrays, Cells, Spike, parts_of
from ude.kernel.graph import Node, Unsupported
from ude.kernel.scalar_rules import select_n

LONGEST_CHOICE = 16

Start = int | Node
"""Of a window along one axis, within its bounds."""


def _clamped(a: Arrays, starts: Sequence[Cells], lasts: Sequence[int]) -> list[Start]:
    def one(start: Node, last: int) -> Start:
        if start.op == "const" or not last:
            return last and int(np.clip(start.value, 0, last))
        return a.graph.op("min", a.graph.op("max", start, 0), last)

    return [one(a.scalar(int(x)), int(last)) for x, last in zip(starts, lasts, strict=True)]


def _choose(a: Arrays, index: Node, cases: list[Cells]) -> Cells:
    return a.map(functools.partial(select_n, a.graph), a.cells(index), *cases)


def _first_window(starts: Sequence[Start], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = (x if isinstance(x, int) else 0 for x in starts)
    return (*(slice(x, x + size) for x, size in zip(firsts, sizes, strict=True)), ...)  # pyright: ignore[reportReturnType]


def _choices(x: Cells, starts: Sequence[Start], sizes: Sequence[int]) -> dict[int, int]:
    """For each axis with a computed start, how many places it has."""
    return {k: x.shape[k] - sizes[k] + 1 for k, at in enumerate(starts) if isinstance(at, Node)}


def _shift(
    a: Arrays, places: np.ndarray, starts: Sequence[Start], choices: dict[int, int]
) -> tuple[Node, int, int]:
    """How far a window lies from the first in a regular array of places, as an index from 0.

    Also gives the distance that index 0 stands for, and the number of indices.
    """
    steps = {k: int(np.diff(places, axis=k).flat[0]) for k in choices}
    low, high = (sum(end(0, steps[k] * (n - 1)) for k, n in choices.items()) for end in (min, max))
    index = a.graph.const(-low)
    for k, step in steps.items():
        index = a.graph.op("add", index, a.graph.op("mul", starts[k], step))
    return index, low, high - low + 1


def _read(a: Arrays, x: Cells, starts: Sequence[Start], sizes: Sequence[int]) -> Cells:
    choices, first = _choices(x, starts, sizes), _first_window(starts, sizes)
    if math.prod(choices.values()) > LONGEST_CHOICE and (table := _table(a, x, choices)):
        source, places = table
        index, low, count = _shift(a, places, starts, choices)
        found = (a.look_up(source, int(at) + low, count, index) for at in places[first].flat)
        return a.from_nodes([*found], (*sizes,))
    x = x[tuple(slice(None) if k in choices else part for k, part in enumerate(first[:-1]))]
    for axis, count in choices.items():
        cases = [np.take(x, range(at, at + sizes[axis]), axis) for at in range(count)]
        x = _choose(a, starts[axis], cases)  # pyright: ignore[reportArgumentType]
    return np.asarray(x)


def _table(a: Arrays, x: Cells, axes: dict[int, int]) -> tuple[str | tuple, np.ndarray] | None:
    """The buffer or the constants that hold an array, and each entry's place there."""
    first, (owners, elements) = a.owner(x.flat[0]), parts_of(x)
    if first.op == "buffer" and np.all(owners == first.index):
        regular = not any(np.ptp(np.diff(elements, axis=axis)) for axis in axes)
        return (first.data, elements) if regular else None
    if first.op == "const" and (values := a.values(x)) is not None:
        return tuple(value.hex() for value in values.flat), np.arange(x.size).reshape(x.shape)
    return None


def _write(a: Arrays, x: Cells, update: Cells, starts: Sequence[Start], op: str | None) -> Cells:
    """It may change `x` itself."""
    choices, first = _choices(x, starts, update.shape), _first_window(starts, update.shape)
    many = math.prod(choices.values()) > LONGEST_CHOICE
    if many and (op == "add" or (op is None and np.all(x == a.cells(a.graph.const(0))))):
        places = np.arange(x.size).reshape(x.shape)
        index, _, count = _shift(a, places, starts, choices)
        pairs = zip(places[first].flat, update.flat, strict=True)
        return a.scattered(x, [Spike(index, a.scalar(v), at + np.arange(count)) for at, v in pairs])
    if choices:
        axis = min(choices)
        known = ([*starts[:axis], at, *starts[axis + 1 :]] for at in range(choices[axis]))
        return _choose(a, starts[axis], [_write(a, x.copy(), update, each, op) for each in known])  # pyright: ignore[reportArgumentType]
    x[first] = a.op(op, x[first], update) if op else update
    return x


def dynamic_slice(a: Arrays, x: Cells, *starts: Cells, slice_sizes: tuple) -> Cells:
    return _read(a, x, _clamped(a, starts, np.subtract(x.shape, slice_sizes).tolist()), slice_sizes)


def dynamic_update_slice(a: Arrays, x: Cells, update: Cells, *starts: Cells) -> Cells:
    lasts = np.subtract(x.shape, update.shape).tolist()
    return _write(a, x.copy(), update, _clamped(a, starts, lasts), None)


def _windows(
    a: Arrays,
    shape: tuple[int, ...],
    indices: Cells,
    sizes: Sequence[int],
    indexed: tuple,
    batching: tuple[tuple, tuple],
    mode: Any,
) -> Iterator[tuple[tuple[int, ...], list[Start], Node]]:
    """For each index vector: its position, its window's starts, and whether that is used."""
    graph, lasts = a.graph, [shape[axis] - sizes[axis] for axis in indexed]
    for position in np.ndindex(indices.shape[:-1]):
        own = dict(zip(indexed, _clamped(a, indices[position], lasts), strict=True))  # pyright: ignore[reportArgumentType]
        used = graph.const(1)
        if mode.name == "FILL_OR_DROP":
            for cell, start in zip(indices[position], own.values(), strict=True):
                used = graph.op("and", used, graph.op("eq", a.scalar(cell), start))
        own |= {axis: position[other] for axis, other in zip(*batching, strict=True)}
        yield position, [own.get(axis, 0) for axis in range(len(shape))], used


def _if(a: Arrays, used: Node, yes: Cells, no: Cells) -> Cells:
    if used.op == "const":
        return yes if used.value else no
    return a.op("select", a.cells(used), yes, no)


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
    fill = a.constant(np.array(np.nan if params["fill_value"] is None else params["fill_value"]))
    result = np.full((*indices.shape[:-1], *kept), fill)
    batching = (dims.operand_batching_dims, dims.start_indices_batching_dims)
    for position, starts, used in _windows(
        a, x.shape, indices, slice_sizes, dims.start_index_map, batching, params["mode"]
    ):
        result[position] = _if(a, used, _read(a, x, starts, slice_sizes).reshape(kept), fill)
    return np.moveaxis(result, range(indices.ndim - 1, result.ndim), dims.offset_dims)


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "max": -math.inf, "min": math.inf}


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
    x = x.copy()
    for position, starts, used in _windows(
        a, x.shape, indices, sizes, dims.scatter_dims_to_operand_dims, batching, params["mode"]
    ):
        update = np.reshape(updates[position], sizes)
        if not used.equals(1):
            idle = a.constant(np.full(sizes, _NEUTRAL[op])) if op else _read(a, x, starts, sizes)
            update = _if(a, used, update, idle)
        x = _write(a, x, update, starts, op)
    return x
