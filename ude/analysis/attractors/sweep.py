"""Run many starts through the transient and two windows, and find their attractors."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ude.analysis.attractors import features
from ude.analysis.attractors.grouping import FAILED, IRREGULAR, UNSETTLED, Marks, group, mark
from ude.core.solution import Status
from ude.solving.reducing import Update, reduce_ensemble
from ude.solving.solve import solve_ensemble
from ude.solving.tolerances import default_tolerances

# A whole sweep is cut into about this many solves. Progress is reported between them, and each
# chooses its method afresh, so that a stiff transient does not slow the rest.
_LEGS = 10
_MOST_TRACES = 64


class Found(NamedTuple):
    labels: Int[np.ndarray, " n"]
    status: Int[np.ndarray, " n"]
    unstable: int
    """How many of the unsettled starts stay on a set that a nudge would make them leave."""
    marks: Marks
    """Of one typical trajectory on each attractor, the commonest first."""
    traces: Float[np.ndarray, "k t d"]
    engine: str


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
    t0: float
    window: Float[np.ndarray, " t"]
    until: float
    tolerance: float
    options: dict[str, Any]
    report: Callable[[float], None]
    """Takes the share of the work that is done."""
    engine: str = field(default="", init=False)

    def __post_init__(self) -> None:
        scale = np.abs(self.starts).max(axis=0)
        self._scale = np.where(scale > 0, scale, np.min(scale[scale > 0], initial=1))
        if self.options.get("rtol") is None:
            finest = 100 * float(np.finfo(self.starts.dtype).eps)
            self.options = self.options | {"rtol": max(self.tolerance / 100, finest)}
        # Left to each solve, it would shrink with a state that has decayed to rounding noise.
        if self.options.get("atol") is None:
            atol = default_tolerances(self.starts.dtype)[1] * np.minimum(self._scale, 1)
            self.options = self.options | {"atol": atol}

    def find(self) -> Found:
        marks, entry, status = self._follow(self.starts, self.report)
        labels, typical = group(marks)
        stable = self._is_stable(marks, typical, entry[typical]) if typical else np.zeros(0, bool)
        counts = np.bincount(labels[labels >= 0], minlength=len(typical))
        order = [i for i in np.argsort(-counts, kind="stable") if stable[i]]
        rank = np.full(len(typical) + 1, UNSETTLED)
        rank[order] = np.arange(len(order))
        labels = np.where(labels >= 0, rank[np.maximum(labels, 0)], labels)
        kept = np.array(typical, int)[order]
        traces = np.zeros((0, len(self.window), self.starts.shape[1]))
        if len(kept):
            with _device_for(_MOST_TRACES):
                first = entry[kept[:_MOST_TRACES]]
                traces = np.asarray(
                    solve_ensemble(self.model, first, self.window, **self.options).ys
                )
        chosen = Marks(*(x[kept] for x in marks))
        return Found(labels, status, int(counts[~stable].sum()), chosen, traces, self.engine)

    def _reduce(
        self, ys: Array, ts: np.ndarray, update: Update, first: Array
    ) -> tuple[Array, Array]:
        *results, self.engine = reduce_ensemble(
            self.model, ys, ts, None, update, first, **self.options
        )
        return results[0], results[1]

    def _resolution(self, size: Any) -> Any:
        """The least difference that counts, in states of this size. The starts size one at zero."""
        return self.tolerance * (abs(size) + self._scale / 10)

    def _follow(
        self, ys: Any, report: Callable[[float], None] | None
    ) -> tuple[Marks, np.ndarray, np.ndarray]:
        """Each trajectory's marks, its state as the first window opens, and its status."""
        shift = max(self.window[-1] - self.window[0], self.until - self.window[-1])
        span = self.window[-1] + shift - self.t0
        ys, now, seen, entries, codes = jnp.asarray(ys), self.t0, [], [], []

        def note(status: Array, time: float) -> None:
            """Wait for the solve before this one, so that the device is never idle."""
            codes.append((status, time))
            if report and len(codes) > 1:
                jax.block_until_ready(codes[-2][0])
                report((codes[-2][1] - self.t0) / span)

        for window in (self.window, self.window + shift):
            count = int(np.ceil(_LEGS * (window[0] - now) / span - 1e-9))
            for end in np.linspace(now, window[0], count + 1)[1:]:
                ys, status = self._reduce(ys, np.array([now, end]), _latest, ys)
                note(status, now := end)
            entries.append(ys)
            first = features.begin(ys, self._resolution(ys) / 10)
            summaries, status = self._reduce(ys, window, features.update, first)
            seen.append(features.finish(summaries))
            ys, now = seen[-1].last, window[-1]
            note(status, now)
        status = np.zeros(len(ys), int)
        for code, _ in codes:
            np.copyto(status, np.asarray(code), where=status == Status.OK.value)
        if report:
            report(1.0)
        size = jnp.maximum(jnp.abs(seen[0].low), jnp.abs(seen[0].high))
        marks = Marks(*map(np.array, mark(*seen, self._resolution(size), span / shift)))
        marks.kind[status != Status.OK.value] = FAILED
        return marks, np.asarray(entries[0]), status

    def _is_stable(self, marks: Marks, typical: list[int], ys: np.ndarray) -> np.ndarray:
        """Whether each group is found again after a nudge. A start on a boundary ends on a saddle.

        The nudge points into the grid, where the model is surely defined. It leaves out a state
        that is zero throughout, since the sweep is then one of that subspace.
        """
        size = np.random.default_rng(0).uniform(0.05, 0.1, ys.shape) * self._resolution(ys)
        way = np.where(ys > self.starts.mean(axis=0), -1, 1) * (self.starts.any(axis=0) | (ys != 0))
        with _device_for(len(ys)):
            again, _, _ = self._follow((ys + way * size).astype(ys.dtype), None)
        same = [marks.match(i, again, np.array([k]))[0] for k, i in enumerate(typical)]
        # One chaotic run can differ by chance, and is then still inside the same range.
        low, high = marks.values[typical, 0], marks.values[typical, 1]
        inside = ((low < again.values[:, 2]) & (again.values[:, 2] < high)).all(axis=1)
        return np.array(same) | (inside & (marks.kind[typical] == IRREGULAR) & (again.kind < 0))
