"""From a Table to a Dataset."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np

from ude.core.errors import InputError, UdeWarning
from ude.core.forcing import InputKind
from ude.data import reshape
from ude.data.clock import TimeUnit, read_times
from ude.data.dataset import Dataset
from ude.data.dosing import DoseKeys, DoseRecords, Timing, by_column
from ude.data.records import Records, check_restarts, clock_shifts, find_items, read_resets
from ude.data.rows import Rows, group
from ude.data.series import check_one_series, check_one_subject
from ude.data.table import Table


class Tabulated(NamedTuple):
    data: Dataset
    read: list[str]
    """The columns that it depends on, with that of the times first."""


def tabulate(
    table: Table,
    *,
    time: str,
    id: str | None,
    columns: Sequence[str],
    start: float | str | None,
    inputs: Mapping[str, InputKind],
    doses: Mapping[str, DoseKeys],
    rates: Timing,
    durations: Timing,
    covariates: Sequence[str],
    time_unit: TimeUnit | None,
    time_format: str | None,
    regressors: Sequence[str] = (),
    limits: Mapping[str, float] | None = None,
    optional: bool = False,
    chosen: bool = True,
) -> Tabulated:
    """The Dataset of a table.

    Args:
        limits: The columns' limits of detection, for cells that only say that they lie below.
        optional: Whether observed columns that it lacks count as empty.
        chosen: Whether the user named `columns`. If not, they are all that had no other role.
    """
    _check_keys(table, columns, inputs, doses, rates, durations)
    for name in () if optional else columns:
        table.index(name)
    regressors = [name for name in regressors if not optional or table.find(name) is not None]
    timing = [v for v in (*rates.values(), *durations.values()) if isinstance(v, str)]
    roles = [time, *filter(None, [id]), *inputs, *doses, *timing, *covariates, *regressors]
    records = Records(table, find_items(table, [*roles, *columns], bool(doses)), list(doses))
    dosing = DoseRecords(records, rates, durations)
    roles += filter(None, map(by_column, doses.values()))

    ids, groups = group(table, id)
    clock = read_times(table, time, groups, records.resets, start, time_unit, time_format)
    shifts = clock_shifts(records, time, groups, clock.times)
    times, resets = clock.times + shifts, records.resets | dosing.steady
    rows = Rows.sort(table, ids, groups, times, clock.start, resets, shifts)
    records.check_unused_amounts(times > rows.t0[groups])

    ys, codes, zeros = (each[rows.order] for each in records.observations(columns, limits or {}))
    if table.long and not chosen:  # a name may be that of doses alone
        filled = ~np.isnan(ys).all(axis=0) | np.isnan(ys).all()
        columns = np.array(columns)[filled].tolist()
        ys, codes, zeros = ys[:, filled], codes[:, filled], zeros[:, filled]
    for name in () if optional else np.array(columns)[np.isnan(ys).all(axis=0)]:
        warnings.warn(f"{table.file}: the column {name} is empty.", UdeWarning, stacklevel=3)
    acted = dosing.dosed[rows.order] | rows.resets
    moments = rows.moments(acted)
    unlabelled = [*roles, *records.items.values(), *(columns if chosen or len(columns) < 2 else ())]
    check_one_series(rows, ys, moments, time, id, _sources(table, unlabelled))
    check_one_subject(table, groups, dosing.dosed & bool(doses), id)
    check_restarts(records, time, groups, times)

    signals = {name: rows.numbers(name) for name in inputs}
    samples = _samples(rows, ys, acted, list(signals.values()), time)
    if table.long and not regressors:  # which belong to the row that they stand in
        codes = np.nan_to_num(reshape.gathered(codes + 0 * ys, samples, moments)[0])
        ys, samples = reshape.gathered(ys, samples, moments)
    forcing = {name: rows.signal(name, signals[name], kind) for name, kind in inputs.items()}
    courses, infusions = dosing.read(rows, doses, samples)
    data = Dataset(
        rows.each(rows.times, samples),
        rows.each(ys, samples),
        columns=columns,
        ids=ids,
        t0=rows.t0,
        inputs=forcing | infusions,
        doses=courses,
        covariates={name: rows.covariate(name) for name in covariates},
        censored=rows.each(codes, samples) if codes.any() else None,
        regressors={name: rows.each(rows.numbers(name), samples) for name in regressors},
    )
    data.single, data.start_given, data.epochs = ids is None, start is not None, clock.epochs
    data.calendar = clock.calendar
    if rows.resets.any():
        given = dosing.dosed[rows.order], dosing.periods(rows), samples
        data.resets = tuple(read_resets(rows, time, *given))
    _start_at_zeros(data, rows, ys, zeros)
    return Tabulated(data, [*roles, *columns, *records.read])


def _check_keys(
    table: Table,
    columns: Sequence[str],
    inputs: Mapping[str, str],
    doses: Mapping[str, DoseKeys],
    rates: Timing,
    durations: Timing,
) -> None:
    if not columns:
        raise InputError(f"{table.file}: no column of observations is left.\n{table.hint('')}")
    if bad := [name for name, kind in inputs.items() if kind not in get_args(InputKind)]:
        raise InputError(
            f'The input {bad[0]} is "hold", "linear" or "cubic", not {inputs[bad[0]]!r}.'
        )
    if bad := [
        n for n in (*rates, *durations) if n not in doses or (n in rates and n in durations)
    ]:
        raise InputError(f'"{bad[0]}" must be under `doses`, with a rate or a duration, not both.')
    if table.wide and (bad := [name for name in doses if not table.is_spread(name)]):
        raise InputError(
            f"{table.file}: a wide table gives no time for the doses in {bad[0]}.\nFor a dose at "
            f"the start, make it an initial value, as in `states: {{A: {bad[0]}}}`."
        )


def _sources(table: Table, names: Sequence[str]) -> set[int]:
    """These columns, and those that they were made of."""
    found = {index for name in names if (index := table.find(name)) is not None}
    found |= set(table.long[:2]) if table.long else set()
    origins = {origin for index in found for origin in table.origins[index]}
    return found | {i for i, own in enumerate(table.origins) if origins >= set(own)}


def _samples(
    rows: Rows, ys: np.ndarray, acted: np.ndarray, signals: list[np.ndarray], time: str
) -> np.ndarray:
    """The rows that a Dataset keeps: all but those that only give a dose or an input."""
    observed, driven = ~np.isnan(ys).all(axis=1), np.zeros(len(ys), bool)
    for values in signals:
        driven |= ~np.isnan(values)
    early = rows.times < rows.t0[rows.groups]
    unobserved = (np.bincount(rows.groups, observed) == 0)[rows.groups]
    samples = (observed | ~(acted | driven) | unobserved) & ~early
    none = (np.bincount(rows.groups, samples) == 0)[rows.groups]
    problem, fix = f"is before the start, {rows.t0[0]}", "Start earlier, or leave this row out."
    rows.refuse(early & (observed | acted | none), time, problem, fix)
    return samples


def _start_at_zeros(data: Dataset, rows: Rows, ys: np.ndarray, zeros: np.ndarray) -> None:
    """A zero beside the opening dose is not fitted, but a state may still start from it."""
    opening = rows.times == rows.t0[rows.groups]
    for c in np.flatnonzero(zeros.any(axis=0)):
        measured = rows.groups[opening & ~np.isnan(ys[:, c])]
        data.first[np.setdiff1d(rows.groups[opening & zeros[:, c]], measured), c] = 0.0
