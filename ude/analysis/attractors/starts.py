"""The starts of a sweep, as flat vectors with a name for each state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from ude.core.errors import InputError
from ude.solving.state import StateLayout, as_array

_MOST_STARTS = 20_000_000


class Starts(NamedTuple):
    names: tuple[str, ...]
    values: Float[np.ndarray, "n d"]
    shape: tuple[int, ...]
    """The grid's, or `(n,)`."""
    layout: StateLayout
    """Of the state that the model takes."""


def from_grid(grid: Mapping[str, Any], states: Sequence[str] | None, dtype: str) -> Starts:
    """`states` is the model's own order, if it has one."""
    if not isinstance(grid, Mapping) or not grid:
        raise InputError('grid maps each state to its values, as in {"x": [0, 1, 2], "y": 0}.')
    names = tuple(map(str, grid))
    if states is not None and sorted(states) != sorted(names):
        raise InputError(
            f"grid names {', '.join(names)}, but the model's states are {', '.join(states)}. "
            "Give every state its values; one number holds it fixed."
        )
    axes = [as_array(values, f"grid[{name!r}]") for name, values in grid.items()]
    for name, axis in zip(names, axes, strict=True):
        if axis.ndim > 1 or not axis.size or axis.dtype.kind == "c" or not np.isfinite(axis).all():
            raise InputError(f"grid[{name!r}] must be a finite number, or a list of them.")
    if (count := math.prod(axis.size for axis in axes)) > _MOST_STARTS:
        raise InputError(
            f"The grid has {count:,} starts, and the limit is {_MOST_STARTS:,}. "
            "Make it coarser, or pass a random sample of it as starts=."
        )
    points = dict(zip(names, np.meshgrid(*axes, indexing="ij"), strict=True))
    names = tuple(states or names)
    values = np.stack([points[name].ravel() for name in names], axis=1).astype(dtype)
    shape = tuple(axis.size for axis in axes if axis.ndim)
    return Starts(names, values, shape or (1,), StateLayout.of(values, batch_axes=1))


def from_tree(starts: PyTree, states: Sequence[str] | None, dtype: str) -> Starts:
    """Each leaf has a leading axis of starts, as in `solve_ensemble`."""
    pairs, tree = jax.tree.flatten_with_path(starts)
    leaves = [np.asarray(as_array(leaf, "starts")) for _, leaf in pairs]
    lengths = {x.shape[0] if x.ndim else 0 for x in leaves}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError("starts must be an array, or arrays, with one row for each start.")
    if any(x.dtype.kind == "c" or not np.isfinite(x).all() for x in leaves):
        raise InputError("starts must hold finite, real numbers.")
    values = np.hstack([x.reshape(len(x), -1) for x in leaves]).astype(dtype)
    names = tuple(
        (jax.tree_util.keystr(path, simple=True, separator=".") or "y") + str(list(index) or "")
        for (path, _), x in zip(pairs, leaves, strict=True)
        for index in np.ndindex(x.shape[1:])
    )
    if states is not None and len(states) != len(names):
        raise InputError(f"Each start has {len(names)} numbers, but the states are {states}.")
    layout = StateLayout.of(tree.unflatten([x.astype(dtype) for x in leaves]), batch_axes=1)
    return Starts(tuple(states or names), values, (len(values),), layout)
