"""`delay`, and the pieces of the past that a kernel hands to a model."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, Float, Real

from ude.core.errors import InputError
from ude.core.jaxprs import all_equations

DEGREE = 4
"""Of a piece, which is one step's interpolant. In a row, it is that step's start, one over its
size, and the coefficients of each power of the share of the step. The piece before the start has a
zero in place of one over its size."""

delay_p = Primitive("ude_delay")


def delay(x: ArrayLike, tau: Real[ArrayLike, ""], past: ArrayLike | None = None) -> Array:
    """Inside a model: the value that `x` had `tau` ago.

    Args:
        x: The state, or anything that is computed from it, the time and the parameters.
        tau: A number, which may be estimated. It cannot change during a solve.
        past: What stands for `x` before the start, such as `jnp.cos(t)`. It too is taken at the
            earlier time. By default the states keep their initial values there.

    Outside a solve there is no past, so this gives `x`, as at a steady state.
    """
    x = jnp.asarray(x, jnp.result_type(x, 0.0))
    if jnp.ndim(tau):
        raise InputError(f"tau has shape {jnp.shape(tau)}. Call delay once for each delay.")
    given = () if past is None else (jnp.broadcast_to(jnp.asarray(past, x.dtype), x.shape),)
    return delay_p.bind(x, jnp.asarray(tau, jnp.finfo(x.dtype).dtype), *given)


def has_delay(jaxpr: Any) -> bool:
    return any(eqn.primitive is delay_p for eqn in all_equations(jaxpr))


def piece_size(states: int) -> int:
    return 2 + (DEGREE + 1) * states


def at_rest(y: Float[Array, " d"], lags: int) -> Array:
    """The pieces of a state that has always been as it is."""
    return jnp.tile(jnp.pad(y, (2, DEGREE * len(y))), lags)


def _batch(operands: Sequence, axes: Sequence) -> tuple[Array, int]:
    """With many values of `tau`, it keeps their axes. A solve refuses that."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
    return delay_p.bind(moved[0], operands[1] if axes[1] is None else moved[1], *moved[2:]), 0


delay_p.def_impl(lambda x, *_: x)
delay_p.def_abstract_eval(lambda x, *_: x)
mlir.register_lowering(delay_p, lambda context, x, *_: [x])
ad.primitive_jvps[delay_p] = lambda primals, tangents: (delay_p.bind(*primals), tangents[0])
batching.primitive_batchers[delay_p] = _batch
