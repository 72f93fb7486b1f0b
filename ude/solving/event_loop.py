"""One trajectory with events, on diffrax's solvers. `diffeqsolve` cannot go on after an event.

Each turn of the loop acts on one instant, if one is due, and then attempts a step, unless another
is. Steps land on the save times and the stops, and are cut back to the first crossing.
"""

# Pyright misreads the modules and the enumerations of Equinox.
# pyright: reportArgumentType=false, reportCallIssue=false, reportAttributeAccessIssue=false

from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ude.core.problem import Plan, Problem, Trail
from ude.core.solution import Status
from ude.solving import crossings, diffrax_parts
from ude.solving.diffrax_control import Landing, LandingState
from ude.solving.diffrax_steps import Crossing
from ude.solving.instants import Moment, System, act, follow

_RUNNING = -2


class _Carry(NamedTuple):
    now: Moment
    solver: Any
    jumped: Array
    """Whether the slope that the solver keeps is out of date."""
    control: LandingState
    cut: Array
    """The time at which the next attempt must end at the latest."""
    saved: Array
    fired: Array
    trail: Trail[Array]
    ys: Any
    log: Any


def _select(wanted: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), new, old)


def _fail(carry: _Carry, where: Array, status: Any) -> _Carry:
    status = jnp.where(where & (carry.trail.status == _RUNNING), status, carry.trail.status)
    return carry._replace(trail=carry.trail._replace(status=status.astype(jnp.int32)))


