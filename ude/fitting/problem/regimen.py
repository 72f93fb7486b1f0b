"""Solves under a dosing record's infusions, lags, fractions, resets and steady states.

A reset forgets the past, so each occasion is a solve of its own, on the table's own clock.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ude.core.forcing import Doses, Event, Input
from ude.core.solution import Solution
from ude.core.splines import cubic_pieces
from ude.data.regimen import Route
from ude.models.dose_terms import dose_term
from ude.solving.solve import solve_ensemble

_PLAIN_TURNS, _MOST_TURNS = 2, 60


def steady_state(
    cycle: Callable[[Float[Array, "k n"]], Float[Array, "k t n"]],
    initial: Float[Array, "k n"],
    rtol: Any,
) -> Float[Array, "k n"]:
    """Where `cycle`, the path over one interval, ends as it began. NaN if there is no such state.

    Newton's method finds it with no derivative of the model's values. One more step, which has
    them, gives the implicit derivative. A faint pull to `initial` settles conserved totals, and a
    state on which no rate depends, such as an area under a curve, stays at its initial value.
    """
    (k, n), single = initial.shape, initial.dtype == jnp.float32
    pull, eye = 1e-5 if single else 1e-9, jnp.eye(n, dtype=initial.dtype)
    tolerance = jnp.maximum(1e-2 if single else 1e-4, 0.0 if rtol is None else 10 * rtol)
    cycle = eqx.filter_closure_convert(cycle, initial)
    frozen, origin = jax.tree.map(
        lambda a: jax.lax.stop_gradient(a) if eqx.is_array(a) else a, (cycle, initial)
    )

    def step(y: Array, end: Array, origin: Array, idle: Array, inverse: Array) -> Array:
        gap = jnp.where(idle, origin - y, end - y + pull * (origin - y))
        return (inverse * gap[:, None]).sum(axis=-1)

    def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, done, y, retreat, *kept = carry
        along = jax.vmap(lambda v: jax.jvp(frozen, (y,), (0 * y + v,)), out_axes=(None, -1))
        path, slopes = along(eye)
        end, matrix = path[:, -1], eye - slopes[:, -1]
        idle = (matrix == 0).all(axis=1)
        inverse = jnp.linalg.inv(jnp.where(idle[..., None], eye, matrix + pull * eye))
        change, size = step(y, end, origin, idle, inverse), jnp.abs(path).max(axis=1)
        # A path that grows without end is held back by the pull alone.
        held = jnp.abs(step(y, y, origin, idle, inverse)) > 0.1 * size
        close = (idle | ((jnp.abs(change) <= tolerance * size) & ~held)).all(axis=1, keepdims=True)
        plain = jnp.where(idle, origin, end)
        new = jnp.where((y + change < 0) & (path >= 0).all(axis=1), 0.1 * plain, y + change)
        new = jnp.where((count < _PLAIN_TURNS) & ~close, plain, new)
        solved = jnp.isfinite(new).all(axis=1, keepdims=True)
        new, retreat = jnp.where(solved, new, retreat), jnp.where(solved, plain, retreat)
        kept = jnp.where(done, kept[0], idle), jnp.where(done[..., None], kept[1], inverse)
        return count + 1, done | (close & solved), jnp.where(done, y, new), retreat, *kept

    blank = jnp.zeros((k, n), bool), jnp.zeros((k, n, n), initial.dtype)
    _, done, y, _, idle, inverse = jax.lax.while_loop(
        lambda carry: (carry[0] < _MOST_TURNS) & ~carry[1].all(),
        turn,
        (0, jnp.zeros((k, 1), bool), origin, origin, *blank),
    )
    y, inverse = jnp.where(done, y, origin), jnp.where(done[..., None], inverse, 0)
    return jnp.where(done, y + step(y, cycle(y)[:, -1], initial, idle, inverse), jnp.nan)


NEVER = 2**30
"""The index of a row that no trajectory has."""
_LOOKS = 8  # Saves in a dosing interval, which give each state's size.


class Course(NamedTuple):
    """The doses by one route, for each piece and occasion. Those of no amount are padding."""

    ts: Float[Array, "k o d"]
    amounts: Float[Array, "k o d"]
    seen_from: Int[Array, "k o d"]
    durations: Float[Array, "k o d"]
    paced: Bool[Array, "k o d"]
    ended: Bool[Array, "k o d"]
    periodic: Bool[Array, "k o d"]
    """Whether it is a dose at steady state, or one of the earlier ones that it stands for."""
    reach: Float[Array, "k o d"]
    """The most that a lag and a duration may add up to, given how many of those are listed."""
    clock: Float[Array, "k o d"]
    """The time at which the route's expressions are evaluated, with `signals` as the inputs."""
    signals: dict[str, Float[Array, "k o d"]]


