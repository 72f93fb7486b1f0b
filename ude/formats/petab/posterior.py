"""A problem's objective, from its files: the part that the public class and the fit share."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ude.core.solution import Status
from ude.formats.petab.experiments import read_experiments
from ude.formats.petab.files import Files, Row
from ude.formats.petab.hybrid import read_wiring
from ude.formats.petab.observables import Observables
from ude.formats.petab.parameters import ParameterTable, Space
from ude.formats.petab.program import ExperimentProgram
from ude.formats.petab.simulator import Simulated, Simulator, SolverOptions
from ude.formats.petab.symbols import Symbols
from ude.models.faults import blind_spots
from ude.models.source import Place

_RTOL, _ATOL = 1e-9, 1e-12


class Terms(NamedTuple):
    run: Simulated
    residuals: Array
    costs: Array
    objective: Array


class Posterior:
    """Use it with float64 enabled."""

    def __init__(self, files: Files, options: SolverOptions) -> None:
        self.files = files
        wiring, experiments = read_wiring(files), read_experiments(files)
        self.table = ParameterTable(files, wiring)
        self.space = Space(self.table)
        symbols = Symbols(files, wiring, self.table, experiments)
        self.program = ExperimentProgram(files, symbols, Observables(files, symbols), experiments)
        self.noise = self.program.observables.noise

        self.typical = self.space.typical
        """The nominal values, with a stand-in for each that is missing."""
        values = self.table.values(self.typical)
        starts = jax.device_get(
            jax.jit(lambda: Simulator(self.program, self.table, 0).origins(values))()
        )
        sizes = np.abs(starts.y)
        atol = options.atol or _ATOL * float(np.clip(sizes[sizes > 0].min(initial=1), 1e-20, 1))
        self.options = options._replace(
            rtol=_RTOL if options.rtol is None else options.rtol, atol=atol
        )
        self.simulator = Simulator(self.program, self.table, 100 * atol)
        self.simulator.plan(values, starts)
        model = self.simulator.model(values, jax.tree.map(lambda a: a[0], starts))
        self.notes = [*files.notes, *blind_spots(model, None)]
        unused = symbols.listed.keys() - self.program.constants - symbols.rates.keys()
        self.notes += [
            f"{symbols.places[name]}: {name} is not in the model, and nothing uses it."
            for name in sorted(unused - files.model.places.keys())
        ]

    def at(self, times: Mapping[str, np.ndarray]) -> "Posterior":
        """For the experiments named in `times`: each of their observables, at those times.

        Placeholders take the values of the first such measurement.
        """
        given, rows = self.files.tables["measurement"], []
        for experiment in (e for e in self.program.experiments if e.id in times):
            firsts: dict[str, Row] = {}
            for row in (given[i] for i in experiment.rows):
                firsts.setdefault(row.text("observableId"), row)
            rows += [
                Row(row.cells | {"time": repr(float(t))}, Place("the times that were asked for"))
                for row in firsts.values()
                for t in times[experiment.id]
            ]
        tables = self.files.tables | {"measurement": rows}
        return Posterior(dataclasses.replace(self.files, tables=tables), self.options)

    def terms(self, vector: Array, options: SolverOptions | None = None) -> Terms:
        run = self.simulator(vector, options or self.options)
        residuals = self.noise.residuals(run.simulated, run.sigma)
        costs = self.noise.costs(residuals, run.sigma)
        return Terms(run, residuals, costs, costs.sum() + self.table.penalty(vector))

    @functools.cached_property
    def _compiled(self) -> Any:
        return jax.jit(self.terms)

    def evaluate(self, vector: Array | np.ndarray) -> Terms:
        """`terms`, compiled, in NumPy arrays."""
        return jax.device_get(self._compiled(vector))

    @functools.cached_property
    def value_and_grad(self) -> Any:
        return jax.jit(jax.value_and_grad(lambda vector: self._compiled(vector).objective))

    def failure(self, terms: Terms) -> str:
        """Why the objective is not finite; empty if it is."""
        run, experiments = terms.run, self.program.experiments
        codes = np.asarray(run.solution.status)
        for i in np.flatnonzero(~(np.all(run.solution.ok, axis=1) & run.steady)):
            who = f'The experiment "{experiments[i].id}"' if experiments[i].id else "The model"
            if not run.steady[i]:
                return f"{who} reaches no steady state."
            if not np.isfinite(run.begun.y[i]).all():
                return f"{who} has an initial value that is not finite."
            status = Status(codes[i][~run.solution.ok[i]][0])
            fix = {
                Status.STEP_LIMIT: " Raise max_steps, or name a stiff method.",
                Status.BAD_TIMES: " It switches far more often than at the nominal values.",
            }.get(status, "")
            return f"{who} cannot be solved: {status}.{fix}"
        for i in np.flatnonzero(~np.isfinite(terms.costs)):
            values = f"the simulation is {run.simulated[i]:.6g} and its noise {run.sigma[i]:.6g}"
            return (
                f"{self.files.tables['measurement'][i].place}: {values}, so it has no likelihood."
            )
        return "" if np.isfinite(terms.objective) else "A parameter lies outside its prior."
