"""The three primitives behind every solve: the solve, its tangent, and the tangent's transpose.

Their batching rules only record the new axis, so any nest of `vmap` reaches an engine as one call.
`masks` holds a `Mask` for each operand, and `moving` one for each operand of the `Operands` that
has a derivative, or None.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Protocol

import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from ude.core.control import DERIVATIVE_STEPS
from ude.core.errors import UdeError
from ude.core.jaxprs import function_of
from ude.core.linear import is_moving, linear_map
from ude.core.problem import Operand, Operands, Path, Plan, SolveStats
from ude.kernel.engine import FusedEngine, hands_over
from ude.solving import devices, time_slopes, variational
from ude.solving.batching import Folding, Mask, over, with_axes
from ude.solving.hand_over import HandOver
from ude.solving.probe import probe
from ude.switching.hybrid import hybrid_of


class Engine(Protocol):
    """Runs `groups` x `members` trajectories. Results have both axes in full."""

    def solve(self, problem: Operands[Operand]) -> tuple[Path[Array], SolveStats[Array]]: ...

    def tangent(
        self,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        tangents: Operands[Operand | None],
    ) -> Path[Array]: ...

    def cotangent(
        self,
        problem: Operands[Operand],
        stats: SolveStats[Operand],
        cotangent: Path[Operand],
        probe: Operands[Operand | None],
    ) -> Operands[Operand | None]:
        """The gradient of each operand that has a probe. One that is not `own` is summed over each
        group's members. A log of no rows has no cotangent."""
        ...


def engine_for(plan: Plan, platform: str | None, groups: int, members: int) -> Engine:
    if plan.engine == "fused" and not hands_over(plan, platform):
        return FusedEngine(plan, platform, groups, members)
    return HandOver(plan, platform, groups, members)


solve_p = Primitive("ude_solve")  # problem -> path, stats
tangent_p = Primitive("ude_tangent")  # problem, stats, tangents -> d path
cotangent_p = Primitive("ude_cotangent")  # problem, stats, cotangent of the path -> gradients

_PATH, _TRAIL = len(Path._fields), len(SolveStats._fields)
_CONTROL = Operands._fields.index("control")
Moving = tuple[Mask | None, ...]


def solve_one(plan: Plan, problem: Operands[Array]) -> tuple[Path[Array], SolveStats[Array]]:
    operands = devices.vary_together(problem.flat())
    ys, log, *stats = solve_p.bind(*operands, plan=plan, shape=(), masks=((),) * len(operands))
    return Path(ys, log), SolveStats(*stats)


def _core(operand: Any, mask: Mask) -> tuple[int, ...]:
    return operand.shape[sum(mask) :]


def _fold(
    operands: Sequence[Array], shape: tuple[int, ...], masks: Sequence[Mask], moving: Moving
) -> tuple[Folding, list[Operand]]:
    sizes = [math.prod(_core(x, mask)) for x, mask in zip(operands, masks, strict=True)]
    facts = Operands.of(list(zip(masks, moving, sizes, strict=False)))
    params = [(m, size) for *both, size in facts.params for m in both if m is not None]
    folding = Folding(shape, params)
    return folding, [folding.fold(x, mask) for x, mask in zip(operands, masks, strict=True)]


def _solve(*operands: Array, platform: str, plan: Plan, shape: tuple, masks: tuple) -> list[Array]:
    folding, folded = _fold(operands, shape, masks, (None,) * len(operands))
    engine = engine_for(plan, platform, folding.groups, folding.members)
    path, stats = engine.solve(Operands.of(folded))
    return [folding.unfold(Operand(x, True), (True,) * len(shape)) for x in (*path, *stats)]


def _tangent(
    *operands: Array, platform: str, plan: Plan, shape: tuple, masks: tuple, moving: Moving
) -> list[Array]:
    n = len(moving)
    folding, folded = _fold(operands, shape, masks, moving)
    given = iter(folded[n + _TRAIL :])
    tangents = Operands.of([None if mask is None else next(given) for mask in moving])
    engine = engine_for(plan, platform, folding.groups, folding.members)
    path = engine.tangent(Operands.of(folded[:n]), SolveStats(*folded[n : n + _TRAIL]), tangents)
    return [folding.unfold(Operand(x, True), (True,) * len(shape)) for x in path]


