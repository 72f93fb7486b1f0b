"""One trajectory on `diffrax.diffeqsolve`, with the wrappers that give it stops and a status.

Time here is the distance from the start, so it rises in a backward solve too.
"""

# Pyright misreads the abstract variables and the enumerations of Equinox.
# pyright: reportIncompatibleVariableOverride=false, reportIncompatibleMethodOverride=false
# pyright: reportArgumentType=false, reportCallIssue=false

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from diffrax import RESULTS
from jaxtyping import Array

from ude.core import stiffness
from ude.core.problem import STIFF, Plan, Problem, Trail
from ude.core.solution import Status

SOLVERS = {"tsit5": diffrax.Tsit5, "dopri8": diffrax.Dopri8, "kvaerno5": diffrax.Kvaerno5}
CHECKPOINTS = 128

# diffrax has no result that means "stiff", so one that no explicit method returns stands in.
_FOUND_STIFF = RESULTS.singular
_STATUSES = (
    (RESULTS.successful, Status.OK.value),
    (RESULTS.max_steps_reached, Status.STEP_LIMIT.value),
    (RESULTS.dt_min_reached, Status.STEP_TOO_SMALL.value),
    (_FOUND_STIFF, STIFF),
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
    saves, stops = jnp.abs(problem.saves), jnp.abs(problem.stops)
    end, sign = saves[-1], jnp.where(problem.saves[-1] < 0, -1, 1).astype(saves.dtype)
    rtol, dt = problem.control
    solver = SOLVERS[method]() if isinstance(method, str) else method
    if not reverse and isinstance(solver, diffrax.AbstractRungeKutta):
        solver = eqx.tree_at(lambda s: s.scan_kind, solver, "lax", is_leaf=lambda x: x is None)
    # These interpolate at a far lower order than they step.
    lands = isinstance(solver, diffrax.AbstractImplicitSolver | diffrax.Dopri8)
    landings = jnp.sort(jnp.concatenate([stops, saves if lands else saves[-1:]]))
    beyond = 2 * end + 1
    # Stops that share a time are crossed at once, so the last of them carries all their jumps.
    jumps = jnp.zeros_like(problem.jumps)
    if len(stops):
        jumps = jumps.at[jnp.searchsorted(stops, stops, side="right") - 1].add(problem.jumps)

    def rate(time: Any, y: Array, args: tuple) -> Array:
        sign, _, rows, params = args  # the solver leaves only the current row
        return sign * plan.field(sign * jnp.asarray(time, y.dtype), y, rows[0], params)

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(rate),
        _Crossing(solver, stops, end, rtol, problem.atol, reverse and not plan.fixed, watch),
        jnp.zeros_like(end),
        beyond,
        None,
        problem.y0,
        (sign, jumps, problem.rows, problem.params),
        saveat=diffrax.SaveAt(ts=saves),
        stepsize_controller=_Landing(rtol, problem.atol, dt, landings, end, beyond, plan.fixed),
        adjoint=diffrax.RecursiveCheckpointAdjoint(min(CHECKPOINTS, plan.max_steps))
        if reverse
        else diffrax.ForwardMode(),
        max_steps=plan.max_steps,
        throw=False,
    )
    status = jnp.int32(Status.NOT_FINITE.value)
    for result, code in _STATUSES:
        status = jnp.where(solution.result == result, code, status)
    # A solve of no length cannot fail, unless its start is not finite.
    still = jnp.where(jnp.isfinite(problem.y0).all(), Status.OK.value, Status.NOT_FINITE.value)
    status = jnp.where(end > 0, status, still).astype(jnp.int32)
    ys = jnp.where(jnp.isfinite(solution.ts)[:, None], solution.ys, jnp.nan)  # pyright: ignore
    ys = jnp.where(saves[:, None] == 0, problem.y0, ys)
    steps, attempts = (
        jnp.where(end > 0, solution.stats[name], 0).astype(jnp.int32)
        for name in ("num_accepted_steps", "num_steps")
    )
    return ys, Trail(status, steps, attempts, jnp.int32(0))


def _norm(x: Array) -> Array:
    return optx.rms_norm(x)


