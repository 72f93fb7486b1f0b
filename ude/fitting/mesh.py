"""The nodes at which the solver-free stage holds the states, with what acts at and after each."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from ude.fitting.batches import _signal
from ude.fitting.context import Context

_NODES = 3000  # Gaps between samples are divided until there are about this many, or into four.
_MOST_NODES = 20_000


class Mesh(NamedTuple):
    """The nodes of all trajectories, one after another. Replicates have a node each."""

    trajectory: Int[np.ndarray, " k"]
    opens: Bool[np.ndarray, " k"]
    t: Float[np.ndarray, " k"]
    gap: Float[np.ndarray, " k"]
    """To the next node."""
    link: Float[np.ndarray, " k"]
    """The weight of the equations across that gap: 0 at a trajectory's end, and across a dose."""
    ys: Float[np.ndarray, "k c"]
    inputs: dict[str, Float[np.ndarray, "k 2"]]
    """At the node, and in the middle of its gap."""
    first: Float[np.ndarray, "k c"]
    args: PyTree


def make_mesh(context: Context) -> Mesh:
    """Of a very long record, only the beginning."""
    data = context.data
    parts = int(np.clip(_NODES / sum(map(len, data.ts)), 1, 4))
    rows = max(_MOST_NODES // len(data), 2)
    each = [_one(context, i, parts, rows) for i in range(len(data))]
    mesh = jax.tree.map(lambda *arrays: np.concatenate(arrays), *each)
    first, args = jax.tree.map(lambda a: a[mesh.trajectory], (data.first, context.args))
    return mesh._replace(first=np.nan_to_num(first), args=args)


def _one(context: Context, i: int, parts: int, rows: int) -> Mesh:
    data = context.data
    rows = min(rows, np.flatnonzero(np.isfinite(data.ys[i]).any(axis=1)).max(initial=0) + 1)
    times, seen = data.ts[i][:rows], data.ys[i][:rows]
    if data.t0[i] < times[0]:
        times, seen = np.r_[data.t0[i], times], np.vstack([np.nan * seen[:1], seen])
    places = np.arange((len(times) - 1) * parts + 1) / parts
    t = np.interp(places, np.arange(len(times)), times)
    ys = np.full((len(t), seen.shape[1]), np.nan)
    ys[::parts] = seen
    gap, link = np.diff(t, append=t[-1]), np.r_[np.full(len(t) - 1, np.sqrt(parts)), 0.0]
    for doses in data.doses.values():
        when = np.sort(doses[i].ts)
        link[np.searchsorted(when, t) < np.searchsorted(when, t + gap, "right")] = 0.0
    both = np.stack([t, t + gap / 2], axis=1)
    inputs = {name: _signal(signals[i], both) for name, signals in data.inputs.items()}
    later: Any = None
    return Mesh(np.full(len(t), i), places == 0, t, gap, link, ys, inputs, later, later)
