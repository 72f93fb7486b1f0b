"""The rules by which both engines size a step, beyond the usual error test.

**Scales.** With no `atol` given, a state's absolute tolerance is a share of the largest size that
it has had, up to 1. A differentiated solve holds its tangent to the same test, each entry against
its own largest size. Reverse mode has no tangent, so it carries one as a *probe*.

An entry that starts from nothing has no size yet, and its first steps could never pass. So while
it grows ever faster, it is also judged against the size that this pace would give it by the next
save. One that holds only rounding errors cannot be resolved either, which shows as a run of short
steps whose error is as large as their change. Its size is then raised to all that such noise could
add up to.

A field has many such entries, on its nodal lines. If their noise comes in bursts, each fails a step
with an error that is large for the entry, but within the rounding of the largest state. If it is
steady, it shows in a step so short that a true error would vanish. After either sign, in the states
or in their tangent, no state is resolved more finely than that rounding.

**Guards.** Each step samples the margins of its guards at `SAMPLES` + 1 points, and ends at the
first root. It is taken again, shorter, if a margin swings, or may dip below zero between samples.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

AHEAD = 1e-8
"""The most, as a share of the size ahead, that the error of a growing entry may be. With a tight
`rtol`, it is a hundredth of that."""

STEEP = 4.0
"""A state that grows as a steady power of the time, above this one, is judged against the size that
the excess would give it by the end. The far tail of a field does, and forgets its early errors."""

BRIEF = 32
"""In roundings of the time, a step that is too short to be worth cutting for a small entry."""

CRAWL, NOISY = 1e-6, 32
"""The share of the span below which a step crawls, and how many such steps show noise."""

ROUNDINGS = 16
"""Of the largest state, that noise can be."""

PATIENCE, SHORTER = 64, 16
"""After how many steps such an entry is looked for, and how many times shorter the test's is."""

SAMPLES = 4

DUE = 1
"""Marks a guard that has reached its root along the path."""

STILL, RESTED = 1, 2
"""Mark a guard at zero: its event left it with no speed; it has stayed there for a while."""

DERIVATIVE_STEPS = 1_000_000
"""A derivative may need more steps than its solve did. It gets this many, or `max_steps`."""


def default_tolerances(dtype: Any) -> tuple[float, float]:
    """`rtol` and `atol` for states whose scale is 1 or more."""
    return (1e-6, 1e-8) if np.dtype(dtype) == np.float64 else (1e-4, 1e-6)


def cell_of(time: Array, dt: Array, roundings: int = 4) -> Array:
    """How many whole steps of `dt` lie before a time, or within a few roundings after it."""
    steps = time / dt
    return jnp.floor(
        steps + jnp.minimum(roundings * jnp.finfo(dt.dtype).eps * steps, roundings / 16)
    )


def scattered(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> np.ndarray:
    """Fixed numbers of size 0.5 to 1.5 and either sign, with no two alike."""
    k = seed + 1 + np.arange(int(np.prod(shape)))
    signs = np.where(k * 2**0.5 % 1 < 0.5, 1, -1)
    return (signs * (0.5 + k * 5**0.5 / 2 * 2**0.25 % 1)).reshape(shape).astype(dtype)
