"""Run many starts through the transient and two windows, and find their attractors.

The sweep is cut into about ten solves, each of which chooses its method afresh, so a stiff
transient does not slow the rest. Only summaries are stored, so memory does not grow with the
window. Stability is tested by nudging one member of each group: half way through the transient, if
the model reads the time.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ude.analysis.attractors import diagnostics, features
from ude.analysis.attractors.grouping import (
    CYCLE,
    FAILED,
    IRREGULAR,
    UNSETTLED,
    Marks,
    Resolution,
    group,
    mark,
)
from ude.core.control import default_tolerances
from ude.core.solution import Status
from ude.solving.reducing import Reducer, Update
from ude.solving.solve import solve_ensemble

# A whole sweep is cut into about this many solves. Progress is reported between them, and each
# chooses its method afresh, so that a stiff transient does not slow the rest.
_LEGS = 10
_MOST_TRACES = 64


class SweepResult(NamedTuple):
    labels: Int[np.ndarray, " n"]
    status: Int[np.ndarray, " n"]
    unstable: int
    """How many of the unsettled starts stay on a set that a nudge would make them leave."""
    marks: Marks
    """Of one typical trajectory on each attractor, the commonest first."""
    traces: Float[np.ndarray, "k t d"]
    engine: str
    diagnostics: list[str]


class _Followed(NamedTuple):
    marks: Marks
    entry: Float[np.ndarray, "n d"]
    """The states as the first window opens."""
    midway: Float[Array, "n d"]
    """Those of a forced model, half way through the transient."""
    status: Int[np.ndarray, " n"]


def _latest(t: Array, y: Array, summary: Array) -> Array:
    return y


def _device_for(count: int) -> contextlib.AbstractContextManager:
    """A CPU core takes one trajectory's steps far faster than a GPU thread does."""
    with contextlib.suppress(RuntimeError):  # JAX may have been told to use no CPU
        if count <= _MOST_TRACES:
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


