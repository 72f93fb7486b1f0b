"""Free runs of a fitted system on any data, and their errors beside a naive forecast's."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ude.core.errors import InputError
from ude.core.solution import Status
from ude.data.dataset import Dataset
from ude.fitting.devices import stoppable, working_on
from ude.fitting.distributions import censored
from ude.fitting.likelihoods import check_domain, likelihood_of
from ude.fitting.options import Options
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.planning import trajectory_args
from ude.fitting.problem.programs import Run
from ude.fitting.problem.regularisation import first_setting
from ude.fitting.problem.transitions import forecast_rows, last_complete
from ude.fitting.results.bands import Bands
from ude.fitting.results.bands import bands as find_bands
from ude.fitting.results.record import Fit, Score
from ude.optim.monitor import Monitor, finite


class Prediction(NamedTuple):
    """One array for each trajectory, with a row for each of its times. NaN after a failure."""

    columns: list[np.ndarray]
    states: list[np.ndarray]
    status: np.ndarray
    bands: Bands | None = None
    noise: list[np.ndarray] | None = None
    """As `System.noise`."""


def aligned(data: Dataset, columns: tuple[str, ...]) -> Dataset:
    """With exactly these columns, matched by name. Those that it lacks are empty."""
    unnamed = data.columns == tuple(f"y{c}" for c in range(len(columns)))
    if data.columns and not unnamed and not set(data.columns) & set(columns):
        raise InputError(
            f"The data's columns ({', '.join(data.columns)}) are not those that were fitted "
            f"({', '.join(columns)})."
        )
    new = copy.copy(data)
    new.columns = columns
    if data.columns != columns and not unnamed:
        index = [data.columns.index(name) if name in data.columns else -1 for name in columns]
        new.first, *ys = (
            np.pad(y, ((0, 0), (0, 1)), constant_values=np.nan)[:, index]
            for y in (data.first, *data.ys)
        )
        new.ys = tuple(ys)
        padded = (np.pad(codes, ((0, 0), (0, 1)))[:, index] for codes in data.censored or ())
        new.censored = tuple(padded) or None
    return new


def place(
    fit: Fit, data: Dataset, args: PyTree, monitor: Monitor | None = None
) -> tuple[Problem, np.ndarray, np.ndarray]:
    """The fit beside other data: its coordinates, and each trajectory's training row or -1."""
    layout, data = fit.task.layout, aligned(data, fit.columns)
    if set(data.inputs) != set(fit.inputs):
        raise InputError(
            f"The model was fitted with the inputs {list(fit.inputs)}, but this data has "
            f"{list(data.inputs)}."
        )
    empty = tuple(np.full(len(t), np.nan) for t in data.ts)
    data.regressors = {name: empty for name, _ in layout.system.plan.regressors} | data.regressors
    known = {name: row for row, name in enumerate(fit.ids)}
    rows = np.array([known.get(name, -1) for name in data.ids])
    reuse = args is None and fit.args is not None
    if reuse and isinstance(fit.args, str):
        raise InputError("This fit's args could not be stored with it. Give args= again.")
    if (rows < 0).any() and (reuse or layout.system.plan.listed):
        fix = "Give args for it (test_args in fit)" if reuse else 'Fit with y0="data" instead'
        raise InputError(
            f'Trajectory "{data.ids[rows.argmin()]}" was not in the training data, so its '
            f"{'args are' if reuse else 'y0 is'} not known. {fix}."
        )
    args = jax.tree.map(lambda a: a[rows], fit.args) if reuse else trajectory_args(args, data)
    task = fit.task.but(layout=layout.listing(rows))
    problem = Problem.of(task, data, args, Options(), monitor or Monitor()).on(data, args)
    return problem, fit.beside(rows), rows


def predict(
    fit: Fit,
    data: Dataset,
    *,
    args: PyTree = None,
    warmup: int = 0,
    bands: bool | str = False,
    monitor: Monitor | None = None,
    scored: bool = False,
) -> Prediction:
    """Trajectories that were fitted keep their own values, and others take the typical ones.

    Args:
        warmup: How many first rows set each trajectory's estimated initial and own values anew.
        bands: True for those of the curves, or "observations".
        scored: Gives what the loss compares with the data: under "transitions", no free run.
    """
    with stoppable(), working_on("auto" if fit.device == "gpu" else "cpu", len(data)):
        problem, z, rows = place(fit, data, args, monitor)
        z = _warmed_up(fit, problem, z, warmup) if warmup else z
        stepwise = scored and fit.task.loss.likelihood.stepwise
        run = Problem.run if stepwise else functools.partial(Problem.trace, derived=bool(bands))
        runs = run(problem, z)
        if (roomy := with_room(problem, runs, *fit.chosen_solver)) is not None:
            problem = roomy
            runs = run(problem, z)

        def own(each: list[np.ndarray]) -> list[np.ndarray]:
            """Without a row that was added for a running total."""
            return [np.asarray(x[-len(t) :], float) for x, t in zip(each, data.ts, strict=True)]

        columns = problem.unpad([run.columns for run in runs])
        found = Prediction(
            own(beyond_limits(problem, columns) if scored else columns),
            own(problem.unpad([run.solution.ys for run in runs])),
            np.array(problem.unpad([run.solution.status for run in runs])),
            noise=own(problem.unpad([run.noise for run in runs])) if fit.task.loss.noise else None,
        )
        if not bands or fit.posterior is None:
            return found
        names, *parts = find_bands(fit, problem, z, rows, bands == "observations")
        return found._replace(bands=Bands(names, *map(own, parts)))


