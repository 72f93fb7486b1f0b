"""Writes a run folder of format 1."""

import hashlib
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import safetensors.numpy

from ude.api.outcome import Outcome
from ude.data import frames
from ude.data import store as data_store
from ude.data.dataset import Dataset
from ude.fitting import store as fit_store
from ude.fitting.predict import aligned
from ude.runs import folder
from ude.runs.resolved import to_yaml

WEIGHTS, DATA, STATE = "weights.safetensors", "data.safetensors", "state.json"
_SHOWN = ("predictions.csv", "report.html")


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
    config = origin.text if origin else _python_config(outcome)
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
        "config.yaml": config,
        "history.csv": lambda file: frames.write_csv(outcome.history(), file),
        WEIGHTS: safetensors.numpy.save(weights),
        DATA: data_bytes,
        STATE: folder.to_json(state),
        folder.SUMMARY: folder.to_json(outcome.summary()),
    }
    folder.write_files(path, files, stale=_SHOWN)
    folder.write_files(
        path, _shown(outcome, origin.name if origin else path.resolve().name, config)
    )


def _observations(outcome: Outcome) -> pd.DataFrame:
    data = outcome.data
    columns = [*frames.named(data.columns, data.ys), *frames.covariate_columns(data)]
    return frames.long_frame(data, columns, **outcome.axes)


def _python_config(outcome: Outcome) -> str:
    """A record of a fit that was made in Python. It describes the fit, but cannot run it."""
    model, solver = outcome.record.model, outcome.record.task.solver
    kind = model if hasattr(model, "__qualname__") else type(model)
    return "# This fit was made in Python. Open it with ude.load(folder, model=...).\n" + to_yaml(
        {
            "model": {"python": f"{kind.__module__}:{kind.__qualname__}"},
            "data": {"path": "data.csv", "time": "t"}
            | ({} if outcome.data.single else {"id": "id"}),
            "fit": {"loss": outcome.record.loss},
            "solver": {"rtol": float(solver.rtol), "precision": solver.precision},
        }
    )


def _shown(outcome: Outcome, title: str, config: str) -> dict[str, folder.Content]:
    # Matplotlib is slow to import, and only saving needs it.
    from ude.report.fit_page import Split, fit_page

    record, args = outcome.record, {"training": None, "test": outcome.test_args}
    splits, tables = [], []
    for name, data, warmup in (
        ("training", outcome.data, 0),
        ("test", outcome.test, outcome.warmup),
    ):
        if data is not None:
            data = aligned(data, record.columns)
            splits.append(
                Split(name, data, outcome.predict(data, args=args[name], warmup=warmup), warmup)
            )
            table = outcome.frame(data, splits[-1].prediction)
            rank = np.concatenate([np.arange(len(t)) for t in data.ts])
            role = np.where(rank < warmup, "warmup", name.removesuffix("ing"))
            tables.append(table.assign(**{"split_" if "split" in table else "split": role}))

    def curves(data: Dataset, split: Split, rows: np.ndarray) -> Any:
        own = args[split.name] if data.single else jax.tree.map(lambda a: a[rows], args[split.name])
        return outcome.predict(data, args=own, warmup=split.warmup, bands=True)

    page = fit_page(
        title,
        outcome.summary(),
        splits,
        curves,
        states=record.states,
        history=record.history,
        terms=outcome.terms(),
        time=outcome.axes["time"],
        config=config,
    )
    return {
        "predictions.csv": lambda file: frames.write_csv(pd.concat(tables), file),
        "report.html": page,
    }


def _version(package: str) -> str | None:
    """None for a checkout that is run without being installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
