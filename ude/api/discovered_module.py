"""A model that is written in Python, with formulas in place of its networks."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import sympy

from ude.analysis.discovery.law import Law
from ude.analysis.discovery.survey import Site, replaced
from ude.analysis.discovery.symbolic import as_text, unrolled
from ude.api.fit import fit
from ude.api.outcome import Outcome
from ude.api.result import Result
from ude.core.errors import InputError
from ude.data.first import first_observations
from ude.fitting.problem.parameter_layout import Slot, flatten, name_of
from ude.fitting.problem.system import BoundMethod, System
from ude.fitting.results.record import Fit
from ude.models.parameters import Parameter, is_parameter


def typical(record: Fit, slot: Slot) -> np.ndarray:
    value = record.array(slot, record.values)
    return np.asarray(
        np.clip(np.median(value, axis=0) if slot.per_trajectory else value, *slot.bounds)
    )


def fit_module(
    outcome: Outcome,
    record: Fit,
    sites: Sequence[Site],
    laws: Sequence[Law],
    starts: Mapping[str, float],
    options: dict[str, Any],
) -> Result:
    """From the estimates in `record`. `starts` are to be estimated, not read from the data."""
    leaves, tree = flatten(record.task.layout.system)
    for slot in record.task.layout.slots:
        leaf, value = leaves[slot.leaf], typical(record, slot)
        leaves[slot.leaf] = (
            eqx.tree_at(lambda p: p.value, leaf, value) if is_parameter(leaf) else value
        )
    system: System = replaced(jax.tree.unflatten(tree, leaves), sites, lambda k, _: laws[k])
    values = iter(starts.values())

    def given(entry: Any, shape: tuple[int, ...] = ()) -> Any:
        if isinstance(entry, str) and starts:
            return Parameter(np.reshape([next(values) for _ in np.ndindex(shape)], shape))
        return (
            types.MethodType(entry.function, system.model)
            if isinstance(entry, BoundMethod)
            else entry
        )

    y0 = jax.tree.unflatten(system.structure, list(map(given, system.y0, system.plan.shapes)))
    if system.plan.stacked and is_parameter(y0):
        y0 = [Parameter(value) for value in y0.value]
    original, args = outcome.record, outcome.record.args
    solver = original.task.solver
    return fit(
        system.model,
        outcome.data,
        y0=y0,
        args=jax.tree.map(lambda a: a[0], args) if outcome.data.single else args,
        observe=given(system.observer),
        states=original.states,
        breaks=given(system.breaker),
        test=outcome.test,
        test_args=outcome.test_args,
        warmup=outcome.warmup,
        method=original.chosen_solver[0],
        max_steps=original.chosen_solver[1],
        rtol=float(solver.rtol),
        atol=solver.atol,
        dt=solver.dt,
        engine=solver.engine,
        precision=solver.precision,
        **options,
    )


class WrittenModel(NamedTuple):
    """The whole model as expressions."""

    rates: dict[str, Any]
    observed: dict[str, Any]
    initial: dict[str, Any]
    unknowns: dict[str, tuple[Slot, float]]
    """For each symbol that stands for an estimate, its slot and its typical value."""


def written(
    outcome: Outcome, record: Fit, sites: Sequence[Site], laws: Sequence[Law]
) -> WrittenModel:
    layout, data, unknowns = outcome.record.task.layout, outcome.data, {}

    def symbols(name: str, shape: tuple[int, ...]) -> np.ndarray:
        names = ["_".join([name, *map(str, index)]) for index in np.ndindex(shape)]
        return np.array(list(map(sympy.Symbol, names)), object).reshape(shape)

    arrays, refitted = {}, {(s.name, s.role): s for s in record.task.layout.slots}
    for slot in (slot for slot in layout.slots if slot.role != "weight"):
        arrays[slot.leaf] = symbols(slot.name + "(0)" * (slot.role == "initial"), slot.shape)
        values = typical(record, refitted[slot.name, slot.role]).ravel().tolist()
        unknowns |= {s.name: (slot, v) for s, v in zip(arrays[slot.leaf].flat, values, strict=True)}
    args = outcome.record.args
    fixed = None if args is None or len(data) > 1 else jax.tree.map(lambda a: a[0], args)
    varied = None
    if fixed is None:
        prefix = "" if args is None else "args_"
        varied = jax.tree.map_with_path(
            lambda path, a: symbols((prefix + name_of(path)).rstrip("_"), a.shape[1:]),
            dict(data.covariates) or None if args is None else args,
        )

    def evaluate(arrays: Any, constants: Any, t: Any, y: Any, varied: Any, signals: Any) -> Any:
        def law(k: int, _: Any) -> Callable[..., Any]:
            return lambda *inputs, **options: laws[k].plainly(constants, *inputs)

        system, args = (
            replaced(layout.fill(arrays), sites, law),
            fixed if varied is None else varied,
        )
        third = (args, signals) if signals else args
        start = system.initial(args, np.zeros(len(data.columns)), np.array(0))  # pyright: ignore[reportArgumentType]
        return system.rate(t, y, third), system.observe(t, y, third), start

    constants = {name: symbols(name, ()) for law in laws for name in law.constants}
    y = np.array([sympy.Symbol(state) for state in record.states], object)
    signals = {name: symbols(name, ()) for name in data.inputs}
    try:
        with jax.enable_x64():
            rates, observed, initial = unrolled(
                evaluate, arrays, constants, symbols("t", ()), y, varied, signals
            )
    except NotImplementedError as error:
        raise _not_written(f'it uses the operation "{error}"') from None
    named = (record.states, rates), (record.columns, observed), (record.states, initial)
    return WrittenModel(*(dict(zip(*pair, strict=True)) for pair in named), unknowns)  # pyright: ignore[reportCallIssue]


def model_keys(outcome: Outcome, model: WrittenModel) -> tuple[dict[str, Any], dict[str, str]]:
    """The `model` section of a config, without the formulas' constants, and `data.observe`."""
    data, record, plan = outcome.data, outcome.record, outcome.record.task.layout.system.plan
    keys = outcome.origin.setup.config.keys.data if outcome.origin else None
    if keys.rates or keys.durations if keys else data.inputs or data.doses:
        raise _not_written("it reads inputs or doses that a config would have to describe")
    if plan.noise or plan.totals:
        raise _not_written("its columns have observation models")
    if plan.listed or (record.args is not None and len(data) > 1):
        raise _not_written("it has args or a y0 for each trajectory, which are not in its table")
    if keys is None and not np.array_equal(data.t0, [t[0] for t in data.ts]):
        raise _not_written("its trajectories start before their first rows")
    read = [column for column in plan.from_data if column is not None]
    if keys is None and not np.array_equal(data.first[:, read], first_observations(data)[:, read]):
        raise _not_written("its initial values are not its first observations")

    def estimate(name: str) -> dict[str, Any]:
        slot, value = model.unknowns[name]
        spec: dict[str, Any] = {"guess": value}
        spec |= {k: v for k, v in zip(("min", "max"), slot.bounds, strict=True) if np.isfinite(v)}
        spec |= {"pool": True} if slot.pool else {"per": "id"} if slot.per_trajectory else {}
        spec |= {"correlated": True} if slot.correlated else {}
        return spec | ({"prior": {slot.prior[0]: list(slot.prior[1:])}} if slot.prior else {})

    starts = {name for name, (slot, _) in model.unknowns.items() if slot.role == "initial"}
    states = {
        state: "data"
        if column is not None
        else estimate(str(value))
        if str(value) in starts
        else as_text(value)
        for (state, value), column in zip(model.initial.items(), plan.from_data, strict=True)
    }
    section = {
        "parameters": {name: estimate(name) for name in model.unknowns if name not in starts},
        "states": states,
        "equations": {state: as_text(rate) for state, rate in model.rates.items()},
    }
    return section, {column: as_text(value) for column, value in model.observed.items()}


def _not_written(cause: str) -> InputError:
    return InputError(
        f"This Python model cannot be written out, because {cause}.\nUse .text, .sympy or .latex "
        "for the formulas, and .result.model for the model with them in place."
    )
