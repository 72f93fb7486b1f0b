"""The discrete adjoint: solve again onto a tape, with the probe tangent, and undo each turn.

`vmap` over an adjoint makes a weight gradient for each trajectory, and sums them at the end. Here
the loops are outside the `vmap`, so a layer's gradient is one matrix product.

A trajectory with no step to undo borrows another's values, because zero times NaN would spoil a
shared gradient.
"""

import functools
import math
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ude.core.problem import STIFF, Operands, Path, Plan, SolveStats
from ude.core.solution import Status, succeeded
from ude.solving.diffrax.methods import Carried, Method, where
from ude.solving.diffrax.stepper import (
    Acted,
    Stepped,
    Stepper,
    StepperState,
    last_of_each,
    rates_of,
    restarted,
    sliding_hybrid,
)
from ude.switching import instants
from ude.switching.hybrid import Point

CHECKPOINTS = 64
_TAPE_NUMBERS, _SHORTEST_TAPE, _LONGEST_TAPE = 2**22, 128, 4096

Record = tuple[Stepped, Acted]


class _Pull(NamedTuple):
    """The gradients so far."""

    now: Carried
    delay: Array
    stops: Array
    jumps: Array
    rows: Array
    params: list[Array]


def _only(chosen: Bool[Array, " n"], tree: PyTree) -> PyTree:
    return jax.vmap(where)(chosen, tree, jax.tree.map(jnp.zeros_like, tree))


def _counted(cotangent: Array, count: Array, failed: Array) -> tuple[Array, Array]:
    """The rows that count, and how many there are.

    A loss that leaves out a trajectory that failed gives it no cotangent, or NaN.
    """
    places = jnp.arange(len(cotangent))
    cotangent = jnp.where((places < count)[:, None], cotangent, 0)
    cotangent = jnp.where(failed & ~jnp.isfinite(cotangent), 0, cotangent)
    needed = jnp.max(jnp.where((cotangent != 0).any(axis=1), places + 1, 0), initial=0)
    return cotangent, jnp.where(failed, needed, count).astype(jnp.int32)


