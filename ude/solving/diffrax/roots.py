"""Find the first root of any guard's margin within a step. Nothing here is differentiated.

A step samples all margins at five points of its interpolant, and ends at the first root, found by
the Illinois method. It is taken again, shorter, if a margin swings or may dip below zero between
two samples. A method with a rough interpolant takes the step again, up to the root.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ude.core.control import DUE, RESTED, SAMPLES
from ude.solving.diffrax.methods import where
from ude.switching.instants import Watch

Margins = Callable[[Array, Array], Float[Array, " g"]]
"""At a share of the step, with the state moved by some multiple of its tolerance."""


class RootSearch(NamedTuple):
    share: Float[Array, ""]
    """Of the step, at which a margin is first below zero; or 1."""
    found: Bool[Array, ""]
    growth: Float[Array, ""]
    """The most by which the next step may be longer. Below 1, this one was too long to tell."""
    watch: Watch


class _Bracket(NamedTuple):
    low: Array
    high: Array
    below: Array
    above: Array
    """The margins with their slack, scaled as the Illinois method does."""
    last: Array
    """The margins at `high`."""
    slack: Array
    was_past: Array


def search(margins: Margins, watch: Watch, wanted: Array, gap: Array) -> RootSearch:
    """`gap` is the precision that is wanted of the share."""
    dtype, steps = gap.dtype, np.arange(SAMPLES + 1)[:, None]
    shares = jnp.asarray(np.append(np.linspace(0, 1, SAMPLES + 1), 1), dtype)
    *_, moved = values = jax.vmap(margins)(shares, jnp.eye(SAMPLES + 2, dtype=dtype)[-1])
    values, slack = values[:-1], jnp.maximum(watch.slack, -values[0])
    # Once a margin has left zero it needs no slack, which would build up from root to root.
    left = jnp.where((values > slack) & (steps > 0), steps, SAMPLES + 1).min(axis=0)
    crossed = ~(values + jnp.where(steps > left, 0, slack) >= 0) & (steps > 0)
    hit = jnp.where(crossed, steps, SAMPLES + 1).min(axis=0)
    first = hit.min()
    growth = _resolution(values, slack, jnp.abs(moved - values[-1]), jnp.minimum(first, hit - 1))
    rests, found = (slack > 0) & (values[1] == values[0]), wanted & (first <= SAMPLES)
    slack = jnp.where(left < first, 0, slack)
    idle = jnp.where(slack > 0, jnp.where(rests, RESTED, watch.idle), 0)

    last, high = values[jnp.minimum(first, SAMPLES)], first.astype(dtype) / SAMPLES
    start = _Bracket(
        high - 1 / SAMPLES, high, values[first - 1] + slack, last + slack, last, slack, found
    )
    end = _narrow(margins, start, found, gap)
    due = jnp.where(found & ~(end.last + end.slack >= 0), DUE, 0).astype(dtype)
    return RootSearch(
        jnp.where(found, end.high, 1), found, growth.min(), Watch(end.slack, due, idle)
    )


def _narrow(margins: Margins, start: _Bracket, found: Array, gap: Array) -> _Bracket:
    """The Illinois method (Dowell and Jarratt, 1971)."""

    def is_open(at: _Bracket) -> Array:
        return found & (at.high - at.low > 3 * gap)

    def narrow(carry: tuple[Array, _Bracket]) -> tuple[Array, _Bracket]:
        count, at = carry
        parts = jnp.where(at.above >= 0, 1, at.below / (at.below - at.above))
        # Every fourth try halves the bracket, which bounds the work on a margin that jumps.
        halves = ((count % 4 == 3) & (count > 4)) | jnp.isnan(parts).any()
        share = at.low + (at.high - at.low) * jnp.where(halves, 0.5, parts.min())
        share = jnp.clip(share, at.low + gap, at.high - gap)
        now = margins(share, 0 * share)
        past = ~(now + at.slack >= 0).all()
        damping = jnp.where((count > 0) & (past == at.was_past), 0.5, 1).astype(gap.dtype)
        slack = jnp.where(now > at.slack, 0, at.slack)
        ahead = _Bracket(at.low, share, damping * at.below, now + at.slack, now, at.slack, past)
        above = damping * (at.above + (slack - at.slack))
        behind = _Bracket(share, at.high, now + slack, above, at.last, slack, past)
        return count + 1, where(is_open(at), where(past, ahead, behind), at)

    return jax.lax.while_loop(
        lambda c: eqxi.unvmap_any(is_open(c[1])), narrow, (jnp.int32(0), start)
    )[1]


def _resolution(values: Float[Array, "s g"], slack: Array, noise: Array, until: Array) -> Array:
    """The growth that each margin's samples allow.

    It is below 1 if the margin swings, or may dip below zero before the sample `until`. A dip is
    the vertex of a parabola through three samples, which third differences and rounding blur.
    """
    rises = jnp.diff(values, axis=0) > 0
    spread, third = jnp.ptp(values, axis=0), jnp.abs(jnp.diff(values, 3, axis=0)).max(axis=0)
    before, middle, after = values[:-2], values[1:-1], values[2:]
    slope, bend = (after - before) / 2, after - 2 * middle + before
    offset = -slope / bend
    leaves = (slack > 0) & (middle >= before) & (after >= middle)
    turns = (bend > jnp.abs(slope)) & (np.arange(1, SAMPLES)[:, None] + offset < until) & ~leaves
    uncertain = third / 4 + 8 * jnp.finfo(values.dtype).eps * spread
    dips = (turns & (middle + slack + slope * offset / 2 < uncertain)).any(axis=0)
    dips |= jnp.sum(rises[1:] != rises[:-1], axis=0) > 1
    matters = spread > jnp.maximum(
        0.01 * jnp.abs(values).min(axis=0), 4 * jnp.maximum(noise, slack)
    )
    most = jnp.where(third > spread / 4, 1, jnp.where(third > 1e-3 * spread, 3, 10))
    return jnp.where(matters, jnp.where(dips, 1 / 3, most), 10).astype(values.dtype)
