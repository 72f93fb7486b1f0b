"""Sorts a table's rows into trajectories, and reads what acts on each from its columns."""

import unicodedata
import warnings
from dataclasses import dataclass

import numpy as np

from ude.core.errors import UdeWarning
from ude.core.forcing import Input, InputKind
from ude.data.table import Table


def group(table: Table, id: str | None) -> tuple[list[str] | None, np.ndarray]:
    """The ids in the order they first appear, and each row's position among them."""
    if id is None:
        return None, np.zeros(len(table), np.int64)
    cells = table.text(id)
    if (empty := cells == "").any():
        # Merged cells, or a tidy hand, leave each id on the first row of its block alone.
        if empty[0] or len(set(cells[~empty].tolist())) < (~empty).sum():
            raise table.error(id, int(empty.argmax()), "is empty", "Give every row its id.")
        message = f"from here on, a row with no {id} belongs to the one above it."
        warnings.warn(f"{table.place(int(empty.argmax()))}: {message}", UdeWarning, stacklevel=4)
        cells = cells[~empty][np.cumsum(~empty) - 1]
    starts = np.flatnonzero(np.append(True, cells[1:] != cells[:-1]))
    known: dict[str, int] = {}
    names = (unicodedata.normalize("NFC", name) for name in cells[starts].tolist())
    runs = [known.setdefault(name, len(known)) for name in names]
    return list(known), np.repeat(runs, np.diff(starts, append=len(cells)))


def _rounding(times: np.ndarray, groups: np.ndarray, first: np.ndarray) -> np.ndarray:
    """How far rounding alone may have moved each of the sorted times, as 3 x 0.1 is from 0.3.

    A sum of steps errs in proportion to the time that has passed. At the start none has, so the
    gap to the next time sets the scale. The whole span cannot: times may be 1e-6, 1e-5, ..., 1e11.
    """
    near = np.maximum(
        4 * np.finfo(float).eps * np.abs(times), 1e-12 * (times - times[first][groups])
    )
    new = first | (np.diff(times, prepend=times[0]) > 0)
    ahead = np.append(np.diff(times[new]) * ~first[new][1:], 0)
    return np.maximum(near, 1e-14 * ahead[np.cumsum(new) - 1])


@dataclass
class Rows:
    """A table's rows, ordered by trajectory, then time, then position in the table."""

    table: Table
    ids: list[str] | None
    order: np.ndarray
    groups: np.ndarray
    times: np.ndarray
    t0: np.ndarray
    resets: np.ndarray
    """Which rows open an occasion."""
    shifts: np.ndarray
    """What `times` has gained where a clock restarted."""

    @classmethod
    def sort(
        cls,
        table: Table,
        ids: list[str] | None,
        groups: np.ndarray,
        times: np.ndarray,
        start: float | None,
        resets: np.ndarray,
        shifts: np.ndarray,
    ) -> "Rows":
        order = np.lexsort((times, groups))
        groups, times = groups[order], times[order]
        first = np.append(True, groups[1:] != groups[:-1])
        near = _rounding(times, groups, first)
        if start is not None:
            times = np.where(np.abs(times - start) <= near, start, times)
        new = first | (np.diff(times, prepend=times[0]) > near)
        moment = np.cumsum(new) - 1
        times, order = times[new][moment], order[np.lexsort((order, moment))]
        t0 = times[first] if start is None else np.full(first.sum(), start)
        return cls(table, ids, order, groups, times, t0, resets[order], shifts[order])

    def numbers(self, name: str) -> np.ndarray:
        return self.table.numbers(name)[self.order]

    def each(self, values: np.ndarray, keep: np.ndarray) -> list[np.ndarray]:
        """The kept values, as one array a trajectory."""
        counts = np.bincount(self.groups[keep], minlength=len(self.t0))
        return np.split(values[keep], np.cumsum(counts)[:-1])

    def count(self, marked: np.ndarray) -> np.ndarray:
        """For each row, how many of its trajectory's rows are marked, up to and with itself."""
        total = np.cumsum(marked)
        return total - (total - marked)[np.searchsorted(self.groups, self.groups)]

    def ends(self) -> np.ndarray:
        """Each trajectory's last time."""
        return self.times[np.append(self.groups[1:] != self.groups[:-1], True)]

    def moments(self, parted: np.ndarray | None = None) -> np.ndarray:
        """A number that rises at each new trajectory or time, and after each row in `parted`."""
        new = (np.diff(self.groups) != 0) | (np.diff(self.times) != 0)
        return np.append(0, np.cumsum(new if parted is None else new | parted[:-1]))

    def refuse(self, bad: np.ndarray, name: str, problem: str, fix: str = "") -> None:
        if bad.any():
            raise self.table.error(name, int(self.order[bad].min()), problem, fix)

    def _require(self, name: str, given: np.ndarray) -> None:
        counts = np.bincount(self.groups[given], minlength=len(self.t0))
        problem = "is empty, as it is in every row of this trajectory"
        self.refuse(counts[self.groups] == 0, name, problem, "Give it a value in at least one.")

    def covariate(self, name: str) -> np.ndarray:
        values = self.numbers(name)
        given = ~np.isnan(values)
        self._require(name, given)
        firsts = values[given][np.unique(self.groups[given], return_index=True)[1]]
        fix = (
            f"A column used by its name must be constant in a trajectory. If {name} changes "
            f"with time, declare it with `inputs: {{{name}: hold}}`."
        )
        problem = "differs from an earlier row of its trajectory"
        self.refuse(given & (values != firsts[self.groups]), name, problem, fix)
        return firsts

    def signal(self, name: str, values: np.ndarray, kind: InputKind) -> list[Input]:
        given = ~np.isnan(values)
        self._require(name, given)
        moments, differs = (self.moments() + np.cumsum(self.resets))[given], given.copy()
        differs[given] = values[given] != values[given][np.searchsorted(moments, moments)]
        fix = (
            "Give it one value at each time; a held input steps to it there. If the rows belong to "
            "different trajectories, name the column that says so, with `id`."
        )
        self.refuse(differs, name, "differs from another row at the same time", fix)
        knots, ends = self.each(self.times, given), self.ends()
        for i, t in enumerate(knots):
            if t[0] > self.t0[i] or t[-1] < ends[i]:
                whose = f' of "{self.ids[i]}"' if self.ids else ""
                message = (
                    f"{self.table.file}: the input {name}{whose} is given from {t[0]:g} to "
                    f"{t[-1]:g}, but needed from {self.t0[i]:g} to {ends[i]:g}. Outside its own "
                    "times it keeps its nearest value."
                )
                warnings.warn(message, UdeWarning, stacklevel=4)
                break
        restarts = self.resets & (np.diff(self.shifts, prepend=0) != 0) & (self.shifts != 0)
        parts = zip(knots, self.each(values, given), self.each(self.times, restarts), strict=True)
        return [Input(*_parted(*part), kind) for part in parts]


def _parted(
    ts: np.ndarray, values: np.ndarray, restarts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """An input that steps where a clock restarts, so that each clock keeps to its own values."""
    for start in restarts:
        if 0 < (k := np.searchsorted(ts, start)) < len(ts):
            ts, values = np.insert(ts, k, [start] * 2), np.insert(values, k, values[k - 1 : k + 1])
    return ts, values
