"""Observations of one or more trajectories, with what acted on each."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ude.core.errors import InputError
from ude.core.forcing import Doses, Input
from ude.data.arrays import (
    beside_rows,
    column_names,
    each_doses,
    each_input,
    one_each,
    trajectories,
)
from ude.data.first import first_observations
from ude.data.regimen import Dosing, Resets, Route

Floats = NDArray[np.float64]
MAX_VALUES = 500_000_000
"""The most that one simulation or prediction may give: 4 GB of them."""


class Dataset:
    """Measured trajectories, held as NumPy float64. Each has its own times and length.

    Args:
        ts: Sample times: `(T,)`, `(N, T)` or a list with one array a trajectory. Rows are sorted
            by time, and repeated times are replicates.
        ys: Observations, NaN where missing: `(T,)` or `(T, C)` for one trajectory, `(N, T, C)` or
            a list for many. A grid in place of C, as in `(N, T, X, Y)`, is flattened. Leave it out
            to ask for predictions only.
        columns: The names of the C columns. By default those of a DataFrame, or y0, y1 and so on.
        ids: A name for each trajectory.
        t0: The time of the initial values, shared or one each. The default is each first time.
        inputs: Measured signals by name, each an `Input` or a list with one a trajectory.
        doses: By the name or index of the state that receives them, a `Doses` with amounts `(K,)`
            or a list with one a trajectory.
        covariates: By name, one number a trajectory.
        first: Stands in for each trajectory's first observations, `(N, C)`.
        censored: Laid out as `ys`: -1 where the value lies below what `ys` holds, 1 where it lies
            above, and otherwise 0. With -2 and 2 it may also be equal.
        regressors: By name, a number for each row, such as its sd. `observe` finds them in `args`.
    """

    def __init__(
        self,
        ts: ArrayLike | Sequence[ArrayLike],
        ys: ArrayLike | Sequence[ArrayLike] | None = None,
        *,
        columns: Sequence[str] | None = None,
        ids: Iterable[Any] | None = None,
        t0: ArrayLike | None = None,
        inputs: Mapping[str, Input | Sequence[Input]] | None = None,
        doses: Mapping[Any, Doses | Sequence[Doses]] | None = None,
        covariates: Mapping[str, ArrayLike] | None = None,
        first: ArrayLike | None = None,
        censored: ArrayLike | Sequence[ArrayLike] | None = None,
        regressors: Mapping[str, ArrayLike | Sequence[ArrayLike]] | None = None,
    ) -> None:
        columns = None if columns is None else tuple(columns)
        names = None if ids is None else tuple(str(name) for name in ids)
        self.ts, self.ys, single = trajectories(ts, ys, names, len(columns or ()))
        n, width = len(self.ts), self.ys[0].shape[1]
        self.single = single and names is None
        """Whether this is one trajectory that was given without an id."""
        self.ids = names or tuple(map(str, range(n)))
        self.columns = tuple(columns or column_names(ys) or (f"y{c}" for c in range(width)))
        for what, given, count in [("ids", self.ids, n), ("columns", self.columns, width)]:
            if len(given) != count or len(set(given)) != count:
                raise InputError(f"The data needs {count} different {what}, not {given[:20]}.")
        earliest = np.array([t[0] for t in self.ts])
        self.t0 = earliest if t0 is None else one_each(t0, n, "t0")
        self.start_given = t0 is not None
        """Whether `t0` was chosen, and is not merely each trajectory's first time."""
        self.epochs: Floats | None = None
        """If each trajectory's dates count from its first row, that row's date as a number."""
        self.calendar: tuple[float, float] | None = None
        """For dates: the Unix time of time zero, to which any epoch adds, and a unit's seconds."""
        self.since: Floats = np.full(n, -np.inf)
        """The time of the row before each first one, where earlier rows were dropped."""
        self.censored: tuple[NDArray[np.int8], ...] | None = None
        self.weights: tuple[Floats, ...] | None = None
        """Laid out as `ys`: factors that a fit has put on its search's residuals."""
        if censored is not None:
            codes = beside_rows(ts, censored, self, width, "censored")
            if not np.isin(np.concatenate(codes), range(-2, 3)).all():
                raise InputError("censored holds -1 for a value below ys, 1 for one above, or 0.")
            self.censored = tuple(each.astype(np.int8) for each in codes)
        self.regressors = {
            k: tuple(each[:, 0] for each in beside_rows(ts, v, self, 1, f'The regressor "{k}"'))
            for k, v in (regressors or {}).items()
        }
        self.resets: tuple[Resets, ...] | None = None
        self.notes: tuple[str, ...] = ()
        """The warnings of its reading, which a fit of it repeats."""
        if (late := np.flatnonzero(self.t0 > earliest)).size:
            i = late[0]
            raise InputError(
                f'Trajectory "{self.ids[i]}" has a sample at {earliest[i]:g}, before its start at '
                f"{self.t0[i]:g}. Start earlier, or leave that row out."
            )
        self.inputs = {k: each_input(v, n, k) for k, v in (inputs or {}).items()}
        self.doses = {k: each_doses(v, self.t0, k) for k, v in (doses or {}).items()}
        self.covariates = {
            k: one_each(v, n, f'The covariate "{k}"') for k, v in (covariates or {}).items()
        }
        first = first_observations(self) if first is None else first
        self.first: Floats = np.array(first, dtype=np.float64).reshape(n, width)

    def __len__(self) -> int:
        return len(self.ts)

    def __repr__(self) -> str:
        return f"Dataset(trajectories={len(self)}, points={self.points}, columns={self.columns})"

    @property
    def points(self) -> int:
        """How many cells hold an observation."""
        return int(np.isfinite(np.concatenate(self.ys)).sum())

    @property
    def has_regimen(self) -> bool:
        """Whether there is more to the doses than boluses at known times, or there are resets."""
        return self.resets is not None or any(isinstance(key, Route) for key in self.doses)

    @property
    def restarts(self) -> bool:
        """Whether a table's clock restarted, so that `ts` is no longer that clock."""
        return any(each.shifts.any() for each in self.resets or ())

    def take(self, indices: ArrayLike) -> "Dataset":
        """The trajectories at these positions."""
        rows = np.asarray(indices, dtype=int).ravel()
        new = copy.copy(self)
        new.ts, new.ys = tuple(self.ts[i] for i in rows), tuple(self.ys[i] for i in rows)
        new.ids = tuple(self.ids[i] for i in rows)
        new.t0, new.first = self.t0[rows], self.first[rows]
        new.inputs = {k: tuple(v[i] for i in rows) for k, v in self.inputs.items()}
        new.doses = {k: tuple(v[i] for i in rows) for k, v in self.doses.items()}
        new.covariates = {k: v[rows] for k, v in self.covariates.items()}
        new.resets = self.resets and tuple(self.resets[i] for i in rows)
        new.epochs = None if self.epochs is None else self.epochs[rows]
        new.since = self.since[rows]
        new.censored = self.censored and tuple(self.censored[i] for i in rows)
        new.weights = self.weights and tuple(self.weights[i] for i in rows)
        new.regressors = {k: tuple(v[i] for i in rows) for k, v in self.regressors.items()}
        return new

    def _by_rows(self, change: Callable[[int, Any], Any]) -> "Dataset":
        """With `change(trajectory, array)` in place of every array that has a row for each time."""

        def changed(each: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(change(i, array) for i, array in enumerate(each))

        new = copy.copy(self)
        new.ts, new.ys = changed(self.ts), changed(self.ys)
        new.censored = self.censored and changed(self.censored)
        new.weights = self.weights and changed(self.weights)
        new.regressors = {k: changed(v) for k, v in self.regressors.items()}
        return new

    def with_row_before(self) -> "Dataset":
        """With an empty row at `since`, from which the first row's running totals count."""
        added = (self.since > self.t0).astype(int)
        if not added.any():
            return self
        new = self._by_rows(lambda i, array: np.concatenate([array[: added[i]], array]))
        for i in np.flatnonzero(added):
            new.ts[i][0], new.ys[i][0] = self.since[i], np.nan
        new.doses = {k: tuple(map(_renumbered, v, -added)) for k, v in self.doses.items()}
        new.since = np.full(len(self), -np.inf)
        return new

    def at(self, times: ArrayLike | Sequence[ArrayLike]) -> "Dataset":
        """The same trajectories at other times, shared or one array each, with no observations."""
        each: Any = times if isinstance(times, list | tuple) else np.atleast_1d(np.asarray(times))
        if len(each) == 0 or np.ndim(each[0]) == 0:
            each = [np.asarray(each)] * len(self)
        if (size := sum(map(np.size, each)) * max(len(self.columns), 1)) > MAX_VALUES:
            raise InputError(
                f"These times ask for {size:,} values, and the limit is {MAX_VALUES:,}. "
                "Ask for fewer times, or for some of the trajectories at once."
            )
        new = Dataset(
            list(each),
            columns=self.columns,
            ids=self.ids,
            t0=self.t0,
            inputs=self.inputs,
            covariates=self.covariates,
            first=self.first,
        )
        new.single, new.calendar, new.epochs = self.single, self.calendar, self.epochs
        known = (np.append(*pair) for pair in zip(self.since, self.ts, strict=True))
        pairs = zip(known, new.ts, strict=True)
        new.since = np.array([old[old < t[0]].max(initial=-np.inf) for old, t in pairs])
        new.regressors = {
            k: tuple(map(next_known, self.ts, v, new.ts)) for k, v in self.regressors.items()
        }
        new.doses = {k: tuple(map(_among, v, new.ts)) for k, v in self.doses.items()}
        new.resets = self.resets and tuple(map(_among, self.resets, new.ts))
        return new

    def at_table_times(self, times: ArrayLike | Sequence[ArrayLike]) -> "Dataset":
        """As `at`, but where a table's clock restarts, at these times on each of its clocks."""
        plain = self.at(times)
        if self.resets is None or not self.restarts:
            return plain
        apart, each, moves = copy.copy(self), [], []
        for ts, t0, resets in zip(plain.ts, self.t0, self.resets, strict=True):
            # The clocks are moved apart, until the times of each end before the next begins.
            starts, restarts = resets.ts - resets.shifts, resets.restarts
            room = 2.0 ** np.ceil(np.log2(ts[-1] - starts.min(initial=t0) or 1))
            moves.append(room * np.cumsum([0, *restarts]))
            later = zip(
                starts[restarts], resets.shifts[restarts], moves[-1][1:][restarts], strict=True
            )
            each.append(np.concatenate([ts, *(ts[ts >= t] + s + move for t, s, move in later)]))
        pairs = list(zip(self.resets, moves, strict=True))
        apart.resets = tuple(r._replace(ts=r.ts + m[1:], shifts=r.shifts + m[1:]) for r, m in pairs)
        apart.doses = {
            k: tuple(d._replace(ts=d.ts + m[d.occasions]) for d, m in zip(v, moves, strict=True))
            for k, v in self.doses.items()
        }
        apart.inputs = {
            k: tuple(
                Input(u.ts + m[np.searchsorted(r.ts, u.ts, "right")], u.values, u.kind)
                for u, (r, m) in zip(v, pairs, strict=True)
            )
            for k, v in self.inputs.items()
        }
        return apart.at(each)

    def hiding(self, rows: Sequence[NDArray[np.bool_]]) -> "Dataset":
        """With no observation in the rows that are marked, in one mask for each trajectory."""
        new = copy.copy(self)
        new.ys = tuple(np.where(r[:, None], np.nan, y) for r, y in zip(rows, self.ys, strict=True))
        return new

    def split(
        self, *, last: float | None = None, ids: Iterable[Any] | None = None
    ) -> tuple["Dataset", "Dataset"]:
        """Training and test data: the last share of each time span, or whole trajectories.

        Test rows from the end of a trajectory keep its start, so they are scored as a forecast.
        """
        if (last is None) == (ids is None):
            raise InputError("Split the data either by last= or by ids=.")
        if last is None:
            chosen = {str(name) for name in ids or ()}
            if unknown := sorted(chosen - set(self.ids)):
                raise InputError(
                    f'No trajectory has the id "{unknown[0]}". Ids: {", ".join(self.ids[:20])}.'
                )
            held = np.array([name in chosen for name in self.ids])
            if held.all() or not held.any():
                raise InputError("Hold out at least one trajectory, and leave at least one to fit.")
            return self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))
        if not 0 < last < 1:
            raise InputError(f"last is a share of the time span, between 0 and 1, not {last}.")
        # A row that rounding puts just past the cut belongs before it, whatever the units.
        share = 1 - last + 1e-9
        cuts = [int(np.searchsorted(t - t[0], share * (t[-1] - t[0]), "right")) for t in self.ts]
        if all(cut == len(t) for cut, t in zip(cuts, self.ts, strict=True)):
            raise InputError("No trajectory has two different times, so none has a last part.")
        return self.rows([0] * len(self), cuts), self.rows(cuts, [len(t) for t in self.ts])

    def rows(self, starts: Sequence[int], stops: Sequence[int]) -> "Dataset":
        """Rows `start:stop` of each trajectory. Those left with no row are dropped."""
        new = self._by_rows(lambda i, array: array[starts[i] : stops[i]])
        each = zip(self.ts, starts, self.since, strict=True)
        new.since = np.array([t[a - 1] if a else since for t, a, since in each])
        # A first observation that lies in the dropped future must not reach the past.
        known = [np.isfinite(y[:b]).any(axis=0) for y, b in zip(self.ys, stops, strict=True)]
        later = [np.isfinite(y[b:]).any(axis=0) for y, b in zip(self.ys, stops, strict=True)]
        new.first = np.where(np.array(later) & ~np.array(known), np.nan, self.first)
        new.doses = {
            k: tuple(_renumbered(d, a) for d, a in zip(v, starts, strict=True))
            for k, v in self.doses.items()
        }
        new.resets = self.resets and tuple(map(_renumbered, self.resets, starts))
        return new.take([i for i, t in enumerate(new.ts) if len(t)])


