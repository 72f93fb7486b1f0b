"""The unknowns of a system, as one vector in coordinates that are free of units.

A physical value is `unit * sinh(z)`: logarithmic over the decades around its guess, yet able to
reach a bound at zero or to change sign. The first layer of a Network has such coordinates too, so
that a sharp feature costs it little. Other weights are their own coordinates, and a pooled
value of either sign is `unit * z`, so that its population is normal.

The vector holds the shared physical values, then the weights, then a typical value of each
per-trajectory unknown (these three are its head), then each trajectory's own values.
"""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.core.errors import UdeWarning
from ude.fitting.problem.system import System
from ude.models.network import Network, Scales
from ude.models.parameters import Parameter, Prior, is_parameter

Role = Literal["parameter", "initial", "noise", "weight"]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of the system that is estimated."""

    leaf: int
    name: str
    role: Role
    shape: tuple[int, ...]
    bounds: tuple[float, float] = (-math.inf, math.inf)
    per_trajectory: bool = False
    pool: bool = False
    prior: Prior | None = None
    linear: bool = False
    """Whether the values are proportional to their coordinates."""
    correlated: bool = False
    simple: bool = False
    """Whether it holds the coefficients of a Network's simple term."""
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
    every = [path for path, node in nodes if isinstance(node, Network)]
    # Layers written by hand: large matrices, with the vectors and matrices that match them.
    arrays = [x for path, x in found if path[0].name == "model" and eqx.is_inexact_array(x)]
    widths = {max(x.shape) for x in arrays if x.ndim > 1 and x.size >= 16 and max(x.shape) >= 8}
    names: set[tuple[bool, str]] = set()
    for leaf, (path, x) in enumerate(found):
        name, in_model = name_of(path), path[0].name == "model"
        in_layer = any(path[: len(layer)] == layer for layer in layers)
        if isinstance(x, Parameter):
            initial = path[0].name == "y0" and len(path) == 2
            if path[0].name == "spreads":
                yield Slot(leaf, str(x.name), "noise", (), x.bounds)
                continue
            name = x.name if x.name and (initial, x.name) not in names else name
            names.add((initial, name))
            role = "initial" if initial else "parameter"
            slot = Slot(leaf, name, role, x.value.shape, x.bounds, bool(x.per), x.pool, x.prior)
            linear = x.pool and not slot.signed
            yield dataclasses.replace(slot, linear=linear, correlated=x.correlated)
        elif eqx.is_inexact_array(x) and not isinstance(x, np.generic) and (in_model or in_layer):
            weight = in_layer or bool(widths & set(x.shape))
            linear = weight and not (path[:-2] in ours and path[-1].idx == 0)
            role, simple = "weight" if weight else "parameter", path[:-1] in every
            yield Slot(leaf, name, role, x.shape, linear=linear, simple=simple)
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


