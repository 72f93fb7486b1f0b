"""The rule of `core/rest.py`, on the diffrax engine. Nothing here is differentiated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.core import rest, stiffness


class Rest(NamedTuple):
    longest: Array
    stiff: Array
    """Whether the limit asks for so many steps that the stiff method should take over."""

    def limit(self, time: Any) -> Array:
        return jnp.minimum(self.longest, rest.EARLY * self.longest + rest.RAMP * time)

    def shorten(
        self, step: Array, time: Array, y0: Array, y1: Array, rtol: Array, atol: Array
    ) -> Array:
        still = (jnp.abs(y1 - y0) <= rest.STILL * _size(y0, rtol, atol)).any()
        return jnp.where(still, jnp.minimum(step, self.limit(time)), step)


class RestRule(NamedTuple):
    max_steps: int
    watch: bool

    def probe(
        self, rates: Callable[[Array, Array], Array], y: Array, end: Array, rtol: Array, atol: Array
    ) -> Rest:
        size, zero = _size(y, rtol, atol), jnp.zeros_like(end)
        reach = jnp.finfo(y.dtype).eps ** 0.5 * size
        first = ((7 * np.arange(len(y)) + 3) % 11 - 5.3).astype(y.dtype) / 6

        # One loop takes the slope, looks a little ahead, and then iterates, so that the model is
        # compiled once.
        def turn(carry: tuple) -> tuple:
            i, slope, rests, way, growth, _, _ = carry
            span = jnp.minimum(0.01 * size.max() / jnp.abs(slope).max(), 1e-3 * end)
            span = jnp.where(i == 1, span, zero)
            found = rates(span, y + span * slope + reach * way)
            still = (jnp.abs(slope) + jnp.abs(found)) * span <= rest.STILL * size
            rests = jnp.where(i == 1, still, rests)
            image = jnp.where(rests & (i > 1), (found - slope) / reach, 0)
            largest = jnp.abs(image).max()
            image = jnp.where(largest > 0, image / largest, 0)
            cosine = jnp.sum(image * way) / jnp.sqrt(jnp.sum(image**2) * jnp.sum(way**2))
            way = jnp.where(i == 1, rests * first, image)
            return i + 1, jnp.where(i == 0, found, slope), rests, way, largest, growth, cosine

        blank = jnp.zeros_like(y)
        *_, growth, before, cosine = jax.lax.while_loop(
            lambda carry: (carry[0] < 2 + rest.PROBES) & carry[2].any(),
            turn,
            (0, blank, blank == 0, blank, zero, zero, zero),
        )
        rate, decays = jnp.sqrt(growth) * jnp.sqrt(before), cosine < rest.ALIGNED
        longest = jnp.where(decays, rest.DECAYING, rest.LASTING).astype(y.dtype) / rate
        longest = jnp.where(longest > 0, longest, jnp.inf)
        stiff = self.watch & decays & (end > stiffness.steps_left(len(y)) * longest)
        return Rest(jnp.where(end < 0.5 * self.max_steps * longest, longest, jnp.inf), stiff)


def _size(y: Array, rtol: Array, atol: Array) -> Array:
    return jnp.abs(y) + atol / jnp.maximum(rtol, rest.STILL)
