"""The fused engine: pack the operands, and call the kernels through `jax.ffi`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.core import stiffness
from ude.core.errors import UdeError
from ude.core.problem import Operand, Operands, Path, Plan, SolveStats
from ude.core.tableaus import tableau
from ude.kernel import geometry, runtime
from ude.kernel.arrays import WIDE
from ude.kernel.layout import BufferLayout, is_wide_matrix, join
from ude.kernel.program import Fold, Role, Variant
from ude.kernel.source import kernel_source
from ude.kernel.target import MOST_DENSE_STATES, Target, cpu_target, gpu_target, is_paired, obstacle
from ude.switching.hybrid import hybrid_of

Tiers = tuple[tuple[Variant, str, Target], ...]
"""The kernel of each tier, as a variant, a method and a target. See `Tier` in launch.h."""
_FEW_SOLVES, _FEW_NUMBERS = 1024, 48
_reached: set[int] = set()
"""The kinds of later tier that some trajectory has needed."""


@functools.lru_cache(maxsize=1024)
def _kernels(tiers: Tiers) -> list[int]:
    """Their names. The first one's source, and the user's own rules, decide all the others."""
    first = runtime.register(kernel_source(*tiers[0]), tiers[0][2].cuda)
    names = {tiers[0]: first}
    for tier in (tier for tier in tiers if tier not in names):
        (variant, method, target), write = tier, functools.partial(_write_later_tier, *tier)
        names[tier] = runtime.name_of(first, variant.hybrid.rules, variant.hybrid.slots, method)
        runtime.register_lazily(names[tier], write, target.cuda, _kind(variant, method) in _reached)
    return [names[tier] for tier in tiers]


def _kind(variant: Variant, method: str) -> int:
    """What a tier of a solve has in common with that tier of its derivatives."""
    return hash((variant.hybrid.field, variant.hybrid.slots, method))


def _write_later_tier(variant: Variant, method: str, target: Target) -> str:
    _reached.add(_kind(variant, method))
    return kernel_source(variant, method, target)


def hands_over(plan: Plan, platform: str | None) -> bool:
    """Whether the plan has a stiff method for which this platform has no kernel."""
    too_large = platform == "cuda" and plan.field.size > MOST_DENSE_STATES
    return len(plan.methods) > 1 and (plan.methods[1] == "kvaerno5" or too_large)


def _rank_one(probe: Operand) -> Operand:
    """A wide matrix's probe as the factors of an outer product, which is far cheaper to apply."""
    matrix = probe.value
    if not is_wide_matrix(matrix.shape[2:]):
        return probe
    factors = matrix[..., 0], matrix[:, :, 0] * matrix.shape[3] ** 0.5
    return probe._replace(value=jnp.concatenate(factors, axis=-1))


def _values(problem: Operands[Operand]) -> Operands[Array]:
    return Operands.of([x.value for x in problem.flat()])


def _tables(problem: Operands[Array]) -> list[Array]:
    """Joined, the tolerances fold into one constant. A uniform `atol` alone would cost a launch."""
    return [*problem.tables()[:-2], join([problem.control, problem.atol], problem.y0.dtype)]


def _side_by_side(*arrays: Array) -> Array:
    lead = np.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    return jnp.concatenate([jnp.broadcast_to(x, (*lead, x.shape[-1])) for x in arrays], axis=-1)