class Layout(eqx.Module):
    system: System
    unit: Float[np.ndarray, " head"]
    slots: tuple[Slot, ...] = eqx.field(static=True)
    physical: int = eqx.field(static=True, init=False)
    """How many coordinates are shared values other than weights."""
    shared: int = eqx.field(static=True, init=False)
    per_trajectory: int = eqx.field(static=True, init=False)

    def __post_init__(self) -> None:
        sizes = [(math.prod(slot.shape), slot) for slot in self.slots]
        self.physical = sum(n for n, s in sizes if not s.per_trajectory and s.role != "weight")
        self.shared = sum(n for n, s in sizes if not s.per_trajectory)
        self.per_trajectory = sum(n for n, s in sizes if s.per_trajectory)

    @property
    def head(self) -> int:
        return self.shared + self.per_trajectory

    @property
    def weights(self) -> slice:
        return slice(self.physical, self.shared)

    @property
    def layers(self) -> slice:
        """The weights that follow the coefficients of the simple terms."""
        return slice(self.physical + int(self.each(lambda slot: slot.simple).sum()), self.shared)

    @property
    def pooled(self) -> np.ndarray:
        """Marks the per-trajectory coordinates that are drawn from a population."""
        return self.each(lambda slot: slot.pool)[self.shared :].astype(bool)

    def each(self, field: Any) -> np.ndarray:
        """`field(slot)` for every coordinate of the head."""
        return np.array([field(s) for s in self.slots for _ in range(math.prod(s.shape))])

    def expand(self, head: Any, count: int, xp: Any = np) -> Any:
        """A whole vector in which each of `count` trajectories has the typical values."""
        return xp.concatenate([head, xp.tile(head[self.shared :], count)])

    def select(self, z: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The head, and the own values of these trajectories."""
        own = (
            z[self.head :].reshape(-1, self.per_trajectory)[rows]
            if self.per_trajectory
            else np.zeros(0)
        )
        return np.r_[z[: self.head], own.ravel()]

    def _coordinates(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        count = (size - self.head) // max(self.per_trajectory, 1)
        linear = self.each(lambda slot: slot.linear).astype(bool)
        return self.expand(np.asarray(self.unit), count), self.expand(linear, count)

    def to_values(self, z: np.ndarray) -> np.ndarray:
        unit, linear = self._coordinates(len(z))
        return unit * np.where(linear, z, np.sinh(np.where(linear, 0, z)))

    def from_values(self, x: np.ndarray) -> np.ndarray:
        unit, linear = self._coordinates(len(x))
        return np.where(linear, x / unit, np.arcsinh(x / unit))

    def slopes(self, z: Any, xp: Any = np) -> Any:
        """Of each value, along its coordinate."""
        unit, linear = self._coordinates(len(z))
        return unit * xp.cosh(xp.where(linear, 0, z))

    def guess(self) -> np.ndarray:
        leaves = flatten(self.system)[0]
        parts = [np.ravel(value_of(leaves[slot.leaf])) for slot in self.slots]
        return np.concatenate([np.zeros(0), *parts])

    def bounds(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        low, high = (self.expand(self.each(lambda s, i=i: s.bounds[i]), count) for i in (0, 1))
        return self.from_values(low), self.from_values(high)

    def arrays(self, z: Float[Array, "*n k"], own: bool, dtype: Any) -> dict[int, Array]:
        """The shared or the per-trajectory arrays at coordinates `z`, by leaf."""
        arrays, offset = {}, self.shared if own else 0
        for slot in (slot for slot in self.slots if slot.per_trajectory == own):
            part = z[..., slot.span.start - offset : slot.span.stop - offset]
            part = self.unit[slot.span] * (part if slot.linear else jnp.sinh(part))
            arrays[slot.leaf] = part.reshape(z.shape[:-1] + slot.shape).astype(dtype)
        return arrays

    def listing(self, rows: np.ndarray) -> "Layout":
        """For these trajectories only, if y0 lists one row for each."""
        if not self.system.plan.listed:
            return self
        return eqx.tree_at(lambda layout: layout.system.y0, self, (self.system.y0[0][rows],))

    def map_networks(self, change: Callable[[int, Network], Any]) -> "Layout":
        nodes, tree = jax.tree.flatten(self.system, is_leaf=lambda node: isinstance(node, Network))
        number = itertools.count()
        nodes = [change(next(number), x) if isinstance(x, Network) else x for x in nodes]
        return Layout(jax.tree.unflatten(tree, nodes), self.unit, self.slots)

    def switched(self, active: bool) -> "Layout":
        """With every Network on, or off to leave the physics alone."""
        flag = np.array(float(active))
        return self.map_networks(lambda _, net: eqx.tree_at(lambda n: n.scales.active, net, flag))

    def initial_states(self) -> np.ndarray:
        """For each coordinate of the head, the state whose initial value it is, or -1."""
        leaves, states = flatten(self.system)[0], np.full(self.head, -1)
        edges = np.cumsum([0, *map(math.prod, self.system.plan.shapes)])
        entries = iter(i for i, entry in enumerate(self.system.y0) if is_parameter(entry))
        for slot in sorted((s for s in self.slots if s.role == "initial"), key=lambda s: s.leaf):
            states[slot.span] = edges[next(entries)] + np.arange(leaves[slot.leaf].value.size)
        return states

    def fill(self, arrays: dict[int, Any]) -> System:
        leaves, tree = flatten(self.system)
        return jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])


def make_layout(system: System) -> Layout:
    slots = sorted(
        find_slots(system),
        key=lambda slot: (slot.per_trajectory, slot.role == "weight", not slot.simple),
    )
    starts = np.cumsum([0, *(math.prod(slot.shape) for slot in slots)])
    slots = [dataclasses.replace(s, start=int(a)) for s, a in zip(slots, starts, strict=False)]
    layout = Layout(system, np.ones(starts[-1]), tuple(slots))
    width = layout.each(lambda slot: slot.bounds[1] - slot.bounds[0])
    size = np.abs(layout.guess())
    size = np.where(size > 0, size, np.where(np.isfinite(width), width / 4, 1.0))
    size[layout.weights] = 1.0
    return Layout(system, size * layout.each(knee), layout.slots)


def knee(slot: Slot) -> float:
    """The share of a value's size below which its coordinate turns from logarithmic to linear."""
    return 1.0 if slot.role == "weight" or slot.linear else 1e-3 if slot.signed else 0.1


def networks(tree: Any) -> list[Network]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Network))
    return [node for node in nodes if isinstance(node, Network)]
