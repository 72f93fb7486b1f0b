"""Searches the parameters together with a simple term in place of each network.

Where the missing term is essential, the physics alone bends its parameters far out of shape, and a
network that starts there stays there. A term with one coefficient is cheap enough for a multistart
of its own. The best then starts the networks, and remains the answer unless they improve on it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ude.core.compiled import compiled
from ude.fitting import budget
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.least_squares import Descent, evaluate, local_search
from ude.fitting.problem.network_scaling import points_along, tap
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.parameter_layout import Layout, make_layout, networks
from ude.fitting.problem.regularisation import Setting
from ude.fitting.stages.starts import horizons, informed_guess, scatter
from ude.models.network import Network
from ude.optim.multistart import WIDTH, LocalMinimum, race

Monomial = tuple[int, ...]
"""The inputs that are multiplied: none, one or two."""

_FOR_A_PRODUCT = 2.0
_FOR_A_WRONG_SIGN = 2.0
"""What a term must gain in log-likelihood to be chosen in spite of these: odds of 7 to 1."""


def _monomials(network: Network, timed: np.ndarray) -> Iterator[Monomial]:
    """None is of the time, since its zero is arbitrary."""
    inputs = np.flatnonzero(~timed).tolist()
    yield from ((i,) for i in inputs)
    yield from [()] * (not network.zero_at_zero)
    yield from itertools.combinations_with_replacement(inputs, 2) if len(inputs) <= 3 else ()


def with_terms(layout: Layout, terms: Sequence[Monomial]) -> Layout:
    """Each input is divided by its usual size, so that a coefficient of 1 has a usual effect."""

    def change(k: int, network: Network) -> Network:
        centre, gain = np.asarray(network.scales.centre), np.asarray(network.scales.gain)
        factors = np.zeros((2, len(gain) + 1))
        factors[:, 0] = 1
        for row, i in zip(factors, terms[k], strict=False):
            row[[0, i + 1]] = np.array([centre[i], 1 / gain[i]]) / np.hypot(centre[i], 1 / gain[i])
        return eqx.tree_at(lambda n: n.scales.factors, network, factors)

    return layout.map_networks(change)


def _without_layers(layout: Layout) -> Layout:
    bare = layout.map_networks(
        lambda _, n: eqx.tree_at(lambda n: (n.weights, n.biases), n, ((), ()))
    )
    return dataclasses.replace(make_layout(bare.system), unit=np.delete(layout.unit, layout.layers))


def applies(problem: Problem) -> bool:
    """Not to a user's own layers, nor to a network that an earlier fit has trained."""
    layout, nets = problem.task.layout, networks(problem.task.layout.system)
    ours = sum(np.size(part) for net in nets for part in (*net.weights, *net.biases))
    fresh = all(net.coefficients is not None and not net.is_fitted for net in nets)
    return fresh and ours == layout.layers.stop - layout.layers.start


def search_terms(
    problem: Problem, physics: np.ndarray, setting: Setting, work: float
) -> list[tuple[tuple[Monomial, ...], LocalMinimum]]:
    """Each term that was tried, with its optimum, best first. `work` is that of one run."""
    whole, monitor = problem.task.layout, problem.monitor
    lean = problem.with_task(layout=_without_layers(whole))
    layout, rng = lean.task.layout, problem.rng(13)
    setting = setting._replace(centre=np.zeros(lean.task.size), precision=np.zeros(lean.task.size))
    states = problem.states(physics)
    points = points_along(problem, physics, states)
    points = jax.tree.map(lambda a: a[np.linspace(0, len(a) - 1, 16).astype(int)], points)
    positive = np.concatenate(states).min(axis=0) >= -0.1 * problem.task.spread
    timed = jax.device_get(_timed(layout, physics[: layout.shared], points))
    if all(each.all() for each in timed):
        return []
    each = map(_monomials, networks(layout.system), timed)
    most = budget.starts_with_simple_terms(work * layout.head)
    choices = list(itertools.islice(itertools.product(*each), most // 2))
    shares, found = horizons(lean), []

    def descend(objective: Objective, z: np.ndarray, shares: list[float]) -> Descent[LocalMinimum]:
        for share in shares:
            early = setting._replace(horizon=share)
            z = (yield from local_search(objective, z, early, 8, 1e-2)).point.z
        return LocalMinimum.of((yield from local_search(objective, z, setting, 60, 1e-4)))

    def best_of(trial: Problem, starts: np.ndarray) -> tuple[Any, ...]:
        objective = Objective(trial.task, monitor)
        searches = [descend(objective, z, shares * (k % 2)) for k, z in enumerate(starts)]
        ends = race(searches, functools.partial(evaluate, objective), objective.width)
        best = min(ends, key=lambda end: end.rank)
        # In units of log-likelihood, with the noise at its best.
        floor = objective.points * float(trial.task.solver.rtol) ** 2 * 1e6
        cost = objective.points / 2 * np.log(best.cost + floor)
        return best._replace(
            rank=(
                best.rank[0],
                cost + _FOR_A_WRONG_SIGN * _drains(trial.task.layout, best.z, points, positive),
            )
        )

    for terms in choices:
        count = int(np.clip(most // len(choices), 2, 2 * WIDTH))
        starts = scatter(lean, rng, count, 0.7)
        starts[:, layout.weights] = rng.normal(0, 0.5, starts[:, layout.weights].shape)
        starts[:2] = np.delete(physics, whole.layers), informed_guess(lean)
        if found and count > 2:
            starts[2] = min(found, key=lambda pair: pair[1].rank)[1].z
        trial = lean.with_task(layout=with_terms(layout, terms))
        end = LocalMinimum._make(
            monitor.once("term", starts, functools.partial(best_of, trial, starts))
        )
        products = sum(len(each) == 2 for each in terms)
        found.append(
            (terms, end._replace(rank=(end.rank[0], end.cost + _FOR_A_PRODUCT * products)))
        )
        monitor.report("simple terms", len(found), len(choices), np.nan)
    zeros = np.zeros(whole.layers.stop - whole.layers.start)
    found = [(t, end._replace(z=np.insert(end.z, whole.layers.start, zeros))) for t, end in found]
    return sorted(found, key=lambda pair: pair[1].rank)


def _drains(layout: Layout, z: np.ndarray, points: Any, positive: np.ndarray) -> bool:
    """Whether the term would take a `positive` state below zero, where the physics would not."""
    if len(positive) > 32 or not positive.any():
        return False
    alone, both = (
        np.asarray(_rates_at_zero(each, z[: layout.shared], points)).min(axis=0) < 0
        for each in (layout.switched(False), layout)
    )
    return bool((positive & both & ~alone).any())


@compiled
def _timed(layout: Layout, shared: Any, points: Any) -> list[Any]:
    """Marks the inputs of each network that depend on the time itself."""
    own = [None] * len(networks(layout.system))

    def one(values: Any, t: Any, *rest: Any) -> Any:
        return jax.jacfwd(lambda t: tap(layout, shared, (values, t, *rest), own)[1])(t)

    return [(abs(slopes) > 0).any(axis=(0, 1)) for slopes in jax.vmap(one)(*points)]


@compiled
def _rates_at_zero(layout: Layout, shared: Any, points: Any) -> Any:
    """The rate of each state where that state is zero."""
    own, n = [None] * len(networks(layout.system)), points[2].shape[1]

    def one(point: Any, i: Any) -> Any:
        emptied = (*point[:2], point[2].at[i].set(0.0).clip(0), *point[3:])
        return tap(layout, shared, emptied, own)[0][i]

    return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(points, np.arange(n))
