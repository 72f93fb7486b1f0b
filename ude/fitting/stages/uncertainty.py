"""Confidence intervals and practical identifiability, from the curvature at the optimum.

The intervals are Wald's, with a sandwich covariance and Student's quantile, and span any other
optimum that fits as well. An unknown is not identifiable where the others inflate its variance
beyond bound, or where only the networks' prior keeps its variance finite.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special

from ude.fitting import budget
from ude.fitting.problem.inverse import Optimum, Problem
from ude.fitting.problem.objective import Linearisation, Objective
from ude.fitting.problem.parameter_layout import knee
from ude.fitting.problem.programs import autocorrelation
from ude.fitting.problem.regularisation import Setting, silenced
from ude.fitting.problem.task import noisy_starts
from ude.fitting.results.bands import start_noise
from ude.fitting.results.covariance import Z95, Covariance, freedom, laplace, solve_curvature
from ude.fitting.results.record import Fit
from ude.fitting.stages.noise import reweighted, variances, with_weight
from ude.fitting.stages.optima import objective_with
from ude.fitting.stages.state import FitState, Learned
from ude.optim.levenberg_marquardt import solve_damped

_UNDETERMINED = 1e9  # How much the other unknowns may inflate a variance.
_START_DOMINATES = 25  # How much noise in the first observations may inflate a variance unremarked.
_NOISY_START = (
    "Most of the uncertainty comes from starting at noisy first observations. Estimate the initial "
    "values, or give them if they are known."
)
_ABSORBED = 10.0  # How much a variance may grow if the weights may be ten times as large.


def has_intervals(state: FitState) -> bool:
    return not callable(state.problem.options.loss) and not state.problem.monitor.stopped


def add_intervals(state: FitState) -> FitState:
    assert state.fit is not None
    # A copy, so that a stop in the middle leaves the scored fit whole.
    fit = dataclasses.replace(state.fit, notes=list(state.fit.notes))
    if (part := _affordable(state.best, state.learned)) is None:
        fit.notes.append("The problem is too large for intervals and bands to be computed.")
    else:
        _quantify(fit, state, *part)
    return state._replace(fit=fit)


def _affordable(best: Optimum, learned: Learned | None) -> Optimum | None:
    """On as many trajectories as a Jacobian can afford: a sample of many shows their curvature."""
    problem, layout = best.problem, best.problem.task.layout
    if learned is None or best.objective.nodes:
        return best
    most = budget.trajectories_for_intervals(learned.work, layout.shared)
    if most >= problem.task.count:
        return best
    # Bands alone are not worth a large fit's time.
    if layout.per_trajectory or not layout.physical or most < 32:
        return None
    part = problem.subset(problem.sample(min(most, 512)))
    setting = best.setting._replace(
        share=best.setting.share * part.data.points / problem.data.points
    )
    return Optimum(part, Objective(part.task, part.monitor), best.z, setting)


def _quantify(
    fit: Fit,
    state: FitState,
    problem: Problem,
    objective: Objective,
    z: np.ndarray,
    setting: Setting,
) -> None:
    """Sets the fit's noise, covariance and limits, and notes what they show."""
    task, layout, marginal = problem.task, problem.task.layout, state.marginal
    noisy_start = len(noisy_starts(task)) > 0 and not objective.nodes
    if noisy_start:
        free = objective.free
        objective = Objective(
            task, problem.monitor, weights=bool(free[layout.weights].any()), nodes=True
        )
        objective.free = np.r_[free, np.zeros(objective.size - task.size, bool)]
        z = np.r_[z, np.zeros(objective.size - task.size)]
    point = objective(z, setting)
    if not point.is_smooth or point.failed.all():
        return
    if (found := _weigh(fit, state, objective, point, setting, noisy_start)) is None:
        fit.notes.append("There are too few observations to estimate the noise, or any interval.")
        return
    fitted, (setting, quantile), objective = setting, found, objective.like(task)
    # Layers that were kept silent might still have had something to say.
    objective.free[layout.weights] = objective.free[layout.weights].any()
    if (repeats := _correlation(problem, z[: task.size], fit)) > 1 and not setting.link:
        quantile *= repeats**0.5
        fit.notes.append(
            "Successive residuals are correlated, so the model misses some pattern. Intervals are "
            f"{repeats**0.5:.1f} times wider to allow for it, and are only a guide."
        )

    def posterior(objective: Objective, z: np.ndarray, point: Linearisation) -> Covariance:
        scatter = objective(z, setting._replace(weight=setting.weight**2 / fit.weight)).curvature
        head, gain, own = laplace(objective, point, scatter)
        if noisy_start:
            exact, more = head, _from_noisy_starts(fit, problem, z[: task.size], point)
            head, gain, own = laplace(objective, point, scatter + more)
            if (head.diagonal() > _START_DOMINATES * exact.diagonal())[: layout.physical].any():
                fit.add_notes([_NOISY_START])
        wider = (quantile / Z95) ** 2
        return Covariance(head * setting.share * wider, gain, own * wider)

    covariance = posterior(objective, z, point := objective(z, setting))
    if marginal is not None and not state.has_networks:
        covariance = covariance._replace(head=marginal.covariance * (quantile / Z95) ** 2)
    if not np.isfinite(covariance.head).all():
        return
    others = []
    for rival in state.rivals:
        its, there = objective_with(objective, rival.term), np.r_[rival.z, z[task.size :]]
        others.append(posterior(its, there, its(there, setting)))
    fit.posterior = covariance
    fit.optima_posteriors = [c if np.isfinite(c.head).all() else covariance for c in others]
    inflation = (
        np.maximum(laplace(objective, point).variances(), 0)
        * point.curvature.diagonal()[: task.size]
    )
    unidentifiable = objective.free[: task.size] & ~(
        (inflation > 1e-3) & (inflation < _UNDETERMINED)
    )
    absorbed = _absorbed(objective, point, setting)
    limits = [_limits(fit, _shrinkage(objective, point, fitted, setting))]
    limits += [_limits(mode, 0.0) for mode in fit.modes()[1:]]
    fit.limits = np.array([np.min(limits, axis=0)[0], np.max(limits, axis=0)[1]])
    fit.limits[:, unidentifiable | absorbed] = np.nan
    fit.notes += _rivals(fit, state, limits[0]) + _warnings(fit, unidentifiable, absorbed)


