"""Multiple shooting: short segments, each from its own node, drawn together step by step."""

from typing import NamedTuple

import numpy as np

from ude.fitting.batches import segments
from ude.fitting.context import Context
from ude.fitting.marquardt import minimise
from ude.fitting.objective import Objective, Quadratic
from ude.fitting.penalty import Setting

LINKS = (10.0, 100.0, 1000.0)
"""Weights of a gap of one spread. The first is that of an observation."""
_CLOSE = 20.0  # Per cent of the variance.


class Shooting(NamedTuple):
    objective: Objective
    pieces: np.ndarray
    """Each piece's trajectory, first row and end row."""

    def with_nodes(self, context: Context, z: np.ndarray, states: list | None = None) -> np.ndarray:
        states = states or context.states(z)
        nodes = np.array([states[i][row] * (row > 0) for i, row, _ in self.pieces])
        return np.r_[z, (nodes / context.task.spread).ravel()]

    def tighten(self, z: np.ndarray, setting: Setting) -> Quadratic:
        for link in LINKS[:-1]:
            z = minimise(self.objective, z, setting._replace(link=link), None, 40, 1e-4).point.z
        return minimise(self.objective, z, setting._replace(link=LINKS[-1]), None, 40, 1e-5).point

    def chaos(self, point: Quadratic) -> float:
        """The most that a trajectory magnifies a change in its start, as a power of ten.

        Growth away from a small start magnifies too, and so does a cycle that repels. So only a
        close fit counts that swings to and fro, and that stretches more than it inflates in both
        halves of its span.
        """
        assert point.transfers is not None
        if point.failed.any() or 2 * point.cost > _CLOSE * self.objective.points:
            return 0.0
        nodes = point.z[self.objective.task.size :].reshape(len(self.pieces), -1)
        edges, most = np.flatnonzero(self.pieces[:, 1] == 0)[1:], 0.0
        for path, transfers in zip(
            np.split(nodes, edges), np.split(point.transfers, edges), strict=True
        ):
            if len(path) > 1 and max(map(_swings, path[1:].T)) >= 4:
                halves = min(map(_growth, np.array_split(transfers, 2)))
                most = max(most, min(_growth(transfers), 4 * halves))
        return most


def _swings(values: np.ndarray) -> int:
    away = values - values.mean()
    return int(np.count_nonzero(np.diff(np.sign(away[np.abs(away) > 0.5 * away.std()]))))


def _growth(transfers: np.ndarray) -> float:
    total, product = 0.0, np.eye(transfers.shape[-1])
    for transfer in transfers:
        product = transfer @ product
        size = float(np.abs(product).max()) + 1e-300
        product, total = product / size, total + np.log10(size)
    return total - max(np.linalg.slogdet(transfers)[1].sum() / np.log(10), 0.0)


def make_shooting(context: Context, **choices: object) -> Shooting | None:
    """None if shooting is switched off, or the trajectories are too short to divide."""
    wanted, rows = context.options.shooting, np.array([len(t) for t in context.data.ts])
    observed = np.array([np.isfinite(y).any(axis=1).sum() for y in context.data.ys])
    counts = np.minimum(observed // 3, 100) if wanted is None else np.minimum(rows, wanted)
    if counts.max() < (2 if wanted else 4):
        return None
    pieces = segments(context.data, np.maximum(counts, 1).tolist())
    objective = Objective(context.packed(pieces).task, context.monitor, nodes=True, **choices)  # pyright: ignore[reportArgumentType]
    # A start that was read from a noisy observation may move; one that was given may not.
    measured = np.array([c is not None for c in context.task.layout.system.plan.from_data])
    later = np.array([piece.start > 0 for piece in pieces])
    objective.free[context.task.size :] = (later[:, None] | measured).ravel()
    return Shooting(objective, np.array(pieces))
