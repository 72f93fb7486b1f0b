"""Whether a difference between two fits' errors is more than chance."""

import numpy as np
import scipy.special

from ude.report.standings import Entry

_ENSEMBLE = 8  # From this many trajectories on, each counts as one observation.


def lead_is_clear(first: Entry, second: Entry, scaled: bool) -> bool:
    """A paired t-test at 5 %, on the test data that the two share.

    Each pair of squared errors enters as their difference over their sum. That is bounded, so
    a forecast that runs away adds to the evidence against it, and not only to its variance.
    """
    split = first.view.splits["test"]
    squares = np.zeros((2, len(split.ts)))
    for total, entry in zip(squares, (first, second), strict=True):
        errors = entry.errors["test"]
        r = errors.residuals / (errors.spread if scaled else 1.0)
        cells = entry.samples["test"].cells.items(), first.samples["test"].cells.values()
        for (c, rows), places in zip(*cells, strict=True):
            total[places] += np.minimum(np.abs(np.nan_to_num(r[rows, c])), 1e150) ** 2
    owner = split.owner
    if len(split.ids) >= _ENSEMBLE:
        squares = np.array([np.bincount(owner, each) for each in squares])
        owner = np.arange(squares.shape[1])
    used = squares.sum(axis=0) > 0
    gain = (squares[1] - squares[0])[used] / squares.sum(axis=0)[used]
    if len(gain) < 3:
        return False
    rho = persistence((gain - gain.mean())[:, None], owner[used])
    if len(split.ids) < _ENSEMBLE:
        # That understates a long memory, which the leader's own residuals show.
        rho = max(rho, persistence(first.errors["test"].residuals, split.owner) ** 2)
    rho = np.clip(rho, 0, 0.99)
    count = max(len(gain) * (1 - rho) / (1 + rho), 3)
    bar = scipy.special.stdtrit(count - 1, 0.975)
    return bool(gain.mean() > bar * gain.std(ddof=1) / np.sqrt(count))


def persistence(values: np.ndarray, owner: np.ndarray) -> float:
    """The correlation between successive rows of one trajectory, over the columns of `values`."""
    together = apart = 0.0
    for column in values.T:
        seen = np.isfinite(column)
        x, paired = column[seen], np.diff(owner[seen]) == 0
        x = x / (np.abs(x).max(initial=0.0) or 1.0)
        if paired.any() and (variance := np.mean(x**2)) > 0:
            together += (x[1:] * x[:-1])[paired].sum() / variance
            apart += paired.sum()
    return float(together / apart) if apart else 0.0
