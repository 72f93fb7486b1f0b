"""Finds a system's networks, watches their calls, and learns what each output does."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.core.compiled import compiled
from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.network_scaling import Emptied, emptied, tap
from ude.fitting.problem.parameter_layout import Layout, flatten, name_of, networks
from ude.fitting.problem.system import System, ravel
from ude.fitting.results.predict import place
from ude.fitting.results.record import Fit
from ude.fitting.stages.observation_models import weighted_by_noise
from ude.models.network import Network
from ude.models.parameters import is_parameter
from ude.optim.monitor import Monitor

_CHUNK = 1024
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
    weights = sorted((s for s in layout.slots if s.role == "weight"), key=lambda slot: slot.leaf)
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


class Signature(NamedTuple):
    """How a network is called."""

    structure: Any
    inputs: tuple[tuple[int, ...], ...]
    out: tuple[int, ...]


class _Mark(eqx.Module):
    def __call__(self, x: Array) -> Array:
        return x


class _Watched(eqx.Module):
    network: Any
    mark: Any
    note: Callable[[Signature], Any] = eqx.field(static=True)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        self.mark(ravel(inputs))
        out = self.network(*inputs, **options)
        leaves, structure = jax.tree.flatten(inputs)
        self.note(Signature(structure, tuple(map(jnp.shape, leaves)), jnp.shape(out)))
        return out


def calls_at(
    system: System, sites: Sequence[Site], point: Any
) -> tuple[Array, list[Array], dict[int, Signature]]:
    """The rates and columns at `(t, y, args, signals)`, and the inputs of each network's calls."""
    signatures: dict[int, Signature] = {}

    def watch(k: int, network: Any) -> _Watched:
        return _Watched(network, _Mark(), lambda signature: signatures.update({k: signature}))

    layout = Layout(replaced(system, sites, watch), np.zeros(0), ())
    values, calls = tap(layout, jnp.zeros(0), (jnp.zeros(0), *point), [None] * len(sites), _Mark)
    for k, site in enumerate(sites):
        if k not in signatures:
            raise InputError(
                f'The network "{site.name}" is not called by the equations or the observables, so '
                "no formula can be found for it."
            )
    return values, calls, signatures


class Tangent(eqx.Module):
    """Stands for any function near some of its calls. A call is known by its inputs."""

    inputs: Float[Array, "calls inputs"]
    outputs: Float[Array, "calls outputs"]
    slopes: Float[Array, "calls outputs inputs"]
    shape: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, *inputs: Any, **options: Any) -> Array:
        away = ravel(inputs) - self.inputs
        call = jnp.argmin(jnp.abs(away).sum(axis=1)) if len(away) > 1 else 0
        return (self.outputs[call] + self.slopes[call] @ away[call]).reshape(self.shape)


@compiled
def outputs_of(network: Any, signature: Signature, x: Array) -> Float[Array, "points outputs"]:
    edges = np.cumsum([math.prod(shape) for shape in signature.inputs])[:-1]

    def one(x: Array) -> Array:
        parts = map(jnp.reshape, jnp.split(x, edges), signature.inputs)
        return jnp.ravel(network(*jax.tree.unflatten(signature.structure, parts)))

    return jax.vmap(one)(x)


def in_chunks(function: Callable[[Any], Any], rows: Any) -> Any:
    """Calls it on a fixed number of rows at a time, so that it is compiled once."""
    count, parts = len(jax.tree.leaves(rows)[0]), []
    for start in range(0, count, _CHUNK):
        index = np.minimum(np.arange(start, start + _CHUNK), count - 1)
        parts.append(function(jax.tree.map(lambda a, index=index: a[index], rows)))
    return jax.tree.map(lambda *each: np.concatenate(each)[:count], *jax.device_get(parts))


_POINTS = 8000  # The search looks at about as many observations,
_TRAJECTORIES = 64  # in no more trajectories than these.