def _cotangent(
    *operands: Array, platform: str, plan: Plan, shape: tuple, masks: tuple, moving: Moving
) -> list[Array]:
    n = len(moving)
    folding, folded = _fold(operands, shape, masks, moving)
    problem = Operands.of(
        [
            Operand(x.value, x.own or (mask is not None and folding.is_own(mask)))
            for x, mask in zip(folded, moving, strict=False)
        ]
    )
    wanted = Operands.of([mask is not None for mask in moving])
    engine = engine_for(plan, platform, folding.groups, folding.members)
    gradients = engine.cotangent(
        problem, SolveStats(*folded[n:-_PATH]), Path(*folded[-_PATH:]), probe(plan, problem, wanted)
    )
    return [
        folding.unfold(gradient, mask)
        for gradient, mask in zip(gradients.flat(), moving, strict=True)
        if gradient is not None and mask is not None
    ]


def _result_masks(primitive: Primitive, shape: tuple, moving: Moving) -> list[Mask]:
    if primitive is cotangent_p:
        return [mask for mask in moving if mask is not None]
    return [(True,) * len(shape)] * (_PATH + _TRAIL * (primitive is solve_p))


def _result_types(
    primitive: Primitive,
    *operands: Any,
    plan: Plan,
    shape: tuple,
    masks: tuple,
    moving: Moving = (),
) -> list[Any]:
    cores = [(core, plan.field.dtype) for core in plan.path_shapes(*_core(operands[1], masks[1]))]
    if primitive is solve_p:
        cores += [((), jnp.int32)] * _TRAIL
    if primitive is cotangent_p:
        facts = zip(operands, masks, moving, strict=False)
        cores = [(_core(x, mask), x.dtype) for x, mask, wanted in facts if wanted is not None]
    return [
        devices.result_type(operands, masks, mask, (*compress(shape, mask), *core), dtype)
        for mask, (core, dtype) in zip(_result_masks(primitive, shape, moving), cores, strict=True)
    ]


def _batch(primitive: Primitive, operands: Sequence, axes: Sequence, **params: Any) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True)]
    masks = tuple((a is not None, *mask) for a, mask in zip(axes, params["masks"], strict=True))
    params = {**params, "shape": (size, *params["shape"]), "masks": masks}
    if primitive is solve_p:
        moved = devices.vary_together(moved)
        devices.recruit(params["plan"].devices, math.prod(params["shape"]), moved, _CONTROL)
    if primitive is tangent_p:
        given = iter(masks[len(params["moving"]) + _TRAIL :])
        params["moving"] = tuple(m if m is None else next(given) for m in params["moving"])
    if primitive is cotangent_p:
        params["moving"] = tuple(m if m is None else (True, *m) for m in params["moving"])
    results = primitive.bind(*moved, **params)
    return results, [0] * len(results)


