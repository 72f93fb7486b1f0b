"""Turns a config's model into an ordinary module, with what `ude.fit` needs beside it."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ude.core.control import default_tolerances
from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.models.equations import EquationNodes, Equations, InitialValue
from ude.models.events import add_event
from ude.models.graph import GraphBuilder, matching
from ude.models.network import Network
from ude.models.parameters import Parameter, is_parameter
from ude.models.syntax import Expression, parse
from ude.runs import schema
from ude.runs.declarations import Declarations
from ude.runs.values import as_number

MAX_WEIGHTS = 50_000_000


@dataclass(frozen=True)
class Assembled:
    model: Any
    equations: Equations
    """The config's expressions. This is `model`, unless that comes from Python."""
    states: tuple[str, ...]
    y0: list[Any]
    """For each state, a number, a `Parameter`, an `InitialValue` or "data"."""
    sources: dict[str, int]
    """For each state that a column observes directly, that column."""

    @property
    def observe(self) -> Callable | None:
        if not self.equations.system.observed:
            return getattr(self.model, "observe", None) if self.is_python else None
        equations = self.equations
        return (
            (lambda t, y, args: equations.observe(t, y, args))
            if self.is_python
            else equations.observe
        )

    @property
    def is_python(self) -> bool:
        return self.model is not self.equations

    def initial(self, args: Mapping[str, np.ndarray], first: np.ndarray) -> np.ndarray:
        """The initial values at the guesses, `(N, states)`."""
        columns = []
        for state, entry in zip(self.states, self.y0, strict=True):
            if isinstance(entry, InitialValue):
                value = jax.vmap(lambda a, f=entry: f(self.equations, a), axis_size=len(first))(
                    args
                )
            elif isinstance(entry, str):
                value = first[:, self.sources[state]]
            else:
                value = entry.value if is_parameter(entry) else entry
            columns.append(np.broadcast_to(np.asarray(value, np.float64), len(first)))
        return np.stack(columns, axis=1)

    def with_slack(self, sizes: np.ndarray, solver: schema.SolverKeys) -> "Assembled":
        """Set each state's slack to 100 absolute tolerances, given its size or 0 if unknown."""
        sizes = np.where(sizes > 0, sizes, np.min(sizes[sizes > 0], initial=1))
        # Whole decades, so that fits to similar data share one compiled program.
        sizes = 10.0 ** np.round(np.log10(sizes))
        slack = 100 * default_tolerances(solver.precision)[1] * sizes
        if solver.dt is not None:
            slack = 1e-2 * sizes  # a fixed step cannot shrink to meet the edge
        elif solver.atol:
            slack = np.full(len(sizes), 100 * solver.atol)
        values = dict(zip(self.states, slack.tolist(), strict=True))
        equations = eqx.tree_at(lambda m: m.slack, self.equations, values)
        model = self.model if self.is_python else equations
        return dataclasses.replace(self, model=model, equations=equations)


def start_name(state: str) -> str:
    """The name of a state's initial value, where it is a column or a parameter."""
    return f"{state}(0)"


def assemble(declared: Declarations, dataset: Dataset, *, python: Any = None) -> Assembled:
    """The names in `dataset` are the columns, covariates and inputs that the model may use."""
    columns, covariates, inputs = dataset.columns, list(dataset.covariates), dataset.inputs
    spec, config, data = declared.spec, declared.config, declared.config.keys.data
    states = tuple(spec.states)
    leaves = dict.fromkeys(states, "state") | dict.fromkeys(spec.parameters, "parameter")
    leaves |= {name: "covariate" for name in covariates if name not in leaves}
    leaves |= {name: "input" for name in inputs if data and name in data.inputs}
    leaves |= {name: "covariate" for name in dataset.regressors if name not in leaves}
    if data and data.time not in (*leaves, *declared.names, "t"):
        leaves[data.time] = "time"
    outputs = {name: network.outputs for name, network in spec.networks.items()}

    builder = GraphBuilder(leaves, outputs, declared.definitions)
    rates = {state: builder.add(declared.rates[state]) for state in states if declared.rates}
    for amount, state in data.doses.items() if data and rates else ():
        if amount in inputs and isinstance(state, str):  # the rate of its infusions
            rates[state] = builder.node("+", rates[state], builder.node("input", value=amount))
    observed = [builder.add(expression) for expression in declared.observed.values()]
    models = tuple(
        jax.tree.map(builder.add, model, is_leaf=lambda x: isinstance(x, Expression))
        for model in (declared.observations.get(name) for name in declared.observed)
    )
    triggers = tuple(add_event(builder, rates, event) for event in declared.events.values())
    noise = {state: builder.add(expression) for state, expression in declared.noise.items()}
    noisy = tuple(noise.get(s, builder.node("number", value=0.0)) for s in states if noise)
    nodes = (tuple(rates.values()), tuple(observed), triggers, noisy)
    dosing = {text: builder.add(term) for text, term in declared.dosing.items() if rates}
    further = tuple(dosing.items()), tuple(spec.constraints), tuple(builder.defined.items())
    system = EquationNodes(builder.graph(), states, *nodes, *further, models * any(models))
    _check_index(declared, system)
    for text, node in dosing.items():
        for state in system.graph.uses([node], "state"):
            fix = "It may use numbers, parameters, covariates, inputs and the time."
            raise declared.dosing[text].error(f"depends on the state {state}.", 0, len(text), fix)

    if observed:
        nodes = enumerate(system.graph.nodes[i] for i in observed)
        sources = {str(node.value): c for c, node in reversed(list(nodes)) if node.op == "state"}
        sources = {state: c for state, c in sources.items() if c not in system.totals}
    else:
        sources = {name: c for c, name in enumerate(columns) if name in states}
    parameters = {
        name: _parameter(declared, "parameters", name, value)
        for name, value in spec.parameters.items()
    }
    y0, shared, used = _initial_values(declared, leaves, outputs, covariates)
    for state, entry in zip(states, y0, strict=True):
        at = (*declared.at, "states", state)
        if entry == "data" and (state not in sources or state in columns[: sources[state]]):
            cause = (
                f"{state} is to start at its first observation, but no column is {state} itself."
            )
            raise config.document.value_error(at, cause, "Give a number, or {guess: ...}.")

    networks = {}
    for position, (name, network) in enumerate(spec.networks.items()):
        at, count = ("model", "networks", name), (used | builder.network_inputs).get(name)
        if count is None:
            fix = f"Call it in an equation, as in {name}({states[0]}), or remove it."
            raise config.document.key_error(at, f"the network {name} is never used.", fix)
        sizes = [count, *network.hidden, network.outputs]
        if sum(a * b for a, b in itertools.pairwise(sizes)) > MAX_WEIGHTS:
            cause = f"the network {name} would have over {MAX_WEIGHTS:,} weights."
            raise config.document.key_error(at, cause, "Use fewer or narrower layers.")
        key = jax.random.fold_in(jax.random.key(config.keys.fit.seed), position)
        try:
            networks[name] = Network(
                count, **network.model_dump(exclude_none=True), key=key, name=name
            )
        except InputError as error:
            raise config.blame(at, error) from None
    equations = Equations(parameters | shared, networks, dict.fromkeys(states, 0.0), system)
    model = equations if python is None else python
    return Assembled(model, equations, states, y0, sources)


