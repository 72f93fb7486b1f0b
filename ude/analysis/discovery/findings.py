"""The end of a search: the ranked formulas, with intervals, and how the best compares."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from ude.analysis.discovery.formulas import Formula
from ude.analysis.discovery.library import Criterion, Library, form_length, values_of
from ude.analysis.discovery.refit import Trial
from ude.analysis.discovery.search import FINALISTS, Search
from ude.fitting.results.covariance import laplace
from ude.fitting.results.record import Fit

_UNDETERMINED = 1e10  # How much the other unknowns may inflate a variance.
_CLEAR = 6.0  # A difference in the criterion that is odds of 20 to 1.


class Finding(NamedTuple):
    formula: Formula
    limits: np.ndarray
    """The 95 % interval of each constant, `(constants, 2)`; NaN where there is none."""
    fit: Fit
    """It holds the model's other unknowns."""
    starts: np.ndarray
    """How far each trajectory's initial state moved from its first observations."""
    criterion: float
    evidence: float
    """The criterion without the prior on the form."""
    rmse: float
    digits: int
    """How many its constants are shown with."""


class Findings(NamedTuple):
    ranked: list[Finding]
    rivals: list[int]
    """The places of the formulas that the data does not rule out."""
    excess: float | None
    """The best formula's error over the network's, if it is clearly the larger."""
    repeats: float
    segmented: bool
    trajectories: int
    refits: int


def conclude(search: Search) -> Findings:
    rho = search.autocorrelation
    criterion = search.criterion()._replace(repeats=(1 + rho) / (1 - rho))
    criterion = criterion._replace(g=criterion.g / criterion.repeats)
    search.polish(search.ranked(criterion)[:FINALISTS], criterion)
    search.polish(search.ranked(criterion)[:1], criterion, 1e-4)
    trials: list[Trial] = []
    for trial in search.ranked(criterion):
        wanted = len(trials) < FINALISTS or not trial.formula.terms
        wanted = wanted and np.isfinite(trial.squares(search.setting))
        formula = trial.formula
        if wanted and any(len(t.formula.constants) < len(formula.constants) for t in trials):
            wanted = not has_idle_constant(formula, search.libraries, search.inputs)
        if wanted and not any(_same(search, formula, other.formula) for other in trials):
            trials.append(trial)
    ranked = [_found(search, trial, criterion) for trial in trials]
    ranked.sort(key=lambda found: found.criterion)
    best = ranked[0]
    rivals = [
        i
        for i, other in enumerate(ranked[1:], 1)
        if other.criterion < best.criterion + _CLEAR
        or (best.formula.terms and other.evidence < best.evidence + 2)
    ]
    return Findings(
        ranked,
        rivals,
        _excess(search, search.trials[best.formula.terms], criterion),
        criterion.repeats,
        bool(search.pieces),
        len(search.survey.problem.data),
        search.refits,
    )


def _found(search: Search, trial: Trial, criterion: Criterion) -> Finding:
    bench, formula, point = search.bench, trial.formula, trial.point
    task, points = bench.problem.task, criterion.points
    places, spare = bench.vector(formula, trial.others)[1], points - search.unknowns(formula)
    variance = laplace(bench.objective, point).head.diagonal()[places]
    known = (variance > 0) & (variance * point.curvature.diagonal()[places] < _UNDETERMINED)
    variance = variance * 2 * point.cost / max(spare, 1) * criterion.repeats
    reach = scipy.special.stdtrit(spare, 0.975) * np.sqrt(np.where(known, variance, np.nan))
    values, sides = formula.constants[:, None], reach[:, None] * [-1, 1]
    # A constant that keeps its sign has an interval that is symmetric in its log.
    additive = formula.additive([library.shapes for library in search.libraries])[:, None]
    limits = np.where(additive, values + sides, values * np.exp(sides / values))
    limits[~np.isfinite(limits).all(axis=1)] = np.nan
    fit = dataclasses.replace(
        search.survey.fit,
        task=task.but(batches=()),
        values=task.layout.to_values(point.z[: task.size]),
        ids=bench.problem.data.ids,
        limits=None,
    )
    nodes = point.z[task.size :].reshape(-1, len(task.spread)) * task.spread
    nodes = nodes[[piece.start == 0 for piece in search.pieces]] if search.pieces else nodes
    score = criterion(formula, trial.squares(search.setting))
    evidence = criterion.misfit(trial.squares(search.setting)) + criterion.penalty(formula)
    evidence -= 2 * form_length(formula.terms, search.libraries)
    score += _CLEAR * bool(formula.terms)  # that anything is missing has to be shown clearly
    rmse = np.sqrt((point.squares / trial.setting.weight**2).sum() / points)
    digits = digits_needed(formula, search.libraries, search.inputs)
    return Finding(formula, limits, fit, nodes, score, evidence, float(rmse), digits)


