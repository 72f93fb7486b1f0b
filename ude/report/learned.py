"""A learned term over the region that the data visited, and a margin around that."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from ude.fitting.results.terms import LearnedTerm

_MARGIN = 0.25  # Of each input's range.
_SWEEP, _PLANE = 161, 49
_MOST_INPUTS = 6


class LearnedOutput(NamedTuple):
    """One output of a network with d inputs. Arrays that do not apply are empty."""

    name: str
    labels: list[str]
    """The inputs, as they were written."""
    train: np.ndarray
    """Along the training paths: the inputs, then the output. `(P, d + 1)`"""
    test: np.ndarray
    test_inside: np.ndarray
    """Which rows of `test` lie in the region of `train`."""
    sweeps: np.ndarray
    """Each input varied alone from a central point of `train`: the input, the output, the two
    ends of its band, and its depth in the region. `(d, 5, G)`"""
    plane: np.ndarray
    """For two inputs, a grid of both, the output, and its depth in the region. `(4, G, G)`"""

    @property
    def swept(self) -> list[str]:
        return self.labels[: len(self.sweeps)]

    @property
    def outside(self) -> float:
        """The share of the test paths on which the term is extrapolated."""
        return 1 - float(self.test_inside.mean()) if len(self.test) else 0.0


class Region:
    """Within the range of each input, and near some visited point.

    A box or a hull would also claim the middle of a cycle, where the system has never been.
    """

    def __init__(self, visited: np.ndarray) -> None:
        self.low, self.high = visited.min(axis=0), visited.max(axis=0)
        size = np.maximum(np.abs(self.low), np.abs(self.high))
        span = self.high - self.low
        self.span = np.where(span > 1e-9 * size, span, np.where(size > 0, size, 1.0))
        self._points = np.unique(self._scaled(visited), axis=0)
        self._tree = scipy.spatial.KDTree(self._points)
        gaps = np.asarray(self._tree.query(self._points, 2)[0])[:, 1]
        self._reach = max(0.1, 2 * np.quantile(gaps, 0.9)) if len(gaps) > 1 else 0.1

    def _scaled(self, points: np.ndarray) -> np.ndarray:
        return (points - self.low) / self.span

    def depth(self, points: np.ndarray) -> np.ndarray:
        """Positive inside and negative outside, so that its edge can be drawn smoothly."""
        x, top = self._scaled(points), self._scaled(self.high)
        boxed = np.minimum(x, top - x).min(axis=-1, initial=np.inf) + 0.02
        return np.minimum(boxed, self._reach - self._tree.query(x)[0])

    @property
    def centre(self) -> np.ndarray:
        nearest = self._tree.query(np.median(self._points, axis=0))[1]
        return self.low + self.span * self._points[nearest]

    def limits(self, test: np.ndarray) -> np.ndarray:
        """The ends of each input's axis. An input that kept its sign is not taken past zero."""
        low, high = self.low - _MARGIN * self.span, self.high + _MARGIN * self.span
        low = np.where(self.low >= 0, np.maximum(low, 0), low)
        high = np.where((self.high <= 0) & (self.low < 0), np.minimum(high, 0), high)
        # A forecast that runs away must not shrink the region to a dot.
        test = np.clip(test, self.low - self.span, self.high + self.span)
        ends = np.vstack([low, high, test])
        return np.stack([ends.min(axis=0), ends.max(axis=0)], axis=1)


def survey(
    evaluate: Callable[[np.ndarray], LearnedTerm],
    train: np.ndarray,
    test: np.ndarray,
    labels: Sequence[str],
    outputs: Callable[[int], Mapping[int, str]],
) -> list[LearnedOutput]:
    """`train` and `test` are the inputs along the paths. `outputs(count)` names those to show."""
    train, test = (x[np.isfinite(x).all(axis=1)] for x in (train, test))
    if not len(train):
        return []
    region, d = Region(train), train.shape[1]
    limits, shown = region.limits(test), min(d, _MOST_INPUTS)
    lines = np.tile(region.centre, (shown, _SWEEP, 1))
    for i in range(shown):
        lines[i, :, i] = np.linspace(*limits[i], num=_SWEEP)
    grid = np.zeros((0, 0, d))
    if d == 2:
        grid = np.stack(np.meshgrid(*(np.linspace(*ends, num=_PLANE) for ends in limits)), axis=-1)
    parts = [train, test, lines.reshape(-1, d), grid.reshape(-1, d)]
    term, cuts = evaluate(np.concatenate(parts)), np.cumsum([len(part) for part in parts[:-1]])
    swept, depth = np.einsum("igi->ig", lines[..., :shown]), [region.depth(p) for p in parts[1:]]

    def learned(output: int, name: str) -> LearnedOutput:
        values = np.split(term.outputs[:, output], cuts)
        band = [
            np.nan * values[2] if end is None else np.split(end[:, output], cuts)[2]
            for end in (term.lower, term.upper)
        ]
        sweeps = [swept, *(a.reshape(swept.shape) for a in (values[2], *band, depth[1]))]
        plane = [grid[..., 0], grid[..., -1], values[3], depth[2]]
        return LearnedOutput(
            name,
            list(labels),
            np.column_stack([train, values[0]]),
            np.column_stack([test, values[1]]),
            depth[0] > 0,
            np.stack(sweeps, axis=1),
            np.stack([a.reshape(grid.shape[:2]) for a in plane]),
        )

    return [learned(*each) for each in outputs(term.outputs.shape[1]).items()]
