"""95 % bands of fitted curves, and of new measurements around them.

A band is the delta method's, bent so that it stays within its quantity's range. That range is found
by solving the model at wide draws of the unknowns. A measurement's band joins the curve's to the
noise by the inverse first-order reliability method (Winterstein and others, 1993), which is exact
for normal and for lognormal errors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from ude.core.compiled import compiled_to_run_seldom
from ude.fitting.distributions import Cells
from ude.fitting.problem.batches import Batch
from ude.fitting.problem.inverse import Problem
from ude.fitting.problem.task import Task, noisy_starts, simulate, split
from ude.fitting.results.covariance import Z95
from ude.fitting.results.record import Fit

_PAIRS = 12  # Of opposite draws.
_WIDE = 2.5  # Their spread, in standard errors. One point in a thousand then has none past Z95.
_MOST_STARTS = 64  # The noise of a whole field's first snapshot largely cancels.
_LONGEST = 3.0  # The most that their spread may be along any direction of the coordinates.


class Bands(NamedTuple):
    """For each trajectory, `(rows, names)`."""

    names: list[str]
    """The columns, the hidden states and the derived quantities."""
    values: list[np.ndarray]
    lower: list[np.ndarray]
    upper: list[np.ndarray]


def _quantities(task: Task, paths: Any, xp: Any) -> Any:
    plan = task.layout.system.plan
    hidden = np.array([i for i in range(len(plan.states)) if i not in plan.direct], int)
    derived = (paths.derived[name][..., None] for name in sorted(paths.derived))
    return xp.concatenate([paths.columns, paths.solution.ys[..., hidden], *derived], axis=-1)


@compiled_to_run_seldom
def _slopes(task: Task, batch: Batch, shared: Any, local: Any, basis: Any) -> Any:
    """Of the quantities, and then of the logs of the columns' spreads."""

    def outputs(step: Any) -> Any:
        n = len(shared)
        paths = simulate(task, batch, shared + step[:n], local + step[n:], derived=True)
        spreads = [] if paths.noise is None else [jnp.log(jnp.abs(paths.noise[..., 0]) + 1e-30)]
        return jnp.concatenate([_quantities(task, paths, jnp), *spreads], axis=-1)

    return jax.vmap(lambda d: jax.jvp(outputs, (jnp.zeros_like(d),), (d,))[1], out_axes=-1)(basis)


