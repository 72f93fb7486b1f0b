"""The loop of one trajectory: error control, roots, stops and statuses.

Each turn attempts a step, and then does one act if one is due. The loop is written for `vmap`: a
trajectory that waits, or has ended, takes a step of no length and keeps what it had.
"""

from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ude.core import stiffness
from ude.core.control import cell_of, scattered
from ude.core.jaxprs import all_equations, function_of
from ude.core.problem import STIFF, Operands, Path, Plan, SolveStats
from ude.core.solution import Status
from ude.solving.diffrax import accuracy, roots
from ude.solving.diffrax.methods import Carried, Method, Rates, Taken, is_pinned, where
from ude.switching import instants
from ude.switching.hybrid import Hybrid, Modes, Point, hybrid_of
from ude.switching.instants import Facts, Watch

_STEEP_AT_ZERO = ("sqrt", "cbrt", "pow", "log")
_OUTCOMES = {
    instants.HALTS: Status.STOPPED,
    instants.NEEDS_SLOT: Status.STEP_TOO_SMALL,
    instants.UNDEFINED: Status.NOT_FINITE,
}


class StepperState(NamedTuple):
    time: Array
    now: Carried
    flags: PyTree
    tangent: Carried | None
    delay: Array
    """The tangent of the last act's time."""
    restart: Array
    step: Array
    """The size that error control asks for."""
    base: Array
    taken: Array
    """With a fixed step, how many have been taken since the last landing, at `base`."""
    cut: Array
    """The time at which the next step must end at the latest."""
    sizes: accuracy.Sizes
    evidence: Array
    crossed: Array
    """How many stops lie behind."""
    modes: Modes
    watch: Watch
    pending: Array
    crossing: Array
    stats: SolveStats[Array]
    active: Array


class Stepped(NamedTuple):
    """What is needed to take a step again. If it is not `kept`, the rest means nothing."""

    kept: Array
    start: Array
    end: Array
    reached: Array
    share: Array
    """The time at which a root ended the step, and its share of the step. With no root, 2."""
    before: Carried
    flags: PyTree
    restart: Array
    crossed: Array
    modes: Modes
    saved: tuple[Array, Array]
    """How many saves lay behind before it, and after."""


class Acted(NamedTuple):
    """Likewise for the act that followed."""

    done: Array
    crosses: Array
    halts: Array
    time: Array
    y: Array
    facts: Facts | None
    fired: Array
    """The row of the log."""


def sliding_hybrid(plan: Plan) -> Hybrid:
    """This engine has one tier. It pays for sliding only while some trajectory slides."""
    return hybrid_of(plan, hybrid_of(plan).rooms[-1])


def rates_of(hybrid: Hybrid, way: Array, row: Array, params: tuple, modes: Modes) -> Rates:
    return lambda time, y: way * hybrid.flow(Point(way * time, y, row, params), modes, lazy=True)[0]


def restarted(
    hybrid: Hybrid, problem: Operands, at: Point, modes: Modes, restart: Array, start: Carried
) -> Carried:
    """After a stop or an act, a step starts from a state that meets the constraints."""
    if not hybrid.field.mass or not (hybrid.count or len(problem.stops)):
        return start
    return start._replace(y=jnp.where(restart, hybrid.consistent(at, modes.mode), start.y))


def last_of_each(plan: Plan, stops: Array) -> Array:
    """For each stop, the last that is crossed with it. With switches each is an act of its own."""
    if hybrid_of(plan).count:
        return jnp.arange(len(stops))
    return jnp.searchsorted(jnp.abs(stops), jnp.abs(stops), side="right") - 1