class Occasions(NamedTuple):
    ts: Float[Array, "k o"]
    seen_from: Int[Array, "k o"]
    shifts: Float[Array, "k o"]
    intervals: Float[Array, "k o"]
    anew: Bool[Array, "k o"]
    """Whether it starts from the initial values, and not from where its piece does."""
    ends: Float[Array, "k o"]
    """Doses from here on belong to the next piece."""


class Regimen(eqx.Module):
    occasions: Occasions
    courses: tuple[Course, ...]
    routes: tuple[Route, ...] = eqx.field(static=True)
    """With the index of each state."""
    infused: tuple[bool, ...] = eqx.field(static=True)
    steady: bool = eqx.field(static=True)

    def with_rows_times(self, factor: int) -> "Regimen":
        """For `factor` rows in place of each."""

        def spread(part: Any) -> Any:
            rows = np.asarray(part.seen_from, np.int64) * factor
            return part._replace(seen_from=np.minimum(rows, NEVER))

        courses = tuple(map(spread, self.courses))
        return dataclasses.replace(self, occasions=spread(self.occasions), courses=courses)

    def occasion_of(self, ts: Float[Array, "k t"]) -> Int[Array, "k t"]:
        starts, rows = self.occasions.ts[:, 1:, None], self.occasions.seen_from[:, 1:, None]
        follows = (ts[:, None] == starts) & (jnp.arange(ts.shape[1]) >= rows)
        return ((ts[:, None] > starts) | follows).sum(axis=1)

    def table_times(self, ts: Float[Array, "k t"]) -> Float[Array, "k t"]:
        return ts - jnp.take_along_axis(jnp.asarray(self.occasions.shifts), self.occasion_of(ts), 1)

    def given(self, model: Any, args: Any, k: Any) -> tuple["Given", ...]:
        """The doses of the piece `k`, as this model takes them."""
        each = jax.tree.map(lambda a: jnp.asarray(a)[k], self.courses)
        return tuple(_given(r, c, model, args) for r, c in zip(self.routes, each, strict=True))


class Given(NamedTuple):
    """A course after its lag and fraction. A bolus has no rate, and an infusion no amount."""

    ts: Array
    amounts: Array
    seen_from: Array
    durations: Array
    rates: Array
    valid: Array


