"""Everything that the stages of one fit share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ude.data.dataset import Dataset
from ude.fitting.batches import Piece, pack, whole
from ude.fitting.monitor import Monitor
from ude.fitting.options import Options
from ude.fitting.programs import Run, run
from ude.fitting.task import Task
from ude.fitting.transitions import row_by_row


@dataclasses.dataclass(frozen=True)
class Context:
    task: Task
    data: Dataset
    args: PyTree
    """With one leading row for each trajectory."""
    options: Options
    monitor: Monitor
    slowness: float = 1.0
    """How many times the usual a solve costs. Optional effort shrinks by as much."""

    def with_task(self, **changes: object) -> "Context":
        return dataclasses.replace(self, task=self.task.but(**changes))

    def rng(self, purpose: int) -> np.random.Generator:
        """Each purpose has its own stream, so that one stage's draws never shift another's."""
        return np.random.default_rng([self.options.seed, purpose])

    def packed(self, pieces: Sequence[Piece]) -> "Context":
        task, shift = self.task, self.task.solver.precision == "float32"
        batches = pack(self.data, self.args, task.layout.system.plan, pieces, shift)
        if task.loss.kind == "transitions":
            batches = tuple(row_by_row(batch, task.layout.system.plan) for batch in batches)
        return self.with_task(batches=batches)

    def on(self, data: Dataset, args: PyTree) -> "Context":
        """The same system beside other data."""
        other = dataclasses.replace(self, data=data, args=args)
        return other.with_task(count=len(data)).packed(whole(data))

    def subset(self, rows: np.ndarray) -> "Context":
        if len(rows) == len(self.data):
            return self
        other = self.on(self.data.take(rows), jax.tree.map(lambda a: a[rows], self.args))
        return other.with_task(layout=self.task.layout.listing(rows))

    def sample(self, most: int) -> np.ndarray:
        """The rows of at most `most` trajectories."""
        return np.sort(self.rng(0).permutation(len(self.data))[:most])

    def run(self, z: np.ndarray, weight: np.ndarray | None = None) -> list[Run]:
        """A run at the observed rows. It is free, but under the loss "transitions"."""
        weight = self.task.loss.first_weight if weight is None else weight
        return run(self.task, z, weight, self.monitor)

    def trace(self, z: np.ndarray) -> list[Run]:
        """A free run at every row."""
        batches = tuple(batch.everywhere() for batch in self.task.batches)
        return self.with_task(batches=batches).run(z)

    def unpad(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Each trajectory's rows, from one padded array for each batch."""
        found = {}
        for batch, array in zip(self.task.batches, arrays, strict=True):
            for i, rows in zip(batch.trajectory.tolist(), array, strict=True):
                found[i] = rows[: len(self.data.ts[i])] if np.ndim(rows) else rows
        return [found[i] for i in range(len(self.data))]

    def states(self, z: np.ndarray) -> list[np.ndarray]:
        """The best knowledge of the states at every row: observed, or else simulated."""
        runs = self.trace(z)
        paths = self.unpad([np.array(run.solution.ys, np.float64) for run in runs])
        starts = self.unpad([run.start[:, None] for run in runs])
        direct = self.task.layout.system.plan.direct
        for path, start, t, y in zip(paths, starts, self.data.ts, self.data.ys, strict=True):
            path[:] = np.where(np.isfinite(path), path, start)
            for column, state in enumerate(direct):
                seen = np.isfinite(y[:, column])
                if state is not None and seen.any():
                    path[:, state] = np.interp(t, t[seen], y[seen, column])
        return paths
