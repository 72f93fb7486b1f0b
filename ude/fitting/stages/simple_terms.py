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
from ude.fitting.problem.inverse import Optimum, Problem
from ude.fitting.problem.least_squares import Descent, evaluate, local_search, minimise
from ude.fitting.problem.network_scaling import (
    FOR_A_WRONG_SIGN,
    Emptied,
    emptied,
    points_along,
    tap,
)
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.parameter_layout import Layout, make_layout, networks
from ude.fitting.problem.programs import FAIR, misfit
from ude.fitting.problem.regularisation import Setting, silenced
from ude.fitting.results.covariance import freedom
from ude.fitting.stages.optima import PLAUSIBLE
from ude.fitting.stages.starts import horizons, informed_guess, scatter
from ude.fitting.stages.state import SimpleTerm
from ude.fitting.stages.trainer import Start, Trainer
from ude.models.network import Network
from ude.optim.multistart import WIDTH, LocalMinimum, race

Monomial = tuple[int, ...]
"""The inputs that are multiplied: none, one or two."""

_FOR_A_PRODUCT = 2.0  # The gain in log-likelihood that it needs: odds of 7 to 1.
_WHISPER = 1e-2  # Of a first last layer. At zero, the hidden layers would have no slopes.
_CLEARLY = 4.0  # The fall in Akaike's criterion that gives those odds.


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


