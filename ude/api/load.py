"""`load`: from a run folder to a result."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from ude.api import saving
from ude.api.outcome import Origin, Outcome
from ude.api.petab_result import open_petab
from ude.api.result import Result, result_of
from ude.api.viewing import Viewer
from ude.core.errors import InputError
from ude.data import store as data_store
from ude.data.text import decode, read_bytes
from ude.fitting import store as fit_store
from ude.report import store as view_store
from ude.report.view import View
from ude.runs import folder
from ude.runs.code import load_model, split_reference
from ude.runs.config import read_config
from ude.runs.declarations import declare
from ude.runs.setup import rebuild


def load(
    path: "str | os.PathLike[str]",
    *,
    model: Any = None,
    y0: PyTree = None,
    observe: Callable[..., Any] | None = None,
    breaks: Any = None,
    events: Any = None,
) -> Result:
    """Open a run folder. None of its contents is run as code.

    Args:
        model: For a run whose model is Python code: that model, or "file.py:make_model".
        y0, observe, breaks, events: For a run that `fit` made: as they were given to it.
    """
    path = Path(path)
    if folder.read_summary(path).get("loss") == "petab":
        return open_petab(path, model, y0, observe, breaks, events)
    state = folder.read_json(path / saving.STATE)
    problem = {"y0": y0, "observe": observe, "breaks": breaks, "events": events}
    try:
        outcome = _open(path, state, model, problem)
    except (KeyError, IndexError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path}: the run is damaged ({type(error).__name__}: {error})."
        ) from error
    try:
        view = stored_view(path)
    except InputError:
        view = None  # It only saves time: the fit itself can give all of it again.
    if view is not None:
        view.trace = lambda split, ids: Viewer(outcome).trace(split, ids)
    return result_of(outcome, view)


def stored_view(path: Path) -> View | None:
    """What the run's report shows, if that was written. It needs no model."""
    summary, file = folder.read_summary(path), path / saving.VIEW
    return view_store.restore(file, path.resolve().name, summary) if file.exists() else None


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
    return Outcome(record, data, test, None, state["warmup"], origin, state["cross_validation"])
