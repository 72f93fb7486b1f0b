"""Solves a config's model at its written values and guesses, with no fitting."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ude.core.errors import InputError, UdeWarning
from ude.core.solution import Solution, Status, succeeded
from ude.data.dataset import Dataset
from ude.data.regimen import route_of
from ude.fitting.problem.batches import pack, whole
from ude.fitting.problem.regimen import solve_regimen
from ude.fitting.problem.system import StatePlan, ravel, with_regressors
from ude.fitting.problem.task import cast
from ude.models import faults
from ude.models.equations import Equations, InitialValue
from ude.models.observations import expected
from ude.models.parameters import unwrap
from ude.models.switches import Breaks, plan_breaks
from ude.runs import schema
from ude.runs.assemble import Assembled
from ude.solving.solve import solve_ensemble


@dataclass(frozen=True)
class Simulation:
    """`states` and `columns` hold one array a trajectory."""

    states: list[np.ndarray]
    columns: list[np.ndarray]
    status: np.ndarray
    steps: np.ndarray
    engine: str
    reason: str
    method: str
    device: str


@contextlib.contextmanager
def on_device(solver: schema.SolverKeys) -> Iterator[jax.Device]:  # pyright: ignore[reportInvalidTypeForm]
    try:
        device = jax.local_devices(backend=None if solver.device == "auto" else solver.device)[0]
    except RuntimeError:
        fix = "Install the extra cuda12 or cuda13 where there is one, or set solver.device=cpu."
        raise InputError(f"solver.device is gpu, but JAX finds no GPU.\n{fix}") from None
    with jax.default_device(device), jax.enable_x64():
        yield device


def breaks_for(
    parts: Assembled, *sets: Dataset | None, model: Any = None, args: dict | None = None
) -> Breaks | None:
    """The model's switches over the span of all these data.

    `model` is the fitted one, and `args` its values for each trajectory.
    """
    given = [data for data in sets if data is not None]
    if parts.is_python:
        return None
    names = given[0].covariates
    own = {name: np.concatenate([data.covariates[name] for data in given]) for name in names}
    start, end = min(d.t0.min() for d in given), max(t[-1] for d in given for t in d.ts)
    return plan_breaks(parts.equations if model is None else model, own | (args or {}), start, end)


def with_slack(parts: Assembled, data: Dataset, solver: schema.SolverKeys) -> Assembled:
    """Size each state from its initial values, observations and doses."""
    if not parts.states:
        return parts
    sizes = np.nan_to_num(np.abs(parts.initial(data.covariates, data.first)), posinf=0).max(axis=0)
    observed = np.nan_to_num(np.abs(np.concatenate(data.ys))).max(axis=0)
    for i, state in enumerate(parts.states):
        courses = [each for key, each in data.doses.items() if route_of(key).to == state]
        doses = [np.abs(d.amounts).max(initial=0) for each in courses for d in each]
        sizes[i] = max(
            sizes[i], observed[parts.sources[state]] if state in parts.sources else 0, *doses
        )
    return parts.with_slack(sizes, solver)


def columns_as_states(parts: Assembled, data: Dataset) -> Assembled:
    """A Python model with no `states` has the columns as its states, and starts from the data."""
    sources = {name: c for c, name in enumerate(data.columns)}
    return dataclasses.replace(
        parts, states=data.columns, y0=["data"] * len(sources), sources=sources
    )


def _batches(parts: Assembled, data: Dataset) -> tuple[Any, ...]:
    starts = zip(parts.states, parts.y0, strict=True)
    from_data = tuple(parts.sources[s] if isinstance(e, str) else None for s, e in starts)
    plan = StatePlan(parts.states, data.columns, ((),) * len(parts.states), True, (), from_data)
    return pack(data, data.covariates or None, plan, whole(data), False)


def simulate(
    parts: Assembled, data: Dataset, solver: schema.SolverKeys, seed: int = 0
) -> Simulation:
    """`seed` draws the noise of a stochastic model."""
    if data.resets and parts.equations.system.noise:
        raise InputError("A model with `noise` cannot follow a table's resets or steady states.")
    if data.resets and parts.equations.system.delayed:
        raise InputError("A model with a delay cannot follow a table's resets or steady states.")
    options = solver.model_dump(exclude={"precision", "device"})
    states: list[Any] = [None] * len(data)
    columns: list[Any] = [None] * len(data)
    status, steps = np.zeros(len(data), int), np.zeros(len(data), int)
    with on_device(solver) as device:
        if parts.is_python:
            parts = dataclasses.replace(parts, model=cast(unwrap(parts.model), solver.precision))
        y0 = parts.initial(data.covariates, data.first).astype(solver.precision)
        breaks, observe, solutions = breaks_for(parts, data), parts.observe, []

        def rate(t: Any, y: Any, args: Any) -> Any:
            return ravel(parts.model(t, y, args))

        for batch in _batches(parts, data):
            rows = np.asarray(batch.trajectory)
            times = None
            if breaks is not None:
                each = jax.vmap(lambda a: breaks(parts.equations, a), axis_size=len(rows))
                times = np.asarray(jax.jit(each)(batch.args))
            if parts.equations.system.noise:
                keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), rows)
                options |= {"noise": parts.equations.noise, "key": keys}
            options |= {"breaks": times, "events": parts.equations.events() or None}
            options["mass"] = parts.equations.mass()
            if (regimen := batch.regimen) is None:
                given = {"t0": batch.t0, "inputs": batch.inputs or None, "doses": batch.doses}
                solution = solve_ensemble(rate, y0[rows], batch.ts, batch.args, **given, **options)
            else:
                solution = _under_regimen(parts, rate, y0[rows], batch, options)
                batch = dataclasses.replace(batch, ts=np.asarray(regimen.table_times(batch.ts)))
            ys = np.asarray(solution.ys)
            if observe is None:
                seen = ys[..., [parts.states.index(name) for name in data.columns]]
            else:
                seen = np.asarray(_observe(observe, batch, solution.ys))
                _warn_of_gaps(parts, batch, ys, seen)
                seen = _since_the_row_before(seen, batch.ts, parts.equations.system.totals)
            status[rows], steps[rows] = solution.status, solution.steps
            for k, i in enumerate(rows):
                states[i], columns[i] = ys[k, : len(data.ts[i])], seen[k, : len(data.ts[i])]
            solutions.append(solution)
    last = solutions[-1]
    return Simulation(
        states, columns, status, steps, last.engine, last.reason, last.method, device.platform
    )


def _under_regimen(parts: Assembled, rate: Any, y0: Any, batch: Any, options: Any) -> Solution:
    def solve(batch: Any, y0: Any) -> Solution:
        doses = jax.vmap(functools.partial(batch.regimen.given, parts.model))
        given = batch.regimen, doses(batch.args, np.arange(len(y0))), rate
        return solve_regimen(*given, y0, y0, batch.ts, batch.args, inputs=batch.inputs, **options)

    return jax.jit(solve)(batch, y0)


def _observe(observe: Any, batch: Any, ys: Any) -> Any:
    def one(t: Any, y: Any, args: Any, inputs: Any, regressors: Any) -> Any:
        args = with_regressors(args, regressors)
        return ravel(expected(observe(t, y, (args, inputs) if inputs else args)))

    return jax.jit(jax.vmap(jax.vmap(one, (0, 0, None, 0, 0))))(
        batch.ts, ys, batch.args, batch.signals, batch.regressors
    )


def _since_the_row_before(seen: np.ndarray, ts: Any, totals: list[int]) -> np.ndarray:
    """The totals of a config's integrals start at zero."""
    if not totals:
        return seen
    before = np.array([np.searchsorted(t, t) for t in ts])[..., None]
    earlier = np.take_along_axis(np.pad(seen, ((0, 0), (1, 0), (0, 0))), before, axis=1)
    return seen - np.where(np.isin(np.arange(seen.shape[-1]), totals), earlier, 0)


