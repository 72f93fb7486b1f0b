"""`write_sbml`: from a config, or a fit with no network, to an SBML file."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ude.api.result import Result, outcome_of
from ude.core.errors import InputError, UdeWarning
from ude.data.dataset import Dataset
from ude.formats.sbml.export import sbml_text
from ude.models.syntax import Expression
from ude.runs import folder, generate, opening, schema
from ude.runs.config import Config, read_config
from ude.runs.declarations import Declarations, declare
from ude.runs.schema import given_start
from ude.runs.setup import read_all
from ude.runs.values import as_number


def write_sbml(
    source: "str | os.PathLike[str] | Result | Any",
    path: "str | os.PathLike[str]",
    *,
    overwrite: bool = False,
) -> Path:
    """Write a model of expressions, with no network in it, as SBML Level 3.

    Args:
        source: A config, which is written at its guesses; or a run folder, a `Result` or what
            `discover` returned, at the estimates. For a run with networks, its discovered model.
    """
    path = Path(path)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path}: name a file, in a folder that exists.")
    if os.path.lexists(path) and not overwrite:
        fix = "Choose another name, or replace it with --overwrite (overwrite=True)."
        raise InputError(f"{path} exists.\n{fix}")
    folder.write_files(path.parent, {path.name: _text(*_model_of(source))})
    return path


def _model_of(source: Any) -> tuple[Config, Mapping[str, Any], Dataset | None]:
    """The config, the summary of its fit if it has one, and its data if those are at hand."""
    if not isinstance(source, str | os.PathLike):
        result = getattr(source, "result", source)
        if not isinstance(result, Result) or (origin := outcome_of(result).origin) is None:
            raise InputError("Only a model that a config's expressions define can become SBML.")
        return origin.setup.config, result.summary, origin.setup.data
    if not (run := Path(source)).is_dir():
        return read_config(source), {}, None
    summary, config = opening.whole_summary(run), opening.own_config(run)
    if config.keys.model.networks and (run / "discovered.yaml").is_file():
        return opening.own_config(run, "discovered.yaml"), {}, None
    return config, summary, None


def _start(declared: Declarations, time: str, dataset: Dataset | None) -> float:
    """The time of the initial values. To a model that does not read the time, 0 is as good."""
    config, keys = declared.config, declared.config.keys
    written = [*declared.definitions.values(), *declared.rates.values()]
    written += [each for event in declared.events.values() for each in event.expressions]
    if all({"t", time}.difference(declared.names).isdisjoint(each.names) for each in written):
        return 0.0
    if (start := given_start(keys)) is not None:
        return start
    if dataset is None and keys.data and keys.data.path:
        dataset = read_all(declare(config), fitting=False)[0]
    if dataset is None:
        spec = (keys.data and keys.data.generate) or keys.simulate
        at = ("simulate",) if spec is keys.simulate else ("data", "generate")
        return float(generate.sample_times(declared, spec, at)[0]) if spec else 0.0
    if dataset.t0.min() < dataset.t0.max():
        cause = "the model reads the time, and its trajectories start at different times."
        raise config.document.key_error(("data",), cause, "SBML has one start: set data.start.")
    return float(dataset.t0[0])


def _text(config: Config, summary: Mapping[str, Any], dataset: Dataset | None) -> str:
    declared, data, document = declare(config, observe=False), config.keys.data, config.document
    spec, time = declared.spec, data.time if data else "t"
    refused = {
        ("model", "python"): (spec.python, "Write the model as expressions."),
        ("model", "networks"): (spec.networks, "Find formulas for them with `ude discover`."),
        ("model", "constraints"): (spec.constraints, "Solve each for its state, under `define`."),
        ("model", "noise"): (spec.noise, "Remove it."),
        **{("model", "events", k, "stop"): (v.stop, "Remove it.") for k, v in spec.events.items()},
        **{
            ("data", key): (data and getattr(data, key), "Remove them, or write them in `t`.")
            for key in ("inputs", "doses")
        },
    }
    for at, (given, fix) in refused.items():
        if given:
            raise document.key_error(at, f"a model with `{at[-1]}` cannot become SBML.", fix)
    for written in (
        *declared.definitions.values(),
        *declared.rates.values(),
        *declared.initial.values(),
    ):
        for step in written.steps:
            if (step.kind, step.value) == ("call", "delay"):
                raise written.error(
                    "has a delay, which is not written as SBML.", step.start, step.end
                )
    for name in (name for name in declared.free_names() if name != time):
        cause = f'"{name}" is not declared in the model, so SBML would have no value for it.'
        raise document.key_error(("model",), cause, "Give it one under `parameters`.")

    def value(section: str, name: str, written: Any, fitted: Mapping[str, Any]) -> float:
        found = fitted.get(
            name, written.guess if isinstance(written, schema.Estimated) else written
        )
        if not isinstance(found, float | int):
            cause = f"{name} comes from each trajectory, but SBML holds one value."
            raise document.key_error(("model", section, name), cause, "Give it a number.")
        return float(found)

    initial: dict[str, float | Expression] = {}
    for name, written in spec.states.items():
        if name not in declared.initial:
            initial[name] = value("states", name, written, summary.get("initial", {}))
        else:
            number = as_number(declared.initial[name].text)
            initial[name] = declared.initial[name] if number is None else number
    fitted = summary.get("parameters", {})
    parameters = {k: value("parameters", k, v, fitted) for k, v in spec.parameters.items()}
    if start := _start(declared, time, dataset):
        message = (
            f"SBML's initial values hold at time 0, and this model's at {start:.10g}. So the "
            f"file's time counts from there, and its formulas have time + {start:.10g} for t."
        )
        warnings.warn(message, UdeWarning, stacklevel=3)
    return sbml_text(
        config.name,
        parameters,
        initial,
        declared.definitions,
        declared.rates,
        declared.events,
        time,
        start,
    )