class _CrossingState(NamedTuple):
    inner: Any
    crossed: Array
    evidence: Array
    steps: Array


class _Crossing(diffrax.AbstractWrappedSolver):
    """Applies the jumps and the row of the segment that a step starts in."""

    solver: diffrax.AbstractSolver
    stops: Array
    end: Array
    rtol: Array
    atol: Array
    guarded: bool = eqx.field(static=True)
    watch: bool = eqx.field(static=True)

    @property
    def term_structure(self) -> Any:
        return diffrax.AbstractTerm

    @property
    def interpolation_cls(self) -> Any:
        return self.solver.interpolation_cls

    @property
    def root_finder(self) -> Any:
        return self.solver.root_finder  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def scan_kind(self) -> Any:
        return self.solver.scan_kind  # pyright: ignore[reportAttributeAccessIssue]

    def order(self, terms: Any) -> Any:
        return self.solver.order(terms)

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def enter(self, time: Any, y: Array, args: tuple, crossed: Any) -> tuple[Array, tuple, Any]:
        sign, jumps, rows, params = args
        if not len(self.stops):
            return y, args, crossed
        now = jnp.searchsorted(self.stops, time, side="right").astype(jnp.int32)
        y = y + jnp.where(now > crossed, jumps[now - 1], 0)
        return y, (sign, None, rows[now][None], params), now

    def func(self, terms: Any, t0: Any, y0: Array, args: tuple) -> Array:
        y0, args, _ = self.enter(t0, y0, args, 0)
        return self.solver.func(terms, t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: tuple) -> _CrossingState:
        zero = jnp.int32(0)
        y0, args, _ = self.enter(t0, y0, args, zero)
        return _CrossingState(self.solver.init(terms, t0, t1, y0, args), zero, zero, zero)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, state: Any, made_jump: Any
    ) -> tuple:
        # Under vmap a finished trajectory is still stepped, and its result thrown away.
        t0, t1 = jnp.minimum(t0, self.end), jnp.minimum(t1, self.end)
        y0, args, crossed = self.enter(t0, y0, args, state.crossed)
        made_jump = crossed > state.crossed if len(self.stops) else False
        fixed = (self.solver, terms, t0, t1, made_jump, self.rtol, self.atol)
        take = _guarded_step if self.guarded else _plain_step
        y1, error, dense, inner, result = take((y0, args, state.inner), fixed)
        evidence = state.evidence
        if self.watch:
            pinned = _is_pinned(dense["k"], self.atol + self.rtol * jnp.abs(y1))
            evidence = jnp.clip(evidence + jnp.where(pinned, 1, -1), 0, stiffness.EVIDENCE)
            worth = jnp.maximum(stiffness.STEPS_LEFT, stiffness.TIMES_SPENT * state.steps)
            stiff = (evidence == stiffness.EVIDENCE) & (self.end - t1 > worth * (t1 - t0))
            result = RESULTS.where(stiff, _FOUND_STIFF, result)
        state = _CrossingState(inner, crossed, evidence.astype(jnp.int32), state.steps + 1)
        return y1, error, dense, state, result


def _is_pinned(k: Array, scale: Array) -> Array:
    *_, sixth, seventh = diffrax.Tsit5.tableau.a_lower
    apart = (seventh - np.append(sixth, 0)).astype(k.dtype)
    states = jnp.sum(apart[:, None] * k[:6], axis=0)
    return _norm((k[6] - k[5]) / scale) > stiffness.PINNED * _norm(states / scale)


def _plain_step(moving: tuple, fixed: tuple) -> tuple:
    (y0, args, state), (solver, terms, t0, t1, made_jump, *_) = moving, fixed
    return solver.step(terms, t0, t1, y0, args, state, made_jump)


@eqx.filter_custom_jvp
def _guarded_step(moving: tuple, fixed: tuple) -> tuple:
    return _plain_step(moving, fixed)