def _warn_of_gaps(parts: Assembled, batch: Any, ys: np.ndarray, seen: np.ndarray) -> None:
    """An observable can leave its domain though the solve went well."""
    gaps = np.argwhere(np.isnan(seen) & np.isfinite(ys).all(axis=-1, keepdims=True))
    if not len(gaps) or parts.is_python:
        return
    (k, row, column), model = gaps[0], parts.equations
    args = jax.tree.map(lambda values: values[k], batch.args)
    inputs = {name: values[k, row] for name, values in batch.signals.items()}
    point = model.at(t := batch.ts[k, row], ys[k, row], (args, inputs))
    cause = faults.explain(point, [model.system.observed[column]], f"at t = {t:.4g}")
    message = f"An observable has no value at some times, and is left empty there.\n{cause or ''}"
    warnings.warn(message.strip(), UdeWarning, stacklevel=2)


def explain_failure(
    parts: Assembled, data: Dataset, solver: schema.SolverKeys, run: Simulation
) -> str:
    """How many trajectories failed, and why the first did. Empty if none did."""
    failed = np.flatnonzero(~succeeded(run.status))
    if not len(failed):
        return ""
    i = int(failed[0])
    lost = np.isnan(run.states[i]).any(axis=1)
    end = data.ts[i][lost.argmax() if lost.any() else -1]
    who = f'{len(failed)} of {len(data)} trajectories failed; the first, "{data.ids[i]}", stopped'
    status = Status(run.status[i])
    message = f"{'The solve stopped' if len(data) == 1 else who} by t = {end:g}: {status}."
    if status == Status.EVENT_LIMIT:
        return f"{message} Raise solver.max_events, unless the events come ever faster there."
    if not (parts.is_python or parts.equations.system.noise) and end >= data.t0[i]:
        with on_device(solver):
            one = data.take([i]).at(np.linspace(data.t0[i], end, 2001))
            if cause := _find_fault(parts, one, solver):
                return f"{message}\n{cause}"
    if status == Status.STEP_LIMIT:
        return f"{message} Raise solver.max_steps, or loosen solver.rtol."
    if solver.dt is not None:
        return f"{message} The fixed step may be too long there: lower solver.dt, or remove it."
    if data.has_regimen:
        message += (
            " A dose's lag or fraction may be negative, or its rate or duration not above 0, or a"
            " dose with SS may lead to no steady state."
        )
    return f"{message} A state may grow without bound there."


