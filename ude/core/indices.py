"""Finds constant indices outside their arrays. JAX takes the nearest entry, or drops a write."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

# What JAX does to an index on its way.
_STEPS: dict[str, Callable[..., Any]] = {
    "lt": lambda a, b, **_: np.less(a, b),
    "add": lambda a, b, **_: np.add(a, b),
    "select_n": lambda which, *cases, **_: np.choose(np.asarray(which, int), cases),
    "convert_element_type": lambda a, **_: a,
    "broadcast_in_dim": lambda a, *, shape, **_: np.resize(a, shape) if np.size(a) == 1 else None,
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
}


class Stray(NamedTuple):
    eqn: Any
    place: int
    size: int


def strays(jaxpr: Any) -> Iterator[Stray]:
    known: dict[Any, Any] = {}
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        given = [v.val if isinstance(v, core.Literal) else known.get(v) for v in eqn.invars]
        if name in _STEPS:
            whole = all(getattr(v.aval.dtype, "kind", "") in ("b", "i") for v in eqn.invars)
            if whole and all(value is not None for value in given):
                known[eqn.outvars[0]] = _STEPS[name](*map(np.asarray, given), **eqn.params)
            continue
        pairs: Any = ()
        if name == "dynamic_slice":
            pairs = enumerate(given[1:])
        elif name.startswith("scatter") and given[1] is not None and np.ndim(given[1]) == 1:
            axes = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
            pairs = zip(axes, given[1], strict=True)
        for axis, index in pairs:
            size = eqn.invars[0].aval.shape[axis]
            if index is not None and not 0 <= index < size:
                yield Stray(eqn, int(index) - size * bool(index < 0), size)
