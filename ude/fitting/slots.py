"""Finds the arrays of a system that a fit estimates."""

import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ude.core.errors import UdeWarning
from ude.fitting.system import System
from ude.models.network import Network, Scales
from ude.models.parameters import Parameter, Prior, is_parameter

Role = Literal["parameter", "initial", "weight"]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of the system that is estimated."""

    leaf: int
    name: str
    role: Role
    shape: tuple[int, ...]
    bounds: tuple[float, float] = (-math.inf, math.inf)
    own: bool = False
    pool: bool = False
    prior: Prior | None = None
    linear: bool = False
    """Whether the values are their own coordinates."""
    start: int = 0

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    @property
    def signed(self) -> bool:
        """Whether the bounds fix the sign."""
        return self.bounds[0] >= 0 or self.bounds[1] <= 0


def _is_whole(node: Any) -> bool:
    return isinstance(node, Parameter | Scales)


def flatten(system: System) -> tuple[list[Any], Any]:
    return jax.tree.flatten(system, is_leaf=_is_whole)


def value_of(leaf: Any) -> np.ndarray:
    return np.asarray(leaf.value if is_parameter(leaf) else leaf, np.float64)


def name_of(path: tuple[Any, ...]) -> str:
    """The name of a place in a System, as its user would write it."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return name.removeprefix("model.").replace("observer.", "observe.", 1)


def _is_layer(node: Any) -> bool:
    """Whether all the arrays below a node are weights: it is a network, or an Equinox layer."""
    return isinstance(node, Network) or type(node).__module__.startswith("equinox.nn")


def find_slots(system: System) -> Iterator[Slot]:
    found = jax.tree.leaves_with_path(system, is_leaf=_is_whole)
    nodes = jax.tree.leaves_with_path(system, is_leaf=_is_layer)
    layers = [path for path, node in nodes if _is_layer(node)]
    ours = [path for path, node in nodes if isinstance(node, Network) and len(node.weights) > 1]
    # Layers written by hand: large matrices, with the vectors and matrices that match them.
    arrays = [x for path, x in found if path[0].name == "model" and eqx.is_inexact_array(x)]
    widths = {max(x.shape) for x in arrays if x.ndim > 1 and x.size >= 16 and max(x.shape) >= 8}
    names: set[tuple[bool, str]] = set()
    for leaf, (path, x) in enumerate(found):
        name, in_model = name_of(path), path[0].name == "model"
        in_layer = any(path[: len(layer)] == layer for layer in layers)
        if isinstance(x, Parameter):
            initial = path[0].name == "y0" and len(path) == 2
            name = x.name if x.name and (initial, x.name) not in names else name
            names.add((initial, name))
            role = "initial" if initial else "parameter"
            yield Slot(leaf, name, role, x.value.shape, x.bounds, bool(x.per), x.pool, x.prior)
        elif eqx.is_inexact_array(x) and not isinstance(x, np.generic) and (in_model or in_layer):
            weight = in_layer or bool(widths & set(x.shape))
            linear = weight and not (path[:-2] in ours and path[-1].idx == 0)
            yield Slot(leaf, name, "weight" if weight else "parameter", x.shape, linear=linear)
        elif in_model and not in_layer and _is_integer(x):
            warnings.warn(
                f'"{name}" is an integer, so it is not trained. To estimate it, write '
                "ude.Parameter(...) or a floating array; to keep it fixed, write a Python float or "
                "a static field.",
                UdeWarning,
                stacklevel=2,
            )


def _is_integer(x: Any) -> bool:
    return type(x) is int or (eqx.is_array(x) and jnp.issubdtype(x.dtype, jnp.integer))
