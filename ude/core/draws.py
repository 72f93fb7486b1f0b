"""Random numbers as a function of floats, so that a kernel draws what `jax.random.normal` does."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.random import threefry2x32_p
from jax.interpreters import batching, mlir
from jaxtyping import Array, Float, UInt32

uniform_p = Primitive("ude_uniform")
"""Of a key's four parts, the number of a draw, and an index in it. All have one shape."""


def key_parts(data: UInt32[Array, "*n 2"], dtype: Any) -> Float[Array, "*n 4"]:
    """Halves of 16 bits, which any float holds exactly."""
    return jnp.concatenate([data >> 16, data & 0xFFFF], axis=-1).astype(dtype)


def normal(key: Float[Array, "4"], number: Array, indices: Float[Array, " m"]) -> Array:
    """Those entries of `jax.random.normal(jax.random.fold_in(key, number), ...)`."""
    given = jax.lax.stop_gradient(jnp.broadcast_arrays(*key, number, indices))
    least = np.nextafter(np.array(-1, key.dtype), 0)
    return 2**0.5 * jax.lax.erf_inv(2 * uniform_p.bind(*given) + least)


def _uniform(*operands: Array) -> Array:
    """As `m_uniform` in random.h."""
    a, b, c, d, number, index = (x.astype(np.uint32) for x in operands)
    zero, dtype = jnp.zeros_like(index), operands[0].dtype
    key = threefry2x32_p.bind(a << 16 | c, b << 16 | d, zero, number)
    high, low = threefry2x32_p.bind(*key, zero, index)
    if dtype == np.float32:
        return ((high ^ low) >> 9).astype(dtype) * 2.0**-23
    return high.astype(dtype) * 2.0**-32 + (low >> 12).astype(dtype) * 2.0**-52


def _batch(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    pairs = zip(operands, axes, strict=True)
    return uniform_p.bind(*(batching.bdim_at_front(x, axis, size) for x, axis in pairs)), 0


uniform_p.def_impl(_uniform)
uniform_p.def_abstract_eval(lambda key, *_: key)
mlir.register_lowering(uniform_p, mlir.lower_fun(_uniform, multiple_results=False))
batching.primitive_batchers[uniform_p] = _batch
