"""From a vector of parameters to the simulation of every measurement, as one JAX function."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ude.core.solution import Solution
from ude.formats.petab.hybrid import Wired
from ude.formats.petab.parameters import ParameterTable
from ude.formats.petab.program import Assignments, ExperimentProgram
from ude.models.equations import Equations
from ude.models.evaluate import Evaluation
from ude.models.parameters import Parameter
from ude.models.switches import Breaks, plan_breaks
from ude.solving.solve import solve

_WAITS = 1e3 * 100.0 ** np.arange(6)  # in units of the longest experiment
_SHARES = np.sqrt([0.2, 0.5, 1])  # of a wait. No period of a model is likely to divide them all.
_MARGIN = 100.0


class SolverOptions(NamedTuple):
    rtol: Any
    atol: Any
    method: Any
    max_steps: int | None
    engine: str


class State(NamedTuple):
    y: Float[Array, " n"]
    constants: dict[str, Array]
    arrays: dict[str, Array]
    """Each array input's place in its bank."""
    held: Bool[Array, " events"]
    """Which events' tests held when they were last looked at."""


class Simulated(NamedTuple):
    simulated: Float[Array, " m"]
    sigma: Float[Array, " m"]
    """NaN, like `simulated`, in the rows of an experiment that failed."""
    y: Float[Array, "m n"]
    """The state at each measurement."""
    begun: State
    """For each experiment, at the start of its first timed period."""
    solution: Solution
    """With axes of experiments and periods."""
    steady: Bool[Array, " e"]


