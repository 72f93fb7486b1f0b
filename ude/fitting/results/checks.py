"""Sets the observations beside the distributions that a fit gives them.

For a population these are found by simulating the study: weighted residuals, and the visual
predictive check (Karlsson and Holford, 2008).
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from ude.data.dataset import Dataset
from ude.fitting.devices import working_on
from ude.fitting.distributions import Cells, censored
from ude.fitting.results.bands import cells_of
from ude.fitting.results.predict import Prediction, place
from ude.fitting.results.record import Fit

PERCENTILES = (10, 50, 90)
_STUDIES = 300
_MOST_CELLS = 20_000_000  # That are simulated. A larger population is checked on a sample.


def scaled_residuals(fit: Fit, data: Dataset, prediction: Prediction) -> np.ndarray:
    """Observed less predicted over the noise, for all rows end to end. NaN if censored."""
    loss, noise = fit.task.loss, prediction.noise and np.concatenate(prediction.noise)
    at, inflation = cells_of(fit, np.concatenate(prediction.columns), noise)  # pyright: ignore[reportArgumentType]
    ys, sides = limits_of(fit, data)
    with np.errstate(all="ignore"):
        each = [
            family.standardised(ys[:, c], loss.bounded(at, family, c, np))
            for c, family in enumerate(loss.families)
        ]
    return np.where(sides == 0, np.transpose(each) / np.sqrt(inflation), np.nan)


def limits_of(fit: Fit, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """As `censored`, for all rows end to end."""
    codes = data.censored and np.concatenate(data.censored)
    return censored(fit.task.loss.noise, np.concatenate(data.ys), codes)


class PopulationCheck(NamedTuple):
    """The first two have all the data's rows, end to end."""

    typical: np.ndarray
    """The prediction at the typical values."""
    weighted: np.ndarray
    """Residuals from the population's mean, made independent within each trajectory."""
    times: np.ndarray
    """`(columns, bins)`: each bin's median time, or NaN."""
    observed: np.ndarray
    """`(columns, bins, percentiles)`."""
    simulated: np.ndarray
    """The same, and then the 2.5th, 50th and 97.5th percentiles of the simulated studies'."""


def check_population(fit: Fit, data: Dataset, args: PyTree = None) -> PopulationCheck:
    layout, loss, rng = fit.task.layout, fit.task.loss, np.random.default_rng([fit.seed, 15])
    sizes, axes = np.linalg.eigh(fit.population_covariance)
    lengths = np.array([len(t) for t in data.ts])
    with working_on("cpu", 0):
        problem, z, _ = place(fit, data, args)
        pooled = np.r_[np.zeros(layout.head, bool), np.tile(layout.pooled, len(data))]
        z = np.where(pooled, layout.expand(z[: layout.head], len(data)), z)

        def joined(arrays: list, rows: np.ndarray) -> np.ndarray:
            each = zip(problem.unpad(arrays), lengths[rows], strict=True)
            return np.concatenate([array[-n:] for array, n in each]).astype(float)

        typical = joined([run.columns for run in problem.trace(z)], np.arange(len(data)))
        rows = problem.sample(max(_MOST_CELLS * len(data) // (_STUDIES * typical.size), 1))
        problem, z, studies = problem.subset(rows), layout.select(z, rows), []
        for _ in range(_STUDIES):
            effects = rng.normal(size=(len(rows), len(sizes))) * np.sqrt(sizes.clip(0)) @ axes.T
            drawn = z + np.r_[np.zeros(layout.head), effects.ravel()]
            runs = problem.trace(np.clip(drawn, *layout.bounds(len(rows))))
            noise = joined([run.noise for run in runs], rows) if loss.noise else None
            studies.append(cells_of(fit, joined([run.columns for run in runs], rows), noise)[0])
    at = Cells._make(map(np.array, zip(*studies, strict=True)))
    solved = np.isfinite(at.mean)
    at = at._make(np.where(solved, np.nan_to_num(part, nan=1.0), 1.0) for part in at)
    each = (f.law(loss.bounded(at, f, c, np)) for c, f in enumerate(loss.families))
    simulated = np.where(solved, np.stack([law.rvs(random_state=rng) for law in each], -1), np.nan)

    owner = np.repeat(np.arange(len(data)), lengths)
    checked, weighted = np.isin(owner, rows), np.full(typical.shape, np.nan)
    ys, sides = (part[checked] for part in limits_of(fit, data))
    logs = np.array([family.positive and not family.counts for family in loss.families])
    real, made = (np.where(logs, np.log(np.where(logs, x, 1.0)), x) for x in (ys, simulated))
    weighted[checked] = _weighted(real, made, np.isfinite(ys) & (sides == 0), owner[checked])
    # A simulated value is censored where it would have been, as far as that is known.
    limits = np.where(sides * (simulated - ys) > 0, ys, censored(loss.noise, simulated, None)[0])
    return PopulationCheck(
        typical, weighted, *_binned(np.concatenate(data.ts)[checked], ys, limits)
    )


def _weighted(ys: np.ndarray, simulated: np.ndarray, seen: np.ndarray, owner: Any) -> np.ndarray:
    found = np.full(ys.shape, np.nan)
    for rows in np.split(np.arange(len(owner)), np.flatnonzero(np.diff(owner)) + 1):
        i, c = np.nonzero(seen[rows])
        own = simulated[:, rows[i], c]
        if len(i) and len(own := own[np.isfinite(own).all(axis=1)]) > 20:
            covariance = np.atleast_2d(np.cov(own.T))
            # So few studies cannot show the correlations of a long record.
            covariance *= np.maximum(np.eye(len(i)), 5 * len(i) < len(own))
            root = np.linalg.cholesky(covariance + np.diag(1e-9 * covariance.diagonal() + 1e-300))
            found[rows[i], c] = np.linalg.solve(root, ys[rows[i], c] - own.mean(axis=0))
    return found


def _binned(ts: np.ndarray, ys: np.ndarray, simulated: np.ndarray) -> tuple[np.ndarray, ...]:
    """In up to 10 bins of time, with about as many observations in each, and at least 12."""
    times = np.full((ys.shape[1], 10), np.nan)
    observed = np.full((*times.shape, len(PERCENTILES)), np.nan)
    ranges = np.full((*observed.shape, 3), np.nan)
    for c, y in enumerate(ys.T):
        seen = np.flatnonzero(np.isfinite(y))
        count = int(np.clip(len(seen) // 12, 1, 10))
        place = np.searchsorted(np.sort(ts[seen]), ts[seen]) * count // max(len(seen), 1)
        for b, rows in enumerate(seen[place == k] for k in np.unique(place)):
            times[c, b], observed[c, b] = np.median(ts[rows]), np.percentile(y[rows], PERCENTILES)
            each = np.percentile(simulated[:, rows, c], PERCENTILES, axis=1)
            if len(each := each.T[np.isfinite(each).all(axis=0)]):
                ranges[c, b] = np.percentile(each, (2.5, 50, 97.5), axis=0).T
    return times, observed, ranges
