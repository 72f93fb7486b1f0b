"""Noisy paths of an SDE, in which each row is forecast from the last complete row before it."""

import dataclasses

import numpy as np

from ude.core.errors import InputError
from ude.core.forcing import Input
from ude.data.dataset import Dataset
from ude.fitting.problem.batches import Batch, Transitions
from ude.fitting.problem.parameter_layout import Layout
from ude.fitting.problem.system import StatePlan

_LOSS = 'The loss "transitions" starts anew from the observed state at every row'


def check_paths(layout: Layout, data: Dataset) -> None:
    plan = layout.system.plan
    if hidden := [name for i, name in enumerate(plan.states) if i not in plan.direct]:
        raise InputError(f'{_LOSS}, but no column observes "{hidden[0]}". Use another loss.')
    if plan.has_memory:
        raise InputError(f"{_LOSS}, so it takes no delay or integral. Use another loss.")
    if data.doses or data.resets or any(slot.role == "initial" for slot in layout.slots):
        dosed = data.doses or data.resets
        what = "doses or resets" if dosed else 'estimated initial values: start from "data"'
        raise InputError(f"{_LOSS}, so it takes no {what}.")
    if not forecast_rows(data).points:
        raise InputError(f"{_LOSS}, but no observation follows a row with every column filled.")


def _origins(complete: np.ndarray) -> np.ndarray:
    """For each row, the last complete one before it, or -1. Rows are the last axis."""
    own = np.where(complete, np.arange(complete.shape[-1]), -1)
    return np.maximum.accumulate(np.insert(own, 0, -1, axis=-1), axis=-1)[..., :-1]


def last_complete(ys: np.ndarray) -> np.ndarray:
    return ys[_origins(np.isfinite(ys).all(axis=1))]  # pyright: ignore[reportArgumentType]


def forecast_rows(data: Dataset) -> Dataset:
    """Without the observations that no earlier row leads to."""
    origins = [_origins(np.isfinite(y).all(axis=1)) for y in data.ys]  # pyright: ignore[reportArgumentType]
    return data.hiding([(o < 0) | (t[o] == t) for o, t in zip(origins, data.ts, strict=True)])


def row_by_row(batch: Batch, plan: StatePlan) -> Batch:
    ts, seen = np.asarray(batch.ts), np.asarray(batch.seen)
    origins = _origins(seen.all(axis=-1))  # pyright: ignore[reportArgumentType]
    t0 = np.where(origins < 0, ts, np.take_along_axis(ts, origins, axis=1))
    columns = [plan.direct.index(state) for state in range(len(plan.states))]
    y0 = np.take_along_axis(np.asarray(batch.ys), origins[..., None], axis=1)[..., columns]
    seen = seen & (ts > t0)[..., None]
    ends = np.where(seen.any(axis=-1), ts, t0)
    inputs = {name: _stretches(signal, t0, ends) for name, signal in batch.inputs.items()}
    return dataclasses.replace(batch, seen=seen, transitions=Transitions(t0, y0, inputs))  # pyright: ignore[reportArgumentType]


def _stretches(signal: Input, starts: np.ndarray, ends: np.ndarray) -> Input:
    knots, values = np.asarray(signal.ts), np.asarray(signal.values)
    first = np.array([k.searchsorted(t, "right") - 1 for k, t in zip(knots, starts, strict=True)])
    last = np.array([k.searchsorted(t) for k, t in zip(knots, ends, strict=True)])
    index = first[..., None] + np.arange(max((last - first).max(), 0) + 1)
    index = np.arange(len(knots))[:, None, None], index.clip(0, knots.shape[1] - 1)
    return Input(knots[index], values[index], signal.kind)