def joined(parts: Sequence[Dataset]) -> Dataset:
    """The trajectories of Datasets that are laid out alike. Their ids become their positions."""

    def chained(field: str) -> dict[Any, list[Any]]:
        names = getattr(parts[0], field)
        return {k: [x for part in parts for x in getattr(part, field)[k]] for k in names}

    whole = Dataset(
        [t for part in parts for t in part.ts],
        [y for part in parts for y in part.ys],
        columns=parts[0].columns,
        t0=np.concatenate([part.t0 for part in parts]),
        inputs=chained("inputs"),
        doses=chained("doses"),
        covariates=chained("covariates"),
        first=np.concatenate([part.first for part in parts]),
        regressors=chained("regressors"),
    )
    whole.since = np.concatenate([part.since for part in parts])
    if any(part.censored for part in parts):
        whole.censored = tuple(
            codes
            for p in parts
            for codes in p.censored or [np.zeros(y.shape, np.int8) for y in p.ys]
        )
    whole.resets = parts[0].resets and tuple(r for part in parts for r in part.resets or ())
    return whole


def next_known(ts: Floats, values: Floats, times: Floats) -> Floats:
    """At each of `times`, the next of `values` that is not NaN, or else the last."""
    known = np.flatnonzero(~np.isnan(values))
    known = known if len(known) else np.zeros(1, int)
    return values[known[np.searchsorted(ts[known], times).clip(max=len(known) - 1)]]


def _among(acts: Any, ts: Floats) -> Any:
    """Doses or resets among other samples. One at the same time follows a reset, not a dose."""
    if isinstance(acts, Doses):
        return Doses(acts.ts, acts.amounts)
    side = "right" if isinstance(acts, Dosing) else "left"
    return acts._replace(seen_from=np.searchsorted(ts, acts.ts, side))


def _renumbered(acts: Any, dropped: int) -> Any:
    """Doses or resets, after the first samples have been dropped."""
    if acts.seen_from is None:
        return acts
    seen_from = np.maximum(np.asarray(acts.seen_from) - dropped, 0)
    if isinstance(acts, Doses):
        return Doses(acts.ts, acts.amounts, seen_from)
    return acts._replace(seen_from=seen_from)
