"""A fit as plain arrays: all that a table, a plot or a comparison reads."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ude.fitting.likelihoods import likelihood_of
from ude.fitting.results.checks import PopulationCheck
from ude.optim.monitor import Progress
from ude.report.learned import LearnedOutput

MOST_CURVES = 24


class Split(NamedTuple):
    """The training or the test rows of all trajectories, end to end, with one free run."""

    ids: list[str]
    owner: np.ndarray
    """Each row's place in `ids`."""
    ts: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray
    warmup: np.ndarray
    """Which rows only set the initial state, and so are not scored."""
    scaled: np.ndarray | None = None
    """Residuals in units of the noise."""
    origins: np.ndarray | None = None
    """If the times were dates, the Unix time of each trajectory's time zero."""
    sides: np.ndarray | None = None
    """-1 or 1 where a value is censored, and lies below or above what is `observed`."""

    @property
    def scored(self) -> np.ndarray:
        return np.isfinite(self.observed) & ~self.warmup[:, None]

    def residuals(self, log: bool) -> tuple[np.ndarray, int]:
        """Observed less predicted, NaN where there is no score; and the failed trajectories."""
        with np.errstate(all="ignore"):
            r = np.log(self.observed / self.predicted) if log else self.observed - self.predicted
        failed = np.unique(self.owner[(self.scored & ~np.isfinite(r)).any(axis=1)])
        return np.where(self.scored & ~np.isin(self.owner, failed)[:, None], r, np.nan), len(failed)

    def rows(self, id: str) -> np.ndarray:
        return np.flatnonzero(self.owner == (self.ids.index(id) if id in self.ids else -1))


class Curve(NamedTuple):
    """One trajectory's columns, then its hidden states. A band that is not known is NaN."""

    ts: np.ndarray
    values: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Size(NamedTuple):
    """How much of a model was taken from its training data."""

    total: int
    weights: int
    effective: float | None
    """None if a penalty holds some values back, by an amount that is not known."""


def most_shown(splits: int, columns: int) -> int:
    """How many trajectories of each split a page has room for."""
    return max(MOST_CURVES // splits // columns, 1)


def spaced(ids: Sequence[str], most: int) -> list[str]:
    places = np.linspace(0, len(ids) - 1, min(most, len(ids)))
    return [ids[int(place)] for place in places]


@dataclasses.dataclass(kw_only=True, eq=False)
class View:
    name: str
    summary: dict[str, Any]
    config: str
    time: str
    id: str
    """With `time`, the names of those columns."""
    columns: list[str]
    hidden: list[str]
    single: bool
    continued: bool
    """Whether the test rows are the ends of the training trajectories, and share their curves."""
    size: Size
    history: list[Progress]
    splits: dict[str, Split]
    """Under "train" and, if there is one, "test"."""
    learn: Callable[[], list[LearnedOutput]]
    trace: Callable[[str, list[str]], dict[str, Curve]] | None = None
    """Solves some of a split's trajectories. A view that was read from a file cannot."""
    curves: dict[tuple[str, str], Curve] = dataclasses.field(default_factory=dict)
    steady: list[float] = dataclasses.field(default_factory=list)
    """Measurements of steady states, in rising order. Only the likelihood has them."""
    unit: float = 1.0
    """The seconds in a unit of time, if the times were dates."""
    measured: bool = False
    """Whether a column's band is that of new measurements, and not that of its curve."""
    simulate: Callable[[], PopulationCheck | None] = lambda: None

    @functools.cached_property
    def check(self) -> PopulationCheck | None:
        return self.simulate()

    def calendar(self, split: str, id: str | None = None) -> tuple[float, float] | None:
        """The origin and unit of one trajectory's dates, or of all if they share them."""
        rows = self.splits[split]
        if rows.origins is None or (id is None and np.ptp(rows.origins)):
            return None
        return float(rows.origins[rows.ids.index(id) if id in rows.ids else 0]), self.unit

    @property
    def log(self) -> bool:
        return bool(likelihood_of(self.summary["loss"]).log)

    @property
    def stepwise(self) -> bool:
        """Whether each row is predicted from the one before, in place of a free run."""
        return likelihood_of(self.summary["loss"]).stepwise

    @functools.cached_property
    def terms(self) -> list[LearnedOutput]:
        return self.learn()

    def shown(self) -> dict[str, list[str]]:
        """The trajectories that a page draws and a run folder keeps, for each split with curves."""
        own = ["train"] if self.continued else list(self.splits)
        most = most_shown(len(own), len(self.columns))
        return {split: spaced(self.splits[split].ids, most) for split in own}

    def curve(self, split: str, id: str) -> Curve:
        split = "train" if self.continued else split
        if (split, id) not in self.curves and self.trace is not None:
            usual = self.shown()[split]
            found = self.trace(split, usual if id in usual else [id])
            self.curves |= {(split, id): curve for id, curve in found.items()}
        return self.curves.get((split, id)) or self._through_rows(split, id)

    def _through_rows(self, split: str, id: str) -> Curve:
        parts = [self.splits[name] for name in (self.splits if self.continued else [split])]
        ts = np.concatenate([part.ts[part.rows(id)] for part in parts])
        values = np.concatenate([part.predicted[part.rows(id)] for part in parts])
        values = np.pad(values, ((0, 0), (0, len(self.hidden))), constant_values=np.nan)
        return Curve(ts, values, np.nan * values, np.nan * values)
