"""The data items of NONMEM's layout, which say what kind of record each row is."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from ude.core.errors import InputError, UdeWarning
from ude.data import cells
from ude.data.layout import fold
from ude.data.regimen import Resets
from ude.data.rows import Rows
from ude.data.table import Table

CENSORING = ("blq", "bql", "cens")
ANALYTES = ("dvid", "ytype", "cmt")
ROUTES = ("cmt", "adm")
DURATIONS = ("dur", "tinf")
ROW_ITEMS = ("evid", "mdv", *CENSORING, *ANALYTES)
DOSE_ITEMS = ("addl", "ii", "ss", "rate", *DURATIONS, *ROUTES)
_FALSE = ("0", "n", "no", "false")
_OLD_BOLUS = 101  # nlmixr's own EVID for a dose into the first compartment


def find_items(table: Table, claimed: Iterable[str | None], dosing: bool) -> dict[str, str]:
    """By item, its column. One that has another role, or is ignored, is no item."""
    taken = {table.find(name) for name in (*claimed, *table.ignored) if name}
    free = {fold(name): name for i, name in enumerate(table.recorded) if i not in taken}
    wanted = [*ROW_ITEMS, *DOSE_ITEMS * dosing]
    wanted += ["amt"] * any(name in map(fold, table.names) for name in ("evid", "mdv", "dv"))
    return {item: free[item] for item in wanted if item in free}


def without_commented_rows(table: Table) -> Table:
    """NONMEM leaves out a row that has a C in a first column of that name."""
    names = list(map(fold, table.names))
    if names[0] != "c" or not {"dv", "evid", "mdv"} & set(names):
        return table
    marks = table.codes(table.names[0])
    if not {"C"} <= set(marks.tolist()) <= {"C", "", "0"}:
        return table
    return dataclasses.replace(table.take(marks != "C"), names=["", *table.names[1:]])


class Records:
    """A table's rows as doses, observations and resets. Arrays are in the table's order."""

    def __init__(self, table: Table, items: dict[str, str], amounts: Sequence[str]) -> None:
        self.table, self.items = table, items
        self.read: list[str] = []
        """The items' columns that have a part in the Dataset."""
        self.amounts = {name: np.nan_to_num(table.numbers(name)) for name in amounts}
        given = np.zeros(len(table), bool)
        for values in self.amounts.values():
            given |= values != 0
        evid = self.numbers("evid", np.nan)
        self.evid = np.where(np.isnan(evid), given, np.where(evid == _OLD_BOLUS, 1, evid))
        fix = "Write 0 for a sample, 1 for a dose, 2 for neither, 3 for a reset or 4 for both."
        self.refuse(~np.isin(self.evid, range(5)), "evid", "is not a kind of event", fix)
        self.dosed = np.isin(self.evid, (1, 4))
        fix = "Write 1 or 4 for a dose, or leave the amount empty."
        self.refuse(given & ~self.dosed, "evid", "marks no dose, but its row has an amount", fix)
        self.resets = self.evid >= 3

    def refuse(self, bad: np.ndarray, item: str, problem: str, fix: str) -> None:
        if bad.any():
            raise self.table.error(self.items[item], int(bad.argmax()), problem, fix)

    def if_unrelated(self, item: str) -> str:
        name = self.items[item]
        return f"If {name} does not mean what it does in a dosing record, set `ignore: [{name}]`."

    def numbers(self, item: str, absent: float = 0.0) -> np.ndarray:
        if item not in self.items:
            return np.full(len(self.table), absent)
        self.read.append(self.items[item])
        try:
            return np.nan_to_num(self.table.numbers(self.items[item]), nan=absent)
        except InputError as error:
            raise InputError(f"{error}\n{self.if_unrelated(item)}") from None

    def observations(
        self, columns: Sequence[str], limits: Mapping[str, float]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`(rows, columns)`: the values, their codes of censoring, and the zeros taken as empty.

        Those are the zeros on the rows of doses, in a table that has no item to say what they are.
        A column that the table lacks is empty. `limits` are those of detection, where known.
        """
        table, mdv = self.table, self.numbers("mdv", np.nan)
        flagged = "evid" in self.items or "mdv" in self.items
        events = (self.evid != 0) & ("evid" in self.items)
        skipped = events | (np.nan_to_num(mdv) != 0)
        marks = self._marks()
        self._check_named(~skipped & ~self.dosed & (marks == 0))
        found = {c: name for c, name in enumerate(columns) if table.find(name) is not None}
        # The items describe DV. In a table with none, they describe every observed column.
        own = [c for c, name in found.items() if fold(name) == "dv" or table.is_spread(name)]
        ys = np.full((len(table), len(columns)), np.nan)
        codes = np.zeros(ys.shape, np.int8)
        for c, name in found.items():
            if own and c not in own:
                ys[:, c], codes[:, c] = table.measurements(name, None, limits.get(name))
                continue
            read = table.measurements(name, skipped | (abs(marks) == 2), limits.get(name))
            ys[:, c], codes[:, c] = read[0], np.where(abs(marks) == 1, marks, read[1])
            mine = table.long.labels == name if table.long and table.is_spread(name) else True
            if (unknown := (marks == -2) & mine & ~events).any():
                ys[unknown, c], codes[unknown, c] = self._limit(name, limits, unknown), -1
        doubtful = ((self.evid != 0) & (events | (mdv != 0)))[:, None]
        fillers = doubtful & (ys == 0) & ~(doubtful & (np.abs(ys) > 0)).any(axis=0)
        fillers[:, own] = (doubtful & (ys == 0))[:, own]
        ys[fillers] = np.nan
        for c, name in found.items():
            fix = "For a column of each, set `long: {names: ITEM, values: DV}`."
            fix = fix.replace("DV", "..." if table.is_spread(name) else name)
            self.check_uniform(ANALYTES, ~np.isnan(ys[:, c]), f"observations of {name}", fix)
        return ys, codes * ~np.isnan(ys), fillers & (not flagged)

    def _marks(self) -> np.ndarray:
        """-1 and 1 where a value is the limit that it lies below or above; -2 if it is no limit."""
        marks = np.zeros(len(self.table), np.int8)
        for item in (item for item in CENSORING if item in self.items):
            self.read.append(name := self.items[item])
            codes = np.strings.lower(self.table.codes(name))
            own = ~np.isin(codes, cells.as_text(["", *_FALSE]))
            # Monolix and nlmixr write 1 for a value below its limit, and the limit in its place.
            marks[own] = np.where(codes[own] == "-1", 1, -1) if item == "cens" else -2
        return marks

    def _limit(self, name: str, limits: Mapping[str, float], rows: np.ndarray) -> float:
        if name not in limits:
            item = next(self.items[item] for item in CENSORING if item in self.items)
            message = (
                f"{self.table.place(int(rows.argmax()))}: {item} marks {rows.sum():,} rows as "
                "beyond a limit of detection that is not given, so they are left out. To treat "
                f"them as censored, give {name} a `lower_limit`, or write them as in <0.1. To fit "
                f"their values, set `ignore: [{item}]`."
            )
            warnings.warn(message, UdeWarning, stacklevel=5)
        return limits.get(name, np.nan)

    def _check_named(self, measured: np.ndarray) -> None:
        table, long = self.table, self.table.long
        if long is not None:
            values = table.untyped(long.values, numbers=True)
            lost = measured & (long.labels == "") & ~cells.blank(values, table.missing)
            if lost.any():
                fix = "Say on every such row what was measured."
                name = table.names[long.names]
                raise table.error(name, int(lost.argmax()), "is empty beside a value", fix)

    def check_uniform(self, items: Sequence[str], rows: np.ndarray, what: str, fix: str) -> None:
        """Rows that an item tells apart must not be merged. In `fix`, ITEM stands for its name."""
        for item in (item for item in items if item in self.items):
            name = self.items[item]
            codes = self.table.codes(name)
            given = rows & (codes != "")
            first = codes[given.argmax()]
            advice = f"{fix.replace('ITEM', name)} If they are the same, set `ignore: [{name}]`."
            problem = f'differs from the "{first}" of earlier {what}'
            self.refuse(given & (codes != first), item, problem, advice)

    def check_unused_amounts(self, later: np.ndarray) -> None:
        """Without `doses`, one at the start may be an initial value. `later` marks other rows."""
        table, ignored = self.table, set(map(fold, self.table.ignored))
        names = {fold(name): name for name in table.recorded if fold(name) not in ignored}
        if self.amounts or "amt" not in names or not {"amt", "evid"} & self.items.keys():
            return

        def filled(item: str) -> np.ndarray:
            return ~np.isin(table.codes(names[item]), cells.as_text(["", "0"]))

        for item in (item for item in ("addl", "ss", "rate", *DURATIONS) if item in names):
            later = later | filled(item)
        if (lost := later & filled("amt") & (self.dosed | ("evid" not in self.items))).any():
            name = names["amt"]
            fix = f"Say which state gets it, with `doses: {{{name}: STATE}}`. If the model has it "
            fix += f"already, set `ignore: [{name}]`."
            raise table.error(name, int(lost.argmax()), "is a dose that goes nowhere", fix)


_ORDER = "Put each id's rows in the order in which they happened."


def clock_shifts(records: Records, name: str, groups: np.ndarray, times: np.ndarray) -> np.ndarray:
    """What to add to each row's time, so that a clock which restarts goes on instead."""
    shifts = np.zeros(len(times))
    if not records.resets.any():
        return shifts
    for rows in pd.Series(groups).groupby(groups).indices.values():
        near = 1e-12 * np.abs(times[rows]).max()
        first, *others = np.split(rows, np.flatnonzero(records.resets[rows[1:]]) + 1)
        # Shifts are round in binary, so that they leave most times exact.
        unit = 2.0 ** np.floor(np.log2(np.ptp(times[rows]) / 8 or 1))
        shift, end = 0.0, times[first].max()
        for part in others:
            if (early := times[part] < times[part[0]] - near).any():
                problem = "is earlier than the reset above it"
                raise records.table.error(name, int(part[early.argmax()]), problem, _ORDER)
            if times[part[0]] + shift < end - near:
                shift = unit * (np.floor((end - times[part[0]]) / unit) + 1)
            shifts[part], end = shift, times[part].max() + shift
        if shift and (back := np.diff(times[rows] + shifts[rows]) < -near).any():
            problem = "is earlier than the row before, and is no reset"
            raise records.table.error(name, int(rows[1:][back.argmax()]), problem, _ORDER)
    return shifts


def check_restarts(records: Records, name: str, groups: np.ndarray, times: np.ndarray) -> None:
    """A second occasion that nothing marks would put its doses on top of the first one's."""
    if not records.amounts or not records.dosed.any():
        return
    frame = pd.DataFrame({"t": times, "sampled": ~records.dosed})
    before = frame.groupby(groups).shift()
    back = records.dosed & (before["t"] > times).to_numpy() & before["sampled"].eq(True).to_numpy()
    kinds = [groups, times, *(values != 0 for values in records.amounts.values())]
    again = pd.DataFrame(dict(enumerate(kinds))).duplicated().to_numpy()
    if (bad := back & again).any():
        fix = (
            "If an occasion starts here, give this row EVID 4. If a trajectory does, name the "
            "column that says so, with `id`. If both doses were given at once, sort the rows."
        )
        problem = "goes back to the time of an earlier dose"
        raise records.table.error(name, int(bad.argmax()), problem, fix)


def read_resets(
    rows: Rows, name: str, dosed: np.ndarray, intervals: np.ndarray, samples: np.ndarray
) -> list[Resets]:
    """Each trajectory's. Arrays are in the order of `rows`, and `samples` marks those kept."""
    moment = rows.moments()
    earlier = np.cumsum(dosed) - dosed
    wiped = rows.resets & (earlier > earlier[np.searchsorted(moment, moment)])
    fix = f"{_ORDER} Of the doses at one time, only the first can have EVID 4 or SS 1."
    rows.refuse(wiped, name, "resets the record just after a dose, which would be lost", fix)
    fields = (rows.times, rows.count(samples) - samples, rows.shifts, intervals)
    found = list(map(Resets, *(rows.each(field, rows.resets) for field in fields)))
    for resets, t0 in zip(found, rows.t0, strict=True):
        # A steady state that opens a record held before its dose too: a sample there is a trough.
        opens = (resets.intervals > 0) & (np.diff(resets.ts, prepend=t0) == 0)
        resets.seen_from[opens] = np.append(0, resets.seen_from)[:-1][opens]
    return found
