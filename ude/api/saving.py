"""Writes a run folder of format 1."""

import dataclasses
import hashlib
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from ude.api.outcome import Outcome
from ude.api.viewing import Viewer, config_of
from ude.data import frames
from ude.data import store as data_store
from ude.fitting import store as fit_store
from ude.report import store as view_store
from ude.runs import folder

WEIGHTS, DATA, STATE = "weights.safetensors", "data.safetensors", "state.json"
VIEW = "report.safetensors"
_DERIVED = ("predictions.csv", "report.html", VIEW, "discovered.yaml", "discovered.json")


def write_run(outcome: Outcome, path: Path) -> None:
    """What reopens the fit goes first, so a fault in the plots cannot lose it."""
    weights, facts = fit_store.dump(outcome.record)
    state: dict[str, Any] = {"format": folder.FORMAT, "fit": facts, "warmup": outcome.warmup}
    arrays: dict[str, np.ndarray] = {}
    # A test set with its own args cannot be predicted again without them.
    for name, data in (("train", outcome.data), ("test", outcome.test)):
        if data is not None and (name == "train" or outcome.test_args is None):
            own, state[name] = data_store.dump(data, name)
            arrays |= own
    data_bytes = safetensors.numpy.save(arrays)
    origin = outcome.origin
    tables: dict[str, Any] = dict(origin.tables) if origin else {}
    state |= {
        "name": origin.name if origin else None,
        "tables": list(tables),
        "cross_validation": outcome.cross_validation,
        "data_sha256": hashlib.sha256(data_bytes).hexdigest(),
        "versions": {name: _version(name) for name in ("ude", "jax", "diffrax", "numpy")},
    }
    if not any(name.startswith("data.") for name in tables):
        tables["data.csv"] = lambda file: frames.write_csv(_observations(outcome), file)
    files = {
        **tables,
        "config.yaml": config_of(outcome),
        "history.csv": lambda file: frames.write_csv(outcome.history(), file),
        WEIGHTS: safetensors.numpy.save(weights),
        DATA: data_bytes,
        STATE: folder.to_json(state),
        folder.SUMMARY: folder.to_json(outcome.summary()),
    }
    folder.write_files(path, files, stale=_DERIVED)
    folder.write_files(path, _shown(outcome, origin.name if origin else path.resolve().name))


def _observations(outcome: Outcome) -> pd.DataFrame:
    data = outcome.data
    columns = [*frames.named(data.columns, data.ys), *frames.covariate_columns(data)]
    return frames.long_frame(data, columns, **outcome.axes)


def _shown(outcome: Outcome, title: str) -> dict[str, folder.Content]:
    # Matplotlib is slow to import, and only saving needs it.
    from ude.report.pages import fit_page

    viewer = Viewer(outcome)
    view, tables = dataclasses.replace(viewer.view(), name=title), []
    for split, data in viewer.data.items():
        table = outcome.frame(data, viewer.predictions[split])
        role = np.where(view.splits[split].warmup & (not view.stepwise), "warmup", split)
        tables.append(table.assign(**{"split_" if "split" in table else "split": role}))
    return {
        "predictions.csv": lambda file: frames.write_csv(pd.concat(tables), file),
        "report.html": fit_page(view),
        VIEW: view_store.dump(view),
    }


def _version(package: str) -> str | None:
    """None for a checkout that is run without being installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