def _solve_jvp(
    primals: Sequence, tangents: Sequence, *, plan: Plan, shape: tuple, masks: tuple
) -> tuple[list, list]:
    if plan.field.lags and any(event.reset for event in plan.events):
        raise UdeError("A solve with both a delay and an event that resets has no derivatives.")
    plan = dataclasses.replace(plan, differentiated=True)
    ys, log, *stats = solve_p.bind(*primals, plan=plan, shape=shape, masks=masks)
    full = (True,) * len(shape)
    given = Operands.of(
        [(t, mask) if is_moving(t) else None for t, mask in zip(tangents, masks, strict=True)]
    )

    def mapped(function: Callable[..., Array], *extra: Array) -> Array:
        def one(*values: Array) -> Array:
            return function(plan, Operands.of(values[len(extra) :]), *values[: len(extra)])

        return over(one, shape, [full] * len(extra) + list(masks))(*extra, *primals)

    def spread(tangent: Array, mask: Mask) -> Array:
        return jnp.expand_dims(tangent, [a for a, has in enumerate(mask) if not has])

    # Moving a save time follows the slope. Moving a stop is the same, to first order, as adding a
    # jump there, unless it moves a switch or an event too: then the engines see to it.
    saves, stops, given = given.saves, None, given._replace(saves=None)
    if plan.noise or not hybrid_of(plan).moves:
        stops, given = given.stops, given._replace(stops=None)
    if plan.noise and (saves or stops):
        raise UdeError(
            "A noisy path has no derivative with respect to a time. Keep ts, t0, breaks and the "
            "times of doses and inputs fixed, with jax.lax.stop_gradient if need be."
        )
    if stops is not None:
        kicks = mapped(functools.partial(time_slopes.at_stops, solve_one))
        jumps = kicks * spread(*stops)[..., None]
        if given.jumps is not None:
            jumps = jumps + spread(*given.jumps)
        given = given._replace(jumps=(jumps, full))
    linear = given._replace(control=None, atol=None).flat()
    dys, dlog = jnp.zeros_like(ys), jnp.zeros_like(log)
    if any(x is not None for x in linear):
        dys, dlog = tangent_p.bind(
            *primals,
            *stats,
            *(x[0] for x in linear if x is not None),
            plan=dataclasses.replace(plan, max_steps=max(plan.max_steps, DERIVATIVE_STEPS)),
            shape=shape,
            masks=(*masks, *[full] * _TRAIL, *(x[1] for x in linear if x is not None)),
            moving=tuple(None if x is None else x[1] for x in linear),
        )
    if saves is not None:
        slopes = mapped(functools.partial(time_slopes.at_saves, solve_one), ys)
        dys = dys + slopes * spread(*saves)[..., None]
    still = ad.Zero(jax.typeof(stats[0]).to_tangent_aval())
    return [ys, log, *stats], [dys, dlog] + [still] * _TRAIL


def _transpose(
    cotangents: Sequence, *operands: Any, masks: tuple, moving: Moving, **params: Any
) -> list:
    known = len(moving) + _TRAIL
    if all(isinstance(x, ad.Zero) for x in cotangents):
        return [None] * len(operands)
    ys, log = ad.instantiate_zeros(cotangents[0]), cotangents[1]
    if isinstance(log, ad.Zero):  # Most losses read no event, and the log is large.
        log = jnp.zeros_like(ys, shape=(*ys.shape[:-2], 0, ys.shape[-1] + 2))
    gradients = cotangent_p.bind(
        *operands[:known],
        ys,
        log,
        masks=(*masks[:known], *[(True,) * len(params["shape"])] * _PATH),
        moving=moving,
        **params,
    )
    linear = zip(operands[known:], gradients, strict=True)
    return [None] * known + [g if ad.is_undefined_primal(x) else None for x, g in linear]


def _transpose_back(
    cotangents: Sequence, *operands: Any, masks: tuple, moving: Moving, **params: Any
) -> list:
    known, given = len(moving) + _TRAIL, [mask for mask in moving if mask is not None]
    linear = map(ad.instantiate_zeros, cotangents)
    masks = (*masks[:known], *given)
    path = tangent_p.bind(*operands[:known], *linear, masks=masks, moving=moving, **params)
    pairs = zip(operands[known:], path, strict=True)
    return [None] * known + [y if ad.is_undefined_primal(x) else None for x, y in pairs]


def _linear_jvp(
    primitive: Primitive, change: Callable, primals: Sequence, tangents: Sequence, **params: Any
) -> tuple:
    """`change` gives the part that comes from the problem's own operands, at those places."""
    n, results, parts = len(params["moving"]), primitive.bind(*primals, **params), []
    if any(map(is_moving, tangents[n + _TRAIL :])):
        linear = map(ad.instantiate_zeros, tangents[n + _TRAIL :])
        parts.append(primitive.bind(*primals[: n + _TRAIL], *linear, **params))
    if places := [i for i in range(n) if is_moving(tangents[i])]:
        given = (primals[:n], primals[n + _TRAIL :], places, [tangents[i] for i in places])
        parts.append(change(*given, **params))
    sums = [functools.reduce(jnp.add, each) for each in zip(*parts, strict=True)]
    return results, sums or [jnp.zeros_like(x) for x in results]


