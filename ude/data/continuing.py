"""Joins a further record to the fitted one that it continues."""

import copy
from collections.abc import Sequence

import numpy as np

from ude.core.errors import InputError
from ude.core.forcing import Input
from ude.data.dataset import Dataset
from ude.data.regimen import NO_RESETS, Dosing, Resets, as_dosing, chained, route_of


def continued(fitted: Dataset, new: Dataset, from_data: Sequence[bool]) -> Dataset:
    """`new`, in which each trajectory that goes on from a fitted one has that one's past.

    The past is its start, its doses and its inputs. `from_data` says of each state whether it
    starts at its first observation. A model in which all do needs no past.
    """
    known = {id: row for row, id in enumerate(fitted.ids)}
    pairs = [(known[id], i) for i, id in enumerate(new.ids) if id in known]
    pairs = [(row, i) for row, i in pairs if _goes_on(fitted, row, new, i, from_data)]
    if not pairs:
        return new
    joined = copy.copy(new)
    joined.t0, joined.first, joined.start_given = new.t0.copy(), new.first.copy(), True
    joined.since = new.since.copy()
    inputs = {name: list(each) for name, each in new.inputs.items()}
    doses, earlier = _dosings(new), _dosings(fitted)
    for route, each in earlier.items():
        doses.setdefault(route, [each[0].take(slice(0))] * len(new))
    resets = list(new.resets or [NO_RESETS] * len(new))
    for row, i in pairs:
        joined.t0[i] = fitted.t0[row]
        joined.since[i] = fitted.ts[row][fitted.ts[row] < new.ts[i][0]].max(initial=new.since[i])
        for c, name in enumerate(new.columns):
            if name in fitted.columns:
                joined.first[i, c] = fitted.first[row, fitted.columns.index(name)]
        for name in inputs.keys() & fitted.inputs.keys():
            inputs[name][i] = _after(fitted.inputs[name][row], inputs[name][i])
        cut = _first_dose(new, i)
        past = fitted.resets[row] if fitted.resets else NO_RESETS
        past = Resets(*(field[past.ts < cut] for field in past))
        past = past._replace(seen_from=np.searchsorted(new.ts[i], past.ts))
        resets[i] = Resets(*map(np.append, past, resets[i]))
        for route, each in doses.items():
            each[i] = each[i]._replace(occasions=each[i].occasions + len(past.ts))
            if route in earlier:
                old = earlier[route][row].take(earlier[route][row].ts < cut)
                seen_from = np.searchsorted(new.ts[i], old.ts, "right")
                each[i] = chained(old._replace(seen_from=seen_from), each[i])
    joined.inputs = {name: tuple(each) for name, each in inputs.items()}
    if fitted.doses or fitted.resets:
        joined.doses = {route: tuple(each) for route, each in doses.items()}
        joined.resets = tuple(resets) if fitted.resets or new.resets else None
    return joined


def _goes_on(fitted: Dataset, row: int, new: Dataset, i: int, from_data: Sequence[bool]) -> bool:
    start, end, dosed = fitted.t0[row], fitted.ts[row][-1], _first_dose(new, i)
    knots = [np.min(each[i].ts) for each in new.inputs.values()]
    begins = min([new.ts[i][0], dosed, *knots])
    if new.start_given:
        goes_on = new.t0[i] == start and begins >= end > start and _lacks_past(fitted, row, new, i)
    elif all(from_data):
        return False
    elif fitted.epochs is not None and new.epochs is not None:
        # Each table's dates count from its own first row, which hides that one follows the other.
        gap = new.epochs[i] - fitted.epochs[row] - end
        if 0 <= gap <= 2 * np.diff(fitted.ts[row], prepend=start).max():
            raise InputError(
                f"The new dates{_whose(new, i)} go on from the fitted ones, but would count from "
                "their own first row.\nTo continue the record, set `start` to the date of its "
                "initial values. For a separate experiment, give it another id, or a warmup."
            )
        return False
    else:
        # Rows among the fitted times may be another experiment's, if they bring their own start.
        goes_on = new.t0[i] > start and (begins >= end or not (any(from_data) or dosed < np.inf))
    if new.resets and begins in new.resets[i].ts:
        return False
    if goes_on and fitted.resets and fitted.resets[row].restarts.any():
        raise InputError(
            f"The new rows{_whose(new, i)} start after the fitted ones, whose clock restarts, so "
            "their occasion is not known.\nGive them with that occasion's doses, from its start."
        )
    return bool(goes_on)


def _lacks_past(fitted: Dataset, row: int, new: Dataset, i: int) -> bool:
    """Whether the fitted record has anything to add. One that was split from it lacks nothing."""
    same = np.array_equal(fitted.first[row], new.first[i], equal_nan=True)
    return not same or bool(fitted.inputs) or _first_dose(fitted, row) < _first_dose(new, i)


def _whose(data: Dataset, i: int) -> str:
    return "" if data.single else f' of "{data.ids[i]}"'


def _first_dose(data: Dataset, i: int) -> float:
    """The time of a trajectory's first dose or reset, or infinity."""
    courses = [*data.doses.values(), *filter(None, [data.resets])]
    return min((np.min(each[i].ts, initial=np.inf) for each in courses), default=np.inf)


def _dosings(data: Dataset) -> dict[object, list[Dosing]]:
    return {route_of(key): list(map(as_dosing, each, data.ts)) for key, each in data.doses.items()}


def _after(earlier: Input, later: Input) -> Input:
    kept = np.asarray(earlier.ts) < np.min(later.ts)
    ts = np.append(np.asarray(earlier.ts)[kept], later.ts)
    return Input(ts, np.append(np.asarray(earlier.values)[kept], later.values), later.kind)