def search_terms(trainer: Trainer, physics: Optimum) -> list[SimpleTerm]:
    """The best, and those that fit about as well. There are none unless it earns its place."""
    problem, whole, monitor = trainer.problem, trainer.problem.task.layout, trainer.problem.monitor
    lean = problem.with_task(layout=_without_layers(whole))
    layout, rng, zeros = lean.task.layout, problem.rng(13), np.zeros(lean.task.size)
    setting = trainer.setting._replace(centre=zeros, precision=zeros)
    states = problem.states(physics.z)
    points = points_along(problem, physics.z, states)
    points = jax.tree.map(lambda a: a[np.linspace(0, len(a) - 1, 16).astype(int)], points)
    timed, inputs = jax.device_get(_inputs(layout, physics.z[: layout.shared], points))
    most = budget.starts_with_simple_terms(trainer.work / whole.shared * layout.head)
    each = itertools.product(*map(_monomials, networks(layout.system), timed))
    choices = [] if all(map(np.all, timed)) else list(itertools.islice(each, most // 2))
    tests = emptied(problem, physics.z) if choices else []
    found: list[tuple[float, np.ndarray, Sequence[Monomial]]] = []
    for terms in choices:
        starts = scatter(lean, rng, min(most // len(choices), 2 * WIDTH), 0.7)
        starts[:, layout.weights] = rng.normal(0, 0.5, starts[:, layout.weights].shape)
        starts[:2] = np.delete(physics.z, whole.layers), informed_guess(lean)
        starts[2:3] = min(found, key=lambda each: each[0])[1] if found else starts[2:3]
        trial = lean.with_task(layout=with_terms(layout, terms))
        cost, z = monitor.once("term", starts, functools.partial(_best_of, trial, starts, setting))
        cost += _FOR_A_PRODUCT * sum(len(each) == 2 for each in terms)
        cost += FOR_A_WRONG_SIGN * _drains(trial.task.layout, z, tests)
        found.append((cost, z, terms))
        monitor.report("simple terms", len(found), len(choices), np.nan)
    found.sort(key=lambda each: each[0])
    silent = np.zeros(whole.layers.stop - whole.layers.start)
    kept = [
        SimpleTerm(
            with_terms(whole, terms),
            np.insert(z, whole.layers.start, silent),
            _text(whole, terms, inputs, points[2]),
        )
        for cost, z, terms in found
        if cost < found[0][0] + PLAUSIBLE
    ]
    if not kept:
        return []
    failed, left = misfit(problem.with_task(layout=kept[0].layout).run(kept[0].z))
    # Unless the term is essential, the physics alone is the safer start.
    helps = (0, 2 * left) < misfit(physics.problem.run(physics.z))
    return kept if helps and not failed and left < FAIR else []


def _best_of(problem: Problem, starts: np.ndarray, setting: Setting) -> tuple[float, np.ndarray]:
    """Minus its log-likelihood, with the noise at its best, and its coordinates."""
    objective = Objective(problem.task, problem.monitor)

    def descend(z: np.ndarray, shares: list[float]) -> Descent[LocalMinimum]:
        for share in shares:
            early = setting._replace(horizon=share)
            z = (yield from local_search(objective, z, early, 8, 1e-2)).point.z
        return LocalMinimum.of((yield from local_search(objective, z, setting, 60, 1e-4)))

    searches = [descend(z, horizons(problem) * (k % 2)) for k, z in enumerate(starts)]
    ends = race(searches, functools.partial(evaluate, objective), objective.width)
    best = min(ends, key=lambda end: end.rank)
    return np.inf if best.rank[0] else _deviance(objective, 2 * best.cost) / 2, best.z


def _deviance(objective: Objective, squares: float) -> float:
    """A fit that is within the solver's own error is no better for being closer."""
    floor = objective.points * (1e3 * float(objective.task.solver.rtol)) ** 2
    return objective.points * float(np.log(squares + floor))


def _text(layout: Layout, terms: Sequence[Monomial], inputs: Any, states: np.ndarray) -> str:
    parts, names = [], layout.system.plan.states
    for network, term, values in zip(networks(layout.system), terms, inputs, strict=True):
        same = [np.flatnonzero((states == values[:, :1, i]).all(axis=0)) for i in term]
        each = (
            names[s[0]] if len(s) else f"its input {i + 1}" for s, i in zip(same, term, strict=True)
        )
        form = f"a multiple of {' times '.join(each)}" if term else "a constant"
        bounded = network.min is not None or network.max is not None
        parts.append(
            f"{network.name or 'the network'} as {form}" + ", bent to its bounds" * bounded
        )
    return "; ".join(parts)


def _drains(layout: Layout, z: np.ndarray, tests: list[Emptied | None]) -> bool:
    inputs = [test and test.inputs for test in tests]
    each = zip(jax.device_get(_outputs(layout, z[: layout.shared], inputs)), tests, strict=True)
    return any(test.drains(outputs) for outputs, test in each if test)


@compiled
def _outputs(layout: Layout, shared: Any, inputs: list[Any]) -> list[Any]:
    each = zip(networks(layout.fill(layout.arrays(shared, False, float))), inputs, strict=True)
    return [None if x is None else jax.vmap(network)(x) for network, x in each]


def if_as_good(
    trainer: Trainer, term: SimpleTerm, trained: Start, drawn: np.ndarray
) -> Optimum | None:
    """The simple terms with silent layers, unless the trained layers lower Akaike's criterion.

    The layers are as they were `drawn`, so that intervals can allow for what they might add.
    """
    problem, layout = trainer.problem, trainer.problem.task.layout
    if problem.options.weight_decay is not None:
        return None
    alone = Objective(problem.task, problem.monitor)
    alone.free[layout.layers] = False
    layers = ~alone.free & (np.arange(alone.size) < layout.shared)
    hidden = silenced(layout, drawn)
    z = np.where(layers, hidden + _WHISPER * (drawn - hidden), term.z)
    setting = trainer.setting._replace(centre=z, precision=1.0 * layers)
    z = minimise(alone, z, setting, None, 30, 1e-8).point.z

    def criterion(objective: Objective, z: np.ndarray, setting: Setting) -> float:
        # The anchors were fitted to the same data, so they spare no degree of freedom.
        setting = setting._replace(precision=setting.precision * layers)
        point, n = objective(z, setting), objective.points
        used = freedom(objective, point, setting)
        return _deviance(objective, point.squares.sum()) + 2 * used * n / max(n - used - 1, 1)

    ours = criterion(trainer.objective, trained.z, trainer.penalised(trained))
    better = ours < criterion(alone, z, setting) - _CLEARLY
    return None if better else Optimum(problem, alone, z, setting)


@compiled
def _inputs(layout: Layout, shared: Any, points: Any) -> tuple[list[Any], list[Any]]:
    """For each network, which inputs depend on the time itself; and their values."""
    own = [None] * len(networks(layout.system))

    def one(values: Any, t: Any, *rest: Any) -> Any:
        return jax.jvp(
            lambda t: tap(layout, shared, (values, t, *rest), own)[1], (t,), (t * 0 + 1,)
        )

    inputs, slopes = jax.vmap(one)(*points)
    return [(abs(each) > 0).any(axis=(0, 1)) for each in slopes], inputs
