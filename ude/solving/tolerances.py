"""The first guess at each state's absolute tolerance. `core/control.py` says how it goes on."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ude.core.control import default_tolerances


def given_sizes(y0: Float[Array, " d"], doses: Float[Array, "k d"]) -> Float[Array, " d"]:
    return jnp.maximum(jnp.abs(y0), jnp.max(jnp.abs(doses), axis=0, initial=0))


def default_atol(sizes: Float[Array, " d"]) -> Float[Array, " d"]:
    """Shrink the default for small states. One of no size follows the smallest other."""
    smallest = jnp.min(jnp.where(sizes > 0, sizes, 1), initial=1)
    sizes = jnp.where(sizes > 0, jnp.minimum(sizes, 1), smallest)
    return jnp.maximum(default_tolerances(sizes.dtype)[1] * sizes, jnp.finfo(sizes.dtype).tiny)
