"""The diffrax engine: `vmap` over `diffeqsolve`, in chunks that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ude.core.jaxprs import intermediate_size
from ude.core.problem import STIFF, Operand, Plan, Problem, Trail
from ude.core.solution import succeeded
from ude.solving import diffrax_parts, event_loop, noise_loop, replay

_CPU_BUDGET = 2**28  # bytes of working memory; larger chunks only fall out of the caches
_GROUPS = "ude_groups"
_STAGE_COPIES = 32  # of one evaluation's intermediates, while a step is differentiated


def _is_operand(x: Any) -> bool:
    return isinstance(x, Operand)


def solve_trajectory(plan: Plan, *task: Any, **options: bool) -> tuple[Array, Trail[Array]]:
    loop = noise_loop if plan.noise else event_loop if plan.events else diffrax_parts
    return loop.solve_trajectory(plan, *task, **options)


def _only(problem: Problem[Array], chosen: Array) -> Problem[Array]:
    """A trajectory that is not chosen ends at once."""
    return problem._replace(saves=jnp.where(chosen, problem.saves, 0))


@dataclass(frozen=True)
class DiffraxEngine:
    plan: Plan
    platform: str | None
    groups: int
    members: int

    def solve(self, problem: Problem[Operand]) -> tuple[Array, Trail[Array]]:
        first, *others = self.plan.methods

        def explicit(problem: Problem[Array]) -> tuple:
            return solve_trajectory(self.plan, first, problem, watch=bool(others))

        ys, trail = self._map(explicit, problem)
        if not others or self.plan.probing:
            return ys, trail

        def implicit(problem: Problem[Array], stiff: Array) -> tuple:
            ys, trail = solve_trajectory(self.plan, others[0], _only(problem, stiff))
            return ys, trail._replace(stiff=jnp.int32(1))

        def take_over() -> tuple[Array, Trail[Array]]:
            new_ys, new = self._map(implicit, problem, Operand(stiff, True))
            merged = Trail(*(jnp.where(stiff, a, b) for a, b in zip(new, trail, strict=True)))
            return jnp.where(stiff[..., None, None], new_ys, ys), merged

        stiff = trail.status == STIFF
        return jax.lax.cond(stiff.any(), take_over, lambda: (ys, trail))

    def tangent(
        self, problem: Problem[Operand], trail: Trail[Operand], tangents: Problem[Operand | None]
    ) -> Array:
        def run(method: Any, chosen: Operand) -> Array:
            def one(problem: Problem[Array], tangents: Problem, chosen: Array) -> Array:
                values, given = _only(problem, chosen).flat(), tangents.flat()
                moving = [t is not None for t in given]

                def solve(*new: Array) -> Array:
                    whole = _with_moving(values, moving, new)
                    return solve_trajectory(self.plan, method, whole)[0]

                _, slopes = jax.jvp(solve, [*compress(values, moving)], [*compress(given, moving)])
                return jnp.where(chosen, slopes, 0)

            return self._map(one, problem, tangents, chosen)

        return self._for_each_method(run, trail)

    def cotangent(
        self,
        problem: Problem[Operand],
        trail: Trail[Operand],
        cotangent: Operand,
        wanted: Problem[bool],
    ) -> Problem[Operand | None]:
        own = [x.own for x in problem.flat()]
        kept = list(compress(own, wanted.flat()))

        def run(method: Any, chosen: Operand) -> list[Array]:
            def replayed(
                real: Array, problem: Problem[Array], cotangent: Array, chosen: Array, steps: Array
            ) -> list:
                task = (problem, Problem.of(own), wanted, cotangent, chosen & real, steps * chosen)
                return replay.replay(self.plan, method, *task, self._most)

            def chunk(
                real: Array, problem: Problem[Array], cotangent: Array, chosen: Array
            ) -> list:
                chosen &= real
                # Zero times NaN is NaN, so a trajectory that is left out borrows another's values.
                donors = jnp.where(chosen, jnp.arange(len(chosen)), jnp.argmax(chosen))
                values = [x[donors] if o else x for x, o in zip(problem.flat(), own, strict=True)]
                axes = Problem.of([0 if o else None for o in own])

                def solve(*moving: Array) -> Array:
                    def one(problem: Problem[Array]) -> Array:
                        problem = _only(problem, chosen.any())
                        return solve_trajectory(self.plan, method, problem, reverse=True)[0]

                    whole = _with_moving(values, wanted.flat(), moving)
                    return jax.vmap(one, (axes,), axis_size=len(chosen))(whole)

                _, pull = jax.vjp(solve, *compress(values, wanted.flat()))
                gradients = pull(jnp.where(chosen[:, None, None], cotangent, 0))
                return [
                    jnp.where(chosen.reshape(-1, *[1] * (g.ndim - 1)) if o else chosen.any(), g, 0)
                    for g, o in zip(gradients, kept, strict=True)
                ]

            operands = (problem, cotangent._replace(own=True), chosen._replace(own=True))
            if method in replay.METHODS and not (self.plan.events or self.plan.noise):
                return self._in_chunks(
                    replayed, (*operands, trail.attempts._replace(own=True)), kept
                )
            return self._in_chunks(chunk, operands, kept)

        gradients = iter(zip(self._for_each_method(run, trail), kept, strict=True))
        return Problem.of([Operand(*next(gradients)) if w else None for w in wanted.flat()])

    def _most(self, values: Array) -> Array:
        """The largest entry in any group. A loop that all groups end together updates in place."""
        largest = values.astype(jnp.int32).max()
        return largest if self.groups == 1 else jax.lax.pmax(largest, _GROUPS)

    def _for_each_method(self, run: Callable[[Any, Operand], PyTree], trail: Trail[Operand]) -> Any:
        """Sum a derivative over the methods, each on the trajectories that it solved."""
        ok, stiff = succeeded(trail.status.value), trail.stiff.value != 0
        first, *others = self.plan.methods
        total = run(first, Operand(ok & ~stiff, trail.status.own))
        if not others or self.plan.probing:
            return total

        def with_stiff() -> PyTree:
            return jax.tree.map(
                jnp.add, total, run(others[0], Operand(ok & stiff, trail.status.own))
            )

        return jax.lax.cond(jnp.any(ok & stiff), with_stiff, lambda: total)

    def _map(self, function: Callable[..., PyTree], *operands: PyTree) -> Any:
        """Apply a function of one trajectory to all of them."""
        axes = jax.tree.map(lambda x: 0 if x.own else None, operands, is_leaf=_is_operand)

        def chunk(real: Array, *values: PyTree) -> PyTree:
            return jax.vmap(function, axes, axis_size=len(real))(*values)

        return self._in_chunks(chunk, operands, True)

    def _in_chunks(self, function: Callable[..., PyTree], operands: tuple, own: PyTree) -> Any:
        """Apply `function(is real, *values)` to each group, some members at a time.

        Results that are `own` are joined along the members, and the others are summed.
        """
        count = max(1, -(-self.members // self._chunk_size(operands[0])))
        size = max(1, -(-self.members // count))
        leaves, tree = jax.tree.flatten(operands, is_leaf=_is_operand)
        if self.members == 0:
            leaves = [_one_member(x) for x in leaves]

        def group(*values: Array) -> PyTree:
            def chunk(members: Array) -> PyTree:
                parts = [
                    x[jnp.minimum(members, len(x) - 1)] if leaf.own else x[0]
                    for x, leaf in zip(values, leaves, strict=True)
                ]
                return function(members < self.members, *jax.tree.unflatten(tree, parts))

            def join(is_own: bool, results: PyTree) -> PyTree:
                def joined(x: Array) -> Array:
                    return x.reshape(count * size, *x.shape[2:])[: self.members]

                return jax.tree.map(joined if is_own else lambda x: x.sum(0)[None], results)

            return jax.tree.map(
                join, own, jax.lax.map(chunk, jnp.arange(count * size).reshape(count, size))
            )

        values = [x.value if len(x.value) > 1 else x.value[0] for x in leaves]
        if self.groups == 1:
            return jax.tree.map(lambda x: x[None], group(*values))
        axes = [0 if len(x.value) > 1 else None for x in leaves]
        return jax.vmap(group, axes, axis_name=_GROUPS, axis_size=self.groups)(*values)

    def _chunk_size(self, problem: Problem[Operand]) -> int:
        field = self.plan.field
        saved = (problem.saves.value.shape[-1] + self.plan.max_events) * (field.size + 2)
        numbers = _STAGE_COPIES * intermediate_size(field.jaxpr) + 4 * saved
        numbers += diffrax_parts.CHECKPOINTS * (3 * field.size + 16)
        budget = _CPU_BUDGET
        if self.platform != "cpu":
            budget = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2**33) // 2
        return max(1, budget // (numbers * field.dtype.itemsize * max(1, self.groups)))


def _with_moving(values: list[Array], moving: list[bool], new: tuple[Array, ...]) -> Problem[Array]:
    given = iter(new)
    return Problem.of([next(given) if m else x for x, m in zip(values, moving, strict=True)])


def _one_member(x: Operand) -> Operand:
    """An empty ensemble is traced with one member of zeros, whose result is cut off."""
    groups, _, *core = x.value.shape
    return x._replace(value=jnp.zeros((groups, 1, *core), x.value.dtype)) if x.own else x
