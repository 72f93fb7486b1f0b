"""The diffrax engine's reverse pass for explicit methods: solve again onto a tape, and undo it.

`vmap` over diffrax's own adjoint makes a weight gradient for each trajectory, and sums them at the
end. Here the loops are outside the `vmap`, so a layer's gradient is one matrix product.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from diffrax import RESULTS
from jaxtyping import Array, Bool, Float, PyTree

from ude.core.problem import Plan, Problem
from ude.core.tableaus import tableau
from ude.solving.diffrax_parts import assemble

METHODS = ("tsit5", "dopri8")
_CHECKPOINTS = 64
_TAPE_NUMBERS, _SHORTEST_TAPE, _LONGEST_TAPE = 2**21, 128, 4096


class _Progress(NamedTuple):
    """Of one trajectory. Once it has ended, this stays at its last step's start."""

    start: Array
    target: Array
    y: Array
    solver: Any
    controller: Any
    active: Array
    failed: Array


class _Record(NamedTuple):
    start: Array
    end: Array
    """Equal to `start` for a step that was rejected, or not taken."""
    y: Array


class _Pull(NamedTuple):
    """The gradients so far."""

    y: Array
    saves_left: Array
    jumps: Array
    rows: Array
    params: list[Array]


def _where(chosen: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(chosen, a, b), new, old)


def _begin(plan: Plan, method: str, problem: Problem[Array], active: Array) -> _Progress:
    term, solver, controller, args = assemble(plan, method, problem)
    zero, order = jnp.zeros_like(controller.end), solver.error_order(term)
    given = (term, zero, controller.beyond, problem.y0, None, args, solver.func, order)
    target, state = controller.init(*given)
    inner = solver.init(term, zero, target, problem.y0, args)
    return _Progress(zero, target, problem.y0, inner, state, active, jnp.bool_(False))


def _attempt(
    plan: Plan, method: str, problem: Problem[Array], old: _Progress
) -> tuple[_Progress, _Record]:
    """One turn of `diffeqsolve`'s loop, which must take the same steps as diffrax 0.7 does."""
    term, solver, controller, args = assemble(plan, method, problem)
    span = (old.start, old.target)
    y1, error, _, inner, _ = solver.step(term, *span, old.y, args, old.solver, False)
    error = jnp.where(jnp.isnan(error), jnp.inf, error)
    keep, start, target, _, state, result = controller.adapt_step_size(
        *span, old.y, y1, args, error, solver.error_order(term), old.controller
    )
    failed = old.active & (result != RESULTS.successful)
    active = old.active & ~failed & (start < controller.end)
    y, inner = _where(keep, (y1, inner), (old.y, old.solver))
    new = _where(active, _Progress(start, target, y, inner, state, active, failed), old)
    entered, _, _ = solver.enter(old.start, old.y, args, old.solver.crossed)
    record = _Record(old.start, jnp.where(old.active & keep, old.target, old.start), entered)
    return new._replace(active=active, failed=old.failed | failed), record


def _step(
    plan: Plan, method: str, t: Array, h: Array, y: Array, row: Array, params: tuple
) -> tuple[Array, Array]:
    """The step's end, and the coefficients of its interpolant, from the power 0."""
    tables = {name: jnp.asarray(x, y.dtype) for name, x in tableau(method).tables.items()}
    count = len(tables["A"])

    def stage(k: Array, i: Array) -> tuple[Array, None]:
        state = y + h * jnp.sum(tables["A"][i][:, None] * k, axis=0)
        return k.at[i].set(plan.field(t + tables["NODES"][i] * h, state, row, params)), None

    # The last stage is the next step's first, and only an interpolant has a use for it here.
    dense = tables.get("DENSE", jnp.zeros((0, count), y.dtype))
    stages = jnp.arange(count if len(dense) else count - 1)
    k, _ = jax.lax.scan(stage, jnp.zeros((count, len(y)), y.dtype), stages)
    sums = h * jnp.sum(jnp.vstack([tables["A"][-1], dense])[..., None] * k, axis=1)
    return y + sums[0], sums.at[0].set(y)


