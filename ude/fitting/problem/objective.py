"""Gauss-Newton's normal equations of a task: dense when small, sparse when it has many parts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse

from ude.fitting.problem.batches import Batch
from ude.fitting.problem.programs import linearise, signature
from ude.fitting.problem.regularisation import Regulariser, Setting
from ude.fitting.problem.task import Task
from ude.optim import collectives
from ude.optim.levenberg_marquardt import Quadratic
from ude.optim.monitor import Monitor
from ude.optim.multistart import WIDTH

_JACOBIAN_ENTRIES = 4_000_000  # In memory at once.
_SMALL = 2000
_DENSE = 250  # Local unknowns up to which a dense matrix is the faster.


@dataclasses.dataclass(frozen=True)
class Linearisation(Quadratic):
    """Gauss-Newton's model of the objective near a point."""

    failed: np.ndarray
    """Which pieces could not be solved. They are not in `cost`."""
    piece_costs: np.ndarray
    squares: np.ndarray
    """Each column's sum of `Likelihood.squares`."""
    transfers: np.ndarray | None
    """With nodes, the slope of each piece's end state with respect to its start."""

    @property
    def rank(self) -> tuple[int, float]:
        return int(self.failed.sum()), self.cost

    def improves_on(self, other: "Linearisation") -> bool:
        """No cost makes up for a failure, and one failure for another would hide a cost."""
        no_new = not (self.failed & ~other.failed).any()
        return self.rank[0] < other.rank[0] or (no_new and self.cost < other.cost)


