"""What each network has learned: where the fitted system calls it, and its value anywhere."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ude.core.compiled import compiled_to_run_seldom
from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.fitting.devices import working_on
from ude.fitting.problem.network_scaling import points_along, tap
from ude.fitting.problem.parameter_layout import Layout, name_of
from ude.fitting.results.covariance import Z95
from ude.fitting.results.predict import place
from ude.fitting.results.record import Fit
from ude.models.network import Network

_POINTS = 2048
_KINDS = (Network, eqx.nn.MLP)


class Calls(NamedTuple):
    """Up to 2,048 calls of a network, and where on the paths each was made."""

    inputs: np.ndarray
    trajectory: np.ndarray
    ts: np.ndarray
    states: np.ndarray


class LearnedTerm(NamedTuple):
    inputs: np.ndarray
    outputs: np.ndarray
    lower: np.ndarray | None
    upper: np.ndarray | None
    """With `lower`, the 95 % band."""


def networks_of(system: Any, kinds: Any = _KINDS) -> dict[str, Any]:
    """Each Network, and each of Equinox's own perceptrons, by name."""
    found: dict[str, Any] = {}
    for path, node in jax.tree.leaves_with_path(system, is_leaf=lambda x: isinstance(x, kinds)):
        if isinstance(node, kinds):
            name = getattr(node, "name", None)
            found[name if name and name not in found else name_of(path)] = node
    return found


@compiled_to_run_seldom
def _inputs(layout: Layout, shared: Any, points: Any, kinds: Any) -> list[Any]:
    own = [None] * len(networks_of(layout.system, kinds))
    return jax.vmap(lambda point: tap(layout, shared, point, own, kinds)[1])(points)


def _listen(layout: Layout, shared: Any, points: Any) -> dict[str, np.ndarray]:
    """Each network's inputs, `(points, calls, inputs)`."""
    kinds = _KINDS
    try:
        calls = _inputs(layout, shared, points, kinds)
    except (InputError, TypeError):
        # The fit never had to probe a user's own layers, so they may be used in ways that hide.
        calls = _inputs(layout, shared, points, kinds := Network)
    named = zip(networks_of(layout.system, kinds).items(), calls, strict=True)
    known = (
        (name, x) for (name, net), x in named if isinstance(net, Network) or type(net) in _KINDS
    )
    return {name: np.asarray(x) for name, x in known if x.size}


def calls_along(fit: Fit, data: Dataset, *, args: PyTree = None) -> dict[str, Calls]:
    """Each network's inputs in a free run, at the times of `data`."""
    layout = fit.task.layout
    if not networks_of(layout.system):
        return {}
    with working_on("cpu", 0):
        problem, z, _ = place(fit, data, args)
        rows, rng = problem.sample(200), problem.rng(0)
        problem, z = problem.subset(rows), layout.select(z, rows)
        runs = problem.trace(z, derived=True)  # The program that the bands have compiled.
        states = problem.unpad([np.asarray(run.solution.ys, float) for run in runs])
        points = points_along(problem, z, states)

        def some(usable: np.ndarray) -> np.ndarray:
            # Drawn, since a stride could fall in step with the trajectories' lengths.
            return np.sort(rng.permutation(np.flatnonzero(usable.all(axis=1)))[:_POINTS])

        if not len(keep := some(np.isfinite(points[2]))):
            return {}
        padded = jax.tree.map(lambda a: a[np.resize(keep, _POINTS)], points)
        found = _listen(layout, z[: layout.shared], padded)
    owner = np.repeat(rows, [len(t) for t in problem.data.ts])

    def calls(inputs: np.ndarray) -> Calls:
        flat = np.concatenate(inputs[: len(keep)].swapaxes(0, 1))
        chosen = some(np.isfinite(flat))
        at = keep[chosen % len(keep)]
        return Calls(flat[chosen], owner[at], points[1][at], points[2][at])

    return {name: each for name, x in found.items() if len((each := calls(x)).inputs)}


@compiled_to_run_seldom
def _outputs(layout: Layout, name: str, shared: Any, inputs: Any, covariance: Any) -> Any:
    def output(shared: Any, x: Any) -> Any:
        network = networks_of(layout.fill(layout.arrays(shared, False, float)))[name]
        return jnp.ravel(network(x[0] if getattr(network, "in_size", 1) == "scalar" else x))

    values = jax.vmap(output, (None, 0))(shared, inputs)
    if covariance is None:
        return values, None
    slope = jax.vmap(jax.jacrev(output), (None, 0))(shared, inputs)
    return values, jnp.sqrt(jnp.maximum(((slope @ covariance) * slope).sum(-1), 0))


def term_at(fit: Fit, name: str, inputs: np.ndarray) -> LearnedTerm:
    """The network `name` at each row of `inputs`."""
    layout, size = fit.task.layout, 512  # One size, so that it compiles once.
    shared, network = slice(layout.shared), networks_of(layout.system)[name]
    covariance = None if fit.posterior is None else fit.posterior.head[shared, shared]
    chunks = np.resize(inputs, (-(-len(inputs) // size), size, inputs.shape[1]))
    with working_on("cpu", 0):
        z = fit.z[shared]
        parts = jax.device_get([_outputs(layout, name, z, x, covariance) for x in chunks])
    outputs, sd = jax.tree.map(lambda *each: np.concatenate(each)[: len(inputs)], *parts)
    if sd is None:
        return LearnedTerm(inputs, outputs, None, None)
    low, high = (getattr(network, side, None) for side in ("min", "max"))
    low = -np.inf if low is None else low
    return LearnedTerm(
        inputs, outputs, *(np.clip(outputs + s * Z95 * sd, low, high) for s in (-1, 1))
    )