def _weigh(
    fit: Fit,
    state: FitState,
    objective: Objective,
    point: Linearisation,
    setting: Setting,
    noisy_start: bool,
) -> tuple[Setting, float] | None:
    """Sets the fit's noise. Returns the setting whose cost is a log-posterior, and the quantile."""
    task, loss, marginal = objective.task, objective.task.loss, state.marginal
    fit.freedom = used = freedom(objective, point, setting)
    variance = variances(objective, point, used, True)
    if noisy_start and not loss.exact:
        variance, used = _without_start_error(objective, point, variance, used)
    if loss.exact and marginal is None and setting.share == 1:
        fit.log_likelihood = -float(point.piece_costs.sum())
    if (spare := objective.points - used) < 0.5:
        return None
    if marginal is not None:
        # It has estimated the noise: for each column only if the loss asks for that.
        known = loss.is_tempered or loss.likelihood.noise == "column"
        variance /= variance if known else np.average(variance, weights=objective.counts)
        variance, spare = np.nan_to_num(variance, nan=1.0), min(spare, task.count - 1)
    elif loss.is_tempered:
        variance /= setting.weight**2
        variance = _dispersion(fit, objective, variance, spare, state.noise_unknowns)
        spare = np.inf if (variance == 1).all() else spare
    # The fit's own weights, at the common level of noise; the sandwich allows for each column's.
    if loss.is_tempered:
        fit.weight = variance**-0.5
        setting = with_weight(setting, np.full_like(variance, variance.mean() ** -0.5))
    else:
        fit.weight = reweighted(objective, setting, variance).weight
        setting = reweighted(objective, setting, np.full_like(variance, variance.mean()))
    # The truth need not be as smooth as the chosen decay. So a weight's prior is no firmer than 1,
    # nor than the evidence for the weights' own size gives (MacKay, 1992).
    precision, weights = np.zeros(task.size), task.layout.weights
    idle = point.curvature.diagonal()[weights] == 0
    moved = (point.z[: task.size] - setting.centre)[weights]
    firmest = 1 / max(1.0, moved @ moved / max(used - task.layout.physical, 1.0))
    precision[weights] = np.where(idle, 1.0, np.minimum(setting.precision[weights], firmest))
    if state.learned and state.learned.simple:
        # A hidden weight acts through the last layer, which is all but silent, and need not be.
        layers, hidden = task.layout.layers, silenced(task.layout, point.z[: task.size])
        last = (point.z[: task.size] - hidden)[layers]
        precision[layers] = np.where(hidden[layers] != 0, last @ last, 1.0)
    # The noise is estimated, so intervals and bands alike follow Student's law.
    return setting._replace(precision=precision), float(scipy.special.stdtrit(spare, 0.975))