def beyond_limits(problem: Problem, columns: list[np.ndarray]) -> list[np.ndarray]:
    """A prediction on the right side of a censored cell's limit has no error."""
    data, noise, found = problem.data, problem.task.loss.noise, []
    for i, predicted in enumerate(columns if noise or data.censored else ()):
        limits, sides = censored(noise, data.ys[i], data.censored and data.censored[i])
        found.append(np.where(sides * (predicted - limits) > 0, data.ys[i], predicted))
    return found or columns


def with_room(problem: Problem, runs: list[Run], method: Any, limit: int | None) -> Problem | None:
    """With the solver that the user asked for, if the search's own has cut one of `runs` short."""
    if not any(np.any(run.solution.status == Status.STEP_LIMIT.value) for run in runs):
        return None
    solver = dataclasses.replace(problem.task.solver, method=method, max_steps=limit)
    return problem.with_task(solver=solver)


def _warmed_up(fit: Fit, problem: Problem, z: np.ndarray, rows: int) -> np.ndarray:
    problem = problem.exact() if problem.task.loss.noise else problem
    task, layout = problem.task, problem.task.layout
    check_domain(task.loss.kind, problem.data)
    early = [b.showing(b.seen & (np.arange(b.ts.shape[1]) < rows)[:, None]) for b in task.batches]
    objective = Objective(
        task.but(batches=tuple(early)), problem.monitor, weights=False, nodes=True
    )
    states, starts = (
        layout.initial_states(),
        problem.unpad([r.start[:, None] for r in problem.trace(z)]),
    )
    # A shared initial value becomes each trajectory's own, as a change to its start.
    moved = np.flatnonzero(states[: layout.shared] >= 0)
    nodes = task.size + np.add.outer(np.arange(task.count) * len(task.spread), states[moved])
    objective.free[: layout.head] = objective.free[task.size :] = False
    objective.free[nodes] = True
    for side, bound in enumerate((objective.lower, objective.upper)):
        limit = layout.each(lambda slot, side=side: slot.bounds[side])[moved]
        bound[nodes] = (limit - np.concatenate(starts)[:, states[moved]]) / task.spread[
            states[moved]
        ]
    setting = first_setting(task)._replace(weight=fit.weight, pool=fit.pool)
    return minimise(objective, np.r_[z, np.zeros(objective.size - task.size)], setting).point.z


def score(columns: Sequence[np.ndarray], data: Dataset, loss: str, warmup: int = 0) -> Score:
    """A trajectory has failed if it lacks a usable prediction for any of its observations."""
    check_domain(loss, data)
    likelihood = likelihood_of(loss)
    data = forecast_rows(data) if likelihood.stepwise else data
    predicted = np.concatenate([part[warmup:] for part in columns])
    observed = np.concatenate([y[warmup:] for y in data.ys])
    owner = np.repeat(np.arange(len(data)), [len(y[warmup:]) for y in data.ys])
    seen = np.isfinite(observed)
    with np.errstate(all="ignore"):
        errors = np.log(predicted / observed) if likelihood.log else predicted - observed
        failed = np.unique(owner[(seen & ~np.isfinite(errors)).any(axis=1)])
        counted = seen & ~np.isin(owner, failed)[:, None]
        each = np.sqrt((np.where(counted, errors, 0) ** 2).sum(axis=0) / counted.sum(axis=0))
        errors = errors[counted]
        if not errors.size:
            return Score(None, 0, len(failed))
        sse = float(errors @ errors)
    by_column = None if len(failed) else dict(zip(data.columns, map(finite, each), strict=True))
    return Score(finite(sse), errors.size, len(failed), by_column)


def naive(train: Dataset, test: Dataset, loss: str, warmup: int = 0) -> Score:
    """The better of the training mean and each trajectory's last known value."""
    if (likelihood := likelihood_of(loss)).stepwise:
        return score([last_complete(y) for y in test.ys], test, loss)
    values = np.concatenate(train.ys)
    values = np.log(values) if likelihood.log else values
    mean = np.nansum(values, axis=0) / np.maximum(np.isfinite(values).sum(axis=0), 1)
    mean = np.exp(mean) if likelihood.log else mean
    earlier = dict(zip(train.ids, zip(train.ts, train.ys, strict=True), strict=True))
    means, lasts = [], []
    for name, t, y, first in zip(test.ids, test.ts, test.ys, test.first, strict=True):
        past = [mean[None], first[None], y[:warmup]]
        if name in earlier and earlier[name][0][-1] <= t[0]:
            past.insert(2, earlier[name][1])
        known = np.concatenate(past)[::-1]
        last = known[np.isfinite(known).argmax(axis=0), np.arange(len(mean))]
        means.append(np.broadcast_to(mean, y.shape))
        lasts.append(np.broadcast_to(last, y.shape))
    return min((score(c, test, loss, warmup) for c in (means, lasts)), key=lambda s: s.rank)
