"""Writes a run folder of format 1.

state.json
    `versions` of ude and its libraries. `data_sha256`, `weights_sha256`, `config_sha256` and
    `model_sha256`, of the Python file. `train` and `test`: the names of ids, columns, inputs, doses
    and covariates. `fit`: the `seed`, solver, scores and history, and the `unknowns`, each as name,
    role, shape and whether each id has its own.
weights.safetensors
    Float64. `values` has the estimates end to end: those that are shared, then the typical value of
    the others, then each id's. `network.K.*` are the scales of network K. `posterior.*` and
    `limits` give bands and intervals, as `optima` and `optima.K.*` do for other optima. `pool` is
    the population's precision: a matrix, or its diagonal. A PEtab run has `values/NAME`.
data.safetensors
    Under `train.` and `test.`: `samples.ts` and `samples.ys` for all trajectories end to end, with
    their `samples.lengths`; likewise `inputs.K.*` and `doses.K.*`; and `t0`, `first` and
    `covariates.K`. If they apply: `resets.*`, `epochs`, `samples.censored`, `samples.regressors.K`,
    and `since`, the time of the row before the first.
report.safetensors
    `facts` is JSON text, which names the other arrays. It is only a cache.
checkpoint/progress.safetensors
    The latest estimates, as in weights.safetensors; `facts`, as JSON text; a `sha256` of it all;
    and the `journal` of finished steps, which only the code that wrote it reads.
discovered.json
    `verdict`, `equations`, `notes`, `seconds`, how many formulas were `refitted`, and the
    `candidates`, each with the fields of a `Candidate` from `form` to `rmse`.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ude.api.outcome import Origin, Outcome
from ude.api.viewing import Viewer, config_of
from ude.data import frames
from ude.data import store as data_store
from ude.data.dataset import Dataset
from ude.fitting.results import store as fit_store
from ude.report import store as view_store
from ude.runs import folder, provenance
from ude.runs.folder import CONFIG, STATE, WEIGHTS

DATA, VIEW = "data.safetensors", "report.safetensors"


def inputs(
    data: Dataset, test: Dataset | None, warmup: int, config: str, origin: Origin | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The files and the state of a run that are known before its fit."""
    tables = origin.tables if origin else {}
    state: dict[str, Any] = {
        "format": folder.FORMAT,
        "name": origin.name if origin else None,
        "versions": provenance.versions(),
        "warmup": warmup,
        "tables": list(tables),
    }
    arrays: dict[str, np.ndarray] = {}
    for name, each in (("train", data), ("test", test)):
        if each is not None:
            own, state[name] = data_store.dump(each, name)
            arrays |= own
    raw = folder.to_safetensors(arrays)
    state |= {
        "data_sha256": provenance.sha256(raw),
        "config_sha256": provenance.sha256(config.encode()),
        "model_sha256": origin.source if origin else None,
    }
    return {**tables, CONFIG: config, DATA: raw}, json.loads(folder.to_json(state))


def write_run(outcome: Outcome, path: Path) -> None:
    """What reopens the fit goes first, so a fault in the plots cannot lose it."""
    # A test set with its own args cannot be predicted again without them.
    origin, test = outcome.origin, outcome.test if outcome.test_args is None else None
    files, state = inputs(outcome.data, test, outcome.warmup, config_of(outcome), origin)
    arrays, facts = fit_store.dump(outcome.record)
    weights = folder.to_safetensors(arrays)
    state |= {"weights_sha256": provenance.sha256(weights), "fit": facts}
    if not any(name.startswith("data.") for name in state["tables"]):
        files["data.csv"] = lambda file: frames.write_csv(_observations(outcome), file)
    files |= {
        "history.csv": lambda file: frames.write_csv(outcome.history(), file),
        WEIGHTS: weights,
        STATE: folder.to_json(state | {"cross_validation": outcome.cross_validation}),
        folder.SUMMARY: folder.to_json(outcome.summary()),
    }
    folder.write_results(path, files)
    folder.write_files(path, _shown(outcome, origin.name if origin else path.resolve().name))


def _observations(outcome: Outcome) -> pd.DataFrame:
    data = outcome.data
    columns = frames.named(data.columns, data.ys)
    for c, codes in enumerate(np.concatenate(data.censored).T if data.censored else ()):
        if codes.any():
            signs, (name, ys) = np.array(["<=", "<", "", ">", ">="])[codes + 2], columns[c]
            columns[c] = name, np.where(np.isnan(ys), "", np.strings.add(signs, ys.astype(str)))
    columns += [(name, np.concatenate(each)) for name, each in data.regressors.items()]
    columns += frames.covariate_columns(data)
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