class Adjoint:
    """Of a batch of trajectories. What is `own` has an axis over them."""

    def __init__(
        self,
        plan: Plan,
        method: Any,
        given: tuple[Operands[Array], Operands[Array | None]],
        own: tuple[Operands[bool], ...],
        cotangent: Path[Array],
        stats: SolveStats[Array],
    ) -> None:
        """`given` and `own` hold the problem, and then the probe of each wanted gradient."""
        self.plan, self.method, self.hybrid = plan, method, sliding_hybrid(plan)
        (self.problem, self.probe), self.own, self.stats = given, own[0], stats
        self.axes = tuple(Operands.of([0 if o else None for o in each.flat()]) for each in own)
        self.wanted = Operands.of([x is not None for x in self.probe.flat()])
        self.lanes, failed = jnp.arange(len(stats.status)), ~succeeded(stats.status)
        self.ys, saves = jax.vmap(_counted)(cotangent.ys, stats.saved, failed)
        self.log, events = jax.vmap(_counted)(cotangent.log, stats.fired, failed)
        self.counts = saves, events
        self.saves = jnp.broadcast_to(jnp.abs(self.problem.saves), self.ys.shape[:2])

    def _steppers(self, use: Callable[..., PyTree], watches: bool, *more: PyTree) -> PyTree:
        def one(problem: Operands, probe: Operands, counts: tuple, *more: PyTree) -> PyTree:
            tangents = None if self.plan.fixed else probe
            return use(
                Stepper(self.plan, self.method, problem, tangents, counts, watches=watches), *more
            )

        axes = (*self.axes, 0, *[0] * len(more))
        return jax.vmap(one, axes)(self.problem, self.probe, self.counts, *more)

    def gradients(self, chosen: Bool[Array, " n"], watches: bool) -> tuple[list[Array], Array]:
        """The wanted gradients of the `chosen` trajectories, but for those that prove stiff here.
        It also says which those are."""
        n, problem, wanted = len(chosen), self.problem, self.wanted
        first = self._steppers(Stepper.begin, watches, chosen)

        def advance(at: StepperState) -> tuple[StepperState, Record]:
            at, stepped, acted, _ = self._steppers(Stepper.turn, watches, at)
            return at, (stepped, acted)

        def zeros(name: str, axes: int) -> Array:
            shape = getattr(problem, name).shape[-axes:] if getattr(wanted, name) else (0,) * axes
            return jnp.zeros((n, *shape), self.ys.dtype)

        pull = _Pull(
            jax.tree.map(jnp.zeros_like, first.now),
            jnp.zeros_like(first.time),
            zeros("stops", 1),
            zeros("jumps", 2),
            zeros("rows", 2),
            [jnp.zeros_like(x) for x in compress(problem.params, wanted.params)],
        )
        expected = eqxi.unvmap_max(jnp.max(self.stats.attempts * chosen))
        pull, last = _backwards(first, advance, self._undo, pull, expected, self.plan.max_steps)

        stiff = chosen & (last.status == STIFF)
        used, saved = chosen & ~stiff, last.saved
        # If this solve fell short of the first, the gradient must not look right.
        short = used & (saved < self.counts[0]) & (last.status != Status.STOPPED.value)

        def finished(gradient: Array, is_own: bool) -> Array:
            gradient = jax.vmap(where)(
                short, jnp.full_like(gradient, jnp.nan), _only(used, gradient)
            )
            return gradient if is_own else gradient.sum(0)

        y0 = pull.now.y + jnp.sum(jnp.where(self.saves[..., None] == 0, self.ys, 0), axis=1)
        jumps = pull.jumps
        if jumps.size:  # the last of the stops that are crossed together took the gradient of all
            stops = jnp.broadcast_to(problem.stops, jumps.shape[:2])
            jumps = jax.vmap(lambda g, s: g[last_of_each(self.plan, s)])(jumps, stops)
        tables = {"y0": y0, "stops": pull.stops, "jumps": jumps, "rows": pull.rows}
        found = [finished(x, getattr(self.own, k)) for k, x in tables.items() if getattr(wanted, k)]
        for gradient, is_own in zip(
            pull.params, compress(self.own.params, wanted.params), strict=True
        ):
            spoiled = jnp.where(short.any(), jnp.nan, gradient)
            found.append(finished(gradient, True) if is_own else spoiled)
        return found, stiff

    def _pullback(
        self, function: Callable, live: Array, moving: PyTree, fixed: PyTree, crossed: Array
    ) -> tuple[PyTree, Callable[[_Pull, PyTree], tuple[_Pull, PyTree]]]:
        """Of `function(moving, fixed, problem, row)` in the `live` lanes.

        Zero times NaN is NaN, so each other lane borrows the values of one that is live.
        """
        donors, wanted = jnp.where(live, self.lanes, jnp.argmax(live)), self.wanted
        pairs = zip(self.problem.flat(), self.own.flat(), strict=True)
        problem = Operands.of([x[donors] if o else x for x, o in pairs])
        moving, fixed = jax.tree.map(lambda x: x[donors], (moving, fixed))
        row = self.problem.rows[(donors,) * self.own.rows + (crossed[donors],)]

        def each(moving: PyTree, row: Array, params: list[Array]) -> PyTree:
            given = iter(params)
            pairs = zip(problem.params, wanted.params, strict=True)
            whole = problem._replace(params=tuple(next(given) if w else x for x, w in pairs))
            return jax.vmap(function, (0, 0, self.axes[0], 0))(moving, fixed, whole, row)

        results, back = jax.vjp(each, moving, row, [*compress(problem.params, wanted.params)])

        def pull_back(pull: _Pull, cotangent: PyTree) -> tuple[_Pull, PyTree]:
            moving, row, params = back(_only(live, cotangent))
            rows = (
                pull.rows.at[self.lanes, crossed].add(_only(live, row))
                if wanted.rows
                else pull.rows
            )
            pairs = zip(pull.params, params, compress(self.own.params, wanted.params), strict=True)
            params = [
                x + (_only(live, g) if o else jnp.where(live.any(), g, 0)) for x, g, o in pairs
            ]
            return pull._replace(rows=rows, params=params), moving

        return results, pull_back

    def _undo(self, pull: _Pull, record: Record, used: Array) -> _Pull:
        stepped, acted = record
        acts, steps = used & acted.done, used & stepped.kept
        if pull.jumps.size:
            stops = jnp.broadcast_to(self.problem.stops, pull.jumps.shape[:2])
            last = jax.vmap(functools.partial(last_of_each, self.plan))(stops)
            place = last[self.lanes, stepped.crossed]
            jump = _only(acts & acted.crosses, pull.now.y)
            pull = pull._replace(jumps=pull.jumps.at[self.lanes, place].add(jump))
        if self.hybrid.moves:
            undo = functools.partial(self._undo_act, record, acts)
            pull = jax.lax.cond(eqxi.unvmap_any(acts.any()), undo, lambda pull: pull, pull)
        return self._undo_step(stepped, steps, pull)

    def _undo_act(self, record: Record, live: Array, pull: _Pull) -> _Pull:
        stepped, acted = record
        assert acted.facts is not None

        def carry(moving: tuple, fixed: tuple, problem: Operands, row: Array) -> tuple:
            (y, delay), (time, mode, facts) = moving, fixed
            at = Point(jnp.sign(problem.saves[-1]) * time, y, row, problem.params)
            return instants.carry(self.hybrid, at, delay, mode, facts)

        # After a stop, every later save holds the last state.
        later = acted.halts[:, None] & (jnp.arange(self.ys.shape[1]) >= stepped.saved[1][:, None])
        end = pull.now.y + jnp.where(later[..., None], self.ys, 0).sum(axis=1)
        entry = jnp.zeros((len(live), end.shape[1] + 1), end.dtype)
        if self.log.size:
            entry = _only(acted.facts.fired >= 0, self.log[self.lanes, acted.fired, :-1])
        moving, fixed = (acted.y, 0 * pull.delay), (acted.time, stepped.modes.mode, acted.facts)
        _, pull_back = self._pullback(carry, live, moving, fixed, stepped.crossed)
        pull, (y, delay) = pull_back(pull, (end, pull.delay, entry))
        if pull.stops.size:
            moved = _only(live & acted.crosses, delay)
            pull = pull._replace(stops=pull.stops.at[self.lanes, stepped.crossed].add(moved))
        return pull._replace(
            now=pull.now._replace(y=jnp.where(live[:, None], y, pull.now.y)),
            delay=jnp.where(live, jnp.where(acted.crosses, 0, delay), pull.delay),
        )

    def _undo_step(self, stepped: Stepped, live: Array, pull: _Pull) -> _Pull:
        def method_of(problem: Operands) -> Method:
            return Method(
                self.method, problem.control[0], problem.atol, self.plan.field.mass, reverse=True
            )

        def take(before: Carried, step: Stepped, problem: Operands, row: Array) -> tuple:
            method = method_of(problem)
            hybrid = self.hybrid.forward if method.is_implicit else self.hybrid
            way = jnp.sign(problem.saves[-1])
            rates = rates_of(hybrid, way, row, problem.params, step.modes)
            point = Point(way * step.start, before.y, row, problem.params)
            before = restarted(hybrid, problem, point, step.modes, step.restart, before)
            (end, _, dense), _ = method.step(
                rates, step.start, step.end, before, step.flags, step.restart
            )
            if self.hybrid.count:
                end = end._replace(
                    y=jnp.where(step.share <= 1, method.inside(dense, step.share), end.y)
                )
            return end, dense

        (_, dense), pull_back = self._pullback(take, live, stepped.before, stepped, stepped.crossed)
        inside = jax.vmap(method_of(self.problem).inside)

        def is_due(left: Array) -> Array:
            return live & (left > stepped.saved[0])

        def take_save(carry: tuple) -> tuple:
            left, at_end, within = carry
            due, time = is_due(left), self.saves[self.lanes, left - 1]
            early, value = due & (time < stepped.reached), self.ys[self.lanes, left - 1]
            share = jnp.where(early, (time - stepped.start) / (stepped.end - stepped.start), 0)
            (more,) = jax.vjp(lambda dense: inside(dense, share), dense)[1](_only(early, value))
            return (
                left - due,
                at_end + _only(due & ~early, value),
                jax.tree.map(jnp.add, within, more),
            )

        start = (stepped.saved[1], pull.now.y, jax.tree.map(jnp.zeros_like, dense))
        _, end, within = jax.lax.while_loop(
            lambda carry: eqxi.unvmap_any(is_due(carry[0]).any()), take_save, start
        )
        pull, before = pull_back(pull, (pull.now._replace(y=end), within))
        now = jax.vmap(where)(live, before, pull.now)
        return pull._replace(now=now, delay=jnp.where(live, 0, pull.delay))