@dataclass
class Sweep:
    model: Callable[[Any, Array, Any], Array]
    starts: Float[np.ndarray, "n d"]
    names: Sequence[str]
    t0: float
    window: Float[np.ndarray, " t"]
    until: float
    tolerance: float
    options: dict[str, Any]
    report: Callable[[float], None]
    """Takes the share of the work that is done."""
    engine: str = field(default="", init=False)

    def __post_init__(self) -> None:
        finest, rtol = 100 * float(np.finfo(self.starts.dtype).eps), self.options.get("rtol")
        finest = max(finest, rtol) if isinstance(rtol, float) else finest
        self._resolution = Resolution.of(self.starts, self.tolerance, finest)
        if rtol is None:
            self.options = self.options | {"rtol": max(self._resolution.rtol, finest)}
        # Left to each solve, it would shrink with a state that has decayed to rounding noise.
        if self.options.get("atol") is None:
            atol = default_tolerances(self.starts.dtype)[1] * np.minimum(
                10 * self._resolution.floor, 1
            )
            self.options = self.options | {"atol": atol}
        self._reducer = Reducer(self.model, self.starts, None, **self.options)
        self._shift = max(self.window[-1] - self.window[0], self.until - self.window[-1])
        self._span = self.window[-1] + self._shift - self.t0
        self._forced, self._period = features.reads_time(self.model, self.starts[0]), None
        if self._forced:
            # Off the grid, where a forcing that multiplies a state may vanish.
            rng, low, high = np.random.default_rng(0), *np.quantile(self.starts, [0, 1], axis=0)
            ys = rng.uniform(low, high + self._resolution.floor, (4, len(low)))
            self._period = features.forcing_period(
                self.model, ys.astype(self.starts.dtype), self.window
            )

    def find(self) -> SweepResult:
        followed = self._follow(self.starts, self.t0, self.report)
        marks, entry, _, status = followed
        labels, typical = group(marks)
        stable = self._is_stable(followed, typical) if typical else np.zeros(0, bool)
        counts = np.bincount(labels[labels >= 0], minlength=len(typical))
        order = [i for i in np.argsort(-counts, kind="stable") if stable[i]]
        rank = np.full(len(typical) + 1, UNSETTLED)
        rank[order] = np.arange(len(order))
        labels = np.where(labels >= 0, rank[np.maximum(labels, 0)], labels)
        kept = np.array(typical, int)[order]
        chosen, unstable = Marks(*(x[kept] for x in marks)), int(counts[~stable].sum())
        first = entry[kept[:_MOST_TRACES]]
        traces, between = self._traces(first)
        noise = self.options["rtol"] * np.abs(entry[kept]) + np.asarray(self.options["atol"])
        resolution, leverage = self._resolution.at(first), self._span / np.ptp(self.window)
        notes = [
            *diagnostics.about_window(chosen, traces, between, resolution, self.names),
            *diagnostics.about_points(marks, labels, leverage, noise, self.names),
        ]
        return SweepResult(labels, status, unstable, chosen, traces, self.engine, notes)

    def _traces(self, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states at the window's times, and between them."""
        times = np.repeat(self.window, 2)[:-1]
        times[1::2] += diagnostics.BETWEEN * np.diff(self.window)
        both = np.zeros((0, len(times), ys.shape[1]))
        if len(ys):
            with _device_for(_MOST_TRACES):
                both = np.asarray(solve_ensemble(self.model, ys, times, **self.options).ys)
        return both[:, ::2].copy(), both[:, 1::2]

    def _reduce(
        self, ys: Array, ts: np.ndarray, update: Update, first: Array
    ) -> tuple[Array, Array]:
        *results, self.engine = self._reducer(ys, ts, update, first)
        return results[0], results[1]

    def _summarise(self, ys: Array, window: np.ndarray) -> tuple[features.Features, Array]:
        floor = self._resolution.at(ys) / 10
        if self._period is None:
            flat, status = self._reduce(ys, window, features.update, features.begin(ys, floor))
            return features.finish(flat), status
        first = features.begin_forced(ys, floor, self._period)
        flat, status = self._reduce(ys, window, features.update_forced, first)
        return features.finish_forced(flat), status

    @property
    def _midway(self) -> float:
        """Where a forced model is nudged: its states mean something only at their own time."""
        return (self.t0 + self.window[0]) / 2

    def _follow(self, ys: Any, now: float, report: Callable[[float], None] | None) -> _Followed:
        ys, codes = jnp.asarray(ys), []

        def note(status: Array, time: float) -> None:
            """Wait for the solve before this one, so that the device is never idle."""
            codes.append((status, time))
            if report and len(codes) > 1:
                jax.block_until_ready(codes[-2][0])
                report((codes[-2][1] - self.t0) / self._span)

        def advance(ys: Array, start: float, stop: float) -> Array:
            count = int(np.ceil(_LEGS * (stop - start) / self._span - 1e-9))
            for end in np.linspace(start, stop, count + 1)[1:]:
                ys, status = self._reduce(ys, np.array([start, end]), _latest, ys)
                note(status, start := end)
            return ys

        if self._forced:
            ys, now = advance(ys, now, self._midway), self._midway
        midway, entries, seen = ys, [], []
        for window in (self.window, self.window + self._shift):
            entries.append(advance(ys, now, window[0]))
            found, status = self._summarise(entries[-1], window)
            seen.append(found)
            ys, now = found.last, window[-1]
            note(status, now)
        status = np.zeros(len(ys), int)
        for code, _ in codes:
            np.copyto(status, np.asarray(code), where=status == Status.OK.value)
        if report:
            report(1.0)
        resolution = jnp.maximum(*map(self._resolution.at, (seen[0].low, seen[0].high)))
        marks = Marks(*map(np.array, mark(*seen, resolution, self._span / self._shift)))
        marks.kind[status != Status.OK.value] = FAILED
        return _Followed(marks, np.asarray(entries[0]), midway, status)

    def _is_stable(self, followed: _Followed, typical: list[int]) -> np.ndarray:
        """Whether each group is found again after a nudge. A start on a boundary ends on a saddle.

        The nudge points into the grid, where the model is surely defined. It leaves out a state
        that is zero throughout, since the sweep is then one of that subspace.
        """
        marks, ys, now = followed.marks, followed.entry[typical], self.t0
        if self._forced:
            ys, now = np.asarray(followed.midway)[typical], self._midway
        size = np.random.default_rng(0).uniform(0.05, 0.1, ys.shape) * self._resolution.at(ys)
        way = np.where(ys > self.starts.mean(axis=0), -1, 1) * (self.starts.any(axis=0) | (ys != 0))
        with _device_for(len(ys)):
            again = self._follow((ys + way * size).astype(ys.dtype), now, None).marks
        same, close = (
            np.array([test(i, again, np.array([k]))[0] for k, i in enumerate(typical)])
            for test in (marks.match, marks.close)
        )
        kind = marks.kind[typical]
        # A cycle's period can be missed from another phase, but its values cannot.
        same |= close & (kind == CYCLE) & (again.kind != CYCLE)
        # One chaotic run can differ by chance, and is then still inside the same range.
        low, high = marks.values[typical, 0], marks.values[typical, 1]
        inside = ((low < again.values[:, 2]) & (again.values[:, 2] < high)).all(axis=1)
        return same | (inside & (kind == IRREGULAR) & (again.kind < 0))