def _check_index(declared: Declarations, system: EquationNodes) -> None:
    """Each constraint must hold a state with no rate of its own, which no other one needs."""
    rates, graph = dict(zip(system.states, system.rates, strict=False)), system.graph
    present = [node._replace(args=()) if node.op == "delay" else node for node in graph.nodes]
    graph = dataclasses.replace(graph, nodes=tuple(present))
    reads = {
        name: set(graph.uses([rates[name]], "state")) & set(system.algebraic)
        for name in system.algebraic
    }
    for name in (name for name, state in matching(reads).items() if state is None):
        fix = "Differentiate it in time, and put in the equations, until such a state appears."
        cause = (
            "determines none of the states under `constraints`, so the model's index is above 1."
        )
        raise declared.rates[name].error(cause, 0, len(declared.rates[name].text), fix)


def _parameter(declared: Declarations, section: str, name: str, spec: Any, label: str = "") -> Any:
    if not isinstance(spec, schema.Estimated):
        return float(spec)
    options = spec.model_dump(exclude_none=True)
    for kind, numbers in options.pop("prior", {}).items():
        options["prior"] = (kind, *numbers)
    try:
        return Parameter(**options, name=label or name)
    except InputError as error:
        raise declared.config.blame((*declared.at, section, name), error) from None


def _initial_values(
    declared: Declarations, leaves: dict[str, str], outputs: dict[str, int], given: Sequence[str]
) -> tuple[list[Any], dict[str, Parameter], dict[str, int]]:
    """`y0`, the estimated initial values that others depend on, and the networks' input counts.

    In an initial value, a state's name stands for that state's initial value.
    """
    leaves, written = dict(leaves), dict(declared.initial)
    for state, spec in declared.spec.states.items():
        if start_name(state) in given or isinstance(spec, schema.Estimated):
            leaves.setdefault(start_name(state), "parameter")
            place = declared.config.document.key(*declared.at, "states", state)
            written[state] = parse(f"`{start_name(state)}`", place, f"the initial value of {state}")
    builder = GraphBuilder(leaves, outputs, declared.definitions | written)
    graph = builder.graph()
    behind = graph.uses([builder.defined[state] for state in declared.initial], "parameter")

    y0, shared = [], {}
    for state, spec in declared.spec.states.items():
        free = start_name(state) not in given
        if free and isinstance(spec, schema.Estimated) and start_name(state) not in behind:
            y0.append(_parameter(declared, "states", state, spec))
        elif free and isinstance(spec, str) and (spec == "data" or as_number(spec) is not None):
            y0.append(spec if spec == "data" else as_number(spec))
        else:
            if free and isinstance(spec, schema.Estimated):
                name = start_name(state)
                shared[name] = _parameter(declared, "states", state, spec, name)
            for index in graph.needed([builder.defined[state]]):
                if (op := graph.nodes[index].op) in ("time", "input", "state"):
                    what = f"{graph.nodes[index].value}, which comes from the data's rows"
                    cause = f"depends on {'the time' if op == 'time' else what}."
                    fix = "It may use numbers, parameters, covariates and other initial values."
                    raise written[state].error(cause, 0, len(written[state].text), fix)
            y0.append(InitialValue(graph, builder.defined[state]))
    return y0, shared, builder.network_inputs
