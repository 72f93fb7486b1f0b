"""`train` and `load`: from a config, or a run folder, to a result."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from ude.api import saving
from ude.api.fit import fit
from ude.api.outcome import Origin, Outcome
from ude.api.result import Result, outcome_of, result_of
from ude.core.errors import InputError, UdeError
from ude.data import store as data_store
from ude.data.text import decode, read_bytes
from ude.fitting import store as fit_store
from ude.fitting.monitor import Progress
from ude.models.switches import Breaks
from ude.runs import folder, forward
from ude.runs.code import load_model, split_reference
from ude.runs.config import read_config
from ude.runs.declarations import declare
from ude.runs.resolved import resolved
from ude.runs.setup import Setup, prepare, rebuild

Watch = Callable[[Progress], bool | None]


def train(
    config: "str | os.PathLike[str]",
    overrides: Sequence[str] = (),
    *,
    out: "str | os.PathLike[str] | None" = None,
    overwrite: bool = False,
    progress: Watch | None = None,
) -> Result:
    """Fit the model of a YAML config to its data.

    Args:
        overrides: Changes to the config, each written as "key.path=value".
        out: A run folder to write. It is checked before the fit begins.
        overwrite: Whether to replace a run that `out` already holds.
        progress: As in `fit`.
    """
    keys = read_config(config, overrides)
    with folder.claim(Path(out), overwrite=overwrite) if out else contextlib.nullcontext() as path:
        result = fit_setup(prepare(keys), progress)
        if path is not None:
            write_run(result, path)
    return result


def write_run(result: Result, path: Path) -> None:
    saving.write_run(outcome_of(result), path)


def fit_setup(setup: Setup, progress: Watch | None) -> Result:
    config, parts, problem = setup.config, setup.parts, setup.problem()
    names = {role: role + (path.suffix.lower() or ".csv") for role, path in setup.files.items()}
    tables = {names[role]: read_bytes(path) for role, path in setup.files.items()}
    origin = Origin(setup, config.name, resolved(config, names), tables)
    try:
        result = fit(
            parts.model,
            setup.data,
            states=parts.states or None,
            test=setup.test,
            warmup=setup.warmup,
            progress=progress,
            **problem,
            **setup.options(),
        )
    except InputError:
        raise
    except UdeError as error:
        raise UdeError(f"{error}\n{_failure_at_guesses(setup)}".strip()) from None
    outcome = dataclasses.replace(outcome_of(result), origin=origin)
    if isinstance(planned := problem["breaks"], Breaks):
        needed = outcome.switches(setup.data)
        if needed is not None and not planned.has_room_for(needed):
            outcome.record.notes.append(
                "The fitted model switches far more often than at its guesses, so the fit could "
                "not land on every switch. Fit again, with these estimates as the guesses."
            )
    return result_of(outcome)


def _failure_at_guesses(setup: Setup) -> str:
    parts, solver = setup.parts, setup.config.keys.solver
    if parts.is_python:
        return ""
    data = setup.data.take(range(min(len(setup.data), 64)))
    failure = forward.explain_failure(parts, data, solver, forward.simulate(parts, data, solver))
    return failure and f"At the guesses: {failure}"


def load(
    path: "str | os.PathLike[str]",
    *,
    model: Any = None,
    y0: PyTree = None,
    observe: Callable[..., Any] | None = None,
    breaks: Any = None,
) -> Result:
    """Open a run folder. None of its contents is run as code.

    Args:
        model: For a run whose model is Python code: that model, or "file.py:make_model".
        y0, observe, breaks: For a run that `fit` made: as they were given to it.
    """
    path = Path(path)
    folder.read_summary(path)
    state = folder.read_json(path / saving.STATE)
    try:
        return result_of(
            _open(path, state, model, {"y0": y0, "observe": observe, "breaks": breaks})
        )
    except (KeyError, IndexError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path}: the run is damaged ({type(error).__name__}: {error})."
        ) from error


def _open(path: Path, state: dict[str, Any], model: Any, problem: dict[str, Any]) -> Outcome:
    raw = read_bytes(path / saving.DATA)
    if hashlib.sha256(raw).hexdigest() != state["data_sha256"]:
        raise InputError(f"{path / saving.DATA}: the file is not the one that was saved.")
    arrays, origin = safetensors.numpy.load(raw), None
    data = data_store.restore(arrays, state["train"], "train")
    test = data_store.restore(arrays, state["test"], "test") if "test" in state else None
    config = read_config(path / "config.yaml")
    needs_code = config.keys.model.python is not None
    if needs_code and model is None:
        raise InputError(
            f"{path}: this run's model is Python code ({config.keys.model.python}), which is "
            "never run unasked.\nGive it with --model file.py:make_model, or model= in Python."
        )
    if not needs_code and model is not None:
        raise InputError(f"{path}: this run's model is in its config.\nOpen it without a model.")
    if isinstance(model, str):
        file, name = split_reference(model)
        model = load_model(Path(file), name, config.keys.fit.seed)
    if state["name"] is not None:
        if given := [name for name, value in problem.items() if value is not None]:
            raise InputError(f"{path}: this run's config sets {given[0]}.\nOpen it without that.")
        setup = rebuild(declare(config), data, test, {}, model)
        model, problem = setup.parts.model, setup.problem()
        text = decode(read_bytes(path / "config.yaml"), str(path))
        kept = [p for p in path.iterdir() if p.name in state["tables"] and not p.is_symlink()]
        origin = Origin(setup, state["name"], text, {p.name: read_bytes(p) for p in kept})
    weights = safetensors.numpy.load(read_bytes(path / saving.WEIGHTS))
    record = fit_store.restore(weights, state["fit"], model, **problem)
    return Outcome(record, data, test, None, state["warmup"], origin)
