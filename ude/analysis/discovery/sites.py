"""Finds a system's networks, and watches and nudges their calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.core.errors import InputError
from ude.fitting.probes import tap
from ude.fitting.slots import flatten, name_of
from ude.fitting.system import System, ravel
from ude.fitting.unknowns import Layout
from ude.models.network import Network
from ude.models.parameters import is_parameter

_WHOLE = (Network, eqx.nn.MLP, eqx.nn.Sequential)


class Site(NamedTuple):
    """Where a network sits in a system."""

    path: tuple[Any, ...]
    name: str


def node_at(tree: Any, path: Sequence[Any]) -> Any:
    for key in path:
        name = getattr(key, "name", None)
        tree = getattr(tree, name) if name else tree[key.key if hasattr(key, "key") else key.idx]
    return tree


def replaced(system: System, sites: Sequence[Site], change: Callable[[int, Any], Any]) -> System:
    new = [change(k, node_at(system, site.path)) for k, site in enumerate(sites)]
    return eqx.tree_at(lambda s: [node_at(s, site.path) for site in sites], system, new)


def find_sites(layout: Layout) -> tuple[Site, ...]:
    """The module around each weight: a known network, or else the nearest of the user's own."""
    system, found = layout.system, {}
    paths = [p for p, _ in jax.tree.leaves_with_path(system, is_leaf=_as_slots_see(system))]
    weights = [slot for slot in layout.slots if slot.role == "weight"]
    for slot in weights:
        path = paths[slot.leaf]
        around = [(path[:n], node_at(system, path[:n])) for n in range(2, len(path))]
        around = [(p, node) for p, node in around if callable(node)]
        layers = [pair for pair in around if type(pair[1]).__module__.startswith("equinox.nn")]
        whole = [pair for pair in around if isinstance(pair[1], _WHOLE)]
        own = [
            pair for pair in around if len(pair[0]) < min((len(p) for p, _ in layers), default=99)
        ]
        lone = layers if len(weights) <= 2 else []
        if not (whole or own or lone):
            raise InputError(
                f'The weights "{slot.name}" belong to no network that a formula could replace. Put '
                "the layers in one module that is called with the inputs, such as ude.Network or "
                "eqx.nn.MLP."
            )
        path, node = (whole or own[::-1] or lone)[0]
        found[path] = Site(path, getattr(node, "name", None) or name_of(path))
    for slot in layout.slots:
        inside = [site for path, site in found.items() if paths[slot.leaf][: len(path)] == path]
        if inside and is_parameter(node_at(system, paths[slot.leaf])):
            raise InputError(
                f'The parameter "{slot.name}" is inside the network "{inside[0].name}", which '
                "a formula would replace. Move it out, or make the layers an eqx.nn.MLP."
            )
    return tuple(found.values())


def _as_slots_see(system: System) -> Callable[[Any], bool]:
    leaves = {id(leaf) for leaf in flatten(system)[0]}
    return lambda node: id(node) in leaves


class _Mark(eqx.Module):
    def __call__(self, x: Array) -> Array:
        return x


class _Watched(eqx.Module):
    network: Any
    mark: Any
    shapes: Callable[[tuple[int, ...]], Any] = eqx.field(static=True)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        out = self.network(*inputs, **options)
        self.shapes(jnp.shape(out))
        self.mark(jnp.concatenate([ravel(inputs), jnp.ravel(out)]))
        return out


def calls_at(
    system: System, sites: Sequence[Site], point: Any
) -> tuple[list[Array], dict[int, tuple[int, ...]]]:
    """Each network's calls at `(t, y, args, signals)`, a row of inputs and outputs for each.

    With them, the shape that each network returns.
    """
    shapes: dict[int, tuple[int, ...]] = {}

    def watch(k: int, network: Any) -> _Watched:
        return _Watched(network, _Mark(), lambda shape: shapes.update({k: shape}))

    layout = Layout(replaced(system, sites, watch), np.zeros(0), ())
    calls = tap(layout, jnp.zeros(0), (jnp.zeros(0), *point), [None] * len(sites), _Mark)[1]
    for k, site in enumerate(sites):
        if k not in shapes:
            raise InputError(
                f'The network "{site.name}" is not called by the equations or the observables, so '
                "no formula can be found for it."
            )
    return calls, shapes


class Nudged(eqx.Module):
    """A network with something added to each call. A call is known by its inputs."""

    network: Any
    calls: Array
    nudges: Array

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        out, x = self.network(*inputs, **options), ravel(inputs)
        distance = jnp.abs(self.calls[:, : len(x)] - x).sum(axis=1)
        nearest = jnp.argmin(jnp.where(jnp.isnan(distance), jnp.inf, distance))
        return out + self.nudges[nearest].reshape(jnp.shape(out))