class Objective:
    """A task as a function of one vector, with a choice of what may move.

    Args:
        weights: Whether the networks' weights move.
        tied: Gives every trajectory the typical values, of all or of the marked coordinates.
        nodes: Appends each piece's node to the vector.
    """

    def __init__(
        self,
        task: Task,
        monitor: Monitor,
        *,
        weights: bool = True,
        tied: Any = False,
        nodes: bool = False,
    ) -> None:
        layout, n = task.layout, len(task.spread)
        self.task, self.monitor, self.nodes = task, monitor, nodes
        self.penalty, self._bare = Regulariser(task), on_device(task.but(batches=()))
        self.pieces = sum(len(batch.piece) for batch in task.batches)
        self.counts = monitor.summed(sum(np.sum(b.seen, axis=(0, 1)) for b in task.batches))
        """Each column's observations."""
        self.points = max(int(self.counts.sum()), 1)
        self.size = task.size + nodes * n * self.pieces
        self.lower, self.upper = (
            np.concatenate([bound, np.full(self.size - task.size, sign * np.inf)])
            for bound, sign in zip(layout.bounds(task.count), (-1, 1), strict=True)
        )
        self.free = np.ones(self.size, bool)
        self.free[layout.weights] = weights
        self._tied = tied = np.broadcast_to(tied, layout.per_trajectory)
        # The monitor keeps these two, and so must not keep the data with them.
        self._name, self._shape = object(), task.but(batches=())
        self.free[layout.shared : layout.head] = tied | (layout.pooled & ~tied.any())
        self.free[layout.head : task.size] = np.tile(~tied, task.count)
        self._common = layout.shared if weights else layout.physical
        self._shared = layout.shared
        moving = np.r_[: self._common, layout.shared : layout.head + nodes * n]
        self._basis = np.zeros((len(moving), layout.head + n))
        self._basis[np.arange(len(moving)), moving] = 1
        rows = sum(batch.ts.size for batch in task.batches)
        self.width = WIDTH if rows * len(moving) <= _SMALL and not nodes else 1
        """How many starts share one call. A large one fills the processor by itself."""
        self._chunks = [part for batch in task.batches for part in self._split(batch, tied)]

    def like(self, task: Task) -> "Objective":
        """Of another task with as many unknowns, of which the same are free."""
        weights = self._common == self._shared
        other = Objective(task, self.monitor, weights=weights, tied=self._tied, nodes=self.nodes)
        other.free = self.free.copy()
        return other

    def _split(self, batch: Batch, tied: Any) -> list[tuple[Batch, Batch, np.ndarray, int]]:
        """Equal chunks, on the host and the device, with each piece's places in the vector."""
        layout, n, total = self.task.layout, len(self.task.spread), len(batch.piece)
        entries = batch.seen.size * len(self._basis) * self.width
        parts = min(max(-(-entries // _JACOBIAN_ENTRIES), 1), total)
        size, chunks = -(-total // parts), []
        for start in range(0, total, size):
            chunk = batch.take(np.minimum(np.arange(start, start + size), total - 1))
            base = layout.head + chunk.trajectory[:, None] * layout.per_trajectory
            own = np.where(tied, layout.shared, base) + np.arange(layout.per_trajectory)
            # A piece's node, then the next one's. A place past the end is no unknown: it reads 0.
            node = self.task.size + chunk.piece[:, None] * n + np.arange(2 * n)
            node = np.minimum(node, self.size)
            chunks.append(
                (chunk, on_device(chunk), np.hstack([own, node]), min(size, total - start))
            )
        return chunks

    def __call__(self, z: np.ndarray, setting: Setting) -> Linearisation:
        return self.many([(z, setting)])[0]

    def many(self, requests: Sequence[tuple[np.ndarray, Setting]]) -> list[Linearisation]:
        """Up to `width` points, in one call for each chunk."""
        n, spare = len(self.task.spread), self.width - len(requests)
        padded = [*requests, *[requests[-1]] * spare]
        zs = np.array([np.append(z, 0.0) for z, _ in padded])
        weight = np.array([setting.weight for _, setting in padded])
        horizon = np.array([setting.horizon for _, setting in requests] + [0.0] * spare, float)
        sums = [_Sums(self, z, setting) for z, setting in requests]
        for chunk, moved, index, used in self._chunks:
            starts = zs[:, : self._shared], zs[:, index[:, :-n]], weight, horizon
            with self.monitor.running(
                ("slopes", self.width, self._basis.shape, *signature(self.task, chunk))
            ):
                out = jax.device_get(linearise(self._bare, moved, starts, self._basis))
            (r, end), (slope, end_slope), (ok, cost) = out
            for s, each in enumerate(sums):
                arrays = [a[s, :used] for a in (r, slope, end, end_slope, cost, ok)]
                each.add(chunk, index[:used], *arrays)
        points = [each.result() for each in sums]
        if self.monitor.joint:
            return [_of_all_hosts(point) for point in points]
        for point, (_, setting) in zip(points, requests, strict=True):
            if setting.horizon >= 1:
                self.monitor.met(
                    self._name, point.rank, self._shape, self._untied(point.z), setting
                )
        return points

    def _untied(self, z: np.ndarray) -> np.ndarray:
        """With the values that each trajectory was solved at."""
        task, z = self.task, z[: self.task.size]
        if not self._tied.any():
            return z
        head = task.layout.head
        tied = np.r_[np.zeros(head, bool), np.tile(self._tied, task.count)]
        return np.where(tied, task.layout.expand(z[:head], task.count), z)


def _of_all_hosts(mine: Linearisation) -> Linearisation:
    """The pieces' costs and transfers stay this process's own."""
    parts = {name: getattr(mine, name) for name in ("cost", "squares", "gradient", "curvature")}
    failed = np.frombuffer(b"".join(collectives.gather(mine.failed.tobytes())), bool)
    return dataclasses.replace(mine, failed=failed, **collectives.total(parts))


def on_device(tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) else a, tree)


class _Sums:
    def __init__(self, objective: Objective, z: np.ndarray, setting: Setting) -> None:
        self.objective, self.z, self.setting = objective, z, setting
        self.gradient, self.entries = objective.penalty.quadratic(z, setting)
        self.failed, self.costs = np.zeros(objective.pieces, bool), np.zeros(objective.pieces)
        self.common = np.zeros((objective._common, objective._common))
        self.squares, n = np.zeros(len(setting.weight)), len(objective.task.spread)
        self.transfers = np.zeros((objective.pieces, n, n)) if objective.nodes else None

    @np.errstate(all="ignore")
    def add(self, chunk: Batch, index: np.ndarray, *arrays: np.ndarray) -> None:
        r, slope, end, end_slope, cost = (np.asarray(a, np.float64) for a in arrays[:5])
        ok, p, n, size = arrays[5], len(self.common), end.shape[1], len(self.z)
        pieces, linked = chunk.piece[: len(r)], chunk.linked[: len(r)]
        cells = r[:, : chunk.seen[0].size].reshape(-1, len(self.squares))
        self.squares += self.objective.task.loss.likelihood.squares(cells).sum(axis=0)
        if self.transfers is None:
            index = index[:, : -2 * n]
        else:
            link = self.setting.link * (linked & ok)[:, None]
            r = np.hstack([r, link * (end - np.append(self.z, 0.0)[index[:, -n:]])])
            cost = cost + 0.5 * (r[:, -n:] ** 2).sum(axis=1)
            gap = np.concatenate([end_slope, np.broadcast_to(-np.eye(n), (len(r), n, n))], 2)
            slope = np.hstack([np.pad(slope, ((0, 0), (0, 0), (0, n))), link[..., None] * gap])
            self.transfers[pieces] = end_slope[..., -n:]
        self.failed[pieces], self.costs[pieces] = ~ok, cost
        common, local = slope[..., :p].reshape(r.size, p), slope[..., p:]
        self.gradient[:p] += r.ravel() @ common
        self.common += common.T @ common
        if index.size:
            pull = (r[:, None] @ local).ravel()
            self.gradient += np.bincount(index.ravel(), pull, size + 1)[:size]
            block = local.transpose(0, 2, 1) @ slope
            columns = np.hstack([np.broadcast_to(np.arange(p), (len(r), p)), index])
            rows, columns = np.broadcast_arrays(index[:, :, None], columns[:, None, :])
            self.entries.append((rows.ravel(), columns.ravel(), block.ravel()))
            self.entries.append(tuple(a[..., :p].ravel() for a in (columns, rows, block)))

    def result(self) -> Linearisation:
        size, p = len(self.z), len(self.common)
        dense = size - p <= _DENSE
        if not dense:
            self.entries.append((*np.indices((p, p)).reshape(2, -1), self.common.ravel()))
        rows, columns, values = (np.concatenate(part) for part in zip(*self.entries, strict=True))
        if dense:
            matrix = np.bincount(rows * (size + 1) + columns, values, (size + 1) ** 2)
            matrix = matrix.reshape(size + 1, size + 1)
            matrix[:p, :p] += self.common
        else:
            matrix = scipy.sparse.csc_array((values, (rows, columns)), shape=(size + 1, size + 1))
        cost = float(self.costs.sum() + self.objective.penalty.cost(self.z, self.setting))
        cost = cost if np.isfinite(cost) else np.inf
        model = self.z, cost, self.gradient, matrix[:size, :size]
        return Linearisation(*model, self.failed, self.costs, self.squares, self.transfers)
