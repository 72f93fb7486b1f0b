"""Runs an ensemble by `vmap`, in chunks that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ude.core.jaxprs import intermediate_size
from ude.core.problem import STIFF, Operand, Operands, Path, Plan, SolveStats
from ude.solving.diffrax.adjoint import CHECKPOINTS, Adjoint
from ude.solving.diffrax.stepper import Stepper

_CPU_BUDGET = 2**28  # bytes of working memory; larger chunks only fall out of the caches
_STAGE_COPIES = 32  # of one evaluation's intermediates, while a step is differentiated


def _is_operand(x: Any) -> bool:
    return isinstance(x, Operand)


def _all_own(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x._replace(own=True), tree, is_leaf=_is_operand)


@dataclass(frozen=True)
class DiffraxTier:
    """One of a plan's methods. Each call also says which of the chosen it found to be stiff."""

    plan: Plan
    platform: str | None
    groups: int
    members: int
    tier: int

    @property
    def _method(self) -> Any:
        return self.plan.methods[self.tier]

    @property
    def _watches(self) -> bool:
        return self.tier + 1 < len(self.plan.methods)

    def solve(self, chosen: Array, problem: Operands[Operand]) -> tuple[PyTree, Array]:
        def one(problem: Operands[Array], chosen: Array) -> tuple:
            stepper = Stepper(self.plan, self._method, problem, watches=self._watches)
            path, stats = stepper.run(chosen)
            return path, stats._replace(tier=jnp.int32(self.tier))

        path, stats = self._map(one, problem, Operand(chosen, True))
        return (path, stats), stats.status == STIFF

    def tangent(
        self,
        chosen: Array,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        tangents: Operands[Operand | None],
    ) -> tuple[PyTree, Array]:
        def one(
            problem: Operands[Array], stats: SolveStats, tangents: Operands, chosen: Array
        ) -> tuple:
            given = (self.plan, self._method, problem, tangents, (stats.saved, stats.fired))
            path, own = Stepper(*given, watches=self._watches).run(chosen)
            reached = jnp.arange(len(path.ys))[:, None] < stats.saved
            return path._replace(ys=jnp.where(reached, path.ys, 0)), own.status == STIFF

        return self._map(one, problem, stats, tangents, Operand(chosen, True))

    def cotangent(
        self,
        chosen: Array,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        cotangent: Path[Operand],
        probe: Operands[Operand | None],
    ) -> tuple[PyTree, Array]:
        """The gradients come as a list."""
        own = tuple(Operands.of([bool(x and x.own) for x in p.flat()]) for p in (problem, probe))
        kept = list(compress(own[0].flat(), (x is not None for x in probe.flat())))

        def chunk(
            real: Array, given: tuple, cotangent: Path, stats: SolveStats, chosen: Array
        ) -> tuple:
            task = (self.plan, self._method, given, own, cotangent, stats)
            return Adjoint(*task).gradients(chosen & real, self._watches)

        operands = ((problem, probe), *_all_own((cotangent, stats)), Operand(chosen, True))
        return self._in_chunks(chunk, problem, operands, (kept, True))

    def _map(self, function: Callable[..., PyTree], *operands: PyTree) -> Any:
        """Apply a function of one trajectory to all of them."""
        axes = jax.tree.map(lambda x: 0 if x.own else None, operands, is_leaf=_is_operand)

        def chunk(real: Array, *values: PyTree) -> PyTree:
            return jax.vmap(function, axes, axis_size=len(real))(*values)

        return self._in_chunks(chunk, operands[0], operands, True)

    def _in_chunks(
        self,
        function: Callable[..., PyTree],
        problem: Operands[Operand],
        operands: tuple,
        own: PyTree,
    ) -> Any:
        """Apply `function(is real, *values)` to each group, some members at a time.

        Results that are `own` are joined along the members, and the others are summed.
        """
        count = max(1, -(-self.members // self._chunk_size(problem)))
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
        return jax.vmap(group, axes, axis_size=self.groups)(*values)

    def _chunk_size(self, problem: Operands[Operand]) -> int:
        field = self.plan.field
        saved = (problem.saves.value.shape[-1] + self.plan.max_events) * (field.size + 2)
        numbers = _STAGE_COPIES * intermediate_size(field.jaxpr) + 4 * saved
        numbers += CHECKPOINTS * (12 * field.size + 48)
        budget = _CPU_BUDGET
        if self.platform != "cpu":
            budget = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2**33) // 2
        return max(1, budget // (numbers * field.dtype.itemsize * max(1, self.groups)))


def _one_member(x: Operand) -> Operand:
    """An empty ensemble is traced with one member of zeros, whose result is cut off."""
    groups, _, *core = x.value.shape
    return x._replace(value=jnp.zeros((groups, 1, *core), x.value.dtype)) if x.own else x
