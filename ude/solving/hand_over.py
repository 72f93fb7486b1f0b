"""An explicit method, and a stiff one from another program that takes over where it is needed.

Most solves never need the stiff one, and it is slow to compile. So the program only holds a call to
the host, which compiles and runs it when a trajectory first turns out to be stiff.
"""

import dataclasses
import functools
from collections.abc import Callable
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxlib import xla_client
from jaxtyping import Array, Bool, PyTree

from ude.core.problem import STIFF, Operand, Operands, Path, Plan, SolveStats
from ude.kernel.engine import FusedEngine

Chosen = Bool[Array, "groups members"]

# A GPU repays the compilation of diffrax's stiff method only for many trajectories.
_FEWEST_STIFF_ON_GPU = 1024


@dataclasses.dataclass(frozen=True)
class FusedTier:
    """The fused engine for one of a plan's methods, with the interface of `DiffraxTier`."""

    plan: Plan
    platform: str | None
    groups: int
    members: int
    tier: int

    @property
    def _engine(self) -> FusedEngine:
        plan = dataclasses.replace(self.plan, methods=self.plan.methods[self.tier :])
        return FusedEngine(plan, self.platform, self.groups, self.members)

    def _only(self, chosen: Chosen, problem: Operands[Operand]) -> Operands[Operand]:
        """The others end where they start."""
        saves = Operand(jnp.where(chosen[..., None], problem.saves.value, 0), True)
        return problem._replace(saves=saves) if self.tier else problem

    def _own(self, chosen: Chosen, stats: SolveStats[Operand]) -> SolveStats[Operand]:
        """No kernel has the tier -1."""
        return stats._replace(tier=Operand(jnp.where(chosen, stats.tier.value // 2, -1), True))

    def solve(self, chosen: Chosen, problem: Operands[Operand]) -> tuple[PyTree, Array]:
        path, stats = self._engine.solve(self._only(chosen, problem))
        stats = stats._replace(tier=2 * stats.tier + self.tier)
        return (path, stats), stats.status == STIFF

    def tangent(
        self,
        chosen: Chosen,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        tangents: Operands[Operand | None],
    ) -> tuple[PyTree, Array]:
        return self._engine.tangent(problem, self._own(chosen, stats), tangents), chosen & False

    def cotangent(
        self,
        chosen: Chosen,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        cotangent: Path[Operand],
        probe: Operands[Operand | None],
    ) -> tuple[PyTree, Array]:
        found = self._engine.cotangent(problem, self._own(chosen, stats), cotangent, probe).flat()
        pairs = ((x, like) for x, like in zip(found, problem.flat(), strict=True) if x is not None)
        parts = [x.value if like.own else x.value.sum(1, keepdims=True) for x, like in pairs]
        return parts, chosen & False


@dataclasses.dataclass(frozen=True)
class HandOver:
    plan: Plan
    platform: str | None
    groups: int
    members: int

    def solve(self, problem: Operands[Operand]) -> tuple[Path[Array], SolveStats[Array]]:
        return self._by_tier("solve", jnp.bool_(False), _replace, problem)

    def tangent(
        self,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        tangents: Operands[Operand | None],
    ) -> Path[Array]:
        return self._by_tier("tangent", self._stiff(stats), _replace, problem, stats, tangents)

    def cotangent(
        self,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        cotangent: Path[Operand],
        probe: Operands[Operand | None],
    ) -> Operands[Operand | None]:
        operands = (problem, stats, cotangent, probe)
        total = self._by_tier("cotangent", self._stiff(stats), lambda _, a, b: a + b, *operands)
        wanted = [x is not None for x in probe.flat()]
        gradients = map(Operand, total, (x.own for x in compress(problem.flat(), wanted)))
        return Operands.of([next(gradients) if w else None for w in wanted])

    def _stiff(self, stats: SolveStats[Operand]) -> Array:
        return stats.tier.value % 2 != 0

    def _tier(self, tier: int) -> Any:
        kind = FusedTier
        if self.plan.engine != "fused" or self.plan.methods[tier] == "kvaerno5":
            from ude.solving.diffrax.engine import DiffraxTier as kind  # The import takes a second.
        return kind(self.plan, self.platform, self.groups, self.members, tier)

    def _by_tier(self, role: str, stiff: Array, merge: Callable, *operands: PyTree) -> Any:
        stiff = jnp.broadcast_to(stiff, (self.groups, self.members))
        result, found = getattr(self._tier(0), role)(~stiff, *operands)
        if len(self.plan.methods) == 1 or self.plan.probing:
            return result
        stiff |= found
        many = self.platform != "cpu" and self.groups * self.members >= _FEWEST_STIFF_ON_GPU

        def take_over() -> PyTree:
            if many and self.plan.methods[1] == "kvaerno5":
                new = getattr(self._tier(1), role)(stiff, *operands)[0]
            else:
                tier = dataclasses.replace(self, platform="cpu")._tier(1)
                new = _on_host(tier, role, result, stiff, *operands)
            return jax.tree.map(lambda a, b: merge(stiff, a, b), new, result)

        return jax.lax.cond(stiff.any(), take_over, lambda: result)


def _replace(chosen: Array, new: Array, old: Array) -> Array:
    return jnp.where(chosen.reshape(*chosen.shape, *[1] * (new.ndim - 2)), new, old)


@functools.cache
def _host() -> Any:
    """A CPU device with threads of its own, since the caller may hold all of the usual one's."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1).devices()[0]


def _on_host(tier: Any, role: str, like: PyTree, *operands: PyTree) -> PyTree:
    arrays, rest = eqx.partition(operands, eqx.is_array)
    x64 = jax.config.jax_enable_x64  # pyright: ignore[reportAttributeAccessIssue]
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)

    # Numbers of 64 bits cross as bytes, which JAX does not round to the calling thread's precision.
    @jax.jit
    def run(packed: PyTree) -> PyTree:
        given = eqx.combine(jax.tree.map(_from_bytes, packed, specs), rest)
        return jax.tree.map(_to_bytes, getattr(tier, role)(*given)[0])

    def call(packed: PyTree) -> PyTree:
        with jax.enable_x64(x64), jax.default_device(_host()):
            return jax.device_get(run(jax.device_put(jax.device_get(packed), _host())))

    shapes = jax.tree.map(lambda x: jax.eval_shape(_to_bytes, x), like)
    packed = jax.pure_callback(call, shapes, jax.tree.map(_to_bytes, arrays))
    return jax.tree.map(_from_bytes, packed, like)


def _to_bytes(x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    if jnp.iscomplexobj(x):
        return jnp.stack([_to_bytes(x.real), _to_bytes(x.imag)])
    return jax.lax.bitcast_convert_type(x, jnp.uint8) if x.dtype.itemsize == 8 else x


def _from_bytes(x: Array, like: Array | jax.ShapeDtypeStruct) -> Array:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    if jnp.iscomplexobj(like):
        part = jax.ShapeDtypeStruct(like.shape, jnp.finfo(like.dtype).dtype)
        return jax.lax.complex(*(_from_bytes(each, part) for each in x))
    return jax.lax.bitcast_convert_type(x, like.dtype) if like.dtype.itemsize == 8 else x
