"""Keeps the other optima that the data cannot rule out, for intervals and bands to span."""

from typing import NamedTuple

import numpy as np

from ude.fitting.problem.inverse import Optimum
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.regularisation import Setting
from ude.fitting.results.covariance import Z95, laplace
from ude.fitting.stages.noise import first_pool, settle
from ude.fitting.stages.state import FitState, Rival, SimpleTerm

PLAUSIBLE = 3.0  # A loss in log-likelihood: a twentieth of the best optimum's likelihood.
_MOST_TRIED = 6


class _Mode(NamedTuple):
    z: np.ndarray
    setting: Setting
    cost: float
    """Minus the log-likelihood, but for a constant."""
    sd: np.ndarray
    term: SimpleTerm | None = None


def before_the_likelihood(state: FitState) -> bool:
    """A population's optima are weighed by Laplace's approximation, under the search's loss."""
    return bool(state.problem.task.layout.pooled.any())


def weigh_optima(state: FitState) -> FitState:
    """Each is refined on all the data, unless it lies within the intervals of one that is known."""
    problem, objective, z, setting = state.best
    layout, count, learning = problem.task.layout, problem.task.count, state.has_networks
    own_loss = callable(state.problem.options.loss)
    if not state.rivals or objective.nodes or own_loss or state.shares is not None:
        return state._replace(rivals=())
    physical = layout.expand(layout.each(lambda s: s.role in ("parameter", "initial")), count)
    physical[layout.head :] &= np.tile(~layout.pooled, count)
    known, tried = [first := _mode(objective, z, setting, learning)], []

    def is_new(z: np.ndarray) -> bool:
        apart = (abs(z - old.z) > Z95 * old.sd + 1e-3 for old in known if old.term is None)
        return all((each & physical & objective.free).any() for each in apart)

    for z, _, term in state.rivals if np.isfinite(first.cost) else ():
        repeated = any(np.abs(z - old)[physical].max(initial=0) < 0.05 for old in tried)
        if len(tried) == _MOST_TRIED or (term is None and (repeated or not is_new(z))):
            continue
        tried.append(z)
        its = objective_with(objective, term)
        own = setting._replace(centre=np.where(physical, z, setting.centre))
        own = own if learning else own._replace(pool=first_pool(objective))
        z = minimise(its, z, own, None, *((15, 1e-4) if learning else (60, 1e-8))).point.z
        z, own = settle(its, z, own) if is_new(z) and not learning else (z, own)
        if term or is_new(z):
            known.append(_mode(its, z, own, learning)._replace(term=term))
    # Held-out error has chosen among networks, and the guess among optima that fit alike.
    best = min(known, key=lambda mode: mode.cost)
    margin = PLAUSIBLE if layout.pooled.any() else 0.05
    best = first if learning or best.cost > first.cost - margin else best
    rivals = tuple(
        Rival(mode.z, mode.cost - best.cost, mode.term)
        for mode in known
        if mode is not best and mode.cost < best.cost + PLAUSIBLE
    )
    return state._replace(optimum=Optimum(problem, objective, best.z, best.setting), rivals=rivals)


def objective_with(objective: Objective, term: SimpleTerm | None) -> Objective:
    return objective.like(objective.task.but(layout=term.layout)) if term else objective


def _mode(objective: Objective, z: np.ndarray, setting: Setting, learning: bool) -> _Mode:
    task, point, loss = objective.task, objective(z, setting), objective.task.loss
    if not point.is_smooth or point.failed.any():
        return _Mode(z, setting, np.inf, np.ones(len(z)))
    covariance, pooled = laplace(objective, point), np.ix_(task.layout.pooled, task.layout.pooled)
    cost, variance = point.piece_costs.sum() if learning else point.cost, 1.0
    if not loss.exact:
        # The noise is at its best, but no finer than the solver.
        floor = np.mean(100 * task.solver.rtol * setting.weight * loss.spread) ** 2
        variance = point.squares.sum() / objective.points + floor
        level = 1.0 if setting.pool.any() or objective.penalty.has_priors else variance
        cost = cost / level + objective.counts @ np.log(level**0.5 / setting.weight)
    if setting.pool.any():
        shares = covariance.own[:, *pooled] @ setting.pool[pooled]
        cost -= np.linalg.slogdet(shares)[1].sum() / 2
    return _Mode(z, setting, float(cost), np.sqrt(np.abs(covariance.variances()) * variance))
