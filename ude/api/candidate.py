"""One of the ranked answers of `discover`."""

import functools
import tempfile
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from sympy import Expr, latex

from ude.analysis.discovery import symbolic, wording
from ude.analysis.discovery.findings import Findings
from ude.analysis.discovery.law import Law
from ude.analysis.discovery.library import Library
from ude.analysis.discovery.sites import Site, replaced
from ude.api.discovered_config import discovered_config
from ude.api.fit import fit
from ude.api.outcome import Outcome
from ude.api.result import Result
from ude.api.train import train
from ude.core.errors import InputError
from ude.fitting.slots import flatten
from ude.fitting.system import Method, System
from ude.models.parameters import Parameter, is_parameter

CONFIG = "discovered.yaml"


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
    def has_config(self) -> bool:
        origin = self.outcome.origin
        return origin is not None and not origin.setup.parts.is_python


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
        return self._each([wording.quoted(name) for name in self._names])

    @property
    def text(self) -> dict[str, str]:
        """The same with numbers, to four digits."""
        return self._each([f"{value:.4g}" for value in self.constants.values()])

    @property
    def sympy(self) -> dict[str, Expr]:
        """With the constants in full."""
        return self._symbolic(self.form, self.constants)

    @property
    def latex(self) -> dict[str, str]:
        return {name: latex(each) for name, each in self._symbolic(self.text, {}).items()}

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
        model, source = self._from_config("equations").setup.parts.equations, self._source
        values = {
            k: v for k, v in (model.parameters | self.parameters).items() if isinstance(v, float)
        }
        values = {name: symbolic.number(value) for name, value in values.items()}

        def network(k: int, inputs: list[Any]) -> list[Any]:
            names, texts = self._generic(k)
            known = {name: symbolic.number(value) for name, value in self.constants.items()}
            return symbolic.expressions(
                *symbolic.graph_of(texts), known | dict(zip(names, inputs, strict=True))
            )

        networks = {site.name: functools.partial(network, k) for k, site in enumerate(source.sites)}
        rates = symbolic.expressions(model.system.graph, model.system.rates, values, networks)
        return dict(zip(model.system.states, rates, strict=True))

    @property
    def config(self) -> str:
        """A config with no network left. Its data's paths are those of the run folder."""
        origin, source = self._from_config("config"), self._source
        numbers = {site.name: k for k, site in enumerate(source.sites)}
        names = [wording.quoted(name) for name in self._names]

        def write(network: str, output: int, inputs: Sequence[str]) -> str:
            library = source.libraries[numbers[network]]
            return wording.written(self._found.formula, library, output, inputs, names)

        initial = {f"{name}(0)": value for name, value in self._found.fit.initial.items()}
        estimates = self.parameters | initial
        return discovered_config(
            origin, write, self.constants, estimates, self._starts(), self._loss()
        )

    @functools.cached_property
    def result(self) -> Result:
        """The model with these formulas, fitted like any other to the same data and test data."""
        outcome, near = self._source.outcome, {}
        if not outcome.record.task.layout.own and not self._source.findings.segmented:
            near = {"starts": 1, "horizon": False, "shooting": 1}  # the guesses are the optimum
        if not self._source.has_config:
            return self._fit_module(near)
        assert outcome.origin is not None
        with tempfile.TemporaryDirectory() as folder:
            for name, content in (outcome.origin.tables | {CONFIG: self.config.encode()}).items():
                Path(folder, name).write_bytes(content)
            return train(
                Path(folder, CONFIG), [f"fit.{key}={value}".lower() for key, value in near.items()]
            )

    def _fit_module(self, near: dict[str, Any]) -> Result:
        source, outcome, record = self._source, self._source.outcome, self._source.outcome.record

        def law(k: int, _: Any) -> Law:
            names, texts = self._generic(k)
            slack = dict(zip(names, (1e-6 * source.sizes[k]).tolist(), strict=True))
            return Law(texts, slack, self.constants, source.libraries[k].role.shape)

        system = replaced(self._system_at_estimates(), source.sites, law)

        def bound(entry: Any) -> Any:
            return (
                types.MethodType(entry.function, system.model)
                if isinstance(entry, Method)
                else entry
            )

        y0 = jax.tree.unflatten(system.structure, list(map(bound, system.y0)))
        if starts := self._starts():
            y0 = self._with_starts(system, starts, bound)
        args = record.args
        if args is not None and outcome.data.single:
            args = jax.tree.map(lambda a: a[0], args)
        solver = record.task.solver
        return fit(
            system.model,
            outcome.data,
            y0=y0,
            args=args,
            observe=bound(system.observer),
            states=record.states,
            breaks=bound(system.breaker),
            test=outcome.test,
            test_args=outcome.test_args,
            warmup=outcome.warmup,
            loss=self._loss(),
            method=record.chosen_solver[0],
            max_steps=record.chosen_solver[1],
            rtol=float(solver.rtol),
            dt=solver.dt,
            engine=solver.engine,
            precision=solver.precision,
            **near,
        )

    def _with_starts(self, system: System, starts: dict[str, float], bound: Any) -> Any:
        values, entries = iter(starts.values()), []
        for entry, shape in zip(system.y0, system.plan.shapes, strict=True):
            if isinstance(entry, str):
                entry = Parameter(np.reshape([next(values) for _ in np.ndindex(shape)], shape))
            entries.append(bound(entry))
        if isinstance(system.y0[0], str) and system.plan.shapes[0]:
            return [Parameter(value) for value in starts.values()]
        return jax.tree.unflatten(system.structure, entries)

    def _system_at_estimates(self) -> System:
        record = self._found.fit
        leaves, tree = flatten(record.task.layout.system)
        for slot in record.task.layout.slots:
            value = record.array(slot, record.values)
            value = np.clip(np.median(value, axis=0) if slot.own else value, *slot.bounds)
            leaf = leaves[slot.leaf]
            leaves[slot.leaf] = (
                eqx.tree_at(lambda p: p.value, leaf, value) if is_parameter(leaf) else value
            )
        return jax.tree.unflatten(tree, leaves)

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
        loss = self._source.outcome.record.task.loss.kind
        return "gaussian" if loss == "scaled" else loss

    def _from_config(self, what: str) -> Any:
        if not self._source.has_config:
            raise InputError(
                f"The model is Python code, so it has no {what} to write.\nUse .text, .sympy or "
                ".latex for the formulas, and .result.model for the model with them in place."
            )
        return self._source.outcome.origin

    def _each(self, constants: Sequence[str]) -> dict[str, str]:
        return {
            library.role.name + f"[{o}]" * (library.outputs > 1): wording.written(
                self._found.formula, library, o, inputs, constants
            )
            for library, inputs in zip(self._source.libraries, self._source.inputs, strict=True)
            for o in range(library.outputs)
        }

    def _generic(self, k: int) -> tuple[list[str], list[str]]:
        """Names for one network's inputs that nothing else has, and its formulas in them."""
        library = self._source.libraries[k]
        names = [f"input {i}" for i in range(library.inputs)]
        inputs, constants = (
            [wording.quoted(name) for name in each] for each in (names, self._names)
        )
        each = range(library.outputs)
        return names, [
            wording.written(self._found.formula, library, o, inputs, constants) for o in each
        ]

    @staticmethod
    def _symbolic(texts: dict[str, str], values: dict[str, float]) -> dict[str, Any]:
        known = {name: symbolic.number(value) for name, value in values.items()}
        return dict(
            zip(
                texts,
                symbolic.expressions(*symbolic.graph_of(list(texts.values())), known),
                strict=True,
            )
        )
