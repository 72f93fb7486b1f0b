"""Standardises each Network's inputs and output, by watching the equations call it.

A value cannot be carried out of vmap, cond, scan or jit by hand. So a probe gives its inputs a
name, and the named values are then read from the traced program.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jaxtyping import Array, Float

from ude.core.compiled import compiled
from ude.core.errors import InputError
from ude.core.jaxprs import all_equations
from ude.fitting.likelihoods import spread_of
from ude.fitting.problem.forward import ForwardProblem
from ude.fitting.problem.parameter_layout import Layout, networks
from ude.models.network import Network, Scales

_MARK = "ude.input"


class _Probe(eqx.Module):
    """Stands in for a network."""

    network: Any
    answer: Any
    number: int = eqx.field(static=True)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        ours = isinstance(self.network, Network)
        x = self.network.join(*inputs) if ours else jnp.ravel(jnp.asarray(inputs[0], float))
        # Each input has its own name, so that every axis that it gains is one of calls.
        for i in range(len(x)):
            checkpoint_name(x[i], f"{_MARK} {self.number} {i}")
        return self.network(*inputs, **options) if self.answer is None else self.answer

    def __getattr__(self, name: str) -> Any:
        if name == "network" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.network, name)


def tap(
    layout: Layout, shared: Any, point: Any, outputs: Sequence[Any], kinds: Any = Network
) -> tuple[Array, list[Float[Array, "calls inputs"]]]:
    """The rates and columns at one point, and the inputs of each network's calls.

    A network whose entry in `outputs` is None answers for itself. A call in a branch that is not
    taken has NaN inputs, and a network that is never called has the shape (0, 0).
    """

    def evaluate() -> Array:
        own, t, y, args, signals = point
        system = layout.fill(layout.arrays(shared, False, float) | layout.arrays(own, True, float))
        nodes, tree = jax.tree.flatten(system, is_leaf=lambda node: isinstance(node, kinds))
        answers = zip(outputs, itertools.count())
        probes = [_Probe(x, *next(answers)) if isinstance(x, kinds) else x for x in nodes]
        system, third = jax.tree.unflatten(tree, probes), (args, signals) if signals else args
        return jnp.concatenate([system.rate(t, y, third), system.observe(t, y, third)])

    (result,), marks = _read(jax.make_jaxpr(evaluate)(), [])
    found: list[dict[int, list[Array]]] = [{} for _ in outputs]
    for name, value in marks:
        number, i = map(int, name.split()[1:])
        found[number].setdefault(i, []).append(jnp.ravel(value))
    return result, [
        jnp.stack([jnp.concatenate(parts) for parts in each.values()], axis=1)
        if each
        else jnp.zeros((0, 0))
        for each in found
    ]


def _is_mark(eqn: Any) -> bool:
    return eqn.primitive.name == "name" and eqn.params["name"].startswith(_MARK)


def _marks(eqn: Any) -> list[str]:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in all_equations(jaxpr))
    return [e.params["name"] for e in (eqn, *inner) if _is_mark(e)]


def _read(closed: Any, args: Sequence[Any]) -> tuple[list[Any], list[tuple[str, Array]]]:
    """A program's results, and its named values in the order of its equations."""
    jaxpr = getattr(closed, "jaxpr", closed)
    holders = [eqn for eqn in jaxpr.eqns if _marks(eqn)]
    outvars = [*jaxpr.outvars, *(var for eqn in holders for var in eqn.invars)]
    wider = jaxpr.replace(outvars=outvars, debug_info=jaxpr.debug_info.with_unknown_names())
    values = iter(jax.core.eval_jaxpr(wider, getattr(closed, "consts", ()), *args))
    results, marks = [next(values) for _ in jaxpr.outvars], []
    for eqn in holders:
        marks += zip(_marks(eqn), _within(eqn, [next(values) for _ in eqn.invars]), strict=True)
    return results, marks


def _within(eqn: Any, args: list[Any]) -> Iterator[Array]:
    kind = eqn.primitive.name
    if kind == "name":
        yield args[0]
    elif kind == "cond":
        for k, branch in enumerate(eqn.params["branches"]):
            yield from (jnp.where(args[0] == k, x, jnp.nan) for _, x in _read(branch, args[1:])[1])
    elif kind == "scan":
        yield from _scanned(eqn, args)
    elif kind in ("jit", "closed_call", "checkpoint", "remat2") or kind.startswith("custom_"):
        body = eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")
        yield from (x for _, x in _read(body, args)[1])
    else:
        raise InputError(
            f"A network is called inside a {kind} loop, where its inputs cannot be measured. Use "
            "lax.scan or jax.vmap, or call it before the loop."
        )