def _find_fault(parts: Assembled, data: Dataset, solver: schema.SolverKeys) -> str | None:
    """Solve with the domains relaxed, and find where the path first leaves one."""
    model, (batch,) = parts.equations, _batches(parts, data)
    args = {name: values[0] for name, values in data.covariates.items()}
    for entry in parts.y0:
        if isinstance(entry, InitialValue) and (
            cause := faults.explain(entry.at(model, args), [entry.node], "at the start")
        ):
            return cause
    slack = {name: 1e12 * value for name, value in model.slack.items()}
    relaxed = Equations(model.parameters, model.networks, slack, model.system)
    ys = simulate(
        dataclasses.replace(parts, model=relaxed, equations=relaxed), data, solver
    ).states[0]
    ys = np.concatenate([parts.initial(data.covariates, data.first), ys[1:]])
    ts, signals = data.ts[0], {name: values[0] for name, values in batch.signals.items()}
    rates = jax.jit(jax.vmap(lambda t, y, u: model(t, y, (args, u))))(ts, ys, signals)
    rows = np.flatnonzero(np.isfinite(ys).all(axis=1) & ~np.isfinite(rates).all(axis=1))
    if not len(rows):
        return None
    k = rows[0]
    point = model.at(ts[k], ys[k], (args, {name: values[k] for name, values in signals.items()}))
    return faults.explain(point, model.system.rates, f"at t = {ts[k]:.4g}")