def _given(route: Route, course: Course, model: Any, args: Any) -> Given:
    real = course.amounts != 0

    def term(text: str | None, absent: float) -> Array:
        if text is None:
            return jnp.full_like(course.ts, absent)
        each = jax.vmap(jax.vmap(lambda t, inputs: dose_term(text, model, t, args, inputs)))
        # As in NONMEM, a constant infusion at steady state has no lag and no fraction.
        return jnp.where(real & ~course.ended, each(course.clock, course.signals), absent)

    lag, fraction = term(route.lag, 0), term(route.fraction, 1)
    durations, paced, valid = course.durations, course.paced, (lag >= 0) & (fraction >= 0)
    if route.rate or route.duration:
        value = term(route.rate or route.duration, 1)
        valid &= value > 0
        value = jnp.where(valid, value, 1)
        durations = jnp.abs(course.amounts) / value if route.rate else value * real
        paced = jnp.full_like(paced, bool(route.rate))
    lag, fraction = jnp.where(valid, lag, 0), jnp.where(valid, fraction, 0)
    timed = durations > 0
    rates = timed * course.amounts / jnp.where(timed, durations, 1) * jnp.where(paced, 1, fraction)
    durations = durations * jnp.where(paced, fraction, 1)
    # A sample at the end of a lag precedes the dose, however their sum is rounded.
    ts = course.ts + lag
    ts += jax.lax.stop_gradient((lag > 0) * 4 * jnp.finfo(ts.dtype).eps * jnp.abs(ts))
    valid &= lag + durations <= course.reach
    return Given(ts, ~timed * course.amounts * fraction, course.seen_from, durations, rates, valid)


def solve_regimen(
    regimen: Regimen,
    given: Sequence[Given],
    rate: Callable[..., Array],
    y0: Float[Array, "k n"],
    initial: Float[Array, "k n"],
    ts: Float[Array, "k t"],
    args: Any,
    *,
    inputs: Mapping[str, Input],
    events: Sequence[Event] | None,
    **options: Any,
) -> Solution:
    """As `solve_ensemble`. Each piece starts from `y0`, and a reset from `initial`."""
    n, routes = y0.shape[1], regimen.routes
    pumped = [i for i, infused in enumerate(regimen.infused) if infused]

    def split(third: Any) -> tuple[Any, dict[int, Array]]:
        """What the model is called with, and the rates of the infusions that it does not add."""
        own, (signals, rates) = third if inputs or pumped else (third, ({}, {}))
        signals = signals | {routes[i].signal: rates[i] for i in pumped if routes[i].signal}
        rates = {i: rates[i] for i in pumped if not routes[i].signal}
        return (own, signals) if signals else own, rates

    def field(t: Array, y: Array, third: Any) -> Array:
        third, rates = split(third)
        added = (rates[i] * (np.arange(n) == routes[i].to) for i in rates)
        return sum(added, rate(t, y, third))

    def plain(function: Any) -> Any:
        return function and (lambda t, y, third: function(t, y, split(third)[0]))

    events = [
        dataclasses.replace(event, condition=plain(event.condition), reset=plain(event.reset))
        for event in events or ()
    ]

    def solve(y: Array, ts: Array, t0: Array, signals: Any, given: Sequence[Given]) -> Solution:
        pumps = {i: _pump(given[i], t0) for i in pumped}
        return solve_ensemble(
            field,
            y,
            ts,
            args,
            t0=t0,
            inputs=(signals, pumps) if inputs or pumped else None,
            doses=_boluses(given, routes, t0, n, y.dtype),
            events=events or None,
            **options,
        )

    def one(at: Occasions, courses: Sequence[Course], given: Sequence[Given], own: Array) -> Any:
        start, shift = at.ts[:, None], at.shifts[:, None]
        t0, y = at.ts - at.shifts, jnp.where(at.anew[:, None], initial, y0)
        pairs = list(zip(given, courses, strict=True))
        if regimen.steady:
            cycle = [_only(doses, course.periodic, shift) for doses, course in pairs]
            looks = t0[:, None] + at.intervals[:, None] * np.arange(1, _LOOKS + 1) / _LOOKS
            cycle = [doses._replace(seen_from=0 * doses.seen_from + NEVER) for doses in cycle]
            held = {name: _held(signal, at.ts, t0) for name, signal in inputs.items()}
            y = steady_state(lambda y: solve(y, looks, t0, held, cycle).ys, y, options.get("rtol"))
        for doses in given:
            y = jnp.where(doses.valid.all(axis=1, keepdims=True), y, jnp.nan)
        due = [_only(d, ~c.ended & (d.ts < at.ends[:, None]), shift) for d, c in pairs]
        saves = jnp.clip(ts, start, jnp.where(own, ts, start).max(axis=1, keepdims=True))
        moved = {name: Input(u.ts - shift, u.values, u.kind) for name, u in inputs.items()}
        return solve(y, saves - shift, t0, moved, due)

    which = regimen.occasion_of(ts)
    own = which[:, None] == np.arange(regimen.occasions.ts.shape[1])[:, None]
    parts = jax.tree.map(jnp.asarray, (regimen.occasions, regimen.courses, given, own))
    if own.shape[1] == 1:
        return one(*jax.tree.map(lambda a: a[:, 0], parts))
    each = jax.vmap(one, 1, 1)(*parts)
    ys = jnp.take_along_axis(each.ys, which[:, None, :, None], axis=1)[:, 0]
    failed = jnp.cumsum(jnp.isnan(ys).any(axis=-1, keepdims=True), axis=1) > 0
    return joined(each, ts, jnp.where(failed, jnp.nan, ys))