class Stepper:
    def __init__(
        self,
        plan: Plan,
        method: Any,
        problem: Operands[Array],
        tangents: Operands[Array | None] | None = None,
        wanted: tuple[Array, Array] | None = None,
        *,
        watches: bool = False,
    ) -> None:
        """A derivative goes on until it has the `wanted` counts of saves and of events.

        If it `watches`, a trajectory that proves stiff ends early with the status `STIFF`.
        """
        self.plan, self.problem, self.tangents, self.wanted = plan, problem, tangents, wanted
        self.hybrid, self.watches = sliding_hybrid(plan).forward, watches
        self.saves, self.end = jnp.abs(problem.saves), jnp.abs(problem.saves[-1])
        self.way = jnp.where(problem.saves[-1] < 0, -1, 1).astype(self.end.dtype)
        self.eps, self.last = jnp.finfo(self.end.dtype).eps, last_of_each(plan, problem.stops)
        rtol, self.dt, tangent_rtol = problem.control
        self.tolerances = accuracy.Tolerances(rtol, tangent_rtol, problem.atol, plan.follows)
        self.method = Method(method, rtol, problem.atol, plan.field.mass)
        self.stops = jnp.append(jnp.abs(problem.stops), jnp.inf)

    def _jump(self, jumps: Array | None, crossed: Array) -> Array:
        """Of all the stops that are crossed with the next one."""
        if jumps is None or not len(jumps):
            return jnp.zeros_like(self.problem.y0)
        return jnp.zeros_like(jumps).at[self.last].add(jumps)[self.last[crossed]]

    def _rates(self, at: StepperState, row: Array, params: tuple) -> Rates:
        return rates_of(self.hybrid, self.way, row, params, at.modes)

    def _jvp(self, function: Any, at: StepperState, values: tuple, slopes: tuple) -> tuple:
        """Of `function(*values, row, params)`, which also gives something with no derivative."""
        assert self.tangents is not None
        given = [
            None if (x := self.tangents.rows) is None else x[at.crossed],
            *self.tangents.params,
        ]
        others = [self.problem.rows[at.crossed], *self.problem.params]
        moving = [i for i, x in enumerate(given) if x is not None]

        def of_moving(values: tuple, new: list[Array]) -> tuple:
            whole = function_of(moving, lambda row, *params: function(*values, row, params), others)
            return whole(*new)

        primals, tangents = ([each[i] for i in moving] for each in (others, given))
        return jax.jvp(of_moving, (values, primals), (slopes, tangents), has_aux=True)

    def begin(self, active: Array) -> StepperState:
        problem, hybrid, zero, none = self.problem, self.hybrid, 0 * self.end, jnp.int32(0)
        filled = zip(hybrid.modes_spec(), (1, 0, 0, -1), strict=True)
        modes = Modes(*(jnp.full(x.shape, value, x.dtype) for x, value in filled))
        rates = rates_of(hybrid, self.way, problem.rows[0], problem.params, modes)
        now, flags = self.method.begin(rates, zero, self.end, problem.y0)
        tangent = None
        if self.tangents is not None:
            tangent = jax.tree.map(jnp.zeros_like, now)
            tangent = tangent if self.tangents.y0 is None else tangent._replace(y=self.tangents.y0)
        step = 1e-3 * self.end
        if any(e.primitive.name in _STEEP_AT_ZERO for e in all_equations(self.plan.field.jaxpr)):
            # The error of a step that starts at a root's zero is many times its estimate.
            step = jnp.where((problem.y0 == 0).any(), 1e-6 * step, step)
        finite = jnp.isfinite(problem.y0).all()
        status = jnp.where(finite, Status.OK.value, Status.NOT_FINITE.value).astype(jnp.int32)
        stats = SolveStats(
            status, none, none, none, jnp.sum(self.saves == 0, dtype=jnp.int32), none
        )
        blank = jnp.zeros(hybrid.count, zero.dtype)
        return StepperState(
            time=zero,
            now=now,
            flags=flags,
            tangent=tangent,
            delay=zero,
            restart=jnp.bool_(True),
            step=step,
            base=zero,
            taken=zero,
            cut=zero + jnp.inf,
            sizes=accuracy.Sizes(
                jnp.zeros((1 + bool(tangent), len(now.y)), zero.dtype), *[none] * 3
            ),
            evidence=none,
            crossed=none,
            modes=modes,
            watch=Watch(blank - jnp.inf, blank, blank),
            pending=jnp.bool_(hybrid.count > 0),
            crossing=jnp.bool_(False),
            stats=stats,
            active=active & finite & (self.end > 0) & ~self._has_enough(stats),
        )

    def _has_enough(self, stats: SolveStats[Array]) -> Array:
        if self.wanted is None:
            return jnp.bool_(False)
        saves, events = self.wanted
        return (saves < len(self.saves)) & (stats.saved >= saves) & (stats.fired >= events)

    def _at_stop(self, at: StepperState) -> Array:
        return (self.stops[at.crossed] <= at.time) & (at.time < self.end)

    def turn(self, at: StepperState) -> tuple[StepperState, Stepped, Acted, tuple]:
        """The last result is what the saves and the log are made of: the step's interpolant, the
        state at its end, and the event's row. With a tangent, they are its own."""
        waits = at.pending | self._at_stop(at)
        at, stepped, dense = self._attempt(at, at.active & ~waits)
        end = (at.tangent or at.now).y
        acts = at.active & (at.stats.status == Status.OK.value) & (at.pending | self._at_stop(at))
        attempts = at.stats.attempts + (at.active & waits & at.pending)
        at, acted, entry = self._act(at._replace(stats=at.stats._replace(attempts=attempts)), acts)
        enough = ((at.time >= self.end) & ~at.pending) | self._has_enough(at.stats)
        at = _fail(at, at.active & ~enough & (attempts >= self.plan.max_steps), Status.STEP_LIMIT)
        active = at.active & ~enough & (at.stats.status == Status.OK.value)
        return at._replace(active=active), stepped, acted, (dense, end, entry)

    def _attempt(self, at: StepperState, trying: Array) -> tuple[StepperState, Stepped, PyTree]:
        plan, t0, stats = self.plan, at.time, at.stats
        horizon = self.saves[jnp.minimum(stats.saved, len(self.saves) - 1)]
        limit = jnp.minimum(
            self.stops[at.crossed], self.end if self.method.interpolates else horizon
        )
        t1 = at.base + (at.taken + 1) * self.dt if plan.fixed else t0 + at.step
        t1 = (cell_of(t0, self.dt) + 1) * self.dt if plan.noise else t1
        lands = t1 >= limit * (1 - 4 * self.eps) if plan.fixed else t0 + 1.01 * at.step >= limit
        t1 = jnp.where(lands, limit, t1)
        lands, t1 = lands | (at.cut < t1), jnp.where(trying, jnp.minimum(t1, at.cut), t0)

        def take(start: Carried, row: Array, params: tuple) -> tuple:
            rates, point = self._rates(at, row, params), Point(self.way * t0, start.y, row, params)
            start = restarted(self.hybrid, self.problem, point, at.modes, at.restart, start)
            return self.method.step(rates, t0, t1, start, at.flags, at.restart)

        if at.tangent is None:
            step, (flags, solved) = take(at.now, self.problem.rows[at.crossed], self.problem.params)
            steps: list[Taken] = [step]
        else:
            *steps, (flags, solved) = self._jvp(take, at, (at.now,), (at.tangent,))
        finite = solved & jnp.isfinite(steps[0].end.y + steps[0].error).all()
        if plan.fixed:
            kept, scale, new = (
                trying & finite & (t1 > t0),
                jnp.zeros((1, len(at.now.y)), t0.dtype),
                at,
            )
            stuck = ~kept
        else:
            kept, scale, new = self._control(at, steps, t1, horizon, lands, trying & finite)
            new = where(trying, new, at)
            stuck = ~(new.step > 2 * self.eps * t0 + jnp.finfo(t0.dtype).tiny)

        reached, share, ends = t1, 2 + 0 * t1, [step.end for step in steps]
        if self.hybrid.count:
            new, kept, reached, share = self._land(
                new, at.step, steps[0], scale[0], t1, limit, kept
            )
            inside = [self.method.inside(step.dense, share) for step in steps]
            pairs = zip(ends, inside, strict=True)
            ends = [end._replace(y=jnp.where(share <= 1, y, end.y)) for end, y in pairs]
            lands |= share <= 1
        saved = jnp.searchsorted(self.saves, reached, side="right").astype(jnp.int32)
        later = new._replace(
            time=reached,
            now=ends[0],
            tangent=at.tangent and ends[1],
            flags=flags,
            restart=jnp.bool_(False),
            base=jnp.where(lands, reached, at.base),
            taken=jnp.where(lands, 0, at.taken + 1),
            stats=stats._replace(steps=stats.steps + 1, saved=saved),
        )
        if self.watches:
            later = self._watch(
                later, jnp.concatenate([s.dense["k"] for s in steps], 1), scale, t1 - t0
            )
        new = where(kept, later, new)
        new = new._replace(stats=new.stats._replace(attempts=stats.attempts + trying))
        cause = jnp.where(finite, Status.STEP_TOO_SMALL.value, Status.NOT_FINITE.value)
        new = _fail(new, trying & stuck & (new.time < self.end), cause)
        known = (at.now, at.flags, at.restart, at.crossed, at.modes, (stats.saved, new.stats.saved))
        return new, Stepped(kept, t0, t1, reached, share, *known), steps[-1].dense

    def _control(
        self,
        at: StepperState,
        steps: list[Taken],
        t1: Array,
        horizon: Array,
        lands: Array,
        fit: Array,
    ) -> tuple[Array, Array, StepperState]:
        """Whether the step passes, its tolerances, and the size of the next."""
        size, pace = t1 - at.time, self.method.pace
        rows = [(pace(s.dense, 0 * t1), pace(s.dense, 0 * t1 + 1), s.end.y, s.error) for s in steps]
        start = jnp.stack([each.y for each in (at.now, at.tangent) if each])
        first, last, end, error = map(jnp.stack, zip(*rows, strict=True))
        trial = accuracy.TrialStep(start, first, last, end, error, at.time, size)
        error, scale, sizes = accuracy.judge(self.tolerances, at.sizes, trial, horizon, self.end)
        kept, error = fit & (error <= 1), jnp.where(fit, error, jnp.inf)
        factor = jnp.clip(
            0.9 * error ** (-1 / self.method.error_order), jnp.where(kept, 1, 0.2), 10
        )
        # Rounding can make a step longer than was asked, and a retry must still shrink.
        step = jnp.where(kept, size, jnp.minimum(size, at.step)) * factor
        # A step that was cut short to land says little about the next one.
        step = jnp.where(kept & lands, jnp.maximum(step, at.step), step)
        sizes = where(fit, sizes, at.sizes)
        return kept, scale, at._replace(step=accuracy.shortened(sizes, step, t1), sizes=sizes)

    def _watch(self, at: StepperState, k: Array, scale: Array, size: Array) -> StepperState:
        steps = stiffness.steps_left(len(at.now.y))
        slow = self.end - at.time > size * jnp.maximum(
            steps, stiffness.TIMES_SPENT * at.stats.attempts
        )
        change = jnp.where(is_pinned(k, scale.ravel()), 1, -1)
        evidence = jnp.maximum(at.evidence + slow * change, 0).astype(jnp.int32)
        return _fail(at._replace(evidence=evidence), evidence >= stiffness.EVIDENCE, STIFF)

    def _land(
        self,
        at: StepperState,
        asked: Array,
        step: Taken,
        scale: Array,
        t1: Array,
        limit: Array,
        kept: Array,
    ) -> tuple[StepperState, Array, Array, Array]:
        """Ends the step at its first root. Gives whether it is kept, and that time and share."""
        t0, size, ulp = at.time, t1 - at.time, self.eps * jnp.maximum(t1, self.eps * self.end)
        row, way = self.problem.rows[at.crossed], scattered(scale.shape, scale.dtype)

        def time_at(share: Array) -> Array:
            return jnp.where(share < 1, jnp.minimum(t0 + share * size, t1), t1)

        def margins(share: Array, nudge: Array) -> Array:
            y = self.method.inside(step.dense, share) + nudge * way * scale
            point = Point(self.way * time_at(share), y, row, self.problem.params)
            return self.hybrid.margins(point, at.modes, lazy=True)

        gap = jnp.maximum(ulp / size, 0.1 * self.tolerances.rtol * self.hybrid.layered)
        share, found, growth, watch = roots.search(margins, at.watch, kept, gap)
        roomy = size > 1000 * ulp
        coarse = kept & roomy & (growth < 1) & (not self.plan.fixed)
        # A rough interpolant only says where to end the step when it is taken again.
        retakes = self.hybrid.guides or not self.method.interpolates
        early = found & roomy & ~coarse & (share < 1 - 1e-4 - 16 * ulp / size) & retakes
        cut = t0 + jnp.where(share < 0.99, 1.003, 1.00003) * share * size + 4 * ulp
        most = jnp.where(coarse, size, jnp.maximum(size, asked))
        most *= jnp.where(roomy, growth, jnp.maximum(growth, 2))
        at = at._replace(
            cut=jnp.where(early, cut, jnp.where(kept, jnp.inf, at.cut)),
            step=jnp.where(kept, jnp.minimum(at.step, most), at.step),
        )
        kept &= ~coarse & ~early
        landed = at._replace(watch=watch, pending=found, crossing=jnp.bool_(False), delay=0 * t0)

        # A root within rounding of a landing, or of a save, is at that time.
        root = time_at(share)
        near = jnp.minimum(root + 8 * ulp, t1)
        before = jnp.searchsorted(self.saves, near, side="right")
        time = jnp.maximum(root, jnp.where(before > 0, self.saves[before - 1], 0))
        time = jnp.where((t1 == limit) & (near >= t1), t1, time)
        return where(kept, landed, at), kept, time, jnp.where(found, share, 2)

    def _act(self, at: StepperState, due: Array) -> tuple[StepperState, Acted, Array]:
        """Crosses a stop, or else does what is pending. Stops that share a time act as one."""
        problem, hybrid, y = self.problem, self.hybrid, at.now.y
        crosses = due & self._at_stop(at) & (~at.pending | at.crossing)
        crossed = at.crossed
        if len(problem.stops):
            crossed = jnp.where(crosses, self.last[at.crossed] + 1, crossed).astype(jnp.int32)
        jump = jnp.where(crosses, self._jump(problem.jumps, at.crossed), 0)
        new = at._replace(crossed=crossed, restart=jnp.bool_(True), crossing=crosses)
        new = new._replace(now=at.now._replace(y=y + jump))
        facts, entry = None, jnp.zeros(len(y) + 2, y.dtype)
        if hybrid.count:
            clock = jnp.maximum(at.time, self.eps * self.end)
            given = (self.way, clock, crosses.astype(y.dtype), jump, problem.rows[crossed])

            def act() -> tuple[StepperState, Facts, Array]:
                return self._switch(at, new, instants.InstantSetting(*given))

            skipped = (new, Facts(y, y, *[0 * clock - 1] * 3), entry)
            new, facts, entry = jax.lax.cond(eqxi.unvmap_any(due), act, lambda: skipped)
        if new.tangent is not None and self.tangents is not None:
            kick = jnp.where(crosses, self._jump(self.tangents.jumps, at.crossed), 0)
            new = new._replace(tangent=new.tangent._replace(y=new.tangent.y + kick))
        halts, full = (new.stats.status == s.value for s in (Status.STOPPED, Status.EVENT_LIMIT))
        acted = Acted(due & ~full, crosses, due & halts, at.time, y, facts, at.stats.fired)
        return where(due, new, at), acted, entry

    def _switch(
        self, at: StepperState, new: StepperState, given: instants.InstantSetting
    ) -> tuple[StepperState, Facts, Array]:
        problem, hybrid, tangents = self.problem, self.hybrid, self.tangents
        point = Point(self.way * at.time, at.now.y, problem.rows[at.crossed], problem.params)
        varied = tuple(x is not None for x in tangents.params) if tangents else ()
        done = instants.act(hybrid, point, at.modes, at.watch, given, varied, lazy=True)
        entry = jnp.hstack([point.y, point.time, done.facts.fired - hybrid.switches])
        if tangents is not None and at.tangent is not None and hybrid.moves:

            def carry(y: Array, delay: Array, row: Array, params: tuple) -> tuple:
                moved = Point(point.time, y, row, params)
                return instants.carry(hybrid, moved, delay, at.modes.mode, done.facts), None

            own = 0 if tangents.stops is None else jnp.append(tangents.stops, 0)[at.crossed]
            slopes = (at.tangent.y, jnp.where(given.crosses > 0, own, at.delay))
            y, delay, entry = self._jvp(carry, at, (point.y, 0 * at.delay), slopes)[1]
            new, entry = (
                new._replace(tangent=at.tangent._replace(y=y), delay=delay),
                jnp.append(entry, 0),
            )
        fires = done.facts.fired >= 0
        logs = fires & (at.stats.fired < self.plan.max_events)
        new = new._replace(
            now=at.now._replace(y=done.y),
            modes=done.modes,
            watch=done.watch,
            pending=done.outcome == instants.PENDING,
            stats=at.stats._replace(fired=at.stats.fired + logs),
        )
        new = _fail(new, fires & ~logs, Status.EVENT_LIMIT)
        for outcome, status in _OUTCOMES.items():
            new = _fail(new, done.outcome == outcome, status)
        return new, done.facts, entry

    def run(self, active: Array) -> tuple[Path[Array], SolveStats[Array]]:
        """The saves and the log, or their tangent. What was not reached is NaN."""
        saves, first, count = self.saves, self.begin(active), len(self.saves)

        def shown(at: StepperState, time: Array, y: Array) -> Array:
            if not self.plan.slopes:
                return y
            return self.way * self._rates(at, self.problem.rows[at.crossed], self.problem.params)(
                time, y
            )

        def turn(carry: tuple[StepperState, Path]) -> tuple[StepperState, Path]:
            old, (ys, log) = carry
            at, step, acted, (dense, end, entry) = self.turn(old)

            def save(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                i, ys = carry
                share = (saves[i] - step.start) / (step.end - step.start)
                y = jnp.where(saves[i] < step.reached, self.method.inside(dense, share), end)
                place = jnp.where(i < step.saved[1], i, count)
                return i + 1, ys.at[place].set(shown(old, saves[i], y), mode="drop")

            more = lambda carry: eqxi.unvmap_any(carry[0] < step.saved[1])  # noqa: E731
            _, ys = jax.lax.while_loop(more, save, (step.saved[0], ys))
            if len(log):
                place = jnp.where(at.stats.fired > acted.fired, acted.fired, len(log))
                log = log.at[place].set(entry, mode="drop")
            return at, Path(ys, log)

        blank = Path(*(jnp.full(s, jnp.nan, saves.dtype) for s in self.plan.path_shapes(count)))
        at, (ys, log) = jax.lax.while_loop(
            lambda carry: eqxi.unvmap_any(carry[0].active), turn, (first, blank)
        )
        # After a stop, every later save holds the last state.
        stats, last = at.stats, (at.tangent or at.now).y * (not self.plan.slopes)
        stopped = stats.status == Status.STOPPED.value
        ys = jnp.where(stopped & (jnp.arange(count) >= stats.saved)[:, None], last, ys)
        ys = jnp.where(saves[:, None] == 0, (first.tangent or first.now).y, ys)
        return Path(ys, log), stats._replace(saved=jnp.where(stopped, count, stats.saved))


def _fail(at: StepperState, where: Array, status: Any) -> StepperState:
    """Only the first cause counts."""
    status = status.value if isinstance(status, Status) else status
    new = jnp.where(where & (at.stats.status == Status.OK.value), status, at.stats.status)
    return at._replace(stats=at.stats._replace(status=new.astype(jnp.int32)))
