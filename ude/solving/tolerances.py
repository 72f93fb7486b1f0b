"""Default tolerances."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def default_tolerances(dtype: DTypeLike) -> tuple[float, float]:
    """`rtol` and `atol` for states whose scale is 1 or more."""
    return (1e-6, 1e-8) if np.dtype(dtype) == np.float64 else (1e-4, 1e-6)


def default_atol(y0: Float[Array, " d"], doses: Float[Array, "k d"]) -> Float[Array, " d"]:
    """Shrink the default for small states. One that starts at zero follows the smallest other."""
    scale = jnp.maximum(jnp.abs(y0), jnp.max(jnp.abs(doses), axis=0, initial=0))
    smallest = jnp.min(jnp.where(scale > 0, scale, 1), initial=1)
    scale = jnp.where(scale > 0, jnp.minimum(scale, 1), smallest)
    return jnp.maximum(default_tolerances(y0.dtype)[1] * scale, jnp.finfo(y0.dtype).tiny)