def _change_of_tangent(
    problem: Sequence[Array],
    vector: Sequence[Array],
    places: list[int],
    direction: list[Array],
    *,
    plan: Plan,
    shape: tuple,
    masks: tuple,
    moving: Moving,
) -> list[Array]:
    one = variational.tangent_by(solve_one, plan, Operands.of([x is not None for x in moving]))
    each = over(one, shape, [*masks[: len(moving)], *masks[len(moving) + _TRAIL :]])
    # The tangent becomes a state, which `atol` judges. So it is given a size of 1.
    size = jax.lax.stop_gradient(
        functools.reduce(jnp.fmax, (abs(x).max(initial=0) for x in vector))
    )
    size = jnp.where((size > 0) & (size < jnp.inf), size, 1)
    function = function_of(places, each, [*problem, *((x / size).astype(x.dtype) for x in vector)])
    ys = jax.jvp(function, [problem[i] for i in places], direction)[1]
    return [ys * size.astype(ys.dtype), jnp.zeros((*shape, *plan.path_shapes(0).log), ys.dtype)]


def _change_of_gradient(
    problem: Sequence[Array],
    cotangent: Sequence[Array],
    places: list[int],
    direction: list[Array],
    *,
    plan: Plan,
    shape: tuple,
    masks: tuple,
    moving: Moving,
) -> list[Array]:
    """A Hessian is symmetric, so its product with a direction is the gradient of that tangent."""

    def product(
        along: dict[int, Mask], wanted: dict[int, Mask], point: Sequence, vector: Sequence
    ) -> list:
        def tangent(*operands: Array) -> Array:
            problem, vector = operands[: len(moving)], list(operands[len(moving) :])
            solve = function_of([*along], lambda *x: solve_one(plan, Operands.of(x))[0].ys, problem)
            return jax.jvp(solve, [problem[i] for i in along], vector)[1]

        *problem, cotangent = point
        own = [wanted[i] if i in wanted else masks[i] for i in range(len(moving))]
        each = function_of(
            [*wanted], over(tangent, shape, [*own, *along.values()]), [*problem, *vector]
        )
        widened = (with_axes(problem[i], shape, masks[i], mask) for i, mask in wanted.items())
        return list(jax.vjp(each, *widened)[1](cotangent))

    given = {i: masks[i] for i in places}
    wanted = {i: mask for i, mask in enumerate(moving) if mask is not None}
    ys = with_axes(cotangent[0], shape, masks[-_PATH], (True,) * len(shape))
    ways = (functools.partial(product, given, wanted), functools.partial(product, wanted, given))
    return linear_map(*ways, [*problem, ys], direction)


def _lower(
    primitive: Primitive, run: Callable[..., list], context: Any, *operands: Any, **params: Any
) -> Any:
    if mesh := devices.mesh_at_lowering(context):
        shape, masks, moving = params.pop("shape"), params.pop("masks"), params.get("moving", ())
        stats = range(len(moving), len(moving) + _TRAIL * (primitive is not solve_p))
        bind, results = (
            functools.partial(primitive.bind, **params),
            _result_masks(primitive, shape, moving),
        )
        run = functools.partial(devices.split, bind, mesh, stats, results)
        params = {"shape": shape, "masks": masks}
    # The engines see plain arrays. Equinox's loops refuse a mixture of placed and unplaced types.
    avals = [jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in context.avals_in]
    with jax.sharding.use_abstract_mesh(mesh or devices.NO_MESH):
        return mlir.lower_fun(run)(context.replace(avals_in=avals), *operands, **params)


def _register(primitive: Primitive, run: Callable[..., list]) -> None:
    def eager(*operands: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return staged(*operands, **params)

    staged = jax.jit(primitive.bind, static_argnames=("plan", "shape", "masks", "moving"))
    primitive.multiple_results = True
    primitive.def_impl(eager)
    primitive.def_abstract_eval(functools.partial(_result_types, primitive))
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    for platform in ("cpu", "cuda", None):
        rule = functools.partial(_lower, primitive, functools.partial(run, platform=platform))
        mlir.register_lowering(primitive, rule, platform=platform)


_register(solve_p, _solve)
_register(tangent_p, _tangent)
_register(cotangent_p, _cotangent)
ad.primitive_jvps[solve_p] = _solve_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_linear_jvp, tangent_p, _change_of_tangent)
ad.primitive_jvps[cotangent_p] = functools.partial(_linear_jvp, cotangent_p, _change_of_gradient)
ad.primitive_transposes[cotangent_p] = _transpose_back
ad.primitive_transposes[tangent_p] = _transpose
