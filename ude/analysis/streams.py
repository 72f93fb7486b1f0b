"""Uniform numbers that are a pure function of their place: seed, repeat, draw and component."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32, UInt64

Words = tuple[UInt32[Any, "..."], UInt32[Any, "..."]]
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32 with 20 rounds, the generator of `jax.random`, for NumPy or JAX arrays.

    JAX's own is a loop over whole arrays on the CPU. Written out, it fuses with what uses it.
    """
    keys = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + np.uint32(turn)
    return a, b


def _words(number: Any) -> Words:
    return (number >> 32).astype(np.uint32), number.astype(np.uint32)


def stream_keys(seed: int, repeats: np.ndarray, shape: tuple[int, ...]) -> Words:
    """A key of `shape` for each repeat: every component of a draw has a stream of its own."""
    components = np.arange(math.prod(shape), dtype=np.uint32)
    keys = threefry(
        _words(np.array([seed], np.uint64)), (repeats.astype(np.uint32)[:, None], components)
    )
    return keys[0].reshape(-1, *shape), keys[1].reshape(-1, *shape)


def uniforms(
    keys: Words, draws: UInt64[Any, "#repeats n"], xp: Any = jnp
) -> Float[Array, "repeats n ..."]:
    """Midpoints of 2^52 equal cells, so neither 0 nor 1 occurs and `1 - u` is exact."""
    counter = _words(draws.reshape(draws.shape + (1,) * (keys[0].ndim - 1)))
    high, low = threefry((keys[0][:, None], keys[1][:, None]), counter)
    # These are the bits of a float in [1, 2).
    bits = (high.astype(xp.uint64) << 20) | (low >> 12) | np.uint64(0x3FF << 52)
    return bits.view(xp.float64) - (1 - 2.0**-53)