class _Loop:
    def __init__(
        self, plan: Plan, method: Any, problem: Problem[Array], watch: bool, reverse: bool
    ) -> None:
        self.plan, self.problem, self.system = plan, problem, System(plan, problem)
        still, end = self.system.still, self.system.end
        self.saves, self.term = jnp.abs(still.saves), diffrax_parts.make_term(plan)
        self.next_save = jnp.searchsorted(self.saves, self.saves, side="right").astype(jnp.int32)
        rtol, atol = still.control[0], still.atol
        landings = jnp.sort(jnp.concatenate([jnp.abs(still.stops), self.saves]))
        self.controller = diffrax_parts.make_controller(plan, method, still, landings, end, watch)
        solver = _with_tolerances(diffrax_parts.make_solver(method, reverse), self.controller)
        self.interpolates, guarded = diffrax_parts.interpolates(solver), reverse and not plan.fixed
        self.solver = Crossing(solver, still.stops[:0], end, rtol, atol, guarded, watch)

    def args(self, crossed: Array) -> tuple:
        return self.system.sign, None, self.problem.rows[crossed][None], self.problem.params

    def start(self) -> _Carry:
        problem, system, size = self.problem, self.system, len(self.problem.y0)
        zero, count = jnp.zeros_like(system.end), jnp.int32(0)
        # An input's earlier knots are all stops at the start. Only the last gets a turn.
        crossed = jnp.maximum(jnp.sum(system.stops == 0, dtype=jnp.int32) - 1, 0)
        y = problem.y0 + system.jumps.sum(0, where=jnp.arange(len(system.jumps))[:, None] < crossed)
        blank = jnp.zeros(len(self.plan.events), y.dtype)
        now = Moment(
            zero, y, crossed, crossings.Watch(blank, blank, blank), blank > 0, blank > 0, zero
        )
        task, args = (self.term, zero, self.controller.beyond, y), self.args(crossed)
        order = self.solver.error_order(self.term)
        _, control = self.controller.init(*task, None, args, self.solver.func, order)
        return _Carry(
            now,
            self.solver.init(*task, args),
            jnp.bool_(True),
            control,
            zero + jnp.inf,
            jnp.sum(self.saves == 0, dtype=jnp.int32),
            count,
            Trail(jnp.int32(_RUNNING), count, count, count),
            jnp.zeros((len(self.saves), size), y.dtype),
            jnp.zeros((self.plan.max_events, size + 2), y.dtype),
        )

    def is_due(self, now: Moment) -> Array:
        return now.due.any() | self.system.is_at_stop(now.time, now.crossed)

    def turn(self, carry: _Carry) -> _Carry:
        running = carry.trail.status == _RUNNING
        acts = running & (self.is_due(carry.now) | (carry.trail.attempts == 0))
        carry = self.instant(carry, acts)
        free = (carry.trail.status == _RUNNING) & ~self.is_due(carry.now)
        carry = self.attempt(carry, free & (carry.now.time < self.system.end))
        arrived = (carry.now.time >= self.system.end) & ~carry.now.due.any()
        carry = _fail(carry, arrived, Status.OK.value)
        return _fail(carry, carry.trail.attempts >= self.plan.max_steps, Status.STEP_LIMIT.value)

    def instant(self, carry: _Carry, acts: Array) -> _Carry:
        idle = (carry.now, False, False, jnp.zeros(carry.log.shape[1], carry.log.dtype))
        result = jax.lax.cond(
            eqxi.unvmap_any(acts), lambda: act(self.system, idle[0]), lambda: idle
        )
        now, fires, halts, entry = _select(acts, result, idle)
        room = carry.fired < self.plan.max_events
        log = carry.log.at[carry.fired * room].set(entry, pred=fires & room)
        carry = carry._replace(
            now=now, jumped=carry.jumped | acts, fired=carry.fired + (fires & room), log=log
        )
        carry = _fail(carry, fires & ~room, Status.EVENT_LIMIT.value)
        finite = jnp.isfinite(now.y).all() & ~jnp.isnan(now.watch.side).any()
        return _fail(_fail(carry, ~finite, Status.NOT_FINITE.value), halts, Status.STOPPED.value)

    def attempt(self, carry: _Carry, active: Array) -> _Carry:
        now, old, t0 = carry.now, carry.control, carry.now.time
        # Under vmap a trajectory that is waiting or done takes a step of no length.
        t1 = jnp.where(active, jnp.minimum(self.controller.aim(t0, old), carry.cut), t0)
        args, order = self.args(now.crossed), self.solver.error_order(self.term)
        y1, error, dense, solver, outcome = self.solver.step(
            self.term, t0, t1, now.y, args, carry.solver, carry.jumped
        )
        error = jax.tree.map(lambda x: jnp.where(jnp.isnan(x), jnp.inf, x), error)
        keep, _, _, _, control, result = self.controller.adapt_step_size(
            t0, t1, now.y, y1, args, error, order, old
        )

        size, eps = t1 - t0, jnp.finfo(t1.dtype).eps
        ulp = eps * jnp.maximum(t1, eps * self.system.end)  # or a root at 0 is chased without end

        def point(part: Array, y1: Array, dense: Any) -> tuple[Array, Array]:
            inside = self.solver.interpolation_cls(t0=0 * size, t1=size, **dense).evaluate(part)
            return _select(part < size, (t0 + part, inside), (t1, y1))

        def conditions(part: Array) -> Array:
            time, y = point(part, *jax.lax.stop_gradient((y1, dense)))
            return self.system.conditions(time, y, now.crossed)

        keep &= active
        blur = jnp.where(t1 >= self.controller.limit(t0), 8 * ulp, 0)
        found = crossings.search(conditions, now.watch, size, blur, keep)
        part, (time, y) = found.part, point(found.part, y1, dense)
        # A coarse interpolant only says where to end the step when it is tried again.
        rough = (part < 0.99 * size) & (not self.interpolates)
        blurred = (found.growth < 1) & (not self.plan.fixed)
        retry = keep & (rough | blurred) & (size > 1000 * ulp)
        cut = t0 + jnp.where(blurred, size / 3, 1.003 * part + 2 * ulp)
        shorter = jnp.where(retry & blurred, size / 3, old.step)
        keep &= ~retry
        early = (time < t1) | (t1 == carry.cut)
        if self.plan.fixed:
            control = _select(early, control._replace(base=time, taken=0), control)
        else:
            step = jnp.where(t1 == carry.cut, jnp.maximum(control.step, old.step), control.step)
            most = jnp.maximum(found.growth * size, old.step)
            control = control._replace(step=jnp.where(keep, jnp.minimum(step, most), control.step))

        later = Moment(time, y, now.crossed, found.watch, found.due, found.due, 0 * t0)
        index = jnp.minimum(carry.saved, len(self.saves) - 1)
        saves = keep & (time >= self.saves[index])
        trail = carry.trail
        carry = carry._replace(
            now=_select(keep, later, now),
            solver=_select(keep, solver, carry.solver),
            jumped=carry.jumped & ~keep,
            control=_select(active & ~retry, control, old._replace(step=shorter)),
            cut=jnp.where(retry, cut, jnp.where(keep, jnp.inf, carry.cut)),
            saved=jnp.where(saves, self.next_save[index], carry.saved),
            trail=trail._replace(steps=trail.steps + keep, attempts=trail.attempts + active),
            ys=carry.ys.at[index].set(y, pred=saves),
        )
        carry = _fail(carry, keep & found.undefined, Status.NOT_FINITE.value)
        for happened, status in ((keep, outcome), (active, result)):
            code = diffrax_parts.status_of(status)
            carry = _fail(carry, happened & (code != Status.OK.value), code)
        return carry

    def result(self, carry: _Carry) -> Array:
        system, saves = self.system, self.saves
        ys = jnp.where(
            saves[:, None] == 0, self.problem.y0, carry.ys[jnp.searchsorted(saves, saves)]
        )
        stops = jnp.abs(system.still.stops)
        segments = jnp.maximum(jnp.searchsorted(stops, saves), jnp.sum(stops == 0))
        reached = (jnp.arange(len(saves)) < carry.saved)[:, None]
        slopes = jnp.where(reached, jax.vmap(system.slope)(saves, ys, segments), 0)
        ys = follow(ys, slopes, system.sign * self.problem.saves[:, None])
        stopped = carry.trail.status == Status.STOPPED.value
        ys = jnp.where(reached, ys, jnp.where(stopped, carry.now.y, jnp.nan))
        log = jnp.where(jnp.arange(len(carry.log))[:, None] < carry.fired, carry.log, jnp.nan)
        return jnp.concatenate([jnp.pad(ys, ((0, 0), (0, 2))), log])


def _with_tolerances(solver: Any, controller: Landing) -> Any:
    """An implicit solver takes the tolerances that it was not given from the controller."""
    if not isinstance(solver, diffrax.AbstractImplicitSolver):
        return solver
    unset = diffrax.Kvaerno5().root_finder.rtol
    for name in ("rtol", "atol", "norm"):
        if getattr(solver.root_finder, name) is unset:
            where = lambda s, name=name: getattr(s.root_finder, name)  # noqa: E731
            solver = eqx.tree_at(where, solver, getattr(controller, name))
    return solver


def solve_trajectory(
    plan: Plan, method: Any, problem: Problem[Array], *, watch: bool = False, reverse: bool = False
) -> tuple[Array, Trail[Array]]:
    """As `diffrax_parts.solve_trajectory`, but its derivatives cover the times too."""
    loop = _Loop(plan, method, problem, watch, reverse)
    carry = eqxi.while_loop(
        lambda carry: carry.trail.status == _RUNNING,
        loop.turn,
        loop.start(),
        buffers=lambda carry: (carry.ys, carry.log),
        kind="checkpointed" if reverse else "lax",
        checkpoints=diffrax_parts.CHECKPOINTS,
    )
    return loop.result(carry), carry.trail
