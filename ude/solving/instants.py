"""What takes no time in a solve with events: an event fires, or a stop is crossed.

Steps are differentiated with their times held fixed, but the time of an instant moves with the
parameters. So the state's derivative follows the old slope to the moved time, passes through the
reset or the jump, and follows the new slope back.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from ude.core.problem import Field, Plan, Problem
from ude.solving.crossings import Watch


class Moment(NamedTuple):
    time: Float[Array, ""]
    """The distance from the start."""
    y: Float[Array, " d"]
    crossed: Array
    """How many stops lie behind."""
    watch: Watch
    due: Bool[Array, " e"]
    """The conditions that have crossed zero and are still to be acted on."""
    flowed: Bool[Array, " e"]
    """Those of them that got there along the solution. A jump carried the others across."""
    shift: Float[Array, ""]
    """Its derivative is that of the latest instant's time. Its value means nothing."""


@jax.custom_jvp
def follow(value: Array, slope: Any, time: Array) -> Array:
    """`value`, which now also changes by `slope` times any change of `time`."""
    return value


@functools.partial(follow.defjvp, symbolic_zeros=True)
def _follow_jvp(primals: tuple, tangents: tuple) -> tuple:
    (value, slope, _), (own, _, moved) = primals, tangents
    own = jnp.zeros_like(value) if isinstance(own, SymbolicZero) else own
    return value, own if isinstance(moved, SymbolicZero) else own + slope * moved


class System:
    """One trajectory's functions, of the distance from the start."""

    def __init__(self, plan: Plan, problem: Problem[Array]) -> None:
        self.plan, self.problem, self.still = plan, problem, jax.lax.stop_gradient(problem)
        self.sign = jnp.where(problem.saves[-1] < 0, -1, 1).astype(problem.y0.dtype)
        self.end = jnp.abs(self.still.saves[-1])
        # One more stop, which never comes, makes every index valid.
        self.stops = jnp.append(self.sign * problem.stops, jnp.inf)
        self.stops = jnp.where(self.stops < 0, jnp.inf, self.stops)
        self.jumps = jnp.concatenate([problem.jumps, jnp.zeros_like(problem.y0)[None]])

    def call(self, field: Field, time: Array, y: Array, crossed: Array) -> Array:
        return field(self.sign * time, y, self.problem.rows[crossed], self.problem.params)

    def look(self, field: Field, time: Array, y: Array, crossed: Array) -> Array:
        """As `call`, with the rows and the parameters held still."""
        return field(self.sign * time, y, self.still.rows[crossed], self.still.params)

    def slope(self, time: Array, y: Array, crossed: Array) -> Array:
        return self.sign * self.look(self.plan.field, time, jax.lax.stop_gradient(y), crossed)

    def conditions(self, time: Array, y: Array, crossed: Array) -> Array:
        return jnp.stack([self.look(e.condition, time, y, crossed) for e in self.plan.events])

    def is_at_stop(self, time: Array, crossed: Array) -> Array:
        return (self.stops[crossed] <= time) & (time < self.end)


class _Reading(NamedTuple):
    slope: Array
    values: Array
    rates: Array
    """Of the conditions, along the solution."""
    rounding: Array
    """How much the last bits of the state change each condition."""


def _read(system: System, time: Array, y: Array, crossed: Array) -> _Reading:
    y, slope = jax.lax.stop_gradient(y), system.slope(time, y, crossed)
    parts = []
    for event in system.plan.events:
        condition = functools.partial(system.look, event.condition, crossed=crossed)
        value, (in_time, in_y) = jax.value_and_grad(condition, (0, 1))(time, y)
        rate = in_time + jnp.sum(jnp.where(in_y == 0, 0, in_y * slope))
        parts.append((value, rate, jnp.nansum(jnp.abs(in_y * y))))
    values, rates, sizes = map(jnp.stack, zip(*parts, strict=True))
    return _Reading(slope, values, rates, 4 * jnp.finfo(y.dtype).eps * sizes)


