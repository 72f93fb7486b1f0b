"""The least difference that counts between two states, as the starts suggest it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

_SPANS = 3


class Resolution(NamedTuple):
    tolerance: float
    scale: Float[np.ndarray, " d"]
    floor: Float[np.ndarray, " d"]
    """The size of a state at zero."""
    centre: Float[np.ndarray, " d"]
    span: Float[np.ndarray, " d"]
    """Of the starts. Far from zero, as temperatures in kelvin are, it bounds a state's size."""

    @classmethod
    def of(cls, starts: Float[np.ndarray, "n d"], tolerance: float, finest: float) -> "Resolution":
        """`finest` is the least relative error that the solver can be asked for."""
        low, high = starts.min(axis=0), starts.max(axis=0)
        scale = np.maximum(-low, high)
        scale = np.where(scale > 0, scale, np.min(scale[scale > 0], initial=1))
        # Starts that are spread over decades ask about the small ones too.
        some = np.abs(starts[np.random.default_rng(0).integers(len(starts), size=4096)]).T
        small = [np.quantile(x[x > 0], 0.25) if x.any() else np.inf for x in some]
        floor = np.minimum(scale / 10, np.array(small, starts.dtype))
        span = np.maximum(high - low, scale * 100 * finest / tolerance / _SPANS)
        return cls(tolerance, scale, floor, (low + high) / 2, np.where(high > low, span, np.inf))

    @property
    def rtol(self) -> float:
        """At which the solver's error is a hundredth of the resolution."""
        return self.tolerance / 100 * float(np.min(_SPANS * self.span / self.scale, initial=1))

    def at(self, y: Any) -> Any:
        least = np.minimum if isinstance(y, np.ndarray) else jnp.minimum
        size = least(abs(y) + self.floor, _SPANS * (abs(y - self.centre) + self.span))
        return self.tolerance * size
