"""The fused engine: pack the operands, and call the kernels through `jax.ffi`."""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.core.errors import UdeError
from ude.core.problem import Operand, Plan, Problem, Trail
from ude.kernel import geometry, runtime
from ude.kernel.emit import Target
from ude.kernel.layout import Layout, join
from ude.kernel.program import Fold, Role, Variant
from ude.kernel.source import kernel_source
from ude.kernel.survey import survey


@functools.lru_cache(maxsize=1024)
def _kernel(variant: Variant, method: str, target: Target, lazy: bool) -> int:
    write = functools.partial(kernel_source, variant, method, target)
    return runtime.register(write, target.cuda, lazy=lazy)


def _values(problem: Problem[Operand]) -> Problem[Array]:
    return Problem.of([x.value for x in problem.flat()])


def _tables(problem: Problem[Array]) -> list[Array]:
    """Joined, the tolerances fold into one constant. A uniform `atol` alone would cost a launch."""
    return [*problem.tables()[:-2], join([problem.control, problem.atol], problem.y0.dtype)]


class FusedEngine:
    def __init__(
        self, plan: Plan, platform: str | None, groups: int, members: int, *, long: bool = False
    ) -> None:
        """`long` says that the solves take many steps, so that a slower compilation pays."""
        if cause := runtime.obstacle(platform):
            raise UdeError(f'This solve cannot be fused here: {cause}. Pass engine="diffrax".')
        self.plan, self.lead, self.dtype = plan, (groups, members), plan.field.dtype
        model = survey(plan.field)
        if platform == "cuda":
            self.target = Target(cuda=True, lanes=geometry.gpu_lanes(model))
        else:
            spread, paired = members == 1 and model.widest > 1, geometry.is_paired(members, long)
            self.target = Target(cuda=False, spread=spread, paired=paired)

    def solve(
        self, problem: Problem[Operand], fold: Fold | None = None
    ) -> tuple[Array, Trail[Array]]:
        """With a fold, `y0` ends in the first summary, and the last one stands in for the saves."""
        variant, packed = self._pack("solve", problem, [], [False] * (1 + len(problem.params)))
        results = [jax.ShapeDtypeStruct(self.lead, jnp.int32)] * len(Trail._fields)
        if fold is None:
            results.append(self._like_ys(problem))
        else:
            results.append(jax.ShapeDtypeStruct((*self.lead, fold.size), self.dtype))
        operands = [*_tables(_values(problem)), *packed]
        *trail, ys = self._call(dataclasses.replace(variant, fold=fold), operands, results)
        return ys, Trail(*trail)

    def tangent(
        self, problem: Problem[Operand], trail: Trail[Operand], tangents: Problem[Operand | None]
    ) -> Array:
        def paired(x: Operand, tangent: Operand | None) -> Array:
            other = jnp.zeros_like(x.value) if tangent is None else tangent.value
            return jnp.concatenate(jnp.broadcast_arrays(x.value, other), axis=-1)

        given = [t for t in tangents.params if t is not None]
        moving = [t is not None for t in (tangents.rows, *tangents.params)]
        variant, packed = self._pack("tangent", problem, given, moving)
        values = _values(problem)._replace(
            y0=paired(problem.y0, tangents.y0),
            jumps=paired(problem.jumps, tangents.jumps),
            rows=paired(problem.rows, tangents.rows) if moving[0] else problem.rows.value,
        )
        operands = [*_tables(values), *packed, *(x.value for x in trail)]
        return self._call(variant, operands, [self._like_ys(problem)])[0]

    def cotangent(
        self,
        problem: Problem[Operand],
        trail: Trail[Operand],
        cotangent: Operand,
        wanted: Problem[bool],
    ) -> Problem[Operand | None]:
        variant, packed = self._pack("cotangent", problem, [], [wanted.rows, *wanted.params])
        layout, shape = variant.gradients, self._geometry(True)
        per_member = [
            (
                *self.lead,
                *(getattr(problem, name).value.shape[2:] if getattr(wanted, name) else [0]),
            )
            for name in ("y0", "jumps", "rows")
        ]
        record, checkpoint = self._scratch_sizes()
        scratch = (shape.tape * record + shape.checkpoints * checkpoint) * 32 // self.target.lanes
        shapes = [
            *per_member,
            (self.lead[0], shape.slices, layout.size("shared")),
            (*self.lead, layout.size("own")),
            (shape.workers, 1, scratch + scratch % 2 if self.target.cuda else 0),
        ]
        operands = [*_tables(_values(problem)), *packed]
        operands += [x.value for x in (*trail, cotangent)]
        results = [jax.ShapeDtypeStruct(s, self.dtype) for s in shapes]
        y0, jumps, rows, shared, own, _ = self._call(variant, operands, results)
        buffers = {"shared": shared.sum(axis=1, keepdims=True), "own": own}
        places = iter(layout.places)

        def gradient(like: Operand) -> Operand:
            place = next(places)
            part = buffers[place.buffer][..., place.offset : place.end].astype(like.value.dtype)
            return Operand(part.reshape(*part.shape[:2], *place.shape), like.own)

        pairs = zip(problem.params, wanted.params, strict=True)
        params = tuple(gradient(x) if w else None for x, w in pairs)
        y0, jumps, rows = (
            Operand(x, True) if w else None
            for x, w in ((y0, wanted.y0), (jumps, wanted.jumps), (rows, wanted.rows))
        )
        return Problem(y0, None, None, jumps, rows, None, None, params)

    def _like_ys(self, problem: Problem[Operand]) -> jax.ShapeDtypeStruct:
        shape = (*self.lead, problem.saves.value.shape[2], self.plan.field.size)
        return jax.ShapeDtypeStruct(shape, self.dtype)

    def _pack(
        self, role: Role, problem: Problem[Operand], tangents: list[Operand], moving: list[bool]
    ) -> tuple[Variant, list[Array]]:
        params = [*problem.params, *tangents]
        shapes, own = [x.value.shape[2:] for x in params], [x.own for x in params]
        layout = Layout.of(shapes, own, mirror=self.target.cuda or self.target.spread)
        wanted = moving[1:] if role == "cotangent" else []
        gradients = Layout.of([*compress(shapes, wanted)], [*compress(own, wanted)])
        traits = (self.plan.fixed, problem.stops.value.shape[2] > 0)
        variant = Variant(self.plan.field, role, tuple(moving), layout, gradients, *traits)
        return variant, layout.pack([x.value for x in params], self.dtype)

    def _scratch_sizes(self) -> tuple[int, int]:
        size = self.plan.field.size
        return geometry.record_size(size, self.plan.methods), geometry.checkpoint_size(size)

    def _geometry(self, backward: bool) -> geometry.Geometry:
        groups, members = (max(n, 1) for n in self.lead)
        task = (groups, members, backward, self.plan.max_steps)
        if not self.target.cuda:
            return geometry.cpu_geometry(*task)
        record, checkpoint = (n * self.dtype.itemsize for n in self._scratch_sizes())
        return geometry.gpu_geometry(*task, self.target.lanes, (record, checkpoint))

    def _call(
        self, variant: Variant, operands: list[Array], results: list[jax.ShapeDtypeStruct]
    ) -> Sequence[Array]:
        if 0 in self.lead:
            return [jnp.zeros(x.shape, x.dtype) for x in results]
        plan, shape = self.plan, self._geometry(variant.role == "cotangent")
        ids = [_kernel(variant, m, self.target, i > 0) for i, m in enumerate(plan.methods)]
        settings = [  # `Settings` in launch.h
            *[*ids, 0][:2],
            # Across hosts, a derivative can be dealt a stiff trajectory that another one solved.
            variant.role != "solve" and jax.process_count() == 1,
            shape.workers,
            *self.lead,
            operands[1].shape[2],
            operands[2].shape[2],
            plan.max_steps,
            *shape[1:],
        ]
        call = jax.ffi.ffi_call(runtime.TARGET, results)
        return call(*operands, settings=np.array(settings, np.int64))
