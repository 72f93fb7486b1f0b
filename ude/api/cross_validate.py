"""`cross_validate`: one fit for each fold, scored on what it did not see."""

from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import PyTree

from ude.api.fit import fit
from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.fitting import journal
from ude.fitting.folds import make_folds
from ude.fitting.monitor import Monitor
from ude.fitting.planning import trajectory_args


def cross_validate(
    model: Any,
    data: Dataset,
    *,
    by: str = "future",
    folds: int = 3,
    args: PyTree = None,
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """Each fold's test RMSE, beside those of the physics alone and of a naive forecast.

    Args:
        by: "trajectory" tests each trajectory once. "future" cuts the second half of each time
            span into equal parts, and forecasts each from all that precedes it.
        args, seed, options: As in `fit`.
    """
    if "test" in options or "test_args" in options:
        raise InputError("cross_validate makes its own test data. Leave out test=.")
    place = {name: row for row, name in enumerate(data.ids)}

    def args_of(part: Dataset) -> PyTree:
        if args is None or data.single:
            return args
        rows = np.array([place[name] for name in part.ids])
        return jax.tree.map(lambda a: a[rows], trajectory_args(args, data))

    def scores(train: Dataset, test: Dataset) -> dict[str, Any]:
        given = {"args": args_of(train), "test": test, "test_args": args_of(test), "seed": seed}
        summary = fit(model, train, **given, **options).summary
        baselines = {name: score["rmse"] for name, score in summary["baselines"].items()}
        return {key: summary["test"][key] for key in ("rmse", "points", "failed")} | baselines

    monitor, parts = Monitor(journal=journal.active()), list(make_folds(data, by, folds, seed))
    table = [monitor.once("fold", k, partial(scores, *each)) for k, each in enumerate(parts)]
    return pd.DataFrame(table).rename_axis("fold")
