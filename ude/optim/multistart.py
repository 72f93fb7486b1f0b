"""Multistart: local searches from many points, side by side, until enough of them agree."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ude.optim.levenberg_marquardt import Quadratic, State

Q = TypeVar("Q")
A = TypeVar("A")
T = TypeVar("T")

WIDTH = 8
"""How many searches of a small problem share one compiled call."""


class LocalMinimum(NamedTuple):
    """Where one local search ended."""

    rank: tuple[int, float]
    """As `Quadratic.rank`."""
    z: np.ndarray
    converged: bool
    start: int = 0
    """Its start's number."""
    spoiled: Any = None
    """As `State.spoiled`."""
    sharpness: float = np.nan
    """The largest diagonal entry of the curvature."""

    @property
    def cost(self) -> float:
        return self.rank[1]

    @classmethod
    def of(cls, state: State[Any], start: int = 0) -> "LocalMinimum":
        point: Quadratic = state.point
        sharpness = float(point.curvature.diagonal().max())
        return cls(point.rank, point.z, state.converged, start, state.spoiled, sharpness)


@dataclasses.dataclass
class Multistart:
    """The searches that have ended. Costs within `rtol * |cost| + atol` of the best agree."""

    rtol: float
    atol: float
    ends: list[LocalMinimum] = dataclasses.field(default_factory=list)

    @property
    def best(self) -> LocalMinimum:
        return min(self.ends, key=lambda end: end.rank)

    @property
    def agreeing(self) -> list[LocalMinimum]:
        failed, cost = self.best.rank
        bar = failed, cost + self.rtol * abs(cost) + self.atol
        return [end for end in self.ends if end.rank <= bar]


def race(
    searches: Iterable[Generator[Q, A, T]],
    evaluate: Callable[[list[Q]], Sequence[A]],
    width: int,
    enough: Callable[[], bool] = lambda: False,
) -> list[T]:
    """The results of the searches that end, in their order.

    A search yields a request and is sent its answer. Up to `width` requests are evaluated at once,
    and a search that ends gives its place to the next.
    """
    waiting, asking, results = list(enumerate(searches))[::-1], {}, {}
    while waiting or asking:
        while waiting and len(asking) < width:
            i, search = waiting.pop()
            try:
                asking[i] = search, next(search)
            except StopIteration as end:
                results[i] = end.value
        answers = evaluate([request for _, request in asking.values()]) if asking else []
        for (i, (search, _)), answer in zip(list(asking.items()), answers, strict=True):
            try:
                asking[i] = search, search.send(answer)
            except StopIteration as end:
                results[i] = end.value
                del asking[i]
        if enough():
            break
    return [results[i] for i in sorted(results)]


def latin_hypercube(
    rng: np.random.Generator, count: int, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Points of which, in each coordinate, one lies in each of `count` equal strata."""
    cells = rng.permuted(np.tile(np.arange(count)[:, None], low.shape[-1]), axis=0)
    return low + (high - low) * (cells + rng.random(cells.shape)) / count