def _scanned(eqn: Any, args: list[Any]) -> list[Array]:
    body = eqn.params["jaxpr"]
    # Constants come first, then the carry, then what is scanned over, which has one more axis.
    whole = sum(a.ndim == v.aval.ndim for a, v in zip(body.in_avals, eqn.invars, strict=True))
    kept = sum(a.ndim == v.aval.ndim for a, v in zip(body.out_avals, eqn.outvars, strict=True))

    def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Array]]:
        results, marks = _read(body, [*args[: whole - kept], *carry, *rows])
        return results[:kept], [x for _, x in marks]

    order = {name: eqn.params[name] for name in ("length", "reverse")}
    return jax.lax.scan(turn, args[whole - kept : whole], args[whole:], **order)[1]


_POINTS = 4096
_GRID = 8  # A network that the equations call this often is mapped over a grid.


def points_along(
    problem: ForwardProblem, z: np.ndarray, states: list[np.ndarray]
) -> tuple[Any, ...]:
    """The own coordinates, time, state, args and inputs at every row of every trajectory."""
    task, data = problem.task, problem.data
    rows = np.repeat(np.arange(len(data)), [len(t) for t in data.ts])
    own = z[task.layout.head : task.size].reshape(task.count, task.layout.per_trajectory)
    signals = {
        name: np.concatenate(problem.unpad([batch.signals[name] for batch in task.batches]))
        for name in data.inputs
    }
    args = jax.tree.map(lambda a: a[rows], problem.args)
    return own[rows], np.concatenate(data.ts), np.concatenate(states), args, signals


@compiled
def _influence(layout: Layout, shared: Any, points: Any, outputs: Any) -> Any:
    def one(point: Any) -> Any:
        return jax.jacfwd(lambda o: tap(layout, shared, point, o), has_aux=True)(outputs)

    return jax.vmap(one)(points)


def rates_of_change(problem: ForwardProblem, states: list[np.ndarray]) -> np.ndarray:
    """Each state's spread over the time that it takes to change by about that much.

    Differences between neighbouring rows would measure the noise instead.
    """
    spread, rate = problem.task.spread, np.full(len(problem.task.spread), np.nan)
    pairs, change, time = list(zip(problem.data.ts, states, strict=True)), 0 * spread, 1.0
    for lag in np.unique(np.geomspace(1, max(max(map(len, states)) - 1, 1), 40).astype(int)):
        gaps = np.concatenate([t[lag:] - t[:-lag] for t, _ in pairs])
        if gaps.any():
            steps = np.concatenate([y[lag:] - y[:-lag] for _, y in pairs]) / spread
            change, time = np.sqrt(np.mean(steps**2, axis=0)), gaps.mean()
            rate = np.where(np.isnan(rate) & (change >= 0.7), change * spread / time, rate)
    return np.where(np.isnan(rate), np.where(change > 0.01, change, 1.0) * spread / time, rate)


@compiled
def _coupling(layout: Layout, shared: Any, points: Any, outputs: Any) -> Any:
    def one(own: Any, t: Any, y: Any, *rest: Any) -> Any:
        return jax.jacfwd(lambda y: tap(layout, shared, (own, t, y, *rest), outputs)[0])(y)

    return jax.vmap(one)(*points)


