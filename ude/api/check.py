"""`ude check`: how a config was understood, and how its model solves at the guesses."""

from collections.abc import Iterator

import numpy as np

from ude.api.config_attractors import read_sweep
from ude.api.simulate import ensemble
from ude.core.errors import UdeError
from ude.data import frames
from ude.data.dataset import Dataset
from ude.models.source import listing
from ude.runs import forward, petab, schema
from ude.runs.config import Config
from ude.runs.setup import prepare

_SOLVED = 64


def describe(config: Config) -> Iterator[str]:
    if config.keys.petab is not None:
        yield from petab.describe(config)
        return
    spec, solver, given = config.keys.model, config.keys.solver, config.keys.data
    unknowns = {**spec.parameters, **{f"{k}(0)": v for k, v in spec.states.items()}}
    estimated = [
        name + (" for each id" if value.per or value.pool or value.correlated else "")
        for name, value in unknowns.items()
        if isinstance(value, schema.Estimated)
    ]
    has_data = given is not None and (given.path or given.generate or not config.keys.simulate)
    if has_data and (estimated or spec.networks or spec.python):
        setup = prepare(config)
        setup.options()
        parts, data = setup.parts, setup.data
        yield from _data("Data", data)
        yield from _data("Test data", setup.test) if setup.test else ()
        if config.keys.simulate is not None:
            ensemble(config)
    elif config.keys.attractors is not None and config.keys.simulate is None:
        parts, data, _ = read_sweep(config)
        yield from _data("Sweep", data)
    else:
        parts, data = ensemble(config)
        yield from _data("Simulation", data)

    if parts.states:
        hidden = [s for s in parts.states if s not in parts.sources and data.points]
        some = f" (not observed directly: {listing(hidden)})" if hidden else ""
        yield f"States: {listing(parts.states)}{some}"
    if not parts.is_python:
        yield f"Estimated: {listing(estimated)}"
    for name, network in parts.equations.networks.items():
        count = sum(np.size(part) for part in (*network.weights, *network.biases))
        yield f"Network {name}: {'-'.join(map(str, network.sizes))}, {count:,} weights"

    if not parts.states:
        parts = forward.columns_as_states(parts, data)
    data = data.take(np.arange(min(len(data), _SOLVED)))
    run = forward.simulate(parts, data, solver)
    yield f"Engine: {run.engine}, on the {run.device.upper()}, in {solver.precision}"
    yield f"  why: {run.reason}"
    if failure := forward.explain_failure(parts, data, solver, run):
        raise UdeError(f"The config is valid, but the model fails at its guesses.\n{failure}")
    yield f"At the guesses: {run.method} takes up to {run.steps.max():,} steps a trajectory."


def _extent(data: Dataset) -> str:
    count = "1 trajectory" if len(data) == 1 else f"{len(data):,} trajectories"
    return f"{count}, t from {data.t0.min():.10g} to {max(t[-1] for t in data.ts):.10g}"


def _data(title: str, data: Dataset) -> Iterator[str]:
    yield f"{title}: {_extent(data)}"
    for name, values in frames.named(data.columns, data.ys) if data.points else ():
        seen = values[np.isfinite(values)]
        spread = (
            f", from {seen.min():.6g} to {seen.max():.6g}, mean {seen.mean():.6g}"
            if len(seen)
            else ""
        )
        yield f"  {name}: {len(seen):,} observations{spread}"
    for name, signals in data.inputs.items():
        yield f"  input {name} ({signals[0].kind}): {sum(np.size(s.ts) for s in signals):,} values"
    for state, doses in data.doses.items():
        amounts = np.concatenate([d.amounts for d in doses])
        yield f"  doses to {state}: {len(amounts):,}, adding up to {amounts.sum():.6g}"
    if data.resets:
        intervals = np.concatenate([each.intervals for each in data.resets])
        yield f"  resets: {np.sum(intervals == 0):,}; steady states: {np.sum(intervals > 0):,}"
    if data.covariates:
        yield f"  covariates: {listing(data.covariates)}"
