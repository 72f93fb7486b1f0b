"""What `fit`, `train` and `load` return."""

import functools
import os
import warnings
from pathlib import Path
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from ude.api.outcome import Outcome
from ude.api.saving import write_run
from ude.api.viewing import Viewer
from ude.core.errors import InputError, UdeWarning
from ude.core.solution import Status, succeeded
from ude.data.continuing import continued
from ude.data.dataset import Dataset
from ude.fitting.problem.preparing import check_inputs_reach, check_new_data
from ude.fitting.results.predict import aligned
from ude.report import page, table
from ude.report.view import View
from ude.runs import folder, summary
from ude.runs.tables import read_dataset


class Result:
    """A fitted model, with its data and scores. Printing it shows the estimates.

    It comes from `fit`, `train` or `load`, and is not made directly.
    """

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def __repr__(self) -> str:
        return summary.as_text(self.summary)

    def _repr_html_(self) -> str:
        facts = self.summary
        return page.in_notebook(
            page.paragraph(summary.headline(facts)),
            page.tables(*summary.tables(facts)),
            *map(page.paragraph, facts["notes"]),
        )

    @functools.cached_property
    def _view(self) -> View:
        return Viewer(self._outcome).view()

    @property
    def model(self) -> Any:
        """The model with its estimates in place, in JAX's default float type.

        A value that is estimated for each id has a leading axis of trajectories.
        """
        return jax.tree.map(
            lambda leaf: jnp.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf,
            self._outcome.record.model,
        )

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        return self._outcome.summary()

    @property
    def history(self) -> pd.DataFrame:
        """The loss through each stage of the fit."""
        return self._outcome.history()

    @property
    def scores(self) -> pd.DataFrame:
        """The errors of the model, and of its baselines, on each part of the data."""
        return table.scores(self.summary)

    def to_frame(self) -> pd.DataFrame:
        """One row for each estimate, with its 95 % interval.

        Its `kind` is `shared`, `own` (with an `id`), or a population's `typical` or `sd`.
        """
        return table.estimates(self.summary)

    def residuals(self) -> pd.DataFrame:
        """One row for each fitted observation, with its residual in units of the noise.

        A population adds the prediction at the typical values, and the weighted residual.
        """
        view = self._view
        split, check = view.splits["train"], view.check
        rows, c = np.nonzero(split.scored)
        arrays = {"observed": split.observed, "predicted": split.predicted, "scaled": split.scaled}
        arrays |= {"typical": check.typical, "weighted": check.weighted} if check else {}
        keys = {"id": np.array(split.ids)[split.owner[rows]], "time": split.ts[rows]}
        values = {name: np.nan if x is None else x[rows, c] for name, x in arrays.items()}
        return pd.DataFrame(keys | {"column": np.array(view.columns)[c]} | values)

    def predict(
        self,
        data: "Dataset | pd.DataFrame | str | os.PathLike[str] | ArrayLike | None" = None,
        *,
        times: ArrayLike | None = None,
        args: PyTree = None,
        warmup: int = 0,
        bands: bool | Literal["observations"] = False,
    ) -> pd.DataFrame:
        """Run the fitted model freely, and return one row for each trajectory and time.

        Args:
            data: The trajectories; by default those that were fitted. A run from a config also
                takes a table that is laid out as its own. Plain numbers are taken as `times`.
            times: Times to predict at, in place of the data's.
            args: As in `fit`, for trajectories that were not fitted.
            warmup: How many first rows of each trajectory set its estimated initial values.
            bands: True adds the 95 % band of each curve, hidden state and definition. With
                "observations", a column's band is that of a new measurement.
        """
        outcome = self._outcome
        if bands not in (True, False, "observations"):
            raise InputError(f'bands is {bands!r}. Give True for the curves, or "observations".')
        if bands == "observations" and outcome.record.task.loss.likelihood.stepwise:
            raise InputError('Under the loss "transitions", only the curves have bands: give True.')
        if isinstance(data, pd.DataFrame | str | os.PathLike):
            if outcome.origin is None:
                raise InputError("Read the table with ude.read_data first, and pass the Dataset.")
            source = data if isinstance(data, pd.DataFrame) else Path(data)
            data = read_dataset(
                outcome.origin.setup.declared, source, like=outcome.data, optional=True
            ).data
        elif data is not None and not isinstance(data, Dataset):
            if times is not None:
                raise InputError("The times are given twice.\nGive them once, as times=.")
            data, times = None, data
        if warmup < 0 or (warmup and times is not None):
            raise InputError("warmup counts the data's own rows, from 0, and cannot go with times.")
        if data is None:
            data = outcome.data
        else:
            sources = outcome.record.task.layout.system.plan.from_data
            if not warmup:
                data = continued(outcome.data, data, [c is not None for c in sources])
            new = aligned(data, outcome.record.columns)
            check_new_data(outcome.record.task.layout, outcome.data, new, warmup)
        if times is not None:
            own, data = (
                data,
                data.at_table_times(times if isinstance(times, list) else np.asarray(times)),
            )
            check_inputs_reach(own, data)
        prediction = outcome.predict(data, args=args, warmup=warmup, bands=bands)
        failed = np.flatnonzero(~np.asarray(succeeded(prediction.status)))
        if len(failed):
            warnings.warn(
                f"{len(failed)} of {len(data)} trajectories failed, and are empty from there on. "
                f'The first is "{data.ids[failed[0]]}": {Status(prediction.status[failed[0]])}.',
                UdeWarning,
                stacklevel=2,
            )
        frame = outcome.frame(data, prediction)
        frame.attrs = {"trajectories": len(data), "failed_trajectories": len(failed)}
        return frame

    def save(self, path: "str | os.PathLike[str]", *, overwrite: bool = False) -> Path:
        """Write a run folder, which `ude.load` opens. It replaces a run only with `overwrite`."""
        with folder.claim(Path(path), overwrite=overwrite) as claimed:
            self._write(claimed)
        return claimed

    def _write(self, path: Path) -> None:
        write_run(self._outcome, path)


def write_claimed(result: Result, path: Path) -> None:
    result._write(path)


def outcome_of(result: Result) -> Outcome:
    return result._outcome


def view_of(result: Result) -> View:
    return result._view


def result_of(outcome: Outcome, view: View | None = None) -> Result:
    result = Result(outcome)
    if view is not None:
        result.__dict__["_view"] = view
    return result