def act(system: System, now: Moment) -> tuple[Moment, Array, Array, Array]:
    """Act on the first condition that is due, or else cross a stop if there is one.

    Returns the moment after, whether an event fired and whether it stops, and its row of the log.
    """
    events, time = system.plan.events, now.time
    index, triggered = jnp.argmax(now.due), now.due.any()
    at_stop = ~triggered & system.is_at_stop(time, now.crossed)
    directions, stops = (
        np.array([getattr(e, name) for e in events]) for name in ("direction", "stop")
    )
    fires = triggered & (jnp.asarray(directions)[index] * now.watch.side[index] <= 0)
    halts = fires & jnp.asarray(stops)[index]
    before = _read(system, time, now.y, now.crossed)

    def chosen(fields: list, wanted: Array, other: Any, time: Array, y: Array) -> Array:
        # A switch keeps the NaNs of a function that is not chosen out of the gradient.
        branches = [functools.partial(system.call, field) if field else other for field in fields]
        which = jnp.where(wanted, index + 1, 0)
        return jax.lax.switch(which, [other, *branches], time, y, now.crossed)

    # By the implicit function theorem, the root moves by -d(condition) / its rate.
    smooth = now.flowed & (jnp.abs(before.values) <= 0.01 * now.watch.reach)
    rooted = fires & smooth[index] & (jnp.abs(before.rates[index]) > 0)
    value = chosen([e.condition for e in events], rooted, lambda t, *_: 0 * t, time, now.y)
    shift = jnp.where(rooted, -value / jnp.where(rooted, before.rates[index], 1), now.shift)
    shift = jnp.where(at_stop, system.stops[now.crossed], shift)

    moves = fires | at_stop
    moved = follow(time, jnp.ones_like(time), shift)
    old = follow(now.y, jnp.where(moves, before.slope, 0), shift)
    new = chosen([e.reset for e in events], fires, lambda _, y, __: y, moved, old)
    new += jnp.where(at_stop, system.jumps[now.crossed], 0)
    crossed = now.crossed + at_stop
    after = _read(system, time, new, crossed)
    new = follow(new, jnp.where(moves & ~halts, -after.slope, 0), shift)

    acted = triggered & (jnp.arange(len(events)) == index)
    watch = _rearm(now.watch, acted, time == 0, fires, smooth, before, after)
    flowed = now.flowed & ~acted & (after.values == before.values)
    # Stops that share a time act as one, so the conditions wait for the last of them.
    jumped = watch.crossed(after.values) & ~(at_stop & system.is_at_stop(time, crossed))
    due = (flowed | jumped) & ~acted & (time > 0)
    entry = jnp.concatenate([old, jnp.stack([system.sign * moved, index.astype(old.dtype)])])
    return Moment(time, new, crossed, watch, due, flowed, shift), fires, halts, entry


def _rearm(
    watch: Watch,
    acted: Array,
    first: Array,
    fired: Array,
    smooth: Array,
    old: _Reading,
    new: _Reading,
) -> Watch:
    """The side of a condition that is still at zero is the one to which it is moving.

    So a ball that has bounced is above the floor, though rounding has left it just below. One
    that was resting at zero has not crossed when a jump moves it, or sets it moving.
    """
    woken = (old.rates == 0) & ((new.rates != 0) | (new.values != old.values))
    renewed = acted | first | (woken & watch.hovers(old.values))
    at_zero = jnp.abs(new.values) <= new.rounding + jnp.where(smooth, 2 * jnp.abs(old.values), 0)
    passes = ~fired | ((watch.side * old.rates < 0) & (watch.side * new.rates < 0))
    heading = jnp.where(passes, -watch.side, watch.side)
    heading = jnp.where(acted & smooth, heading, jnp.sign(jnp.nan_to_num(new.rates)))
    side = jnp.where(at_zero, heading, jnp.sign(new.values))
    slack = jnp.abs(new.values) + new.rounding + 4 * jnp.finfo(side.dtype).tiny
    return Watch(
        jnp.where(renewed, side, watch.side),
        jnp.where(renewed, jnp.where(at_zero, slack, 0), watch.slack),
        jnp.fmax(watch.reach, jnp.where(first, jnp.abs(new.values), 0)),
    )
