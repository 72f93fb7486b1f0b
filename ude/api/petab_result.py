"""What `train` and `load` return for a PEtab problem."""

import copy
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from ude.analysis.inference.target import Target
from ude.api.result import Result
from ude.api.saving import VIEW
from ude.core.errors import InputError
from ude.data.frames import write_csv
from ude.formats.petab import views
from ude.formats.petab.parameters import Values
from ude.formats.petab.problem import PetabProblem
from ude.formats.petab.target import target_of
from ude.optim.monitor import Progress
from ude.report import store
from ude.report.view import Curve, Size, Split, View
from ude.runs import folder
from ude.runs.forward import on_device
from ude.runs.petab import PetabFit, config_text, write_fit


class PetabResult(Result):
    """A fitted PEtab problem. `problem.simulate(result.values)` gives its simulation table."""

    def __init__(self, fit: PetabFit) -> None:
        self._fit = fit
        self.problem = PetabProblem(fit.posterior)

    @property
    def _outcome(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        raise InputError(
            "This needs the fit of a config or of a Python model, not that of a PEtab problem.\n"
            "A config can take the problem's SBML file as its physics: see `model.sbml`."
        )

    def _target(self) -> Target:
        return target_of(self._fit.posterior, self._fit.vector)

    @functools.cached_property
    def _view(self) -> View:
        return petab_view(self._fit)

    @property
    def values(self) -> Values:
        """Every parameter and weight after the fit, laid out as `problem.nominal` is."""
        return self._fit.posterior.table.values(self._fit.vector.copy())

    @property
    def model(self) -> Any:
        """The right-hand side in the first experiment, with the estimates in place."""
        return views.model(self._fit.posterior, self._fit.vector, self._fit.terms())

    @property
    def summary(self) -> dict[str, Any]:
        return copy.deepcopy(self._fit.summary)

    @property
    def history(self) -> pd.DataFrame:
        return pd.DataFrame(self._fit.history, columns=pd.Index(Progress._fields))

    def predict(
        self,
        data: Any = None,
        *,
        times: ArrayLike | None = None,
        args: PyTree = None,
        warmup: int = 0,
        bands: Any = False,
    ) -> pd.DataFrame:
        """PEtab's simulation table, for the measurements or at `times`."""
        is_table = isinstance(data, str | os.PathLike | pd.DataFrame) or hasattr(data, "ts")
        if is_table or args is not None or warmup or bands:
            raise InputError(
                "The fit of a PEtab problem predicts its own experiments, and takes only `times`.\n"
                "For others, write them as a problem and simulate that at `result.values`."
            )
        wanted: Any = times if data is None else data
        return self.problem.simulate(self.values, times=wanted)

    def _write(self, path: Path) -> None:
        """What reopens the fit goes first, so a fault in the plots cannot lose it."""
        from ude.report.pages import fit_page

        write_fit(self._fit, path, {"history.csv": lambda file: write_csv(self.history, file)})
        folder.write_files(
            path, {"report.html": fit_page(self._view), VIEW: store.dump(self._view)}
        )


_CURVE_POINTS = 300


def petab_view(fit: PetabFit) -> View:
    """Measurements of a steady state have no place on an axis of time, and are kept apart."""
    posterior, terms = fit.posterior, fit.terms()
    data = views.dataset(posterior, terms, posterior.noise.measured)
    predicted = views.dataset(posterior, terms, np.asarray(terms.run.simulated)).ys
    owner = np.repeat(np.arange(len(data)), [len(t) for t in data.ts])
    arrays = (np.concatenate(each) for each in (data.ts, data.ys, predicted))
    train = Split(list(data.ids), owner, next(arrays), next(arrays), next(arrays), owner < 0)

    def trace(split: str, ids: list[str]) -> dict[str, Curve]:
        spans = zip(data.ids, data.t0, data.ts, strict=True)
        times = {id: np.linspace(t0, t[-1], _CURVE_POINTS) for id, t0, t in spans if id in ids}
        if split != "train" or not times:
            return {}
        with on_device(fit.config.keys.solver):
            dense = posterior.at(times)
            simulated = dense.evaluate(fit.vector).run.simulated
        curves = {id: np.full((_CURVE_POINTS, len(data.columns)), np.nan) for id in times}
        for experiment in dense.program.experiments:
            for rows in np.reshape(experiment.rows, (-1, _CURVE_POINTS)):
                column = dense.files.tables["measurement"][rows[0]].text("observableId")
                curves[experiment.id][:, data.columns.index(column)] = simulated[rows]
        return {id: Curve(times[id], ys, ys * np.nan, ys * np.nan) for id, ys in curves.items()}

    count = len(posterior.table.free)
    return View(
        name=fit.config.name,
        summary=fit.summary,
        config=config_text(fit.config),
        time="time",
        id="experiment",
        columns=list(data.columns),
        hidden=[],
        single=len(data) == 1,
        continued=False,
        size=Size(count, int(posterior.space.is_weight.sum()), count),
        history=fit.history,
        splits={"train": train},
        learn=list,
        trace=trace,
        steady=np.sort(posterior.noise.measured[np.isinf(posterior.program.times)]).tolist(),
    )
