"""One of the ranked answers of `discover`."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sympy import Expr, Symbol, latex

from ude.analysis.discovery import symbolic, wording
from ude.analysis.discovery.findings import Findings
from ude.analysis.discovery.law import Law
from ude.analysis.discovery.library import Library
from ude.analysis.discovery.shapes import quoted
from ude.analysis.discovery.survey import Site
from ude.api.discovered_config import finished, original_keys, put_formulas
from ude.api.discovered_module import WrittenModel, fit_module, model_keys, written
from ude.api.jobs import read_job
from ude.api.outcome import Outcome
from ude.api.result import Result
from ude.runs.config import read_config
from ude.runs.setup import Setup

CONFIG, TABLE = "discovered.yaml", "data.csv"


class Source(NamedTuple):
    """What all the candidates of one search share."""

    outcome: Outcome
    sites: Sequence[Site]
    libraries: Sequence[Library]
    inputs: list[list[str]]
    sizes: list[np.ndarray]
    """The largest size of each input."""
    taken: set[str]
    findings: Findings

    @property
    def expressions(self) -> Setup | None:
        """The config, if the model is written in one."""
        origin = self.outcome.origin
        return None if origin is None or origin.setup.parts.is_python else origin.setup


class Candidate:
    """A formula for each output of each network, named as "U" or "U[0]"."""

    def __init__(self, source: Source, place: int) -> None:
        self._source, self._found = source, source.findings.ranked[place]
        taken = {*source.taken, *(name for names in source.inputs for name in names)}
        self._names = wording.constant_names(self._found.formula, source.libraries, taken)

    def __repr__(self) -> str:
        return "\n".join(f"{name} = {text}" for name, text in self.text.items())

    @property
    def form(self) -> dict[str, str]:
        """The formulas with names for their constants, in the syntax of a config."""
        return self._each([quoted(name) for name in self._names])

    @property
    def text(self) -> dict[str, str]:
        """The same with numbers, to four digits, or more where the formula needs them."""
        return self._each([f"{value:.{self._found.digits}g}" for value in self.constants.values()])

    @property
    def sympy(self) -> dict[str, Expr]:
        """With the constants in full."""
        return _symbolic(self.form, self.constants)

    @property
    def latex(self) -> dict[str, str]:
        return {name: latex(each) for name, each in _symbolic(self.text, {}).items()}

    @property
    def constants(self) -> dict[str, float]:
        return dict(zip(self._names, self._found.formula.constants.tolist(), strict=True))

    @property
    def intervals(self) -> dict[str, list[float] | None]:
        """The 95 % interval of each constant, given the form. None where it is undetermined."""
        pairs = zip(self._names, self._found.limits, strict=True)
        return {name: ends.tolist() if np.isfinite(ends).all() else None for name, ends in pairs}

    @property
    def parameters(self) -> dict[str, Any]:
        """The model's own estimated parameters, as refitted beside this formula."""
        wanted = self._source.outcome.record.parameters
        return {name: value for name, value in self._found.fit.parameters.items() if name in wanted}

    @property
    def criterion(self) -> float:
        """The extended BIC, less the best candidate's."""
        return float(self._found.criterion - self._source.findings.ranked[0].criterion)

    @property
    def rmse(self) -> float:
        return self._found.rmse

    @property
    def equations(self) -> dict[str, Expr]:
        """Each state's whole right-hand side, with numbers for all that trajectories share."""
        source, known = self._source, _numbers(self.constants)
        if (setup := source.expressions) is None:
            known |= _numbers(
                {k: v for k, (slot, v) in self._written.unknowns.items() if not slot.per_trajectory}
            )
            values = {Symbol(name): value for name, value in known.items()}
            return {state: rate.xreplace(values) for state, rate in self._written.rates.items()}

        def network(law: Law, inputs: list[Any]) -> list[Any]:
            names = known | dict(zip(law.inputs, inputs, strict=True))
            return symbolic.expressions(law.graph, law.roots, names)

        model, pairs = setup.parts.equations, zip(source.sites, self._laws, strict=True)
        networks = {site.name: functools.partial(network, law) for site, law in pairs}
        values = _numbers(model.parameters | self.parameters)
        rates = symbolic.expressions(model.system.graph, model.system.rates, values, networks)
        return dict(zip(model.system.states, rates, strict=True))

    @property
    def config(self) -> str:
        """A config with no network left. Its data's paths are those of the run folder."""
        source, outcome = self._source, self._source.outcome
        data = {"path": TABLE} | ({} if outcome.data.single else {"id": "id"})
        keys: dict[str, Any] = original_keys(outcome.origin) if outcome.origin else {"data": data}
        if (setup := source.expressions) is None:
            keys["model"], keys["data"]["observe"] = model_keys(outcome, self._written)
        else:
            libraries = {library.role.name: library for library in source.libraries}
            names = [quoted(name) for name in self._names]

            def write(network: str, output: int, inputs: Sequence[str]) -> str:
                return wording.written(
                    self._found.formula, libraries[network], output, inputs, names
                )

            initial = {f"{name}(0)": value for name, value in self._found.fit.initial.items()}
            put_formulas(keys, setup.declared, write, self._found.fit.parameters | initial)
        return finished(keys, self.constants, self._starts(), self._loss())

    @functools.cached_property
    def result(self) -> Result:
        """The model with these formulas, fitted like any other to the same data and test data."""
        source, outcome, near = self._source, self._source.outcome, {}
        if not outcome.record.task.layout.per_trajectory and not source.findings.segmented:
            near = {"starts": 1, "horizon": False, "shooting": 1}  # the guesses are the optimum
        if outcome.origin is None or source.expressions is None:
            options = near | {"loss": self._loss()}
            return fit_module(
                outcome, self._found.fit, source.sites, self._laws, self._starts(), options
            )
        with tempfile.TemporaryDirectory() as folder:
            for name, content in (outcome.origin.tables | {CONFIG: self.config.encode()}).items():
                Path(folder, name).write_bytes(content)
            overrides = [f"fit.{k}={v}".lower() for k, v in near.items()]
            overrides += [f"solver.device={source.expressions.config.keys.solver.device}"]
            config = read_config(Path(folder, CONFIG), overrides)
            # To generate the data again might run code that a run's config names.
            generated = config.keys.data is not None and config.keys.data.generate is not None
            return read_job(config, (outcome.data, outcome.test) if generated else None).fit(None)

    @functools.cached_property
    def _laws(self) -> list[Law]:
        laws, constants = [], [quoted(name) for name in self._names]
        for library, sizes in zip(self._source.libraries, self._source.sizes, strict=True):
            slack = {f"input {i}": 1e-6 * size for i, size in enumerate(sizes.tolist())}
            inputs = [quoted(name) for name in slack]
            texts = [
                wording.written(self._found.formula, library, output, inputs, constants)
                for output in range(library.outputs)
            ]
            laws.append(Law(texts, slack, self.constants, library.role.signature.out))
        return laws

    @functools.cached_property
    def _written(self) -> WrittenModel:
        return written(self._source.outcome, self._found.fit, self._source.sites, self._laws)

    def _starts(self) -> dict[str, float]:
        """The initial values to estimate in place of first observations, if there is one record."""
        data, test, record = self._source.outcome.data, self._source.outcome.test, self._found.fit
        other = test is not None and (
            test.ids != data.ids or not np.array_equal(test.first, data.first, True)
        )
        if len(data) > 1 or other:
            return {}
        columns = enumerate(record.task.layout.system.plan.from_data)
        moves = self._found.starts[0]
        return {
            record.states[i]: float(data.first[0, c] + moves[i])
            for i, c in columns
            if c is not None
        }

    def _loss(self) -> str:
        """The search estimated each column's noise, where the loss left that open."""
        outcome = self._source.outcome
        loss = outcome.record.task.loss.kind
        if noise := outcome.record.task.loss.noise:
            # It only decides for the columns that name no distribution.
            loss = (
                outcome.origin.setup.config.keys.fit.loss
                if outcome.origin
                else noise[-1].family.search
            )
        return "gaussian" if loss == "scaled" else loss

    def _each(self, constants: Sequence[str]) -> dict[str, str]:
        return {
            library.role.name + f"[{o}]" * (library.outputs > 1): wording.written(
                self._found.formula, library, o, inputs, constants
            )
            for library, inputs in zip(self._source.libraries, self._source.inputs, strict=True)
            for o in range(library.outputs)
        }


def _numbers(values: dict[str, Any]) -> dict[str, Expr]:
    return {k: symbolic.number(value) for k, value in values.items() if isinstance(value, float)}


def _symbolic(texts: dict[str, str], values: dict[str, float]) -> dict[str, Expr]:
    graph, roots = symbolic.graph_of(list(texts.values()))
    return dict(zip(texts, symbolic.expressions(graph, roots, _numbers(values)), strict=True))
