"""Ranks fits by their errors and their information criteria."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ude.fitting.distributions import DISTRIBUTIONS
from ude.fitting.likelihoods import LIKELIHOODS, likelihood_of, spread_of
from ude.fitting.problem.transitions import last_complete
from ude.report.view import View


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
    sizes = [1.0] * len(seen)
    if view.stepwise:
        # The noise of a step grows with the root of its length.
        gaps = split.ts - last_complete(np.column_stack([split.observed, split.ts]))[:, -1]
        sizes = [np.sqrt(gaps[rows]) for _, rows in seen]
    if (own := view.summary.get("log_likelihood")) is not None:
        best, noises = own, 0  # Its noise is among the values that `size` counts.
    elif loss in LIKELIHOODS:
        best, noises = LIKELIHOODS[loss].maximum(errors, ys, sizes)
    elif loss == "petab" and (own := view.summary["train"].get("nll")) is not None:
        # A PEtab problem brings its own likelihood, and its noise is among its parameters.
        best, noises = -own, 0
    else:
        return Criteria(lacking="its loss is not a known likelihood")
    if not np.isfinite(best):
        return Criteria(lacking="it gives some observation no chance at all")
    n = sum(map(len, ys)) + len(view.steady)
    k = noises + (size.total if size.effective is None else size.effective)
    if n <= k + 1:
        return Criteria(best, lacking=f"{n} observations are too few for {k:.3g} unknowns")
    aic = 2 * k - 2 * best
    return Criteria(best, aic, aic + 2 * k * (k + 1) / (n - k - 1), k * math.log(n) - 2 * best)


class Errors(NamedTuple):
    """Of one free run. A trajectory that failed has no residuals, and leaves no RMSE."""

    residuals: np.ndarray
    spread: np.ndarray
    """Of each column's observations, the same for all fits that share them."""
    failed: int

    @property
    def rmse(self) -> float:
        return math.nan if self.failed else rms(self.residuals)

    @property
    def scaled(self) -> float:
        return math.nan if self.failed else rms(self.residuals / self.spread)

    @property
    def points(self) -> int:
        return int(np.isfinite(self.residuals).sum())


def rms(values: np.ndarray) -> float:
    values = values[np.isfinite(values)]
    size = float(np.abs(values).max(initial=0.0)) or 1.0
    return size * float(np.sqrt(np.mean((values / size) ** 2))) if len(values) else math.nan


class Sample(NamedTuple):
    """Which observations a fit was scored on: its group, and its cells in the group's order."""

    group: int
    cells: dict[int, np.ndarray]
    """The rows of each column."""


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    name: str
    view: View
    errors: dict[str, Errors]
    samples: dict[str, Sample]
    criteria: Criteria

    @property
    def loss(self) -> str:
        return self.view.summary["loss"]

    @property
    def counts(self) -> frozenset[str]:
        """The columns whose likelihood is the chance of a whole number."""
        own = (self.view.summary.get("observations") or {}).items()
        found = (name for name, each in own if DISTRIBUTIONS[each["distribution"]].counts)
        return frozenset(self.view.columns if likelihood_of(self.loss).counts else found)