class Role(NamedTuple):
    """One network's part in the model."""

    name: str
    inputs: tuple[str | None, ...]
    """For each input, the name of the state, signal or argument that it is, if it is one."""
    signature: Signature
    calls: int
    """How often one evaluation of the model calls it."""
    bounds: tuple[float, float]
    zero_at_zero: bool
    emptied: Emptied | None = None

    @property
    def outputs(self) -> int:
        return math.prod(self.signature.out)


class Survey(NamedTuple):
    fit: Fit
    problem: Problem
    z: np.ndarray
    sites: tuple[Site, ...]
    roles: list[Role]

    def outputs(self, k: int, x: np.ndarray) -> np.ndarray:
        """One network's, with a column for each column of inputs."""
        layout = self.problem.task.layout
        system = layout.fill(
            {slot.leaf: self.fit.array(slot, self.fit.values) for slot in layout.slots}
        )
        network = node_at(system, self.sites[k].path)
        return in_chunks(lambda rows: outputs_of(network, self.roles[k].signature, rows), x.T).T


def survey(fit: Fit, data: Dataset, monitor: Monitor) -> Survey:
    solver = fit.task.solver
    if fit.task.loss.noise:  # Formulas are searched for as networks are, and then refitted.
        fit = dataclasses.replace(fit, weight=fit.task.loss.first_weight)
    if solver.precision != "float64":
        tight = {"rtol": np.minimum(solver.rtol, 1e-6), "atol": solver.atol / 100}
        solver = dataclasses.replace(solver, precision="float64", **tight)
    problem, z, _ = place(
        dataclasses.replace(fit, task=fit.task.but(solver=solver)), data, None, monitor
    )
    if fit.task.loss.noise:
        problem = problem.on(weighted_by_noise(problem, z), problem.args)
    rows = problem.sample(int(np.clip(_POINTS * len(data) // data.points, 4, _TRAJECTORIES)))
    problem, z = problem.subset(rows), problem.task.layout.select(z, rows)
    layout = problem.task.layout
    sites = find_sites(layout)

    # An input is a state if it equals that state at a point where all values differ.
    rng = np.random.default_rng(0)

    def drawn(like: Any) -> np.ndarray:
        like = np.asarray(like)
        return like if like.dtype.kind != "f" else rng.uniform(0.5, 1, like.shape)

    args = jax.tree.map(lambda a: drawn(a[0]), problem.args)
    point = drawn(0.0), drawn(problem.task.spread), args, {k: drawn(0.0) for k in data.inputs}
    known = {float(point[0]): "t"} | dict(zip(point[1].tolist(), fit.states, strict=True))
    for path, leaf in jax.tree.leaves_with_path(args):
        name = name_of(path) if isinstance(args, dict) else f"args{name_of(path)}"
        if leaf.dtype.kind == "f":
            known |= {
                v: name + f"_{i}" * (leaf.ndim > 0) for i, v in enumerate(leaf.ravel().tolist())
            }
    known |= {float(value): name for name, value in point[3].items()}
    calls, signatures = _calls(layout, z[: layout.head], sites, point)
    roles, tests = [], dict(zip(map(id, networks(layout.system)), emptied(problem, z), strict=True))
    for k, site in enumerate(sites):
        inputs = np.asarray(calls[k]).T
        names = [{known.get(v) for v in row.tolist() if not math.isnan(v)} for row in inputs]
        network = node_at(layout.system, site.path)
        ours = network if isinstance(network, Network) else Network(1)
        bounds = -np.inf if ours.min is None else ours.min, np.inf if ours.max is None else ours.max
        names = tuple(each.pop() if len(each) == 1 else None for each in names)
        roles.append(
            Role(
                site.name,
                names,
                signatures[k],
                len(calls[k]),
                bounds,
                ours.zero_at_zero,
                tests.get(id(network)),
            )
        )
    return Survey(fit, problem, z, sites, roles)


@compiled
def _calls(layout: Any, head: Any, sites: tuple[Site, ...], point: Any) -> Any:
    shared, own = head[: layout.shared], head[layout.shared :]
    system = layout.fill(layout.arrays(shared, False, float) | layout.arrays(own, True, float))
    return calls_at(system, sites, point)[1:]
