"""A linear function that comes with its transpose, where JAX cannot work that out.

Unlike a `custom_vjp`, it has forward derivatives too, and derivatives of every order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ude.core.jaxprs import function_of

Linear = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
"""Of `(point, vector)`, both lists of arrays. It is linear in the vector and captures no tracer."""

linear_p = Primitive("ude_linear")
linear_p.multiple_results = True


def linear_map(forward: Linear, transpose: Linear, point: Sequence, vector: Sequence) -> list:
    return linear_p.bind(*point, *vector, forward=forward, transpose=transpose, count=len(point))


def applied(*operands: Any, forward: Linear, transpose: Linear, count: int) -> list:
    return list(forward(operands[:count], operands[count:]))


def is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def _jvp(primals: Sequence, tangents: Sequence, *, count: int, **params: Any) -> tuple:
    results, parts = linear_p.bind(*primals, count=count, **params), []
    if any(map(is_moving, tangents[count:])):
        vector = map(ad.instantiate_zeros, tangents[count:])
        parts.append(linear_p.bind(*primals[:count], *vector, count=count, **params))
    if moving := [i for i in range(count) if is_moving(tangents[i])]:
        function = function_of(moving, functools.partial(applied, count=count, **params), primals)
        point, along = ([x[i] for i in moving] for x in (primals, tangents))
        parts.append(jax.jvp(function, point, along)[1])
    parts = parts or [[jnp.zeros_like(x) for x in results]]
    return results, [functools.reduce(jnp.add, each) for each in zip(*parts, strict=True)]


def _transpose(
    cts: Sequence, *operands: Any, forward: Linear, transpose: Linear, count: int
) -> list:
    found = linear_map(transpose, forward, operands[:count], [*map(ad.instantiate_zeros, cts)])
    pairs = zip(operands[count:], found, strict=True)
    return [None] * count + [ct if ad.is_undefined_primal(x) else None for x, ct in pairs]


def _batch(
    operands: Sequence, axes: Sequence, *, forward: Linear, transpose: Linear, count: int
) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    pairs = zip(operands[count:], axes[count:], strict=True)
    vector = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]

    def mapped(function: Linear) -> Linear:
        return lambda point, vector: jax.vmap(function, (list(axes[:count]), 0))([*point], vector)

    results = linear_map(mapped(forward), mapped(transpose), operands[:count], vector)
    return results, [0] * len(results)


linear_p.def_impl(applied)
linear_p.def_abstract_eval(
    lambda *avals, **params: jax.make_jaxpr(functools.partial(applied, **params))(*avals).out_avals
)
mlir.register_lowering(linear_p, mlir.lower_fun(applied))
ad.primitive_jvps[linear_p] = _jvp
ad.primitive_transposes[linear_p] = _transpose
batching.primitive_batchers[linear_p] = _batch