def _same(search: Search, first: Formula, second: Formula) -> bool:
    """Whether one is the other, rewritten: they agree off the data's paths too."""
    rng = np.random.default_rng(0)
    for library, visited in zip(search.libraries, search.inputs, strict=True):
        x = rng.permuted(visited, axis=1)[:, :200] * rng.uniform(0.2, 3, (len(visited), 1))
        x = x * rng.uniform(0.3, 1, x.shape)
        a, b = (values_of(formula, library, x) for formula in (first, second))
        if not np.allclose(
            a, b, rtol=1e-3, atol=1e-6 * np.nanmax(np.abs(a), initial=0), equal_nan=True
        ):
            return False
    return len(first.constants) == len(second.constants)


def _excess(search: Search, best: Trial, criterion: Criterion) -> float | None:
    """Compares the noise levels that the two fits imply, each allowing for its own unknowns."""
    fit, points = search.survey.fit, criterion.points
    freedom = (fit.freedom or fit.task.layout.shared) - fit.task.layout.physical
    freedom = np.clip(freedom, 1, max(criterion.spare / 2, 1))
    network = search.about_network()[0]
    ours = (best.squares(search.setting) + criterion.floor) / max(
        points - search.unknowns(best.formula), 1
    )
    theirs = (network.settled + criterion.floor) / max(criterion.spare - freedom, 1)
    # By chance alone, the gap varies as a chi-square of the network's degrees of freedom does.
    rho = min(network.autocorrelation, search.autocorrelation)
    gap = points * np.log(ours / theirs) * (1 - rho) / (1 + rho)
    clear = gap > 3 * np.sqrt(2 * freedom / (1 - freedom / points)) + 3
    ratio = float(np.sqrt(ours / theirs))
    return ratio if clear and ratio > 1.05 and np.isfinite(network.squares) else None


_IDLE = 1e-4  # Of a term's values.
_ROUNDED = 5e-3  # Of an output's values.


def _outputs(
    formula: Formula, libraries: Sequence[Library], inputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    return [
        row for pair in zip(libraries, inputs, strict=True) for row in values_of(formula, *pair)
    ]


def has_idle_constant(
    formula: Formula, libraries: Sequence[Library], inputs: Sequence[np.ndarray]
) -> bool:
    """Whether a factor's constant has run off so far that the formula is really a simpler one.

    Doubling it then changes nothing that the coefficients cannot make up for.
    """
    count, constants = len(formula.terms), formula.constants

    def terms(values: np.ndarray) -> np.ndarray:
        alone = (
            formula.with_constants(np.r_[row, values[count:]]) for row in np.diag(values[:count])
        )
        return np.array([np.hstack(_outputs(each, libraries, inputs)) for each in alone]).T

    for place in np.flatnonzero(~formula.additive([library.shapes for library in libraries])):
        old, new = terms(constants), terms(constants * (1 + (np.arange(len(constants)) == place)))
        shares = (old * new).sum(axis=0) / np.maximum((new * new).sum(axis=0), 1e-300)
        if (np.abs(old - shares * new).max(axis=0) <= _IDLE * np.abs(old).max(axis=0)).all():
            return True
    return False


def digits_needed(
    formula: Formula, libraries: Sequence[Library], inputs: Sequence[np.ndarray]
) -> int:
    """Four, or more where rounding would change the formula, as in a sine of a calendar year."""
    exact = _outputs(formula, libraries, inputs)
    for digits in range(4, 15):
        rounded = np.array([float(f"{value:.{digits}g}") for value in formula.constants])
        pairs = zip(
            exact, _outputs(formula.with_constants(rounded), libraries, inputs), strict=True
        )
        if not any(
            (np.abs(a - b) > _ROUNDED * np.nanmax(np.abs(a), initial=0)).any() for a, b in pairs
        ):
            return digits
    return 15