def replay(
    plan: Plan,
    method: str,
    problem: Problem[Array],
    own: Problem[bool],
    wanted: Problem[bool],
    cotangent: Float[Array, "n t d"],
    chosen: Bool[Array, " n"],
    attempts: Array,
    most: Callable[[Array], Array],
) -> list[Array]:
    """The wanted gradients of the `chosen` trajectories, which took up to `attempts` steps.

    `most` is the largest entry of an array, over any batch that this call is itself mapped over.
    """
    n, size, dtype = len(chosen), plan.field.size, plan.field.dtype
    saves = jnp.broadcast_to(jnp.abs(problem.saves), cotangent.shape[:2])
    cotangent = jnp.where(chosen[:, None, None], cotangent, 0)
    moves = chosen & (saves[:, -1] > 0)
    # Zero times NaN is NaN, so a trajectory that is left out borrows another's values.
    donors = jnp.where(moves, jnp.arange(n), jnp.argmax(moves))
    pairs = zip(problem.flat(), own.flat(), strict=True)
    problem = Problem.of([x[donors] if o else x for x, o in pairs])
    axes = Problem.of([0 if o else None for o in own.flat()])
    stops = jnp.broadcast_to(jnp.abs(problem.stops), (n, problem.stops.shape[-1]))
    sign = jnp.broadcast_to(jnp.where(problem.saves[..., -1] < 0, -1, 1).astype(dtype), n)
    lanes, powers = jnp.arange(n), 1 + len(tableau(method).tables.get("DENSE", ()))

    def undo(pull: _Pull, record: _Record) -> _Pull:
        def is_due(left: Array) -> Array:
            return (
                (record.end > record.start) & (left > 0) & (saves[lanes, left - 1] > record.start)
            )

        def take_save(carry: tuple) -> tuple:
            left, at_end, inside = carry
            due, time = is_due(left), saves[lanes, left - 1]
            within = due & (time < record.end)
            share = jnp.where(within, (time - record.start) / (record.end - record.start), 0)
            value = cotangent[lanes, left - 1]
            at_end += jnp.where((due & ~within)[:, None], value, 0)
            weights = jnp.stack([within * share**p for p in range(powers)], axis=1)
            return left - due, at_end, inside + weights[..., None] * value[:, None]

        start = (pull.saves_left, pull.y, jnp.zeros((n, powers, size), dtype))
        left, *ends = jax.lax.while_loop(lambda c: most(is_due(c[0])) > 0, take_save, start)
        segment = jax.vmap(lambda s, t: jnp.searchsorted(s, t, side="right"))(stops, record.start)
        row = problem.rows[lanes, segment] if own.rows else problem.rows[segment]

        def steps(y: Array, row: Array, moving: list[Array]) -> tuple[Array, Array]:
            given = iter(moving)
            pairs = zip(problem.params, wanted.params, strict=True)
            params = tuple(next(given) if w else x for x, w in pairs)
            span = (sign * record.start, sign * (record.end - record.start))
            each = jax.vmap(lambda *x: _step(plan, method, *x), (0, 0, 0, 0, axes.params))
            return each(*span, y, row, params)

        moving = list(compress(problem.params, wanted.params))
        y, row, params = jax.vjp(steps, record.y, row, moving)[1](tuple(ends))
        jumps, rows = pull.jumps, pull.rows
        if jumps.size:
            crossed = (record.end > record.start) & (stops[lanes, segment - 1] == record.start)
            jumps = jumps.at[lanes, segment - 1].add(jnp.where(crossed[:, None], y, 0))
        if rows.size:
            rows = rows.at[lanes, segment].add(row)
        return _Pull(y, left, jumps, rows, jax.tree.map(jnp.add, pull.params, params))

    def zeros(name: str) -> Array:
        shape = getattr(problem, name).shape[-2:] if getattr(wanted, name) else (0, 0)
        return jnp.zeros((n, *shape), dtype)

    first = jax.vmap(lambda *x: _begin(plan, method, *x), (axes, 0))(problem, moves)
    attempt = jax.vmap(lambda *x: _attempt(plan, method, *x), (axes, 0))
    params = [jnp.zeros_like(x) for x in compress(problem.params, wanted.params)]
    count = jnp.full(n, saves.shape[1], jnp.int32)
    pull = _Pull(jnp.zeros((n, size), dtype), count, zeros("jumps"), zeros("rows"), params)
    length = min(max(_TAPE_NUMBERS // (n * (size + 2)), _SHORTEST_TAPE), _LONGEST_TAPE)
    limits = (min(length, plan.max_steps), most(attempts), plan.max_steps)
    pull, failed = _backwards(first, lambda x: attempt(problem, x), undo, pull, *limits, most)

    jumps = pull.jumps
    if jumps.size:  # the last of the stops that share a time has taken the gradient of all
        jumps = jax.vmap(lambda g, s: g[jnp.searchsorted(s, s, side="right") - 1])(jumps, stops)
    y0 = jnp.where(moves[:, None], pull.y, 0) + jnp.sum(cotangent * (saves == 0)[..., None], axis=1)

    def finished(gradient: Array, per_lane: bool, is_own: bool, used: Array = moves) -> Array:
        # The forward solve ended well. Should this one not, the gradient must not look right.
        if not per_lane:
            return jnp.where(used.any(), jnp.where(failed.any(), jnp.nan, gradient), 0)
        scale = jnp.where(failed, jnp.nan, 1).astype(gradient.dtype)
        used, scale = (x.reshape(n, *[1] * (gradient.ndim - 1)) for x in (used, scale))
        gradient = jnp.where(used, gradient * scale, 0)
        return gradient if is_own else gradient.sum(0)

    tables = [finished(y0, True, own.y0, chosen)] * wanted.y0
    tables += [finished(jumps, True, own.jumps)] * wanted.jumps
    tables += [finished(pull.rows, True, own.rows)] * wanted.rows
    owned = compress(own.params, wanted.params)
    return tables + [finished(g, o, o) for g, o in zip(pull.params, owned, strict=True)]


def _backwards(
    first: _Progress,
    attempt: Callable[[_Progress], tuple[_Progress, _Record]],
    undo: Callable[[_Pull, _Record], _Pull],
    pull: _Pull,
    length: int,
    expected: Array,
    limit: int,
    most: Callable[[Array], Array],
) -> tuple[_Pull, Array]:
    """Undo every attempt, one tape of `length` at a time. Also gives the trajectories that failed.

    The first turn solves to the end, and leaves checkpoints evenly spread over the `expected`
    attempts. Each later turn starts from one of them.
    """
    apart = length * (1 + expected // (length * _CHECKPOINTS))

    def stack(tree: PyTree, count: int) -> PyTree:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), tree)

    def put(store: PyTree, index: Array, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda rows, row: rows.at[index].set(row), store, tree)

    def get(store: PyTree, index: Array) -> PyTree:
        return jax.tree.map(lambda rows: rows[index], store)

    def turn(carry: tuple) -> tuple:
        until, place, checkpoints, tape, pull, failed = carry

        def forward(carry: tuple) -> tuple:
            i, progress, checkpoints, tape = carry
            spare = (i % apart != 0) | (i // apart >= _CHECKPOINTS)
            checkpoints = put(checkpoints, jnp.where(spare, _CHECKPOINTS, i // apart), progress)
            progress, record = attempt(progress)
            return i + 1, progress, checkpoints, put(tape, i % length, record)

        start = (place * apart, get(checkpoints, place), checkpoints, tape)
        end, last, checkpoints, tape = jax.lax.while_loop(
            lambda c: (c[0] < until) & (most(c[1].active) > 0), forward, start
        )
        begin = jnp.maximum(end - 1, 0) // length * length
        pull = jax.lax.fori_loop(
            0, end - begin, lambda i, pull: undo(pull, get(tape, end - begin - 1 - i)), pull
        )
        failed |= last.failed | (last.active & (end == limit))
        place = jnp.minimum((begin - 1) // apart, _CHECKPOINTS - 1)
        return begin, place, checkpoints, tape, pull, failed

    tape = stack(_Record(first.start, first.start, first.y), length)
    start = (jnp.int32(limit), jnp.int32(0), stack(first, _CHECKPOINTS + 1), tape, pull)
    *_, pull, failed = jax.lax.while_loop(lambda c: c[0] > 0, turn, (*start, first.failed))
    return pull, failed
