"""Compiles a problem's names and experiments into graphs, and the arrays that drive them.

Each experiment begins at an *origin*: initial values, perhaps equilibrated, which experiments
share where they can. Then come its timed periods, padded to one length. So all experiments run
one program, and differ only in their covariates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ude.formats.formulas import reach
from ude.formats.petab.experiments import Experiment, Period
from ude.formats.petab.files import Files
from ude.formats.petab.formula import Cases
from ude.formats.petab.observables import Observables
from ude.formats.petab.symbols import Symbols
from ude.models.equations import EquationNodes
from ude.models.events import add_event
from ude.models.graph import ExpressionGraph, GraphBuilder
from ude.models.source import suggestion
from ude.models.syntax import Expression, parse

_STILL = "no.state"


@dataclass(frozen=True)
class Assignments:
    """New values for states and constants, with the covariates of each row that it serves."""

    graph: ExpressionGraph
    nodes: dict[str, int]
    covariates: dict[str, np.ndarray]


class ExperimentProgram:
    def __init__(
        self, files: Files, symbols: Symbols, seen: Observables, experiments: list[Experiment]
    ) -> None:
        self.symbols, self.observables, self.experiments = symbols, seen, experiments
        if not symbols.rates:  # a solve needs a state
            symbols.rates[_STILL] = symbols.initial[_STILL] = parse("0", files.place, "")
        self._needed = self._find_needed(files)
        self.constants = [name for name in symbols.constants if name in self._needed]
        covariates = {k: v for each in seen.covariates.values() for k, v in each.items()}
        builder = symbols.builder(seen.definitions, covariates)
        rates = tuple(builder.add(rate) for rate in symbols.rates.values())
        observed = tuple(builder.defined[f"{id}.observable"] for id in seen.rows)
        self.sigmas = tuple(builder.defined[f"{id}.noise"] for id in seen.rows)
        self.sizes = {
            n: builder.add(symbols.itself(home)) for n, (_, home) in symbols.amounts.items()
        }
        """The node of the compartment of each species that is solved for as an amount."""
        states = tuple(symbols.rates)
        by_state = dict(zip(states, rates, strict=True))
        triggers = tuple(add_event(builder, by_state, event) for event in symbols.events.values())
        algebraic = tuple(files.model.algebraic)
        self.system = EquationNodes(
            builder.graph(), states, rates, observed, triggers, algebraic=algebraic
        )
        self.eager = np.array([name in files.model.eager for name in symbols.events], bool)

        keys = [e.periods[0][:2] for e in experiments]
        firsts = {key: e.periods[0] for key, e in zip(keys, experiments, strict=True)}
        self.origin = np.array([list(firsts).index(key) for key in keys])
        self.equilibrates = np.array([start == -math.inf for start, _ in firsts])
        self.origin_times = np.where(self.equilibrates, 0.0, [start for start, _ in firsts])
        self.opening = self._initialise(list(firsts.values()))
        self._schedule(files)
        anew = self.equilibrates.any() or self.settles.any() or self.starts.shape[1] > 1
        if self.system.delayed and anew:
            cause = "a model with a delay cannot be equilibrated, or go through several conditions."
            raise files.place.error(cause)
        self.restart = self.change = None
        if files.version == 1 and self.equilibrates.any():
            self.restart = self._initialise([e.timed[0] for e in experiments])
            self.resets = np.array([self._resets(e) for e in experiments])
            self.keeps = {
                name: np.array([name not in self._targets(e.timed) for e in experiments])
                for name in self.constants
                if name in files.model.species
            }
            """For each species that is a constant, the experiments that do not set it again."""
        elif files.version == 2 and any(p.changes for e in experiments for p in e.periods[1:]):
            self.change = self._change()

    def _find_needed(self, files: Files) -> set[str]:
        """The names that matter. A target that nothing uses is likely to be misspelt."""
        symbols, periods = self.symbols, [p for e in self.experiments for p in e.periods]
        changes = {(id, c.text): c for p in periods for id, c in p.changes.items()}
        written = [*symbols.rates.values(), *self.observables.definitions.values()]
        written += [each for event in symbols.events.values() for each in event.expressions]
        for (id, _), change in changes.items():
            formula, place = symbols.formula(id, change)
            written.append(parse(formula.text, place, ""))
        roots = [*symbols.rates, *(name for each in written for name in each.names)]
        needed = reach(roots, symbols.definitions | symbols.initial)
        for (id, _), change in changes.items():
            if symbols.name(id) not in needed and symbols.name(id) not in files.model.places:
                fix = suggestion(id, files.model.initial, "Ids in the model")
                raise change.row.error(f'"{id}" is not in the model, and nothing uses it.', fix)
        return needed

    def _entries(self, name: str, periods: Sequence[Period | None]) -> list[Any]:
        symbols = self.symbols
        own = [{symbols.name(k): v for k, v in p.changes.items()} if p else {} for p in periods]
        return [symbols.formula(name, each[name]) if name in each else None for each in own]

    def _targets(self, periods: Sequence[Period | None]) -> set[str]:
        return {self.symbols.name(id) for period in periods if period for id in period.changes}

    def _resets(self, experiment: Experiment) -> list[bool]:
        """Which states PEtab 1's second condition sets."""
        amounts = self.symbols.amounts
        named = {amounts.get(name, (name,))[0] for name in self._targets(experiment.timed)}
        return [state in named for state in self.system.states]

    def _initialise(self, periods: list[Period]) -> Assignments:
        """Here a state's name stands for its initial value, and conditions replace the model's."""
        symbols, cases, targets = self.symbols, Cases(len(periods)), self._targets(periods)

        def own(name: str) -> Expression:
            if (expression := symbols.initial[name]) is None:
                fix = "Give it one in the model, in the parameter table or in each condition."
                raise symbols.places[name].error(f"{name} has no value.", fix)
            return expression

        definitions = {k: v for k, v in symbols.definitions.items() if k in self._needed}
        for name in symbols.initial:
            if name in targets and name in self._needed:
                entries = self._entries(name, periods)
                cases.define(name, entries, f"the value for {name}", lambda name=name: own(name))
            elif name in self._needed and name not in symbols.listed:
                definitions[name] = own(name)
        leaves = dict.fromkeys(symbols.listed, "parameter")
        leaves |= dict.fromkeys(cases.covariates, "covariate")
        builder = GraphBuilder(leaves, symbols.network_sizes, definitions | cases.definitions)
        names = [*symbols.rates, *self.constants]
        nodes = {n: builder.add(symbols.itself(n)) for n in names}
        return Assignments(builder.graph(), nodes, cases.covariates)

    def _change(self) -> Assignments:
        """PEtab 2's changes at the start of a later period, all from the values before them."""
        symbols, (count, length) = self.symbols, self.starts.shape
        periods: list[Period | None] = []
        for experiment in self.experiments:
            later = [None] * (not experiment.equilibrates) + experiment.periods[1:]
            periods += [*later, *[None] * (length - len(later))]
        cases, targets = Cases(len(periods)), self._targets(periods) & self._needed
        new = {name: f"{name}.new" for name in sorted(targets)}
        for name, after in new.items():
            entries, role = self._entries(name, periods), f"the value for {name}"
            cases.define(after, entries, role, lambda name=name: symbols.itself(name))
        builder = symbols.builder(cases.definitions, cases.covariates)
        nodes = {n: builder.defined[after] for n, after in new.items() if n not in symbols.amounts}
        nodes |= {name: builder.defined[new.get(name, name)] for name in symbols.amounts}
        shaped = {k: v.reshape(count, length) for k, v in cases.covariates.items()}
        return Assignments(builder.graph(), nodes, shaped)

    def _schedule(self, files: Files) -> None:
        """Each period's start and save times, and where each measurement is among those."""
        times = np.array([r.number("time", finite=False) for r in files.tables["measurement"]])
        length = max(len(e.timed) for e in self.experiments)
        self.times, self.where = times, np.zeros((len(times), 3), int)
        self.starts = np.zeros((len(self.experiments), length))
        self.settles = np.array([np.isinf(times[e.rows]).any() for e in self.experiments])
        saves: list[np.ndarray] = []
        for i, experiment in enumerate(self.experiments):
            rows, starts = np.array(experiment.rows), [p.start for p in experiment.timed]
            end = times[rows][np.isfinite(times[rows])].max(initial=starts[-1])
            edges = np.array([*starts, *[end] * (length + 1 - len(starts))])
            period = np.searchsorted(starts, times[rows], "right") - 1
            self.starts[i] = edges[:-1]
            for p in range(length):
                here = rows[(period == p) & np.isfinite(times[rows])]
                saves.append(np.unique([*times[here], edges[p + 1]]))
                at = np.searchsorted(saves[-1], times[here])
                self.where[here] = np.stack([0 * at + i, 0 * at + p, at], axis=1)
            self.where[rows[np.isinf(times[rows])]] = i, length - 1, -1
        width = max(map(len, saves))
        padded = [np.pad(each, (0, width - len(each)), "edge") for each in saves]
        self.saves = np.reshape(padded, (*self.starts.shape, width))
        # An event comes after a change at its own time, and before a measurement at that time.
        self.instant = 1e-11 * np.abs([*self.saves.flat, 1]).max() * bool(self.symbols.events)
        followed = np.arange(1, length + 1) < np.array([[len(e.timed)] for e in self.experiments])
        ends = self.saves[..., -1:] + np.where(followed, -1, 1)[..., None] * self.instant
        self.saves = np.minimum(self.saves + self.instant, ends)
        self.starts[:, 1:] += self.instant * ~followed[:, :-1]  # padding must not turn time back
