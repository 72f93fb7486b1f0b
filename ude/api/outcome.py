"""A fit beside its data and, if it has one, its config: all that a `Result` holds."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import PyTree

from ude.data import frames
from ude.data.dataset import Dataset
from ude.fitting.results.predict import Prediction, aligned, predict
from ude.fitting.results.record import Fit
from ude.models.switches import Breaks
from ude.optim.monitor import Progress
from ude.runs import forward
from ude.runs.setup import Setup
from ude.runs.summary import summarise


@dataclass(frozen=True)
class Origin:
    """The config that a fit came from, as it stood when the fit began."""

    setup: Setup
    name: str
    text: str
    tables: dict[str, bytes]
    """The data files, by their names in the run folder."""
    source: str | None = None
    """A hash of the file of a model that is Python code."""


@dataclass(frozen=True)
class Outcome:
    record: Fit
    data: Dataset
    test: Dataset | None
    test_args: PyTree = None
    warmup: int = 0
    origin: Origin | None = None
    cross_validation: dict[str, Any] | None = None

    @property
    def axes(self) -> dict[str, str]:
        """The names of the time and id columns."""
        keys = self.origin.setup.config.keys.data if self.origin else None
        return {"time": keys.time if keys else "t", "id": (keys.id if keys else None) or "id"}

    def summary(self) -> dict[str, Any]:
        order = self.origin.setup.declared.names if self.origin else ()
        return summarise(self.record, order) | {"cross_validation": self.cross_validation}

    def history(self) -> pd.DataFrame:
        return pd.DataFrame(self.record.history, columns=pd.Index(Progress._fields))

    def predict(self, data: Dataset, **options: Any) -> Prediction:
        record = self.record
        if self.origin and isinstance(record.task.layout.system.breaker, Breaks):
            # The switches were counted over the fitted span, and these data may reach past it.
            breaks = self.switches(data)
            task = eqx.tree_at(lambda task: task.layout.system.breaker, record.task, breaks)
            record = dataclasses.replace(record, task=task)
        return predict(record, data, **options)

    def switches(self, data: Dataset) -> Breaks | None:
        """The fitted model's switches over `data`, with room for every trajectory's values."""
        assert self.origin is not None
        model, own = self.record.model, {}
        for name, value in model.parameters.items():
            if np.ndim(value):
                rows = dict(zip(self.record.ids, value, strict=True))
                own[name] = np.array([rows.get(id, np.median(value)) for id in data.ids])
        with jax.enable_x64():
            return forward.breaks_for(self.origin.setup.parts, data, model=model, args=own)

    def frame(self, data: Dataset, prediction: Prediction) -> pd.DataFrame:
        names, states = self.record.columns, self.record.states
        columns = frames.named(names, prediction.columns)
        if (bands := prediction.bands) is not None:
            lower = frames.named(bands.names, bands.lower, "_lower")
            upper = frames.named(bands.names, bands.upper, "_upper")
            columns += [*lower[: len(names)], *upper[: len(names)]]
        if data.points:
            columns += frames.named(names, aligned(data, names).ys, "_observed")
        if bands is None:
            direct = self.record.task.layout.system.plan.direct
            each = frames.named(states, prediction.states)
            columns += [column for i, column in enumerate(each) if i not in direct]
        else:
            each = zip(frames.named(bands.names, bands.values), lower, upper, strict=True)  # pyright: ignore[reportPossiblyUnboundVariable]
            columns += [column for three in list(each)[len(names) :] for column in three]
        return frames.long_frame(data, columns, **self.axes)
