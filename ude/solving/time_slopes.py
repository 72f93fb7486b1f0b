"""How one trajectory's saved states change when a save time or a stop moves."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ude.core.errors import UdeError
from ude.core.mass import mass_of, velocity
from ude.core.problem import Operands, Path, Plan, SolveStats
from ude.solving.constraints import consistent_state
from ude.switching.hybrid import hybrid_of

Solve = Callable[[Plan, Operands[Array]], tuple[Path[Array], SolveStats[Array]]]


def _slopes(
    plan: Plan, params: tuple, times: Array, ys: Array, rows: Array, rates: Array | None = None
) -> Array:
    """Of the states. With constraints, those are made consistent first, and differ from `rates`."""
    field = plan.field

    def one(time: Array, y: Array, row: Array, given: Array | None) -> Array:
        if field.mass:
            y = consistent_state(field, time, y, row, params)
        given = field(time, y, row, params) if given is None else given
        if not field.mass:
            return given
        mass = mass_of(field.mass)
        return velocity(mass, lambda t, y: field(t, y, row, params), time, y, given)

    return jax.vmap(one)(times, ys, rows, rates)


def at_saves(solve: Solve, plan: Plan, problem: Operands[Array], ys: Array) -> Float[Array, "t d"]:
    """The rates at each saved state."""
    if plan.field.lags and plan.field.mass:
        raise UdeError("With both a delay and constraints, a solve has no derivative in its times.")
    rows = jax.vmap(plan.field.resting)(jax.vmap(problem.row_at)(problem.saves), ys)
    points = (plan, problem.params, problem.saves, ys, rows)
    slopes = _slopes(*points)
    # Only a solve knows the past, and where the path slides or has been stopped.
    if hybrid_of(plan).moves or plan.field.lags:
        held = solve(dataclasses.replace(plan, slopes=True), problem)[0].ys
        slopes = jnp.where(problem.saves[:, None] == 0, slopes, _slopes(*points, held))
    return jnp.where(jnp.isfinite(ys), slopes, 0)


def at_stops(solve: Solve, plan: Plan, problem: Operands[Array]) -> Float[Array, "k d"]:
    """The right-hand side just before each stop, less the one just after it."""
    if plan.field.lags:
        raise UdeError("With a delay, a solve has no derivative in the times of inputs or breaks.")
    stops, end = jnp.abs(problem.stops), problem.saves[-1]
    crossed = stops < jnp.abs(end)
    times = jnp.where(crossed, problem.stops, end)
    before = solve(plan, problem._replace(saves=times))[0].ys
    # Among stops that share a time, each starts from the jumps of those before it.
    earlier = jnp.cumsum(problem.jumps, axis=0) - problem.jumps
    before = before + (earlier - earlier[jnp.searchsorted(stops, stops)])
    # Rounding, as in 1900 + t > T, can put a switch a little off its break. So each side is read
    # from just inside its segment.
    lengths = jnp.abs(jnp.diff(times, prepend=0, append=end))
    inward = jnp.sign(end) * jnp.minimum(1e-4 * lengths, 1e-10 * jnp.abs(end))
    kicks = _slopes(plan, problem.params, times - inward[:-1], before, problem.rows[:-1])
    kicks -= _slopes(
        plan, problem.params, times + inward[1:], before + problem.jumps, problem.rows[1:]
    )
    return jnp.where(crossed[:, None] & jnp.isfinite(before), kicks, 0)
