"""A fit's likelihood, and the information criteria that follow from it."""

import math
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from ude.fitting.losses import HUBER, spread_of
from ude.fitting.transitions import last_complete
from ude.report.view import View

_LEAST_NOISE = 1e-9  # Of a column's spread. An exact fit would have no finite likelihood.


class Criteria(NamedTuple):
    """NaN where one is not defined."""

    log_likelihood: float = math.nan
    aic: float = math.nan
    aicc: float = math.nan
    bic: float = math.nan
    lacking: str = ""
    """Why any of them is missing."""


def criteria(view: View) -> Criteria:
    split, loss, size = view.splits["train"], view.summary["loss"], view.size
    residuals, failed = split.residuals(view.log)
    if failed:
        return Criteria(lacking="some training trajectories failed")
    seen = [(c, rows) for c, rows in enumerate(split.scored.T) if rows.any()]
    errors, ys = ([a[rows, c] for c, rows in seen] for a in (residuals, split.observed))
    # A PEtab problem brings its own likelihood, and its noise is among its parameters.
    own = view.summary["train"].get("nll") if loss == "petab" else None
    found = _likelihood(loss, errors, ys) if own is None else (-own, 0)
    if view.stepwise:
        # The noise of a step grows with the root of its length.
        gaps = split.ts - last_complete(np.column_stack([split.observed, split.ts]))[:, -1]
        roots = [np.sqrt(gaps[rows]) for _, rows in seen]
        each = zip(errors, roots, map(spread_of, ys), strict=True)
        found = sum(_gaussian(r / s, size) - np.log(s).sum() for r, s, size in each), len(errors)
    if found is None:
        return Criteria(lacking="its loss is not a known likelihood")
    best, noises = found
    if not np.isfinite(best):
        return Criteria(lacking="it gives some observation no chance at all")
    n = sum(map(len, ys)) + len(view.steady)
    k = noises + (size.total if size.effective is None else size.effective)
    if n <= k + 1:
        return Criteria(best, lacking=f"{n} observations are too few for {k:.3g} unknowns")
    aic = 2 * k - 2 * best
    return Criteria(best, aic, aic + 2 * k * (k + 1) / (n - k - 1), k * math.log(n) - 2 * best)


def _likelihood(
    loss: str, errors: list[np.ndarray], ys: list[np.ndarray]
) -> tuple[float, int] | None:
    """Its log at the best noise levels, and their number. It is that of the data as they stand."""
    if loss == "poisson":
        y = np.concatenate(ys)
        mean = np.maximum(y - np.concatenate(errors), 0)
        return float((scipy.special.xlogy(y, mean) - mean - scipy.special.gammaln(y + 1)).sum()), 0
    logs = loss in ("log", "lognormal")
    spreads = [spread_of(np.log(y) if logs else y) for y in ys]
    # The change of variables: it lets a fit to logs stand beside one to the values themselves.
    jacobian = -sum(np.log(y).sum() for y in ys) if logs else 0.0
    if loss in ("squares", "log"):
        return _gaussian(np.concatenate(errors), max(spreads)) + jacobian, 1
    if loss == "scaled":
        scaled = np.concatenate([r / spread for r, spread in zip(errors, spreads, strict=True)])
        return _gaussian(scaled, 1.0) - float(np.log(spreads) @ [len(r) for r in errors]), 1
    if loss in ("gaussian", "lognormal", "robust"):
        each = map(_huber if loss == "robust" else _gaussian, errors, spreads)
        return sum(each) + jacobian, len(errors)
    return None


def _gaussian(r: np.ndarray, spread: float) -> float:
    variance = max(float(np.mean(r**2)), (_LEAST_NOISE * spread) ** 2)
    return -len(r) / 2 * (math.log(2 * math.pi * variance) + 1)


def _huber(r: np.ndarray, spread: float) -> float:
    middle = math.sqrt(2 * math.pi) * math.erf(HUBER / math.sqrt(2))
    area = middle + 2 * math.exp(-(HUBER**2) / 2) / HUBER

    def cost(log_noise: float) -> float:
        misfit = scipy.special.huber(HUBER, r / math.exp(log_noise)).sum()
        return misfit + len(r) * (log_noise + math.log(area))

    least = _LEAST_NOISE * spread
    bounds = math.log(least), math.log(2 * max(np.abs(r).max(), least))
    return -float(scipy.optimize.minimize_scalar(cost, bounds=bounds, method="bounded").fun)  # pyright: ignore[reportAttributeAccessIssue]
