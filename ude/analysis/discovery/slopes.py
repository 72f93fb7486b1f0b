"""A solve that is saved between the data's rows too, and the model's slopes along it."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.analysis.discovery.sites import Nudged, Site, calls_at, replaced
from ude.fitting.batches import Batch
from ude.fitting.task import Task, residuals, simulate


class Slopes(NamedTuple):
    """Of k pieces at p times. A last axis of `v` is the state, the unknowns, then the nudges."""

    ok: np.ndarray
    states: np.ndarray
    residuals: np.ndarray
    rates: np.ndarray
    """`(k, p, states, v)`."""
    observed: np.ndarray
    """Of the residuals, `(k, p, columns, v)`."""
    initial: np.ndarray
    """`(k, states, v)`."""
    calls: list[np.ndarray]
    """For each network, `(k, p, calls, inputs + outputs)`."""


def refined(batch: Batch, parts: int) -> tuple[Batch, np.ndarray]:
    """Before each row come the middles of `parts` steps. Also returns each time's step, or 0."""
    count, rows = batch.ts.shape
    before = np.c_[batch.t0, batch.ts[:, :-1]]
    gap = (batch.ts - before)[..., None]
    middles = before[..., None] + gap * (np.arange(parts) + 0.5) / parts
    ts = np.concatenate([middles, batch.ts[..., None]], axis=2).reshape(count, -1)
    is_row = np.tile(np.arange(parts + 1) == parts, rows)
    signals = {}
    for name, signal in batch.inputs.items():
        each = zip(np.asarray(signal.ts), np.asarray(signal.values), ts, strict=True)
        signals[name] = np.array(
            [
                np.interp(t, knots, values)
                if signal.kind == "linear"
                else values[np.maximum(np.searchsorted(knots, t, "right") - 1, 0)]
                for knots, values, t in each
            ]
        )
    doses = batch.doses
    if doses is not None:
        doses = dataclasses.replace(doses, seen_from=np.asarray(doses.seen_from) * (parts + 1))
    fine = dataclasses.replace(
        batch,
        ts=ts,
        ys=np.repeat(batch.ys, parts + 1, axis=1),
        seen=np.repeat(batch.seen, parts + 1, axis=1) & is_row[:, None],
        signals=signals,
        doses=doses,
    )
    return fine, np.repeat(gap[..., 0] / parts, parts + 1, axis=1) * ~is_row


@eqx.filter_jit
def slopes_along(
    task: Task, batch: Batch, shared: Array, local: Array, weight: Array, fixed: tuple[Any, int]
) -> Any:
    """The fields of `Slopes`. `fixed` holds the sites and the number of shared physical values."""
    sites: tuple[Site, ...] = fixed[0]
    layout, physical, n = task.layout, fixed[1], len(task.spread)
    paths = simulate(task, batch, shared, local)

    def system_at(own: Array, change: Array) -> Any:
        moved = jnp.concatenate([shared[:physical] + change[:physical], shared[physical:]])
        arrays = layout.arrays(own + change[physical:], True, float)
        return layout.fill(layout.arrays(moved, False, float) | arrays)

    def slope(function: Any, own: Array, y: Array, calls: list[Array], outputs: list[int]) -> Array:
        shapes = [(len(each), count) for each, count in zip(calls, outputs, strict=True)]
        edges = np.cumsum([n, physical + layout.own, *map(math.prod, shapes)])

        def at(v: Array) -> Array:
            dy, change, *nudges = jnp.split(v, edges[:-1])

            def nudged(k: int, network: Any) -> Nudged:
                return Nudged(network, calls[k], nudges[k].reshape(shapes[k]))

            return function(replaced(system_at(own, change), sites, nudged), y + dy)

        return jax.jacfwd(at)(jnp.zeros(edges[-1]))

    def piece(own: Array, args: Any, first: Array, row: Array, *along: Any) -> Any:
        outputs: list[int] = []

        def point(t: Array, y: Array, signals: Any) -> Any:
            system = system_at(own, jnp.zeros(physical + layout.own))
            calls, shapes = calls_at(system, sites, (t, y, args, signals))
            outputs.extend(math.prod(shapes[k]) for k in range(len(sites)))
            third = (args, signals) if signals else args

            def both(system: Any, y: Array) -> Array:
                return jnp.concatenate([system.rate(t, y, third), system.observe(t, y, third)])

            return slope(both, own, y, calls, outputs), calls

        slopes, calls = jax.vmap(point)(*along)
        opening = [each[0] for each in calls]
        start = slope(lambda s, _: s.initial(args, first, row), own, jnp.zeros(n), opening, outputs)
        return slopes, start, calls

    ys = paths.solution.ys
    slopes, start, calls = jax.vmap(piece)(
        local[:, : layout.own],
        batch.args,
        batch.first,
        batch.trajectory,
        batch.ts,
        ys,
        batch.signals,
    )
    r, steep = jax.jvp(
        lambda columns: residuals(task, batch, paths._replace(columns=columns), weight),
        (paths.columns,),
        (jnp.ones_like(paths.columns),),
    )
    observed = slopes[:, :, n:] * steep[..., None]
    start = start * batch.opens[:, None, None]
    return paths.ok, ys, r, slopes[:, :, :n], observed, start, calls