def _dispersion(
    fit: Fit, objective: Objective, variance: np.ndarray, spare: float, estimated: int
) -> np.ndarray:
    """Each column's variance over its distribution's, where Pearson's test finds it too large.

    Otherwise it is 1, or makes up for the bias of a noise level of maximum likelihood.
    """
    degrees = np.maximum(objective.counts * spare / objective.points, 0.5)
    usual = objective.points / spare if estimated else 1.0
    excess = scipy.special.chdtrc(degrees, variance / usual * degrees) < 0.025
    fit.overdispersed = excess.tolist()
    for c in np.flatnonzero(excess):
        family = objective.task.loss.families[c]
        fix = "Try the distribution negative_binomial." * (family.counts and not family.spread)
        fit.notes.append(
            f"The variance of {fit.columns[c]} is {variance[c]:.3g} times what its distribution "
            f"gives. Intervals and bands are wider to allow for it. {fix}".strip()
        )
    return np.where(excess, variance, usual)


def _without_start_error(
    objective: Objective,
    point: Linearisation,
    variance: np.ndarray,
    used: float,
) -> tuple[np.ndarray, float]:
    """Takes out of the variance what a start at a noisy first observation has put in."""
    free = objective.free.copy()
    measured = np.isin(np.arange(len(objective.task.spread)), noisy_starts(objective.task))
    free[objective.task.size :] = np.tile(measured, objective.pieces)
    free, extra = np.flatnonzero(free), measured.sum() * objective.pieces
    matrix, gradient = point.curvature[free][:, free], point.gradient[free]
    gain = gradient @ solve_damped(matrix, 1e-10 * (1 + matrix.diagonal()), gradient)
    left, spare = 1 - gain / (point.squares.sum() + 1e-300), objective.points - used
    left = float(np.clip(np.nan_to_num(left, nan=1.0), 1e-2, 1))
    return variance * left * spare / max(spare - extra, 0.5), used + extra


def _from_noisy_starts(fit: Fit, problem: Problem, z: np.ndarray, point: Linearisation) -> Any:
    """The part of the gradient's covariance that comes from those first observations."""
    sd = scipy.sparse.diags_array(start_noise(fit, problem, z).ravel())
    coupling = point.curvature[:, problem.task.size :] @ sd
    if scipy.sparse.issparse(coupling):
        return scipy.sparse.csc_array(coupling @ coupling.T)
    return coupling @ coupling.T


def _correlation(problem: Problem, z: np.ndarray, fit: Fit) -> float:
    """How many successive residuals count as one, if that is clearly more than one."""
    rho, pairs = autocorrelation(problem.run(z, fit.weight))
    loss = problem.task.loss
    noiseless = not loss.is_tempered and np.all(fit.weight > 1e3 * loss.first_weight)
    if rho <= max(3 / np.sqrt(pairs), 0.3) or noiseless:
        return 1.0
    rho = max(min(rho, 1 - 10 / pairs), 0.0)
    return (1 + rho) / (1 - rho)


