"""A solve that is saved between the data's rows too, and the model's slopes along it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ude.analysis.discovery.survey import Role, Site, Survey, Tangent, calls_at, in_chunks, replaced
from ude.core.compiled import compiled
from ude.core.splines import sampled
from ude.fitting.problem.batches import Batch
from ude.fitting.problem.parameter_layout import Layout
from ude.fitting.problem.task import Task, residuals, simulate, split

Function = Callable[[np.ndarray], np.ndarray]
"""From `(inputs, points)` to `(outputs, points)`."""


class Slopes(NamedTuple):
    """Of k pieces at p times. A last axis of `v` is the state, the unknowns, then the outputs."""

    ok: np.ndarray
    states: np.ndarray
    residuals: np.ndarray
    rates: np.ndarray
    """`(k, p, states, v)`."""
    observed: np.ndarray
    """`(k, p, columns, v)`."""
    initial: np.ndarray
    """`(k, states, v)`."""
    calls: list[np.ndarray]
    """For each network, `(k, p, calls, inputs + outputs)`."""
    steep: np.ndarray
    """Of each residual, along its column's value."""
    totals: np.ndarray
    """Marks the columns that are gains in a running total."""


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
        signals[name] = np.array([sampled(signal.kind, *row) for row in each])
    doses = batch.doses
    if doses is not None:
        doses = dataclasses.replace(doses, seen_from=np.asarray(doses.seen_from) * (parts + 1))
    by_row = {name: getattr(batch, name) for name in ("sides", "weights", "regressors")}
    by_row["before"] = None if batch.before is None else batch.before * (parts + 1)
    fine = dataclasses.replace(
        batch,
        ts=ts,
        ys=np.repeat(batch.ys, parts + 1, axis=1),
        seen=np.repeat(batch.seen, parts + 1, axis=1) & is_row[:, None],
        **jax.tree.map(lambda a: np.repeat(a, parts + 1, axis=1), by_row),
        signals=signals,
        doses=doses,
        regimen=batch.regimen and batch.regimen.with_rows_times(parts + 1),
    )
    return fine, np.repeat(gap[..., 0] / parts, parts + 1, axis=1) * ~is_row


def slopes_along(
    survey: Survey,
    task: Task,
    batch: Batch,
    z: np.ndarray,
    weight: np.ndarray,
    laws: Sequence[Function],
) -> Slopes:
    """`task` holds the networks or the templates, and `laws` computes the same on the host."""
    shared, local = split(task, batch, z, np)
    ok, ys, r, steep = jax.device_get(_path(task.but(batches=()), batch, shared, local, weight))  # pyright: ignore[reportArgumentType]
    (count, times, n), layout = ys.shape, survey.problem.task.layout
    each = local[:, : layout.per_trajectory], batch.args, batch.first, batch.trajectory
    points = (
        *jax.tree.map(lambda a: np.repeat(a, times, axis=0), each),
        *jax.tree.map(
            lambda a: a.reshape(count * times, *a.shape[2:]), (batch.ts, ys, batch.signals)
        ),
    )
    calls = [np.zeros((count * times, role.calls, len(role.inputs))) for role in survey.roles]
    tangents = [_tangent(None, x, role) for x, role in zip(calls, survey.roles, strict=True)]
    at = functools.partial(_slopes, layout, shared[: layout.physical], survey.sites)
    # One network may feed another, so inputs and outputs are found in turn until they agree.
    for turn in range(8):
        before, (slopes, start, calls) = calls, in_chunks(at, (points, tangents))
        if turn and all(
            np.allclose(*pair, 1e-9, 0, True) for pair in zip(before, calls, strict=True)
        ):
            break
        tangents = [_tangent(*each) for each in zip(laws, calls, survey.roles, strict=True)]
    slopes = slopes.reshape(count, times, *slopes.shape[1:])  # pyright: ignore[reportPossiblyUnboundVariable]
    calls = [np.dstack([x, tangent.outputs]) for x, tangent in zip(calls, tangents, strict=True)]
    return Slopes(
        ok,
        ys,
        r,
        slopes[:, :, :n],
        slopes[:, :, n:],
        start[::times] * batch.opens[:, None, None],  # pyright: ignore[reportPossiblyUnboundVariable]
        [each.reshape(count, times, *each.shape[1:]) for each in calls],
        steep,
        np.isin(np.arange(r.shape[-1]), layout.system.plan.totals),
    )


def _tangent(law: Function | None, x: np.ndarray, role: Role) -> Tangent:
    points, count = x.reshape(-1, x.shape[2]), x.shape[2]
    steps = 1e-6 * np.abs(np.nan_to_num(points)).max(axis=0) + 1e-300
    moved = (points + np.vstack([0 * steps, np.diag(steps)])[:, None]).reshape(-1, count)
    values = np.zeros((len(moved), role.outputs)) if law is None else law(moved.T).T
    values = np.nan_to_num(values, posinf=0, neginf=0).reshape(count + 1, *x.shape[:2], -1)
    slopes = np.moveaxis(values[1:] - values[0], 0, -1) / steps
    return Tangent(np.nan_to_num(x, nan=1e100), values[0], slopes, role.signature.out)  # pyright: ignore[reportArgumentType]


@compiled
def _path(task: Task, batch: Batch, shared: Array, local: Array, weight: Array) -> Any:
    paths = simulate(task, batch, shared, local)
    r, steep = jax.jvp(
        lambda columns: residuals(task, batch, paths._replace(columns=columns), weight),
        (paths.columns,),
        (jnp.ones_like(paths.columns),),
    )
    return paths.ok, paths.solution.ys, r, steep


@compiled
def _slopes(layout: Layout, physical: Array, sites: tuple[Site, ...], rows: Any) -> Any:
    def one(point: Any, tangents: list[Tangent]) -> Any:
        own, args, first, row, t, y, signals = point
        start, unravel = ravel_pytree((y, physical, own, [each.outputs for each in tangents]))

        def at(v: Array) -> Any:
            y, physical, own, outputs = unravel(v)
            shared = jnp.pad(physical, (0, layout.shared - layout.physical))
            system = layout.fill(
                layout.arrays(shared, False, float) | layout.arrays(own, True, float)
            )
            system = replaced(
                system, sites, lambda k, _: dataclasses.replace(tangents[k], outputs=outputs[k])
            )
            values, calls, _ = calls_at(system, sites, (t, y, args, signals))
            return (values, system.initial(args, first, row)), calls

        slopes, calls = jax.jacfwd(at, has_aux=True)(start)
        return *slopes, calls

    return jax.vmap(one)(*rows)