class FusedEngine:
    def __init__(
        self,
        plan: Plan,
        platform: str | None,
        groups: int,
        members: int,
        *,
        long: bool = False,
        folds: bool = False,
    ) -> None:
        """`long` says that the solves take many steps, so that a slower compilation pays."""
        if cause := runtime.obstacle(platform):
            raise UdeError(f'This solve cannot be fused here: {cause}. Pass engine="diffrax".')
        self.plan, self.lead, self.dtype = plan, (groups, members), plan.field.dtype
        self.hybrid, field, cuda = hybrid_of(plan), plan.field, platform == "cuda"
        self._methods = plan.methods[: 1 if hands_over(plan, platform) else 2]
        stiff = [tableau(method).family == "rosenbrock" for method in self._methods]
        smooth = not (self.hybrid.count or folds or field.lags)
        if cause := obstacle(field, cuda, stiff[0], smooth):
            raise UdeError(f'This solve cannot be fused here: {cause}. Pass engine="diffrax".')
        if cuda:
            sizes = (runtime.gpu(), max(groups, 1), max(members, 1))
            self._targets = [gpu_target(field, each, smooth, *sizes) for each in stiff]
        else:
            # Lanes at switches wait for one another, so a second register would only add to that.
            paired = is_paired(members, long) and not self.hybrid.count
            self._targets = [cpu_target(field, each, smooth, members, paired) for each in stiff]
        self.target = self._targets[0]

    def solve(
        self, problem: Operands[Operand], fold: Fold | None = None
    ) -> tuple[Path[Array], SolveStats[Array]]:
        """With a fold, `y0` ends in the first summary, and the last one stands in for the saves."""
        still = Operands.of([None] * len(problem.flat()))
        variant, operands = self._pack("solve", problem, still, [False] * len(still.params))
        path = self._like_path(problem)
        if fold is not None:
            path = path._replace(ys=self._like(fold.size))
        stats = [jax.ShapeDtypeStruct(self.lead, jnp.int32)] * len(SolveStats._fields)
        results = self._call(dataclasses.replace(variant, fold=fold), operands, [*stats, *path], [])
        return self._path(*results[-2:]), SolveStats(*results[:-2])

    def tangent(
        self,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        tangents: Operands[Operand | None],
    ) -> Path[Array]:
        moving = [t is not None for t in tangents.params]
        variant, operands = self._pack("tangent", problem, tangents, moving)
        operands += [x.value for x in stats]
        return self._path(*self._call(variant, operands, self._like_path(problem), []))

    def cotangent(
        self,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        cotangent: Path[Operand],
        probe: Operands[Operand | None],
    ) -> Operands[Operand | None]:
        wanted = Operands.of([x is not None for x in probe.flat()])
        variant, operands = self._pack("cotangent", problem, probe, wanted.params)
        log = jnp.broadcast_to(cotangent.log.value, (*self.lead, *cotangent.log.value.shape[2:]))
        operands += [
            *(x.value for x in (*stats, cotangent.ys)),
            jnp.moveaxis(log, 2, 0)[None, None],
        ]
        layout, size, stops = variant.gradients, self.plan.field.size, problem.stops.value.shape[2]
        gradients = [
            self._like(size * wanted.y0),
            self._like(stops, (size + self.hybrid.moves) * (wanted.jumps or wanted.stops)),
            self._like(stops + 1, problem.rows.value.shape[-1] * wanted.rows),
            jax.ShapeDtypeStruct(
                (self.lead[0], self._geometry(variant).slices, layout.size("shared")), self.dtype
            ),
            self._like(layout.size("own")),
        ]
        y0, jumps, rows, shared, own = self._call(variant, operands, [], gradients)
        buffers = {"shared": shared.sum(axis=1, keepdims=True), "own": own}
        places = iter(layout.places)

        def gradient(like: Operand) -> Operand:
            place = next(places)
            part = buffers[place.buffer][..., place.offset : place.end].astype(like.value.dtype)
            return Operand(part.reshape(*part.shape[:2], *place.shape), like.own)

        pairs = zip(problem.params, wanted.params, strict=True)
        return Operands(
            Operand(y0, True) if wanted.y0 else None,
            None,
            Operand(jumps[..., size], True) if wanted.stops else None,
            Operand(jumps[..., :size], True) if wanted.jumps else None,
            Operand(rows, True) if wanted.rows else None,
            None,
            None,
            tuple(gradient(x) if w else None for x, w in pairs),
        )

    def _like(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.lead, *shape), self.dtype)

    def _like_path(self, problem: Operands[Operand]) -> Path[jax.ShapeDtypeStruct]:
        """In a kernel, the log's first axis is the event's."""
        ys, (events, width) = self.plan.path_shapes(problem.saves.value.shape[2])
        log = jax.ShapeDtypeStruct((1, 1, events, *self.lead, width), self.dtype)
        return Path(self._like(*ys), log)

    def _path(self, ys: Array, log: Array) -> Path[Array]:
        return Path(ys, jnp.moveaxis(log[0, 0], 0, 2))

    def _pack(
        self,
        role: Role,
        problem: Operands[Operand],
        tangents: Operands[Operand | None],
        moving: Sequence[bool],
    ) -> tuple[Variant, list[Array]]:
        """The variant, and the operands up to the stats. A tangent follows its value."""
        plan, values, params = self.plan, _values(problem), list(problem.params)
        shapes, own = [x.value.shape[2:] for x in params], [x.own for x in params]
        wanted = moving if role == "cotangent" else []
        variant = Variant(
            self.hybrid,
            role,
            (tangents.rows is not None or (role != "solve" and plan.field.lags > 0), *moving),
            BufferLayout(()),
            BufferLayout.of([*compress(shapes, wanted)], [*compress(own, wanted)]),
            plan.fixed,
            values.stops.shape[2] > 0,
            plan.follows and not plan.fixed,
            plan.slopes,
            stiffness.steps_left(plan.field.size if "kvaerno5" in plan.methods else 1),
            noisy=plan.noise is not None,
        )
        if variant.has_tangent:
            given = [t for t in tangents.params if t is not None]
            params += map(_rank_one, given) if role == "cotangent" else given
            pairs = zip(values.tables(), tangents.tables(), strict=True)
            y0, _, stops, jumps, rows, *_ = (t.value if t else jnp.zeros_like(x) for x, t in pairs)
            values = values._replace(
                y0=_side_by_side(values.y0, y0),
                jumps=_side_by_side(values.jumps, jumps, *[stops[..., None]] * self.hybrid.moves),
                rows=_side_by_side(values.rows, *[rows] * variant.moving[0]),
            )
        shapes, own = [x.value.shape[2:] for x in params], [x.own for x in params]
        if role != "cotangent" and not self.target.cuda and math.prod(self.lead) <= _FEW_SOLVES:
            # Then one kernel serves a single run and a multistart alike.
            light = [math.prod(shape) < WIDE for shape in shapes]
            if sum(map(math.prod, compress(shapes, light))) <= _FEW_NUMBERS:
                own = [a or b for a, b in zip(own, light, strict=True)]
        shares_vectors = self.target.cuda or self.target.spread
        order = "tiles" if self.target.tiled else "columns" if shares_vectors else None
        layout = BufferLayout.of(shapes, own, order)
        packed = layout.pack([x.value for x in params], self.dtype)
        return dataclasses.replace(variant, layout=layout), [*_tables(values), *packed]

    def _tiers(self, variant: Variant) -> Tiers:
        rooms = self.hybrid.rooms
        rooms += rooms[-1:] * (len(geometry.HISTORIES) - len(rooms)) * bool(self.plan.field.lags)
        hybrids = (hybrid_of(self.plan, slots) for slots in rooms)
        variants = [dataclasses.replace(variant, hybrid=hybrid) for hybrid in hybrids]
        methods = list(zip(self._methods, self._targets, strict=True))
        return tuple((each, *method) for each in variants for method in methods)

    def _geometry(self, variant: Variant) -> geometry.Geometry:
        groups, members = (max(n, 1) for n in self.lead)
        task = (groups, members, variant.role == "cotangent", self.plan.max_steps)
        tiers = enumerate(self._tiers(variant))
        wants = [(i // len(self._methods), geometry.needs(*tier), tier[2]) for i, tier in tiers]
        if not self.target.cuda:
            return geometry.cpu_geometry(*task, wants)
        return geometry.gpu_geometry(*task, wants, self.dtype.itemsize)

    def _call(
        self,
        variant: Variant,
        operands: list[Array],
        before: Sequence[jax.ShapeDtypeStruct],
        after: Sequence[jax.ShapeDtypeStruct],
    ) -> list[Array]:
        """The results come `before` and `after` the tables that only the kernels use."""
        if 0 in self.lead:
            return [jnp.zeros(x.shape, x.dtype) for x in (*before, *after)]
        plan, shape = self.plan, self._geometry(variant)
        settings = [  # `Settings` in launch.h, and then each `Tier`
            *self.lead,
            operands[1].shape[2],
            operands[2].shape[2],
            plan.max_steps,
            plan.max_events,
            len(self._methods),
            # A derivative cannot hand over to a method that has no kernel.
            len(plan.methods if variant.role == "solve" else self._methods) > 1,
            *shape[:-1],
        ]
        for name, tier in zip(_kernels(self._tiers(variant)), shape.tiers, strict=True):
            settings += [name, *tier]
        scratch = max(workers * size for workers, size, *_ in shape.tiers)
        private = [jax.ShapeDtypeStruct((1, 1, scratch), self.dtype)]
        private += [jax.ShapeDtypeStruct(self.lead, jnp.int32)] * (variant.role != "solve")
        call = jax.ffi.ffi_call(runtime.TARGET, [*before, *private, *after])
        results = call(*operands, settings=np.array(settings, np.int64))
        return [*results[: len(before)], *results[len(before) + len(private) :]]