def _over_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap` for the tables' columns: under `jit`, a `custom_jvp` fails on NumPy's rows."""
    return lambda *columns: jax.vmap(function)(*jax.tree.map(jnp.asarray, columns))


class Simulator:
    def __init__(self, program: ExperimentProgram, table: ParameterTable, slack: float) -> None:
        self.program, self.table, self.wiring = program, table, program.symbols.wiring
        self.slack = dict.fromkeys(program.system.states, slack)
        self.breaks: Breaks | None = None
        self._picks = {id: self._array_picks(id) for id in self.wiring.banks}

    def _array_picks(self, id: str) -> np.ndarray:
        """For each experiment: at its origin, then in each timed period."""
        program, rows = self.program, []
        for experiment in program.experiments:
            picks = self.wiring.picks(id, experiment)
            picks = [picks[0], *picks[experiment.equilibrates :]]
            rows.append(np.pad(picks, (0, 1 + program.starts.shape[1] - len(picks)), "edge"))
        return np.array(rows)

    def plan(self, values: dict[str, Any], starts: State) -> None:
        """Find the switches in time, with room for those that other values would bring."""
        program = self.program
        model = self.model(values, jax.tree.map(lambda a: a[0], starts))
        model = dataclasses.replace(model, parameters=dict.fromkeys(model.parameters, Parameter(0)))
        span = min(program.starts.min(), program.origin_times.min()), program.saves.max()
        constants = {name: np.asarray(each) for name, each in starts.constants.items()}
        breaks = plan_breaks(model, constants, *span)
        self.breaks = breaks and dataclasses.replace(breaks, strict=True)

    def networks(self, values: dict[str, Any], picks: dict[str, Any]) -> dict[str, Any]:
        def filled(name: str, wired: Wired) -> Wired:
            arrays = {id: jnp.asarray(self.wiring.banks[id])[picks[id]] for id in wired.arrays}
            network = dataclasses.replace(wired.network, weights=values.get(name, {}))
            return dataclasses.replace(wired, network=network, arrays=arrays)

        return {name: filled(name, wired) for name, wired in self.wiring.networks.items()}

    def model(self, values: dict[str, Any], state: State) -> Equations:
        networks = self.networks(values, state.arrays)
        return Equations(state.constants, networks, self.slack, self.program.system)

    def _evaluate(self, setting: Assignments, t: Any, **leaves: Any) -> dict[str, Array]:
        at = Evaluation(setting.graph, t, leaves, self.slack, jnp.result_type(float))
        return dict(zip(setting.nodes, at(setting.nodes.values()), strict=True))

    def _initial(self, setting: Assignments, values: Any, t: Any, own: Any, picks: Any) -> State:
        program, ids = self.program, self.table.scalars
        listed = {name: values[ids[i]] for name, i in program.symbols.listed.items()}
        networks = self.networks(values, picks)
        new = self._evaluate(setting, t, parameter=listed, covariate=own, network=networks)
        y = jnp.stack([new[name] for name in program.system.states])
        state = State(y, {name: new[name] for name in program.constants}, picks, jnp.zeros(0, bool))
        return state._replace(held=tests(self.model(values, state), t, y) & ~program.eager)

    def origins(self, values: dict[str, Any]) -> State:
        program, first = self.program, np.unique(self.program.origin, return_index=True)[1]
        picks = {id: each[first, 0] for id, each in self._picks.items()}
        given = (program.origin_times, program.opening.covariates, picks)

        def origin(t: Any, own: Any, picks: Any) -> State:
            state = self._initial(program.opening, values, t, own, picks)
            if not program.eager.any():
                return state
            # A test such as t <= 0 holds now, but not an instant later, when the solve looks.
            y = fired(model := self.model(values, state), t, state.y, state.held)
            return state._replace(y=y, held=tests(model, t, y))

        return _over_rows(origin)(*given)

    def _with(self, values: Any, t: Any, state: State, new: dict[str, Array]) -> State:
        """A concentration keeps its new value, whatever has become of its compartment.

        So PEtab 2 says. After an SBML event, it is the amount that is kept.
        """
        program, states = self.program, self.program.system.states
        y = jnp.stack([new.get(name, state.y[i]) for i, name in enumerate(states)])
        state = state._replace(constants={k: new.get(k, v) for k, v in state.constants.items()})
        sizes = self.model(values, state).at(t, y, None)(program.sizes.values())
        for name, size in zip(program.sizes, sizes, strict=True):
            y = y.at[states.index(program.symbols.amounts[name][0])].set(new[name] * size)
        return state._replace(y=y)

    def _changed(self, values: Any, t: Any, state: State, own: Any) -> State:
        if (setting := self.program.change) is None:
            return state
        leaves = self.model(values, state).at(t, state.y, None).leaves
        new = self._evaluate(setting, t, **{**leaves, "covariate": own})
        return self._with(values, t, state, new)

    def _restarted(self, values: Any, state: State) -> State:
        """PEtab 1: the second condition decides every parameter, and the species that it names."""
        program, setting = self.program, self.program.restart
        if setting is None:
            return state
        each = _over_rows(lambda t, own: self._initial(setting, values, t, own, {}))
        fresh = each(program.starts[:, 0], setting.covariates)
        constants = fresh.constants | {
            name: jnp.where(keeps, state.constants[name], fresh.constants[name])
            for name, keeps in program.keeps.items()
        }
        y = jnp.where(program.resets, fresh.y, state.y)
        return fresh._replace(y=y, constants=constants, held=state.held)

    def _solve(
        self, values: Any, state: State, t0: Any, ts: Any, options: SolverOptions
    ) -> tuple[State, Solution]:
        model, y = self.model(values, state), state.y
        if events := model.events():
            y, t0 = opened(model, t0, y, state.held, self.program.instant)
            ts = jnp.maximum(ts, t0)
        forcing = {"breaks": self.breaks and self.breaks(model, None), "events": events or None}
        solution = solve(model, y, ts, t0=t0, **forcing, **options._asdict())
        y = solution.ys[-1]
        return state._replace(y=y, held=tests(model, ts[-1], y)), solution

    def _settled(
        self, values: Any, state: State, t0: Any, wanted: Any, options: SolverOptions
    ) -> tuple[State, Array]:
        """Solves over ever longer waits, until the later halves of two in a row change nothing.

        An implicit method's long steps settle the derivatives too, even where the state stays put.
        """
        program = self.program
        unit = max(float((program.saves.max(axis=(1, 2)) - program.starts[:, 0]).max()), 1.0)
        options = options._replace(
            method="rodas5p", max_steps=min(options.max_steps or 10**5, 10**5)
        )

        def wait(carry: tuple, span: Array) -> tuple[tuple, None]:
            state, t, calm = carry
            ts = t + jnp.where((calm >= 2) | jnp.isnan(state.y).any(), 0, span) * _SHARES
            state, solution = self._solve(values, state, t, ts, options)
            allowed = _MARGIN * (options.rtol * jnp.abs(state.y) + options.atol)
            still = (calm >= 2) | (jnp.abs(state.y - solution.ys) <= allowed).all()
            return (state, ts[-1], jnp.where(still, calm + 1, 0)), None

        (state, _, calm), _ = jax.lax.scan(
            wait, (state, t0, jnp.where(wanted, 0, 2)), jnp.asarray(unit * _WAITS)
        )
        return state._replace(y=jnp.where(calm >= 2, state.y, jnp.nan)), calm >= 2

    def __call__(self, vector: Array, options: SolverOptions) -> Simulated:
        program, values = self.program, self.table.values(vector)
        settle = _over_rows(
            lambda state, t0, wanted: self._settled(values, state, t0, wanted, options)
        )
        state, steady = self.origins(values), np.ones(len(program.equilibrates), bool)
        if program.equilibrates.any():
            state, steady = settle(state, program.origin_times, program.equilibrates)
        state, steady = jax.tree.map(lambda a: a[program.origin], (state, steady))

        def period(state: State, given: tuple) -> tuple[State, tuple[State, Solution]]:
            t0, ts, own, picks = given
            state = self._changed(values, t0, state, own)._replace(arrays=picks)
            after, solution = self._solve(values, state, t0, ts, options)
            return after, (state, solution)

        def experiment(state: State, given: tuple) -> Any:
            if program.starts.shape[1] > 1:
                return jax.lax.scan(period, state, given)
            state, found = period(state, jax.tree.map(lambda a: a[0], given))
            return state, jax.tree.map(lambda a: a[None], found)

        own = program.change.covariates if program.change else {}
        given = (program.starts, program.saves, own, {k: v[:, 1:] for k, v in self._picks.items()})
        last, (begun, solution) = _over_rows(experiment)(self._restarted(values, state), given)
        e, p, k = program.where.T
        y = solution.ys[e, p, k]
        if program.settles.any():
            last, calm = settle(last, program.saves[:, -1, -1], program.settles)
            y = jnp.where(np.isinf(program.times)[:, None], last.y[e], y)
            steady &= calm
        sound = (solution.ok.all(axis=1) & steady)[e]
        simulated, sigma = (jnp.where(sound, a, jnp.nan) for a in self._observe(values, begun, y))
        begun = jax.tree.map(lambda a: a[:, 0], begun)
        return Simulated(simulated, sigma, y, begun, solution, jnp.asarray(steady))

    def _observe(self, values: Any, begun: State, y: Array) -> tuple[Array, Array]:
        program, seen, parts = self.program, self.program.observables, []
        for c, (id, rows) in enumerate(seen.rows.items()):
            nodes = program.system.observed[c], program.sigmas[c]

            def one(t: Any, state: State, own: Any, nodes: tuple = nodes) -> Array:
                return jnp.stack(self.model(values, state).at(t, state.y, own)(nodes))

            used = program.system.graph.uses(nodes, "parameter")
            needed = begun._replace(
                constants={k: v for k, v in begun.constants.items() if k in used}
            )
            e, p, _ = program.where[rows].T
            here = jax.tree.map(lambda a, e=e, p=p: a[e, p], needed)._replace(y=y[np.array(rows)])
            parts.append(_over_rows(one)(program.times[rows], here, seen.covariates[id]))
        both = jnp.concatenate(parts)[np.argsort(np.concatenate(list(seen.rows.values())))]
        return both[:, 0], both[:, 1]


_SPARE = 16  # firings at one instant, beyond two for each event


def tests(model: Equations, t: Any, y: Float[Array, " n"]) -> Bool[Array, " events"]:
    at, triggers = model.at(t, y, None), model.system.triggers
    holding = [(at([each.test])[0] != 0) | (at([each.margin])[0] > 0) for each in triggers]
    return jnp.array(holding, bool)


def opened(
    model: Equations, t: Any, y: Float[Array, " n"], held: Bool[Array, " events"], instant: float
) -> tuple[Float[Array, " n"], Any]:
    """The state and the time an instant after the start of a period, with its events done."""
    if any(node.op == "instant" for node in model.system.graph.nodes):  # as in t == 1 or t == 2
        y = fired(model, t, y, held)
        held = tests(model, t, y)
    return fired(model, t + instant, y + instant * model(t, y), held), t + instant


def fired(
    model: Equations, t: Any, y: Float[Array, " n"], held: Bool[Array, " events"]
) -> Float[Array, " n"]:
    """The state after each event whose test has turned true, and those that it sets off.

    It is NaN if they go on setting each other off.
    """
    triggers = model.system.triggers

    def fire_one(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        y, held = carry
        now, at = tests(model, t, y), model.at(t, y, None)
        due = now & ~held
        first = due & (jnp.cumsum(due) == 1)
        for index, trigger in enumerate(triggers):
            y = jnp.where(first[index], jnp.stack(at(trigger.after)), y)
        return y, (held & now) | first

    y, held = jax.lax.fori_loop(0, 2 * len(triggers) + _SPARE, fire_one, (y, held))
    return jnp.where((tests(model, t, y) & ~held).any(), jnp.nan, y)