def _shrinkage(
    objective: Objective, point: Linearisation, fitted: Setting, loose: Setting
) -> np.ndarray:
    """Newton's step from the optimum under the fit's own penalty to that under the intervals'.

    Weight decay and anchors bias the estimate, and an interval around it would cover too seldom.
    """
    size = objective.task.size
    eased = with_weight(fitted, loose.weight).precision - loose.precision
    pull, free = loose.share * eased * (point.z[:size] - loose.centre), objective.free[:size]
    step = np.zeros(size)
    if pull.any():
        step[free] = solve_curvature(point.curvature[:size, :size][free][:, free], pull[free])
    return np.nan_to_num(step)


def _limits(fit: Fit, shift: Any) -> np.ndarray:
    """Symmetric in the log for a positive value that is well known, and otherwise in the value.

    They are centred at `shift` from the estimate, which they always hold.
    """
    assert fit.posterior is not None
    layout, z, sides = fit.task.layout, fit.z, np.array([[-1.0], [1.0]])
    reach = Z95 * np.sqrt(np.maximum(fit.posterior.variances(), 0))

    def each(field: Any) -> np.ndarray:
        return layout.expand(layout.each(field), len(fit.ids))

    steps = sides * np.maximum(reach + sides * shift, 0)
    curved = [layout.to_values(z + step.clip(-1, 1)) for step in steps]
    straight = layout.to_values(z) + steps * layout.slopes(z)
    limits = np.where(each(lambda slot: slot.signed) & (reach + abs(shift) <= 1), curved, straight)
    return np.clip(limits, each(lambda slot: slot.bounds[0]), each(lambda slot: slot.bounds[1]))


def _absorbed(objective: Objective, point: Linearisation, setting: Setting) -> np.ndarray:
    """Which unknowns have an effect that a change of the weights could have instead."""
    task, size = objective.task, len(point.z)
    if not objective.free[task.layout.weights].any():
        return np.zeros(task.size, bool)
    loosened = np.r_[0.99 * setting.share * setting.precision, np.zeros(size - task.size)]
    loose = dataclasses.replace(
        point, curvature=point.curvature - scipy.sparse.diags_array(loosened)
    )
    before, after = (laplace(objective, each).variances() for each in (point, loose))
    return (after > _ABSORBED * before) & (before > 0)


def _rivals(fit: Fit, state: FitState, limits: np.ndarray) -> list[str]:
    """`limits` are those around the estimate alone."""
    notes = []
    for values, rival in zip(fit.optima, state.rivals, strict=True):
        differing, outside = [], (values < limits[0]) | (values > limits[1])
        for name, slot, index in fit.named():
            places = fit.own_places(index) if slot.per_trajectory and not slot.pool else index
            if outside[places].any():
                differing.append(
                    name if places.size > 1 else f"{name} = {values[places].item():.4g}"
                )
        if rival.term:
            notes.append(
                f"The data fit {rival.term.text} about as well. Intervals and bands span both."
            )
        elif differing:
            notes.append(
                f"Another optimum fits about as well, and differs in {', '.join(differing[:12])}. "
                "The intervals and bands span both. To rule it out, give bounds."
            )
    return list(dict.fromkeys(notes))


def _warnings(fit: Fit, unidentifiable: np.ndarray, absorbed: np.ndarray) -> list[str]:
    layout, groups = fit.task.layout, ([], [], [])
    assert fit.limits is not None
    size = layout.expand(layout.unit / layout.each(knee), len(fit.ids))
    wide = fit.limits[1] - fit.limits[0] > 4 * np.maximum(np.abs(fit.values), 0.1 * size)
    for name, slot, index in fit.named():
        places = fit.own_places(index) if slot.per_trajectory else index
        name = f"{name} at the start" if slot.role == "initial" else name
        if absorbed[index if slot.pool else places].any():
            groups[0].append(name)
        elif unidentifiable[places].any() or wide[places].any():
            groups[1 if unidentifiable[places].any() else 2].append(name)
    sentences = (
        "The network can absorb a change in {}, so the data gives {} no interval.",
        "The data cannot determine {}: other values of {} fit equally well.",
        "The data says little about {}: see the intervals for {}.",
    )
    return [
        sentence.format(", ".join(names), "them" if len(names) > 1 else "it")
        for sentence, names in zip(sentences, groups, strict=True)
        if names
    ]