class Standings:
    def __init__(self, views: Mapping[str, View]) -> None:
        every = list(views.values())
        likelihoods = [likelihood_of(view.summary["loss"]) for view in every]
        self.log = all(view.log for view in every)
        """Whether errors are those of logs."""
        plain = all(each.noise in ("shared", "known") and not each.log for each in likelihoods)
        self.scaled = not self.log and not plain and any(len(view.columns) > 1 for view in every)
        """Whether to rank by errors that are free of each column's units."""
        samples = {split: _samples(every, split) for split in ("train", "test")}
        spreads = {split: _spreads(every, each, self.log) for split, each in samples.items()}
        self.entries: list[Entry] = []
        for name, view, i in zip(views, every, range(len(every)), strict=True):
            errors = {}
            for split, rows in view.splits.items():
                residuals, failed = rows.residuals(self.log)
                errors[split] = Errors(residuals, spreads[split][i], failed)
            own = {split: samples[split][i] for split in view.splits}
            self.entries.append(Entry(name, view, errors, own, criteria(view)))

    def groups(self, split: str) -> list[list[Entry]]:
        """The fits that share their observations in this split."""
        return _grouped([e for e in self.entries if split in e.samples], _key(split))

    def error(self, entry: Entry, split: str) -> float:
        errors = entry.errors[split]
        return errors.scaled if self.scaled else errors.rmse

    def by_error(self, split: str) -> list[list[Entry]]:
        """Each group, best first. No small error makes up for a failed trajectory."""

        def merit(entry: Entry) -> tuple[int, float]:
            return entry.errors[split].failed, np.nan_to_num(self.error(entry, split), nan=np.inf)

        return [sorted(group, key=merit) for group in self.groups(split)]

    def by_criterion(self, name: str) -> list[list[Entry]]:
        """As `by_error`. The chance of a count cannot be set against the density of a value."""
        scored = [e for e in self.entries if not e.criteria.lacking]
        groups = _grouped(scored, lambda e: (_key("train")(e), e.counts))
        return [sorted(group, key=lambda e: getattr(e.criteria, name)) for group in groups]

    def ranking(self) -> tuple[str, list[Entry]]:
        """The measure that all the fits share, and their order by it; or nothing."""
        for measure, groups in (
            ("test error", self.by_error("test")),
            ("AICc", self.by_criterion("aicc")),
        ):
            if len(groups) == 1 and len(groups[0]) == len(self.entries) > 1:
                tied = measure != "AICc" and _fail_alike(*groups[0][:2])
                return ("", []) if tied else (measure, groups[0])
        return "", []


def _fail_alike(first: Entry, second: Entry) -> bool:
    return first.errors["test"].failed == second.errors["test"].failed > 0


def _key(split: str) -> Callable[[Entry], object]:
    return lambda entry: entry.samples[split].group


def _grouped(entries: Sequence[Entry], key: Callable[[Entry], object]) -> list[list[Entry]]:
    found: dict[object, list[Entry]] = {}
    for entry in entries:
        found.setdefault(key(entry), []).append(entry)
    return list(found.values())


def _samples(views: Sequence[View], split: str) -> dict[int, Sample]:
    """Matched by times and values alone: a table and its arrays differ in names and order."""
    found, known = {}, []
    for i, view in enumerate(views):
        if (rows := view.splits.get(split)) is None:
            continue
        cells, series = {}, {}
        for c in np.flatnonzero(rows.scored.any(axis=0)).tolist():
            seen = np.flatnonzero(rows.scored[:, c])
            cells[c] = seen[np.lexsort((rows.observed[seen, c], rows.ts[seen]))]
            series[c] = np.stack([rows.ts[cells[c]], rows.observed[cells[c], c]])
        rest = view.stepwise, view.steady
        orders = [_pairing(other, series) if rest == by else None for by, other in known]
        group = next((g for g, order in enumerate(orders) if order is not None), len(known))
        if group == len(known):
            known.append((rest, list(series.values())))
            orders.append(list(series))
        found[i] = Sample(group, {c: cells[c] for c in orders[group] or ()})
    return found


def _pairing(wanted: list[np.ndarray], series: dict[int, np.ndarray]) -> list[int] | None:
    """For each of `wanted`, the column of `series` that equals it."""
    left, order = dict(series), []
    for a in wanted:
        same = (c for c, b in left.items() if a.shape == b.shape and np.allclose(a, b, 1e-12, 0))
        if (column := next(same, None)) is None:
            return None
        order.append(column)
        del left[column]
    return None if left else order


def _spreads(views: Sequence[View], samples: dict[int, Sample], log: bool) -> dict[int, np.ndarray]:
    """Each column's spread in training: the largest, if the fits of a group differ in that."""
    largest: dict[tuple[int, int], float] = {}
    for i, sample in samples.items():
        for place, c in enumerate(sample.cells):
            y = views[i].splits["train"].observed[:, c]
            y = y[np.isfinite(y)]
            key = sample.group, place
            largest[key] = max(largest.get(key, 0.0), spread_of(np.log(y) if log else y, 0.0))
    found = {i: np.ones(len(views[i].columns)) for i in samples}
    for i, sample in samples.items():
        for place, c in enumerate(sample.cells):
            found[i][c] = largest[sample.group, place] or 1.0
    return found