def _woken(
    problem: ForwardProblem, still: np.ndarray, slopes: np.ndarray, usual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Spreads and usual rates, with those of hidden states that only a network will move.

    Such a state must grow large enough to move the others as they do move, and as quickly.
    """
    spread, usual, n = problem.task.spread.copy(), usual.copy(), len(still)
    pace = (usual[:n] / spread)[~still].max(initial=0.0)
    known = np.r_[~still, np.ones(len(usual) - n, bool)]
    slopes = np.sqrt(np.mean(np.nan_to_num(slopes, posinf=0.0, neginf=0.0) ** 2, axis=0))
    for _ in range(still.sum()):
        effect = (slopes / usual[:, None])[known].max(axis=0)
        found = ~known[:n] & (effect > 0)
        spread[found] = 1 / effect[found]
        usual[:n] = np.where(still & (pace > 0), spread * pace, usual[:n])
        known[:n] |= found
    return spread, usual


def scale_networks(problem: ForwardProblem, z: np.ndarray) -> Layout:
    """Inputs get zero mean and unit spread; an output of one moves a state at its usual rate."""
    layout = problem.task.layout
    nets = networks(layout.system)
    if not nets:
        return layout
    rows = problem.sample(256)
    few, z = problem.subset(rows), problem.task.layout.select(z, rows)
    states = few.states(z)
    points = points_along(few, z, states)
    keep = np.unique(np.linspace(0, len(points[1]) - 1, _POINTS).astype(int))
    points = jax.tree.map(lambda a: a[keep], points)
    columns = [spread_of(y[np.isfinite(y)]) for y in np.concatenate(few.data.ys).T]
    usual = np.r_[rates_of_change(few, states), columns]
    outputs = [np.zeros(net.sizes[-1]) + net.rest for net in nets]
    still = np.all([np.ptp(path, axis=0) == 0 for path in states], axis=0)
    still[[state for state in layout.system.plan.direct if state is not None]] = False
    if still.any():
        with problem.monitor.running("coupling"):
            slopes = np.asarray(_coupling(layout, z[: layout.shared], points, outputs))
        spread, usual = _woken(few, still, slopes, usual)
        stirred = points[2] + still * spread * problem.rng(6).normal(size=points[2].shape)
        points = (*points[:2], stirred, *points[3:])
    scales: list[Any] = []
    # The second pass sees networks that multiply or feed each other, which zeros would hide.
    for _ in range(2):
        with problem.monitor.running("scales"):
            slopes, calls = jax.device_get(_influence(layout, z[: layout.shared], points, outputs))
        scales = [_scales(*each, usual) for each in zip(nets, slopes, calls, strict=True)]
        outputs = [net.rest + 0.1 * each.output for net, each in zip(nets, scales, strict=True)]
    return layout.map_networks(
        lambda k, net: net if net.is_fitted else eqx.tree_at(lambda n: n.scales, net, scales[k])
    )


def _scales(net: Network, slopes: np.ndarray, calls: np.ndarray, usual: np.ndarray) -> Scales:
    inputs = calls.reshape(-1, net.sizes[0])
    inputs = [x[np.isfinite(x)] for x in inputs.T]
    centre = np.array([x.mean() if len(x) else 0.0 for x in inputs])
    effect = np.nan_to_num(slopes / usual[:, None], posinf=0.0, neginf=0.0)
    effects = [x[x > 0] for x in np.sqrt(np.mean(effect**2, axis=0)).T]
    # On a grid, the points that hardly move must not set the scale for all the others.
    level = 0.25 if calls.shape[1] >= _GRID else 1.0
    effect = np.array([np.quantile(x, level) if len(x) else 0.0 for x in effects])
    output = 1 / np.where(effect > 0, effect, 1.0)
    gain = 1 / np.array([spread_of(x) for x in inputs])
    return Scales(centre, gain, output, net.scales.active, net.scales.factors)


FOR_A_WRONG_SIGN = 3.0
"""What a term that `drains` must gain in log-likelihood, to be chosen even so: odds of 20 to 1."""


class Emptied(NamedTuple):
    """A network's calls at points where a state that is always positive has been set to zero."""

    inputs: Float[np.ndarray, "points inputs"]
    effects: Float[np.ndarray, "points outputs"]
    """Of its outputs, on that state's rate."""
    size: float
    """Of its usual outputs."""

    def drains(self, outputs: Float[np.ndarray, "points outputs"]) -> bool:
        """Whether a term with these values goes on taking from a state of which none is left."""
        with np.errstate(all="ignore"):
            parts = np.nan_to_num(self.effects * outputs, posinf=1e300, neginf=-1e300)
        return bool(np.any(parts.sum(axis=1) < -1e-6 * np.abs(self.effects).max() * self.size))


def emptied(problem: ForwardProblem, z: np.ndarray) -> list[Emptied | None]:
    """For each Network that is called once and acts on such a state, among up to 32 states."""
    layout, states = problem.task.layout, problem.states(z)
    nets, spread = networks(layout.system), problem.task.spread
    positive = np.flatnonzero(np.concatenate(states).min(axis=0) >= -0.1 * spread)
    if not nets or not len(positive) or len(spread) > 32:
        return [None] * len(nets)
    own, t, y, *rest = jax.tree.map(
        lambda a: a[np.tile(np.linspace(0, len(a) - 1, 8).astype(int), len(positive))],
        points_along(problem, z, states),
    )
    rows, zeroed = np.arange(len(t)), np.repeat(positive, 8)
    points = own, t, np.where(np.arange(len(spread)) == zeroed[:, None], 0.0, y), *rest
    outputs = [np.zeros(net.sizes[-1]) + net.rest for net in nets]
    found = []
    answers = jax.device_get(_influence(layout, z[: layout.shared], points, outputs))
    for net, slopes, calls in zip(nets, *answers, strict=True):
        effects = np.nan_to_num(slopes[rows, zeroed], posinf=0, neginf=0)
        size = float(np.max(net.scales.output))
        acts = effects.any(axis=1) & (calls.shape[1] == 1)
        found.append(Emptied(calls[acts, 0], effects[acts], size) if acts.any() else None)
    return found