def joined(each: Solution, ts: Array, ys: Array) -> Solution:
    """Several solves for each piece, as one. It has the most steps and the worst status."""
    worst = jnp.argmin(each.ok, axis=1, keepdims=True)
    return dataclasses.replace(
        each,
        ts=ts,
        ys=ys,
        steps=each.steps.max(axis=1),
        stiff=each.stiff.any(axis=1),
        _status=jnp.take_along_axis(jnp.asarray(each.status), worst, axis=1)[:, 0],
        events=None,
    )


def _only(doses: Given, kept: Array, shift: Array) -> Given:
    amounts, rates = kept * doses.amounts, kept * doses.rates
    return doses._replace(ts=doses.ts - shift, amounts=amounts, rates=rates)


def _boluses(
    given: Sequence[Given], routes: Sequence[Route], t0: Array, n: int, dtype: Any
) -> Doses | None:
    if not given:
        return None
    along = functools.partial(jnp.concatenate, axis=1)
    ts, seen_from = along([d.ts for d in given]), along([d.seen_from for d in given])
    pairs = zip(given, routes, strict=True)
    amounts = along([d.amounts[..., None] * (np.arange(n) == route.to) for d, route in pairs])
    return Doses(ts, (amounts * (ts >= t0[:, None])[..., None]).astype(dtype), seen_from)


def _pump(doses: Given, t0: Array) -> Input:
    """The total rate of infusions that may overlap."""
    first = jnp.minimum(t0, doses.ts.min(axis=1))[:, None]
    edges = jnp.hstack([jax.lax.stop_gradient(first), doses.ts, doses.ts + doses.durations])
    steps = jnp.hstack([0 * first, doses.rates, -doses.rates])
    order = jnp.argsort(edges, axis=1, stable=True)
    running = jnp.repeat(np.array([0, 1, -1]), np.array([1, *[doses.ts.shape[1]] * 2]))[order]
    total = jnp.take_along_axis(steps, order, axis=1).cumsum(axis=1)
    # Between infusions the rate is zero, and not what rounding has left of it.
    total = jnp.where(running.cumsum(axis=1) > 0, total, 0)
    return Input(jnp.take_along_axis(edges, order, axis=1), total)


def _held(signal: Input, at: Array, t0: Array) -> Input:
    """An input that keeps, from `t0` on, the value that it has `at`."""

    def value(t: Array, knots: Array, values: Array) -> Array:
        if signal.kind == "linear":
            return jnp.interp(t, knots, values)
        left = jnp.maximum(jnp.searchsorted(knots, t, "right") - 1, 0)
        if signal.kind == "hold":
            return values[left]
        terms = jnp.append(cubic_pieces(knots, values[:, None])[left], values[left])
        return jnp.polyval(terms, jnp.clip(t, knots[0], knots[-1]) - knots[left])

    return Input(
        t0[:, None], jax.vmap(value)(at, *map(jnp.asarray, (signal.ts, signal.values)))[:, None]
    )