class _Uncertainty:
    """The unknowns beside new data. `rows` are the trajectories' in the training data, or -1."""

    def __init__(self, fit: Fit, problem: Problem, z: np.ndarray, rows: np.ndarray) -> None:
        assert fit.posterior is not None
        self.fit, self.problem, self.z, layout = fit, problem, z, problem.task.layout
        new = (rows < 0)[:, None, None]
        # With no values of their own, the covariance may be that of a sample of the trajectories.
        rows = rows if layout.per_trajectory else np.zeros_like(rows)
        self.head = fit.posterior.head
        self.gain = np.where(new, np.eye(layout.head)[layout.shared :], fit.posterior.gain[rows])
        self.own = np.where(new, fit.population_covariance, fit.posterior.own[rows])
        self.starts = noisy_starts(problem.task)
        self.starts = self.starts[: len(self.starts) * (len(self.starts) <= _MOST_STARTS)]
        self.start_noise = np.zeros((problem.task.count, len(problem.task.spread)))
        if len(self.starts):
            self.start_noise = start_noise(fit, problem, z)

    def solved(self, z: np.ndarray) -> np.ndarray:
        """The quantities in all rows, end to end."""
        runs = self.problem.trace(z, derived=True)
        return self.joined([_quantities(self.problem.task, run, np) for run in runs])

    def joined(self, arrays: list[Any]) -> np.ndarray:
        return np.concatenate(self.problem.unpad(arrays)).astype(float)

    def deviations(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Each quantity's sd, and how the log of each column's spread rises with one such sd."""
        task, layout, found = self.problem.task, self.problem.task.layout, []
        moving, c = np.r_[: layout.head, layout.head + self.starts], len(self.fit.columns)
        basis = 1.0 * (moving[:, None] == np.arange(layout.head + len(task.spread)))
        for batch in task.batches:
            total, parts = len(batch.piece), []
            size = int(np.clip(4_000_000 // (batch.ts[0].size * width * len(basis)), 1, total))
            for start in range(0, total, size):
                chunk = batch.take(np.minimum(np.arange(start, start + size), total - 1))
                chunk, k = chunk.everywhere(), chunk.trajectory
                at = split(task, chunk, self.z, np)
                slope = np.asarray(_slopes(task.but(batches=()), chunk, *at, basis), float)
                local = slope[..., layout.shared : layout.head]
                first = slope[..., layout.head :] * self.start_noise[k][:, None, None, self.starts]
                through = local @ self.gain[k, None]
                through[..., : layout.shared] += slope[..., : layout.shared]
                left = np.concatenate([through @ self.head, local @ self.own[k, None], first], -1)
                right = np.concatenate([through, local, first], -1)
                sd = np.sqrt(np.maximum((left * right).sum(-1), 0))[..., :width]
                rise = np.zeros((*sd.shape[:2], c))
                if task.loss.noise:
                    rise = (left[:, :, :c] * right[:, :, width:]).sum(-1) / (sd[..., :c] + 1e-300)
                parts.append(np.concatenate([sd, np.nan_to_num(rise)], axis=-1))
            found.append(np.concatenate(parts)[:total])
        return tuple(np.split(self.joined(found), [width], axis=1))  # pyright: ignore[reportReturnType]

    def extremes(self, value: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The least and the greatest at wide draws, and whether all of those were solved."""
        rng, task = self.problem.rng(14), self.problem.task
        roots = []
        for covariance in (self.head, self.own):
            sizes, axes = np.linalg.eigh(covariance)
            roots.append(axes * np.minimum(_WIDE * np.sqrt(sizes.clip(0)), _LONGEST)[..., None, :])
        least, most, whole = value, value, np.isfinite(value)
        for _ in range(_PAIRS):
            head = roots[0] @ rng.normal(size=len(self.head))
            own = self.gain @ head + roots[1] @ rng.normal(size=self.own.shape[-1])
            nodes = _WIDE * self.start_noise * rng.normal(size=self.start_noise.shape[1])
            for side in (-1, 1):
                z = np.pad(self.z, (0, task.size + nodes.size - len(self.z)))
                z += side * np.r_[head, own.ravel(), nodes.ravel()]
                z[: task.size] = np.clip(z[: task.size], *task.layout.bounds(task.count))
                drawn = self.solved(z)
                least, most = np.fmin(least, drawn), np.fmax(most, drawn)
                whole = whole & np.isfinite(drawn)
        return least, most, whole


def _curve(known: _Uncertainty, value: np.ndarray, sd: np.ndarray) -> Callable[[float], np.ndarray]:
    """From a standard normal score to the quantities there."""
    fit, c = known.fit, len(known.fit.columns)
    least, most, whole = known.extremes(value)
    # The solver's own error may take a state a little past zero.
    slack = 1e-5 * np.nan_to_num(np.abs(value)).max(axis=0)
    above, below = ~(least < -slack).any(axis=0), ~(most > slack).any(axis=0)
    logs = np.zeros(len(slack), bool)
    logs[:c] = [family.positive for family in fit.task.loss.families]
    if fit.task.layout.shared > fit.task.layout.physical:
        # A network could take any quantity below zero, so there the data decide.
        above[:c] |= (fit.lowest >= 0) & ~(value < -slack).any(axis=0)[:c]
    sign = np.where(above | logs, 1.0, -1.0 * below)
    size = np.maximum(sign * value, 0)
    relative = np.minimum(sd / (size + 1e-300), 1e6)
    # A band that is narrow beside its value is left straight.
    bend = np.abs(sign) * np.where(logs, 1.0, np.clip((Z95 * relative - 0.3) / 0.4, 0, 1))
    limits = np.where(whole, least, -np.inf), np.where(whole, most, np.inf)

    def at(score: float) -> np.ndarray:
        growth = sign * score * relative
        outward = abs(score) * sd * scipy.special.exprel(np.minimum(growth, 2.0))
        curved = sign * np.where(growth > 0, size + outward, size * np.exp(np.minimum(growth, 0)))
        found = np.clip(bend * curved + (1 - bend) * (value + score * sd), *limits)
        return np.where(sign * found < 0, 0.0, found)

    return at


def bands(fit: Fit, problem: Problem, z: np.ndarray, rows: np.ndarray, measured: bool) -> Bands:
    """If `measured`, a column's band is that of a new measurement."""
    plan, size, runs = fit.task.layout.system.plan, problem.task.size, problem.trace(z, True)
    names = [*fit.columns, *(s for i, s in enumerate(fit.states) if i not in plan.direct)]
    each = []
    for mode in fit.modes():
        there = z if mode is fit else np.r_[mode.beside(rows), z[size:]]
        its = problem.with_task(layout=mode.task.layout.listing(rows))
        with np.errstate(all="ignore"):
            each.append(_band(_Uncertainty(mode, its, there, rows), measured))
    values, lower, upper = zip(*each, strict=True)
    cuts = np.cumsum([len(t) for t in problem.data.ts])[:-1]
    whole = values[0], np.fmin.reduce(lower), np.fmax.reduce(upper)
    return Bands([*names, *sorted(runs[0].derived)], *(np.split(part, cuts) for part in whole))


def _band(known: _Uncertainty, measured: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    fit, value, c = known.fit, known.solved(known.z), len(known.fit.columns)
    sd, rise = known.deviations(value.shape[1])
    curve = _curve(known, value, sd)
    lower, upper = curve(-Z95), curve(Z95)
    if not measured:
        return value, lower, upper
    runs, least = known.problem.trace(known.z, True), lower[:, :c].copy()
    noise = known.joined([run.noise for run in runs]) if fit.task.loss.noise else None
    for side, edge, pick in ((-1, lower, np.minimum), (1, upper, np.maximum)):
        for angle in np.linspace(0, np.pi / 2, 13)[1:]:
            score = side * Z95 * np.cos(angle)
            end = _measured(fit, curve(score)[:, :c], noise, rise * score, side * np.sin(angle))
            edge[:, :c] = pick(edge[:, :c], end)
    # Measurements that came within their noise of zero, and never passed it, cannot.
    scatter = _measured(fit, value[:, :c], noise, 0 * rise, 1 / Z95) - value[:, :c]
    floored = (fit.lowest >= 0) & (fit.lowest < scatter) & (least >= 0)
    lower[:, :c] = np.where(floored, lower[:, :c].clip(0), lower[:, :c])
    counts = np.flatnonzero([family.counts for family in fit.task.loss.families])
    lower[:, counts], upper[:, counts] = np.ceil(lower[:, counts]), np.floor(upper[:, counts])
    return value, lower, upper


def start_noise(fit: Fit, problem: Problem, z: np.ndarray) -> np.ndarray:
    """The sd of each trajectory's initial values that are first observations, as nodes."""
    task, first, noise = problem.task, problem.data.first, None
    if task.loss.noise:
        each = problem.unpad([run.noise for run in problem.trace(z)])
        noise = np.array([rows[0] for rows in each])
    at, inflation = cells_of(fit, first, noise)
    sd = np.zeros((len(first), len(task.spread)))
    for state in noisy_starts(task):
        c: Any = task.layout.system.plan.from_data[state]
        family = task.loss.families[c]
        own = task.loss.bounded(at, family, c, np)
        size = np.sqrt(own.mean) if family.counts else own.mean if family.positive else 1.0
        sd[:, state] = family.scatter(own) * size * inflation[c] ** 0.5
    return sd / task.spread


def cells_of(fit: Fit, mean: np.ndarray, noise: np.ndarray | None) -> tuple[Cells, np.ndarray]:
    """The distribution of each measurement, and each column's variance over that of its law."""
    tempered = bool(fit.task.loss.noise) or fit.task.loss.is_tempered
    parts = (1 / fit.weight, 1.0) if noise is None else np.moveaxis(noise, -1, 0)
    return Cells(*np.broadcast_arrays(mean, *parts)), fit.weight ** (-2.0 * tempered)


def _measured(fit: Fit, mean: np.ndarray, noise: Any, rise: np.ndarray, share: float) -> np.ndarray:
    """The quantile of each measurement that lies `share` of the way to the band's edge."""
    loss, (at, inflation) = fit.task.loss, cells_of(fit, mean, noise)
    at, found = at._replace(spread=at.spread * np.exp(rise.clip(-3, 3))), np.empty_like(mean)
    student = scipy.special.stdtrit(max(fit.train.points - (fit.freedom or 0), 1), 0.975)
    for c, family in enumerate(loss.families):
        score = share * (student if family.spread else Z95)
        found[:, c] = family.quantile(loss.bounded(at, family, c, np), score, inflation[c])
    return found
