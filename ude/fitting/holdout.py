"""Sets part of the training data aside, to choose among starts and penalties."""

from typing import NamedTuple

import numpy as np

from ude.data.dataset import Dataset
from ude.fitting.context import Context
from ude.fitting.programs import misfit, persistence
from ude.fitting.record import Score
from ude.fitting.scores import naive, score_columns

_ENSEMBLE = 8  # From this many trajectories on, whole ones are held out, in place of their ends.
_MOST = 256


class Holdout(NamedTuple):
    inner: Context
    """What may be fitted."""
    held: Context
    earlier: Dataset
    """The observations of `inner`. Those of `held` are its data."""

    def error(self, z: np.ndarray) -> tuple[int, float]:
        return misfit(self.held.run(z))

    def doubt(self, best: np.ndarray, other: np.ndarray) -> float:
        """By what share chance alone could have set one `error` above the other.

        It is one standard error of the best or, where the two share most of their residuals, two of
        their difference. Residuals that follow each other count as fewer.
        """
        runs = self.held.run(best)
        rho = persistence(runs)[0] ** 2
        points = max(self.held.data.points * (1 - rho) / (1 + rho), 4)
        ours, theirs = (
            np.concatenate([run.residuals[run.seen] ** 2 for run in each])
            for each in (runs, self.held.run(other))
        )
        paired = 2 * np.sqrt(np.mean((theirs - ours) ** 2) / points) / (ours.mean() + 1e-300)
        return float(min(np.sqrt(2 / points), paired))

    def score(self, z: np.ndarray, active: bool = True) -> Score:
        held = self.held.with_task(layout=self.held.task.layout.switched(active))
        columns = held.unpad([run.columns for run in held.run(z)])
        return score_columns(columns, held.data, held.task.loss.kind)

    def naive(self) -> Score:
        rows = [np.flatnonzero(np.isfinite(y).any(axis=1)) for y in self.held.data.ys]
        starts = [r[0] if len(r) else len(y) for r, y in zip(rows, self.held.data.ys, strict=True)]
        later = self.held.data.rows(starts, [len(t) for t in self.held.data.ts])
        return naive(self.earlier, later, self.held.task.loss.kind)


def hold_out(context: Context) -> Holdout | None:
    """None if that is switched off, or there is too little to divide."""
    data, share = context.data, context.options.holdout
    if not share:
        return None
    if len(data) >= _ENSEMBLE and not context.task.layout.own:
        order = context.rng(3).permutation(len(data))
        count = int(np.clip(round(share * len(data)), 1, min(_MOST, len(data) - 1)))
        inner, held = (context.subset(np.sort(rows)) for rows in (order[count:], order[:count]))
        return Holdout(inner, held, inner.data) if inner.data.points and held.data.points else None
    if all(t[0] == t[-1] for t in data.ts):
        return None
    earlier = data.split(last=share)[0]
    early = [np.arange(len(t)) < len(e) for t, e in zip(data.ts, earlier.ts, strict=True)]
    inner, held = (
        context.on(data.hiding([rows == side for rows in early]), context.args)
        for side in (False, True)
    )
    return Holdout(inner, held, earlier) if min(inner.data.points, held.data.points) >= 2 else None