@_guarded_step.def_jvp
def _guarded_step_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Differentiate a step of no length in place of a wild one.

    A rejected step gets a cotangent of zero, but zero times its NaNs would spoil the gradient.
    """
    moving, (solver, terms, t0, t1, made_jump, rtol, atol) = primals
    trial = _plain_step(*primals)
    size = jnp.maximum(jnp.abs(moving[0]), jnp.abs(trial[0]))
    tame = _norm(trial[1] / (atol + rtol * size)) < 2
    fixed = (solver, terms, t0, jnp.where(tame, t1, t0), made_jump)
    _, slopes = eqx.filter_jvp(lambda moving: _plain_step(moving, fixed), (moving,), tangents[:1])
    return trial, slopes


class _LandingState(NamedTuple):
    pid: Any
    step: Array
    """The step size that error control asked for, before it was cut to land."""
    base: Array
    taken: Array
    """With a fixed step, how many have been taken since the last landing, at `base`."""


class _Landing(diffrax.AbstractAdaptiveStepSizeController):
    """Fixed or PID-controlled steps, cut to land exactly on the given times.

    The solve is given an end far `beyond` the true one, to which this controller skips when it is
    done. diffrax stretches a step that ends near its end, and could pass a stop in doing so.
    """

    rtol: Array
    atol: Array
    dt: Array
    landings: Array
    end: Array
    beyond: Array
    fixed: bool = eqx.field(static=True)

    @property
    def norm(self) -> Callable[[Array], Array]:
        return _norm

    @property
    def pid(self) -> diffrax.PIDController:
        return diffrax.PIDController(self.rtol, self.atol)

    def wrap(self, direction: Any) -> "_Landing":
        return self

    def limit(self, start: Array) -> Array:
        index = jnp.searchsorted(self.landings, start, side="right")
        return jnp.minimum(self.landings[jnp.minimum(index, len(self.landings) - 1)], self.end)

    def aim(self, start: Array, state: _LandingState) -> Array:
        limit = self.limit(start)
        if self.fixed:
            target = state.base + (state.taken + 1) * self.dt
            return jnp.where(target >= limit * (1 - 4 * jnp.finfo(limit.dtype).eps), limit, target)
        return jnp.where(start + 1.01 * state.step >= limit, limit, start + state.step)

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Any,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> tuple[Array, _LandingState]:
        pid, step = None, self.dt
        if not self.fixed:
            y0, args = jax.lax.stop_gradient((y0, args))
            step, pid = self.pid.init(terms, t0, t1, y0, None, args, func, error_order)
            step = jnp.where(step > 0, step, 1e-6 * self.end).astype(self.end.dtype)
        state = _LandingState(pid, step, jnp.zeros_like(step), jnp.int32(0))
        return self.aim(jnp.zeros_like(step), state), state

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1: Any, args: Any, error: Any, order: Any, state: Any
    ) -> tuple:
        y0, y1, error = jax.lax.stop_gradient((y0, y1, error))
        finite, landed = jnp.isfinite(y1).all(), t1 >= self.limit(t0)
        if self.fixed:
            keep, stuck = finite, ~finite | (t1 <= t0)
            base, taken = jnp.where(landed, t1, state.base), jnp.where(landed, 0, state.taken + 1)
            state = state._replace(base=base, taken=taken)
        else:
            error = jnp.where(finite, error, jnp.inf)
            keep, _, step, _, pid, _ = self.pid.adapt_step_size(
                jnp.zeros_like(t0), t1 - t0, y0, jnp.where(finite, y1, y0), args, error, order,
                state.pid,
            )  # fmt: skip
            step = jnp.where(keep & landed, jnp.maximum(step, state.step), step)
            # Rounding can make a step longer than was asked, and a retry must still shrink.
            step = jnp.where(keep, step, jnp.minimum(step, 0.9 * state.step))
            info = jnp.finfo(step.dtype)
            stuck = ~(step > 2 * info.eps * t0 + info.tiny)
            state = state._replace(pid=pid, step=step)
        start = jnp.where(keep, t1, t0)
        done = start >= self.end
        failure = RESULTS.where(finite, RESULTS.dt_min_reached, RESULTS.nonfinite)
        result = RESULTS.where(stuck & ~(done & keep), failure, RESULTS.successful)
        start, target = (jnp.where(done, self.beyond, t) for t in (start, self.aim(start, state)))
        return keep, start, target, False, state, result
