"""Find where the conditions of events first reach zero within a step. Nothing is differentiated."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

_SAMPLES = 8  # intervals in each step
Conditions = Callable[[Array], Float[Array, " e"]]


class Watch(NamedTuple):
    """Where each condition stands."""

    side: Float[Array, " e"]
    """Its sign, or the one it is heading for while it is still at zero. 0 if it rests there."""
    slack: Float[Array, " e"]
    """While it is still at zero, how far rounding may have put it on the wrong side."""
    reach: Float[Array, " e"]
    """The largest size that it has had."""

    def margins(self, values: Array) -> Array:
        """Above zero for a condition that has not crossed."""
        return jnp.where(self.side == 0, 1, self.side * values + self.slack)

    def crossed(self, values: Array) -> Array:
        return ~(self.margins(values) > 0)

    def hovers(self, values: Array) -> Array:
        """Whether it has reached zero or passed it, though by no more than rounding."""
        return (self.side * values <= 0) & (jnp.abs(values) < self.slack)


class Finding(NamedTuple):
    part: Float[Array, ""]
    """How far into the step the first crossing is, or the step's size."""
    watch: Watch
    due: Bool[Array, " e"]
    """The conditions that have crossed by then."""
    undefined: Bool[Array, ""]
    growth: Float[Array, ""]
    """The most by which the next step may grow. Below 1, this step was too long to follow."""


def search(
    conditions: Conditions, watch: Watch, size: Array, blur: Array, wanted: Array
) -> Finding:
    """Sample the step, so that a condition that crosses and comes back within it is seen too.

    Times count from the step's start, since the clock's own are too coarse late in a solve. One
    within `blur` of the step's end is the same time on the clock.
    """
    times = size * np.linspace(0, 1, _SAMPLES + 1, dtype=size.dtype)
    values = jax.vmap(conditions)(times)
    watch = _with_sides(watch, values)
    growth, last = _growth(watch.margins(values), watch.reach), values[-1]
    dips = size * _lowest(watch.margins(values))
    times = jnp.concatenate([times, dips])
    values = jnp.concatenate([values, jax.vmap(conditions)(dips)])

    # Once a condition has left zero it needs no slack, which would build up from event to event.
    left = jnp.where(watch.side * values > watch.slack, times[:, None], jnp.inf).min(axis=0)
    slacks = jnp.where(times[:, None] >= left, 0, watch.slack)
    crossed = watch._replace(slack=slacks).crossed(values).any(axis=1) & (times > 0) & wanted
    high = jnp.where(crossed.any(), jnp.argmin(jnp.where(crossed, times, jnp.inf)), _SAMPLES)
    low = jnp.where(crossed.any(), jnp.argmax(jnp.where(times < times[high], times, -1)), high)
    watch = watch._replace(slack=slacks[low])
    bracket = times[low], values[low], times[high], values[high]
    time, found, watch = _refine(conditions, watch, *bracket)
    # An event that is set for a save time must not come before it by rounding.
    snap = (size - time <= blur) & jnp.all(watch.crossed(last) >= watch.crossed(found))
    reach = jnp.fmax(watch.reach, jnp.where(times[:, None] < time, jnp.abs(values), 0).max(axis=0))
    time, found = jnp.where(snap, size, time), jnp.where(snap, last, found)
    watch = watch._replace(reach=reach)
    return Finding(time, watch, watch.crossed(found), jnp.isnan(found).any(), growth)


def _with_sides(watch: Watch, values: Float[Array, "s e"]) -> Watch:
    """A condition that rests at zero has not crossed when it leaves, whichever way it goes."""
    gone = jnp.abs(values) > watch.slack
    # One that only starts slowly, as a ball does from rest, is still near zero at the step's end.
    late = (values[1] == values[0]) & (jnp.abs(values[-1]) > 1e6 * watch.slack)
    rests = watch.hovers(values[0]) & (late | (values[-1] == values[0]))
    first = jnp.take_along_axis(values, jnp.argmax(gone, axis=0)[None], 0)[0]
    heading = jnp.where(gone.any(axis=0), jnp.sign(first), 0)
    return watch._replace(side=jnp.where(rests | (watch.side == 0), heading, watch.side))


def _lowest(margins: Float[Array, "s e"]) -> Float[Array, " e"]:
    """For each condition, the share of the step at which a parabola through three samples dips."""
    before, middle, after = margins[:-2], margins[1:-1], margins[2:]
    slope, bend = (after - before) / 2, after - 2 * middle + before
    offset = jnp.where(bend > jnp.abs(slope), -slope / bend, 0)
    offset = jnp.where(jnp.isfinite(offset), offset, 0)
    best = jnp.argmin(middle + slope * offset / 2, axis=0)
    return (best + 1 + jnp.take_along_axis(offset, best[None], 0)[0]).astype(bend.dtype) / _SAMPLES


def _growth(margins: Float[Array, "s e"], reach: Float[Array, " e"]) -> Array:
    """Error control cannot see a condition that swings faster than the state, such as sin(t)."""
    signs = jnp.sign(jnp.diff(margins, axis=0))
    turns = jnp.sum(signs[1:] * signs[:-1] < 0, axis=0)
    rounding = jnp.sqrt(jnp.finfo(reach.dtype).eps) * reach
    matters = jnp.ptp(margins, axis=0) > jnp.maximum(0.01 * jnp.abs(margins).min(axis=0), rounding)
    most = jnp.max(jnp.where(matters, turns, 0))
    return jnp.where(most == 0, 4, jnp.where(most == 1, 2, 0.5)).astype(margins.dtype)


def _refine(
    conditions: Conditions, watch: Watch, low: Array, below: Array, high: Array, above: Array
) -> tuple[Array, Array, Watch]:
    """The Illinois method, to the last bits. It gives the end of the bracket that has crossed."""
    gap = jnp.maximum(jnp.finfo(high.dtype).eps * high, jnp.finfo(high.dtype).tiny)

    def is_open(carry: tuple) -> Bool[Array, ""]:
        return carry[2] - carry[0] > 3 * gap

    def narrow(carry: tuple) -> tuple:
        low, below, high, above, found, last, count, watch = carry
        shares = jnp.where(above > 0, 1, below / (below - above))
        # Every fourth try halves the bracket, which bounds the work on a condition that jumps.
        share = jnp.where((count % 4 == 3) | jnp.isnan(shares).any(), 0.5, shares.min())
        time = jnp.clip(low + (high - low) * share, low + gap, high - gap)
        values = conditions(time)
        margins, crossed = watch.margins(values), watch.crossed(values).any()
        damping = jnp.where((count > 0) & (crossed == last), 0.5, 1).astype(time.dtype)
        ends = jax.tree.map(
            lambda a, b: jnp.where(crossed, a, b),
            (low, below * damping, time, margins, values),
            (time, margins, high, above * damping, found),
        )
        left = ~crossed & (watch.side * values > watch.slack)
        return *ends, crossed, count + 1, watch._replace(slack=jnp.where(left, 0, watch.slack))

    start = (low, watch.margins(below), high, watch.margins(above), above, False, 0, watch)
    _, _, time, _, found, _, _, watch = jax.lax.while_loop(is_open, narrow, start)
    return time, found, watch
