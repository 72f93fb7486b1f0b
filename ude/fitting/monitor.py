"""The clock, the budget and the progress reports of one fit."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from ude.fitting import hosts


class Progress(NamedTuple):
    """Where a fit stands. Losses compare within one stage only."""

    stage: str
    step: int
    total: int | None
    loss: float | None
    held_out: float | None
    seconds: float


class Monitor:
    def __init__(
        self,
        progress: Callable[[Progress], bool | None] | None = None,
        seconds: float | None = None,
    ) -> None:
        self.history: list[Progress] = []
        self.compiling = 0.0
        self.stopped = False
        self.joint = False
        """Whether all processes are taking the same steps, each on its share of the data."""
        self._progress, self._budget = progress, math.inf if seconds is None else seconds
        self._began = time.perf_counter()
        self._told = 0.0
        self._seen: set[Hashable] = set()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def should_stop(self) -> bool:
        """In a long silence the last report is repeated, so that its receiver can stop the fit."""
        if self.history and self.elapsed > self._told + 1:
            self._tell(self.history[-1]._replace(seconds=self.elapsed))
        self.stopped = self.stopped or self.elapsed - self.compiling > self._budget
        self.stopped = bool(self.summed(self.stopped))
        return self.stopped

    def summed(self, tree: Any) -> Any:
        return hosts.total(tree) if self.joint else tree

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        self.joint = True
        try:
            yield
        finally:
            self.joint = False

    def report(
        self, stage: str, step: int, total: int | None, loss: float, held_out: float = math.nan
    ) -> None:
        line = Progress(stage, step, total, finite(loss), finite(held_out), self.elapsed)
        self.history.append(line)
        self._tell(line)

    def _tell(self, line: Progress) -> None:
        self._told = line.seconds
        if self._progress is not None and self._progress(line) is True:
            self.stopped = True

    @contextlib.contextmanager
    def running(self, program: Hashable) -> Iterator[None]:
        """Counts a program's first call as compilation."""
        began = time.perf_counter()
        yield
        if program not in self._seen:
            self._seen.add(program)
            self.compiling += time.perf_counter() - began


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
