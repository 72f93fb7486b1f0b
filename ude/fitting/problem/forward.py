"""The forward problem: a model beside its data, solved at given values of its unknowns."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from ude.data.dataset import Dataset
from ude.fitting.options import Options
from ude.fitting.problem.batches import Piece, pack, whole
from ude.fitting.problem.programs import Run, run
from ude.fitting.problem.task import Task
from ude.fitting.problem.transitions import row_by_row
from ude.optim.monitor import Monitor


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ForwardProblem:
    task: Task
    data: Dataset
    args: PyTree
    """With one leading row for each trajectory."""
    options: Options
    monitor: Monitor

    @classmethod
    def of(
        cls, task: Task, data: Dataset, args: PyTree, options: Options, monitor: Monitor
    ) -> Self:
        """From its parts, whatever a subclass's constructor takes."""
        made = object.__new__(cls)
        ForwardProblem.__init__(made, task, data, args, options, monitor)
        return made

    def but(self, **changes: Any) -> Self:
        return self.of(**(vars(self) | changes))

    def with_task(self, **changes: object) -> Self:
        return self.but(task=self.task.but(**changes))

    def exact(self) -> Self:
        """With the columns' own distributions, in place of the search's residuals."""
        return self.with_task(loss=dataclasses.replace(self.task.loss, exact=True))

    def rng(self, purpose: int) -> np.random.Generator:
        """Each purpose has its own stream, so that one stage's draws never shift another's."""
        return np.random.default_rng([self.options.seed, purpose])

    def packed(self, pieces: Sequence[Piece]) -> Self:
        task, shift = self.task, self.task.solver.precision == "float32"
        batches = pack(self.data, self.args, task.layout.system.plan, pieces, shift)
        if task.loss.likelihood.stepwise:
            batches = tuple(row_by_row(batch, task.layout.system.plan) for batch in batches)
        return self.with_task(batches=batches)

    def on(self, data: Dataset, args: PyTree) -> Self:
        """The same system beside other data."""
        data = data.with_row_before() if self.task.layout.system.plan.totals else data
        other = self.but(data=data, args=args)
        return other.with_task(count=len(data)).packed(whole(data))

    def subset(self, rows: np.ndarray) -> Self:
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

    def trace(self, z: np.ndarray, derived: bool = False) -> list[Run]:
        """A free run at every row."""
        batches = tuple(batch.everywhere() for batch in self.task.batches)
        task = self.task.but(batches=batches)
        return run(task, z, task.loss.first_weight, self.monitor, derived)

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


P = TypeVar("P", bound=ForwardProblem)
