"""One trajectory on `diffrax.diffeqsolve`, with stops and a status.

Time here is the distance from the start, so it rises in a backward solve too.
"""

# Pyright misreads the modules and the enumerations of Equinox.
# pyright: reportArgumentType=false, reportCallIssue=false

from typing import Any

import diffrax
import equinox as eqx
import jax.numpy as jnp
from diffrax import RESULTS
from jaxtyping import Array

from ude.core.jaxprs import all_equations
from ude.core.problem import STIFF, Plan, Problem, Trail
from ude.core.solution import Status
from ude.solving.diffrax_control import Landing
from ude.solving.diffrax_rest import RestRule
from ude.solving.diffrax_steps import FOUND_STIFF, Crossing

SOLVERS = {"tsit5": diffrax.Tsit5, "dopri8": diffrax.Dopri8, "kvaerno5": diffrax.Kvaerno5}
CHECKPOINTS = 128

_STEEP_AT_ZERO = ("sqrt", "cbrt", "pow", "log")
_STATUSES = (
    (RESULTS.successful, Status.OK.value),
    (RESULTS.max_steps_reached, Status.STEP_LIMIT.value),
    (RESULTS.dt_min_reached, Status.STEP_TOO_SMALL.value),
    (FOUND_STIFF, STIFF),
)


def make_solver(method: Any, reverse: bool) -> diffrax.AbstractSolver:
    solver = SOLVERS[method]() if isinstance(method, str) else method
    if reverse or not isinstance(solver, diffrax.AbstractRungeKutta):
        return solver
    # The default loop over the stages has reverse-mode derivatives only.
    return eqx.tree_at(lambda s: s.scan_kind, solver, "lax", is_leaf=lambda x: x is None)


def interpolates(solver: diffrax.AbstractSolver) -> bool:
    """False for those whose interpolant is of a far lower order than their steps."""
    return not isinstance(solver, diffrax.AbstractImplicitSolver | diffrax.Dopri8)


def make_term(plan: Plan) -> diffrax.ODETerm:
    def rate(time: Any, y: Array, args: tuple) -> Array:
        sign, _, rows, params = args  # the solver leaves only the current row
        return sign * plan.field(sign * jnp.asarray(time, y.dtype), y, rows[0], params)

    return diffrax.ODETerm(rate)


def status_of(result: Any) -> Array:
    status = jnp.int32(Status.NOT_FINITE.value)
    for known, code in _STATUSES:
        status = jnp.where(result == known, code, status)
    return status


def make_controller(
    plan: Plan, method: Any, problem: Problem[Array], landings: Array, end: Array, watch: bool
) -> Landing:
    # diffeqsolve's own first step is 0.01, whatever the unit of time.
    first, (rtol, dt) = 1e-3 * end, problem.control
    names = {eqn.primitive.name for eqn in all_equations(plan.field.jaxpr)}
    if names.intersection(_STEEP_AT_ZERO):
        # The error of a step that starts at a root's zero is many times its estimate.
        first = jnp.where((problem.y0 == 0).any(), 1e-6 * first, first)
    # A callback may refuse the states that the probe tries, such as those just below zero.
    blind = plan.fixed or any("callback" in name for name in names)
    blind = blind or isinstance(make_solver(method, True), diffrax.AbstractImplicitSolver)
    resting = None if blind else RestRule(plan.max_steps, watch)
    return Landing(rtol, problem.atol, dt, landings, end, 2 * end + 1, first, plan.fixed, resting)


def assemble(
    plan: Plan, method: Any, problem: Problem[Array], *, watch: bool = False, reverse: bool = False
) -> tuple[diffrax.ODETerm, Crossing, Landing, tuple]:
    """The term, solver, controller and arguments of one trajectory."""
    saves, stops = jnp.abs(problem.saves), jnp.abs(problem.stops)
    end, sign = saves[-1], jnp.where(problem.saves[-1] < 0, -1, 1).astype(saves.dtype)
    rtol, solver = problem.control[0], make_solver(method, reverse)
    landings = jnp.sort(jnp.concatenate([stops, saves[-1:] if interpolates(solver) else saves]))
    # Stops that share a time are crossed at once, so the last of them carries all their jumps.
    jumps = jnp.zeros_like(problem.jumps)
    if len(stops):
        jumps = jumps.at[jnp.searchsorted(stops, stops, side="right") - 1].add(problem.jumps)
    return (
        make_term(plan),
        Crossing(solver, stops, end, rtol, problem.atol, reverse and not plan.fixed, watch),
        make_controller(plan, method, problem, landings, end, watch),
        (sign, jumps, problem.rows, problem.params),
    )


def solve_trajectory(
    plan: Plan,
    method: Any,
    problem: Problem[Array],
    *,
    watch: bool = False,
    reverse: bool = False,
) -> tuple[Array, Trail[Array]]:
    """With `watch`, a trajectory that proves stiff ends early with the status `STIFF`.

    With `reverse`, the solve has reverse-mode derivatives in place of forward-mode ones.
    """
    term, solver, controller, args = assemble(plan, method, problem, watch=watch, reverse=reverse)
    saves, end = jnp.abs(problem.saves), controller.end
    solution = diffrax.diffeqsolve(
        term,
        solver,
        jnp.zeros_like(end),
        controller.beyond,
        None,
        problem.y0,
        args,
        saveat=diffrax.SaveAt(ts=saves),
        stepsize_controller=controller,
        adjoint=diffrax.RecursiveCheckpointAdjoint(min(CHECKPOINTS, plan.max_steps))
        if reverse
        else diffrax.ForwardMode(),
        max_steps=plan.max_steps,
        throw=False,
    )
    # With throw=False, diffrax leaves infinity in `ts` and `ys` where it did not save.
    # A solve of no length cannot fail, unless its start is not finite.
    still = jnp.where(jnp.isfinite(problem.y0).all(), Status.OK.value, Status.NOT_FINITE.value)
    status = jnp.where(end > 0, status_of(solution.result), still).astype(jnp.int32)
    ys = jnp.where(jnp.isfinite(solution.ts)[:, None], solution.ys, jnp.nan)  # pyright: ignore
    ys = jnp.where(saves[:, None] == 0, problem.y0, ys)
    steps, attempts = (
        jnp.where(end > 0, solution.stats[name], 0).astype(jnp.int32)
        for name in ("num_accepted_steps", "num_steps")
    )
    return ys, Trail(status, steps, attempts, jnp.int32(0))
