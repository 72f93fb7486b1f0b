"""A simulated problem as scores, tables, and ude's own model and data."""

from collections import Counter
from typing import Any

import jax
import numpy as np
import pandas as pd

from ude.data.dataset import Dataset
from ude.formats.petab.posterior import Posterior, Terms
from ude.models.equations import Equations
from ude.optim.monitor import finite


def score(posterior: Posterior, terms: Terms) -> dict[str, Any]:
    errors, run = terms.run.simulated - posterior.noise.measured, terms.run
    with np.errstate(over="ignore"):
        return {
            "nll": finite(float(terms.costs.sum())),
            "chi2": finite(np.sum(terms.residuals**2)),
            "objective": finite(float(terms.objective)),
            "sse": finite(float(errors @ errors)),
            "rmse": finite(np.sqrt(np.mean(errors**2))),
            "points": len(errors),
            "failed": int(np.sum(~(np.all(run.solution.ok, axis=1) & run.steady))),
        }


def simulation_table(posterior: Posterior, terms: Terms) -> pd.DataFrame:
    table = pd.DataFrame([row.cells for row in posterior.files.tables["measurement"]]).fillna("")
    table = table.drop(columns="simulation", errors="ignore")
    table = table.assign(time=posterior.program.times, measurement=terms.run.simulated)
    table = table.rename(columns={"measurement": "simulation"})
    failed = score(posterior, terms)["failed"]
    table.attrs = {"trajectories": len(terms.run.steady), "failed_trajectories": failed}
    return table


def state_table(posterior: Posterior, terms: Terms) -> pd.DataFrame:
    """The states of each experiment, at each time that it is measured."""
    program = posterior.program
    keys = np.stack([program.where[:, 0], program.times], axis=1)
    rows = np.unique(keys, axis=0, return_index=True)[1]
    ids = [program.experiments[i].id for i in program.where[rows, 0]]
    table = {"id": ids, "t": program.times[rows]}
    for name, values in zip(program.system.states, terms.run.y[rows].T, strict=True):
        table[f"{name}_" if name in table else name] = values
    return pd.DataFrame(table)


def model(posterior: Posterior, vector: np.ndarray, terms: Terms) -> Equations:
    first = jax.tree.map(lambda a: np.asarray(a[0]), terms.run.begun)
    with jax.enable_x64():
        found = posterior.simulator.model(posterior.table.values(vector), first)
    return jax.tree.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, found)


def dataset(posterior: Posterior, terms: Terms, values: np.ndarray) -> Dataset:
    """`values` has one entry for each measurement. Replicates take rows of their own."""
    program, columns = posterior.program, list(posterior.program.observables.rows)
    column = np.zeros(len(program.times), int)
    for c, rows in enumerate(program.observables.rows.values()):
        column[rows] = c
    ts, ys, blank = [], [], np.full(len(columns), np.nan)
    for experiment in program.experiments:
        lines: dict[tuple[float, int], np.ndarray] = {}
        repeats: Counter[tuple] = Counter()
        for i in (i for i in experiment.rows if np.isfinite(program.times[i])):
            repeats[cell := (program.times[i], column[i])] += 1
            line = lines.setdefault((program.times[i], repeats[cell]), blank.copy())
            line[column[i]] = values[i] if np.isfinite(values[i]) else np.nan
        lines = lines or {(experiment.timed[0].start, 1): blank}
        ts.append(np.array([t for t, _ in lines]))
        ys.append(np.array(list(lines.values())))
    constants = terms.run.begun.constants.items()
    return Dataset(
        ts,
        ys,
        columns=columns,
        ids=[experiment.id for experiment in program.experiments],
        t0=program.starts[:, 0],
        covariates={name: values for name, values in constants if np.ptp(values) > 0},
    )