def _backwards(
    first: StepperState,
    advance: Callable[[StepperState], tuple[StepperState, Record]],
    undo: Callable[[_Pull, Record, Array], _Pull],
    pull: _Pull,
    expected: Array,
    limit: int,
) -> tuple[_Pull, SolveStats[Array]]:
    """Undo every turn, one tape at a time. Also says how the trajectories ended.

    The first sweep solves to the end, and leaves checkpoints evenly spread over twice the
    `expected` turns. Each later sweep starts from one of them.
    """
    advance = jax.jit(advance)  # It is traced once, for its shapes and for the loop.
    record = jax.eval_shape(advance, first)[1]
    numbers = sum(math.prod(x.shape) for x in jax.tree.leaves(record))
    length = min(max(_TAPE_NUMBERS // numbers, _SHORTEST_TAPE), _LONGEST_TAPE, limit)
    apart = length * (1 + 2 * expected // (length * CHECKPOINTS))

    def put(store: PyTree, index: Array, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda rows, row: rows.at[index].set(row), store, tree)

    def get(store: PyTree, index: Array) -> PyTree:
        return jax.tree.map(lambda rows: rows[index], store)

    def sweep(carry: tuple) -> tuple:
        until, place, checkpoints, tape, pull, ended = carry

        def forward(carry: tuple) -> tuple:
            i, progress, checkpoints, tape = carry
            spare = (i % apart != 0) | (i // apart >= CHECKPOINTS)
            checkpoints = put(checkpoints, jnp.where(spare, CHECKPOINTS, i // apart), progress)
            progress, record = advance(progress)
            return i + 1, progress, checkpoints, put(tape, i % length, record)

        start = (place * apart, get(checkpoints, place), checkpoints, tape)
        end, last, checkpoints, tape = jax.lax.while_loop(
            lambda c: (c[0] < until) & eqxi.unvmap_any(c[1].active.any()), forward, start
        )
        ended = where(until == forever, last.stats, ended)
        begin, used = jnp.maximum(end - 1, 0) // length * length, ended.status != STIFF
        pull = jax.lax.fori_loop(
            0, end - begin, lambda i, pull: undo(pull, get(tape, end - begin - 1 - i), used), pull
        )
        place = jnp.minimum((begin - 1) // apart, CHECKPOINTS - 1)
        return begin, place, checkpoints, tape, pull, ended

    forever = jnp.int32(2**31 - 1)
    tape = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), record)
    checkpoints = jax.tree.map(lambda x: jnp.broadcast_to(x, (CHECKPOINTS + 1, *x.shape)), first)
    start = (forever, jnp.int32(0), checkpoints, tape, pull, first.stats)
    *_, pull, ended = jax.lax.while_loop(lambda c: c[0] > 0, sweep, start)
    return pull, ended
