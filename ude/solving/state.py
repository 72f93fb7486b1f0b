"""Between the user's pytree state and the flat real vector that an engine steps."""

import math
from dataclasses import dataclass
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ude.core.errors import InputError


def as_array(value: Any, name: str) -> Any:
    """JAX arrays as they are; anything else in NumPy, which keeps float64."""
    if isinstance(value, jax.Array):
        return value
    try:
        listed = isinstance(value, list | tuple) and is_traced(value)
        array = jnp.asarray(value) if listed else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must hold numbers, but it holds {array.dtype.name} values.")
    return array


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@dataclass(frozen=True)
class StateLayout:
    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    complex: tuple[bool, ...]
    """Complex leaves are stored as their real parts, then their imaginary parts."""
    dtype: np.dtype

    @staticmethod
    def of(y0: PyTree, batch_axes: int) -> "StateLayout":
        leaves, tree = jax.tree.flatten(y0)
        floats = [x for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)]
        dtype = jnp.finfo(jnp.result_type(*floats or [float])).dtype
        layout = StateLayout(
            tree,
            tuple(x.shape[batch_axes:] for x in leaves),
            tuple(x.dtype.kind == "c" for x in leaves),
            np.dtype(dtype),
        )
        if layout.size == 0:
            raise InputError("y0 holds no numbers. Give the initial value of at least one state.")
        if dtype not in (np.float32, np.float64):
            raise InputError(f"y0 is {dtype}, too coarse for an ODE. Use float32 or float64.")
        return layout

    @property
    def size(self) -> int:
        return sum(math.prod(s) * (1 + c) for s, c in zip(self.shapes, self.complex, strict=True))

    def flatten(self, leaves: list[Any], lead: tuple[int, ...] = ()) -> Array:
        parts = []
        for leaf, shape, is_complex in zip(leaves, self.shapes, self.complex, strict=True):
            leaf = jnp.broadcast_to(leaf, (*lead, *shape)).reshape(*lead, math.prod(shape))
            parts += [leaf.real, leaf.imag] if is_complex else [leaf]
        return jnp.concatenate([part.astype(self.dtype) for part in parts], axis=-1)

    def unflatten(self, flat: Array) -> PyTree:
        leaves, start = [], 0
        for shape, is_complex in zip(self.shapes, self.complex, strict=True):
            n = math.prod(shape)
            leaf = flat[..., start : start + n]
            if is_complex:
                leaf = jax.lax.complex(leaf, flat[..., start + n : start + 2 * n])
            leaves.append(leaf.reshape((*flat.shape[:-1], *shape)))
            start += n * (1 + is_complex)
        return jax.tree.unflatten(self.tree, leaves)

    def leaves(self, value: PyTree, what: str) -> list[Any]:
        """The leaves of `value`, which must have the state's structure."""
        try:
            return [as_array(leaf, what) for leaf in self.tree.flatten_up_to(value)]
        except (ValueError, TypeError):
            raise InputError(
                f"{what} has the structure {jax.tree.structure(value)}, but y0 has {self.tree}. "
                "They must match; for a vector, use an array in both, not a list."
            ) from None

    def match(self, value: PyTree, what: str, lead: tuple[int, ...] = ()) -> list[Any]:
        """The leaves of `value`, which must have the state's structure and shapes."""
        leaves = self.leaves(value, what)
        for leaf, shape, is_complex in zip(leaves, self.shapes, self.complex, strict=True):
            if leaf.shape not in ((*lead, *shape), ()):
                raise InputError(
                    f"{what} has shape {leaf.shape} where {(*lead, *shape)} is expected, "
                    f"since the state has shape {shape}."
                )
            if leaf.dtype.kind == "c" and not is_complex:
                raise InputError(f"{what} is complex, but y0 is real. Make y0 complex.")
        return leaves
