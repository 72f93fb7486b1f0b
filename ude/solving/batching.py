"""Fold any nest of mapped axes into the two that an engine sees: groups x members.

The members of a group share their weights. So many starts over one data set become one group per
start, and no weight is copied for each trajectory.
"""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ude.core.problem import Operand

Mask = tuple[bool, ...]
"""Which of the batch's axes an operand has. Those it has come first, in order."""

_HEAVY = 16  # an operand with this many numbers is worth sharing
_SMALLEST_GROUP = 8  # smaller groups would leave SIMD lanes idle


def over(function: Callable[..., Any], shape: Sequence[int], masks: Sequence[Mask]) -> Any:
    """Map a function of one trajectory over a batch."""
    for axis in reversed(range(len(shape))):
        in_axes = tuple(0 if mask[axis] else None for mask in masks)
        function = jax.vmap(function, in_axes, axis_size=shape[axis])
    return function


def with_axes(value: Array, shape: Sequence[int], mask: Mask, wanted: Mask) -> Array:
    """A value, copied along the wanted axes that it lacks."""
    kept = [has for has, is_wanted in zip(mask, wanted, strict=True) if is_wanted]
    whole = (*compress(shape, wanted), *value.shape[sum(mask) :])
    return jnp.broadcast_to(
        jnp.expand_dims(value, [a for a, has in enumerate(kept) if not has]), whole
    )


class Folding:
    """One split of the batch's axes, chosen from the masks and sizes of the parameters."""

    def __init__(self, shape: tuple[int, ...], params: Sequence[tuple[Mask, int]]) -> None:
        self.shape = shape
        axes = range(len(shape))
        heavy = [mask for mask, size in params if size >= _HEAVY and not all(mask)]
        self.outer = [a for a in axes if any(mask[a] for mask in heavy)]
        if math.prod(shape[a] for a in axes if a not in self.outer) < _SMALLEST_GROUP:
            self.outer = []
        self.inner = [a for a in axes if a not in self.outer]
        self.groups = math.prod(shape[a] for a in self.outer)
        self.members = math.prod(shape[a] for a in self.inner)

    def is_own(self, mask: Mask) -> bool:
        return any(mask[a] for a in self.inner)

    def fold(self, value: Array, mask: Mask) -> Operand:
        core = value.shape[sum(mask) :]
        value = jnp.expand_dims(value, [a for a, mapped in enumerate(mask) if not mapped])
        value = jnp.moveaxis(value, self.outer + self.inner, range(len(mask)))
        outer, inner = (
            [self.shape[a] if any(mask[b] for b in side) else 1 for a in side]
            for side in (self.outer, self.inner)
        )
        value = jnp.broadcast_to(value, (*outer, *inner, *core))
        return Operand(value.reshape(math.prod(outer), math.prod(inner), *core), self.is_own(mask))

    def unfold(self, result: Operand, mask: Mask) -> Array:
        """Give a result the axes in `mask`, and sum it over the others."""
        inner = [self.shape[a] if result.own else 1 for a in self.inner]
        core = result.value.shape[2:]
        value = result.value.reshape((*(self.shape[a] for a in self.outer), *inner, *core))
        value = jnp.moveaxis(value, range(len(mask)), self.outer + self.inner)
        others = [a for a, mapped in enumerate(mask) if not mapped]
        return value.sum(others) if others else value
