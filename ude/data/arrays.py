"""Checks that turn the arrays given to a Dataset into one record for each trajectory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ude.core.errors import InputError
from ude.core.forcing import Doses, Input
from ude.data.regimen import Route

Floats = NDArray[np.float64]


def _floats(value: Any, what: str) -> Floats:
    try:
        if np.ma.isMaskedArray(value):
            return np.ma.filled(value.astype(np.float64), np.nan)
        kind = getattr(getattr(value, "dtype", None), "kind", None) or np.asarray(value).dtype.kind
        if kind not in "mMc":
            return np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be an array of numbers: {error}") from None
    if kind == "c":
        raise InputError(f"{what} holds complex numbers. Give each part a column of its own.")
    raise InputError(
        f"{what} holds dates or durations, which have no unit. Count them from a start, as in "
        '(ts - ts[0]) / np.timedelta64(1, "h"), or use ude.read_data with time_unit=.'
    )


def column_names(ys: Any) -> tuple[str, ...] | None:
    """Those of a DataFrame, or of a list of them, which must then agree."""
    parts = ys if isinstance(ys, list | tuple) else [ys]
    found: set[tuple[Any, ...]] = {tuple(getattr(part, "columns", ())) for part in parts}
    if len(found) > 1 and () not in found:
        raise InputError("The DataFrames in ys need the same columns, in the same order.")
    names = found.pop() if len(found) == 1 else ()
    return names if names and all(isinstance(name, str) for name in names) else None


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and np.ndim(value[0]) > 0


def trajectories(
    ts: Any, ys: Any, ids: Sequence[str] | None, width: int
) -> tuple[tuple[Floats, ...], tuple[Floats, ...], bool]:
    """Sorted times `(T,)` and values `(T, C)` for each, and whether they came as just one."""
    single = False
    if _is_nested(ts):
        times = [_floats(t, "ts") for t in ts]
    elif (block := _floats(ts, "ts")).ndim == 2:
        times = list(block)
    else:
        single = ys is None or _floats(ys, "ys").ndim < 3
        times = [block] * (1 if single else len(_floats(ys, "ys")))
        ys = [ys] if single and ys is not None else ys
    if ys is None:
        values = [np.full((t.size, width), np.nan) for t in times]
    else:
        values = [_floats(y, "ys") for y in (ys if _is_nested(ys) else _floats(ys, "ys"))]
    if len(values) != len(times) or not times:
        raise InputError(f"ts holds {len(times)} trajectories and ys holds {len(values)}.")
    for i, (t, y) in enumerate(zip(times, values, strict=True)):
        who = "The data" if single else f'Trajectory "{ids[i] if ids and i < len(ids) else i}"'
        y = y[:, None] if y.ndim == 1 else y.reshape(len(y), -1) if y.ndim > 2 else y
        if t.ndim != 1 or y.ndim != 2 or len(y) != len(t) or not len(t):
            raise InputError(
                f"{who} has times of shape {t.shape} and values of shape {y.shape}. Give T times "
                "and T rows: ys is (T, C) for one trajectory and (N, T, C) for many."
            )
        if i and y.shape[1] != values[0].shape[1]:
            raise InputError(f"{who} has {y.shape[1]} columns, not {values[0].shape[1]}.")
        if not np.isfinite(t).all():
            raise InputError(f"{who} has a missing or infinite time. Leave that row out.")
        if np.isinf(y).any():
            raise InputError(f"{who} has an infinite value. Write NaN for a missing one.")
        if (t[1:] < t[:-1]).any():
            order = np.argsort(t, kind="stable")
            t, y = t[order], y[order]
        times[i], values[i] = t, y
    return tuple(times), tuple(values), single


def one_each(value: Any, n: int, what: str) -> Floats:
    array = _floats(value, what)
    if array.shape not in ((), (n,)) or not np.isfinite(array).all():
        raise InputError(f"{what} needs one finite number, or one for each of {n} trajectories.")
    return np.broadcast_to(array, (n,)).copy()


def _rows(given: Any, kind: type, fields: Sequence[str], n: int, what: str) -> list[list[Any]]:
    """The fields of one record for each trajectory, from a shared, stacked or listed record."""
    records = [given] if isinstance(given, kind) else given
    if not isinstance(records, Sequence) or not all(isinstance(r, kind) for r in records):
        raise InputError(f"{what} must be a ude.{kind.__name__}, or a list of them.")
    rows = [[getattr(record, field) for field in fields] for record in records]
    if isinstance(given, kind):
        columns = [list(a) if a is not None and np.ndim(a) == 2 else [a] * n for a in rows[0]]
        rows = [list(row) for row in zip(*columns, strict=False)]
        rows = rows if all(len(column) == n for column in columns) else []
    if len(rows) != n:
        raise InputError(f"{what} must be shared, or given for each of {n} trajectories.")
    for row in rows:
        row[:2] = t, v = _floats(row[0], what), _floats(row[1], what)
        if t.ndim != 1 or t.shape != v.shape or not np.isfinite([t, v]).all():
            raise InputError(f"{what} needs finite times and as many finite values.")
    return rows


def each_input(given: Input | Sequence[Input], n: int, name: str) -> tuple[Input, ...]:
    what = f'The input "{name}"'
    rows = _rows(given, Input, ("ts", "values", "kind"), n, what)
    if len({kind for _, _, kind in rows}) > 1 or not all(len(t) for t, _, _ in rows):
        raise InputError(f"{what} needs the same kind, and a value, in every trajectory.")
    orders = [np.argsort(t, kind="stable") for t, _, _ in rows]
    return tuple(Input(t[o], v[o], kind) for (t, v, kind), o in zip(rows, orders, strict=True))


def each_doses(given: Any, t0: Floats, state: Any) -> tuple[Any, ...]:
    if isinstance(state, Route):  # from a table, whose reader has checked them
        return tuple(given)
    what = f'The doses of "{state}"'
    rows = _rows(given, Doses, ("ts", "amounts", "seen_from"), len(t0), what)
    for (t, amounts, _), start in zip(rows, t0, strict=True):
        if (early := (t < start) & (amounts != 0)).any():
            raise InputError(
                f"{what} include one at {t[early].min():g}, before the start at {start:g}. "
                "Start at the first dose (t0), or leave that dose out."
            )
    return tuple(Doses(t, a, None if s is None else np.asarray(s, int)) for t, a, s in rows)


def beside_rows(ts: Any, value: Any, data: Any, width: int, what: str) -> tuple[Floats, ...]:
    """`width` values for each row of the Dataset `data`, sorted as its rows were from `ts`."""
    whole = len(data.ts) == 1 and len(np.atleast_1d(value)) == len(data.ts[0])
    each = [_floats(part, what) for part in ([value] if whole else value)]
    if [part.size for part in each] != [len(t) * width for t in data.ts]:
        raise InputError(f"{what} needs {width} for each row of each trajectory, laid out as ys.")
    return trajectories(ts, [part.reshape(-1, width) for part in each], None, 0)[1]
