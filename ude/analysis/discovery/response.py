"""How the residuals answer a change in a network's outputs, to first order.

About a path that follows the data, any formula's misfit is then linear algebra. Only the formula's
difference from the present function is integrated here, so a coarse rule is enough.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ude.analysis.discovery.slopes import Function, Slopes, refined, slopes_along
from ude.analysis.discovery.survey import Survey
from ude.fitting.problem.batches import Batch
from ude.fitting.problem.programs import Run, autocorrelation
from ude.fitting.problem.regularisation import Regulariser, Setting
from ude.fitting.problem.task import Task


class Response(NamedTuple):
    """With outputs `g`, the least sum of squares is `rest + |sum(gains @ g) - target|^2`."""

    inputs: list[np.ndarray]
    """For each network, `(inputs, points)`."""
    outputs: list[np.ndarray]
    """The present function's, `(outputs, points)`."""
    gains: list[np.ndarray]
    """`(outputs, rows, points)`, less what the other unknowns can make up for."""
    target: np.ndarray
    rest: float
    sizes: list[np.ndarray]
    """The length of each column of `gains` before that."""
    shifts: list[np.ndarray]
    shift: np.ndarray
    """The free unknowns do best to move by `shift - sum(shifts @ g)`."""
    squares: float = np.inf
    """The present sum of squares. Infinite if a piece could not be solved."""
    autocorrelation: float = 0.0
    """The correlation of successive residuals, less its standard error."""
    samples: int = 0
    """How many times are observed, in all the trajectories."""

    def moves(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """How the other unknowns should move to suit these outputs."""
        pairs = zip(self.shifts, outputs, strict=True)
        return np.clip(self.shift - sum(np.einsum("oup,op->u", a, g) for a, g in pairs), -1, 1)

    @property
    def settled(self) -> float:
        """The present function's sum of squares, once the other unknowns have moved."""
        pairs = zip(self.gains, self.outputs, strict=True)
        left = self.target - sum(np.einsum("orp,op->r", a, g) for a, g in pairs)
        return float(self.rest + left @ left)


def respond(
    survey: Survey,
    task: Task,
    z: np.ndarray,
    setting: Setting,
    laws: Sequence[Function],
    free: np.ndarray,
) -> Response:
    """`z` ends with the pieces' nodes. `free` lists the places of the unknowns that may move."""
    layout, n, sites = task.layout, len(task.spread), survey.sites
    outputs, physical = [role.outputs for role in survey.roles], survey.problem.task.layout.physical
    data = survey.problem.data
    rows = np.median([len(t) for t in data.ts])
    parts = int(np.clip(np.ceil((300 if data.doses else 120) / rows), 1, 32))
    pieces, total = sum(len(batch.piece) for batch in task.batches), 0.0
    residuals, unknowns, gains, calls = [], [], [[] for _ in sites], [[] for _ in sites]
    runs = []
    for batch in task.batches:
        fine, steps = refined(batch, parts)
        slopes = slopes_along(survey, task, fine, z, setting.weight, laws)
        part = propagate(slopes, fine, steps, outputs, pieces, task.spread)
        at_rows = slopes.residuals[:, parts :: parts + 1]
        runs.append(Run(at_rows, at_rows, batch.seen, slopes.ok, slopes.states[:, 0], None))  # pyright: ignore[reportArgumentType]
        link = (setting.link * (batch.linked & slopes.ok))[:, None]
        nodes = task.size + batch.piece[:, None] * n + np.arange(n)
        gap = (
            np.nan_to_num(slopes.states[:, -1]) / task.spread - np.append(z, np.zeros(n))[nodes + n]
        )
        for array in (part.unknowns, *part.gains):
            array[:, -n:] *= (link / task.spread).reshape(-1, n, *[1] * (array.ndim - 2))
        part.residuals[:, -n:] = link * gap
        total += (slopes.residuals**2).sum() + ((link * gap) ** 2).sum()
        own = (
            layout.head
            + batch.trajectory[:, None] * layout.per_trajectory
            + np.arange(layout.per_trajectory)
        )
        for k, block in enumerate(part.unknowns):
            wide = np.zeros((len(block), len(z) + n))
            wide[:, np.r_[:physical, own[k], nodes[k]]] = block
            wide[-n:, nodes[k] + n] = -link[k] * np.eye(n)
            unknowns.append(wide[:, free])
        residuals.append(part.residuals.ravel())
        for k in range(len(sites)):
            gains[k] += list(part.gains[k])
            calls[k] += list(part.calls[k])
    pull, rows = _penalties(task, z, setting, free)
    total += 2 * Regulariser(task).cost(z, setting)
    r, others = np.concatenate([*residuals, pull]), np.vstack([*unknowns, rows])
    used = (r != 0) | others.any(axis=1)
    found = [_assemble(*each, len(r), used) for each in zip(gains, calls, outputs, strict=True)]
    rho, pairs = autocorrelation(runs)
    return _project(found, r[used], others[used], max(total - r @ r, 0.0))._replace(
        squares=total if all(run.ok.all() for run in runs) else np.inf,
        samples=sum(int(run.seen.any(axis=-1).sum()) for run in runs),
        autocorrelation=max(min(rho - pairs**-0.5, 1 - 10 / pairs), 0.0),
    )


def _penalties(
    task: Task, z: np.ndarray, setting: Setting, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Priors and pooling, as further residuals and their slopes."""
    gradient, entries = Regulariser(task).quadratic(z, setting)
    rows, columns, values = (np.concatenate(part) for part in zip(*entries, strict=True))
    if not values.any():
        return np.zeros(0), np.zeros((0, len(free)))
    matrix = scipy.sparse.csr_array((values, (rows, columns)), shape=(len(z), len(z)))
    sizes, axes = np.linalg.eigh(matrix[free][:, free].toarray())
    keep = sizes > 1e-12 * sizes.max()
    roots, axes = np.sqrt(sizes[keep]), axes[:, keep]
    return gradient[free] @ axes / roots, (axes * roots).T


def _assemble(
    blocks: list[np.ndarray], calls: list[np.ndarray], outputs: int, rows: int, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One network's inputs, outputs and gains, at the calls that have any effect."""
    live = [
        b.any(axis=(0, 2)) & np.isfinite(c).all(axis=1) for b, c in zip(blocks, calls, strict=True)
    ]
    points = np.concatenate([c[keep] for c, keep in zip(calls, live, strict=True)]).T
    gains, row, column = np.zeros((outputs, rows, points.shape[1])), 0, 0
    for block, keep in zip(blocks, live, strict=True):
        into = gains[:, row : row + len(block), column : column + keep.sum()]
        into[:] = np.moveaxis(block[:, keep], 2, 0)
        row, column = row + len(block), column + keep.sum()
    return points[:-outputs].copy(), points[-outputs:], gains[:, used]


def _project(found: list[tuple], r: np.ndarray, others: np.ndarray, rest: float) -> Response:
    inputs, outputs, gains = (list(each) for each in zip(*found, strict=True))
    target = sum(np.einsum("orp,op->r", g, u) for g, u in zip(gains, outputs, strict=True)) - r
    lengths = np.linalg.norm(others, axis=0) + 1e-300
    left, sizes, right = np.linalg.svd(others / lengths, full_matrices=False)
    keep = sizes > 1e-6
    left, back = left[:, keep], right[keep].T / sizes[keep] / lengths[:, None]
    along = [left.T @ g for g in gains]
    return Response(
        inputs,
        outputs,
        [g - left @ a for g, a in zip(gains, along, strict=True)],
        target - left @ (left.T @ target),
        rest,
        [np.linalg.norm(g, axis=1) for g in gains],
        [back @ a for a in along],
        back @ (left.T @ target),
    )


_ROWS = 500  # More observations than these are averaged with their neighbours in time,
_POINTS = 600  # and more calls of a network than these share the inputs of one.


class Part(NamedTuple):
    """A batch's rows, `(pieces, rows, ...)`. The last of them are the gaps to the next piece."""

    residuals: np.ndarray
    unknowns: np.ndarray
    gains: list[np.ndarray]
    calls: list[np.ndarray]


def propagate(
    slopes: Slopes,
    batch: Batch,
    steps: np.ndarray,
    outputs: Sequence[int],
    pieces: int,
    unit: np.ndarray,
) -> Part:
    """Carries the effect of each unknown, and of each group of calls, through time."""
    good = slopes.ok[:, None, None, None]
    rates, observed = (np.nan_to_num(a * good, posinf=0, neginf=0) for a in slopes[3:5])
    count, times, n, _ = rates.shape
    columns, seen = observed.shape[2], np.asarray(batch.seen) & good[..., 0]
    widths = [each.shape[2] * o for each, o in zip(slopes.calls, outputs, strict=True)]
    known, width = rates.shape[3] - n - sum(widths), sum(widths)
    most = max(each.shape[2] for each in slopes.calls)
    span = -(-times // max(_POINTS // (pieces * most), 6))
    group, groups = np.arange(times) // span, -(-times // span)
    rows = np.flatnonzero(seen.any(axis=(0, 2)))
    bins = min(len(rows), max(_ROWS // (pieces * columns), 3))
    bin_of = dict(zip(rows.tolist(), np.arange(len(rows)) * bins // max(len(rows), 1), strict=True))

    # Pade's (1, 2) approximation of the exponential, which damps stiff modes as it should.
    h = steps[..., None, None]
    a, eye = rates[..., :n] * h, np.eye(n)
    right = np.concatenate([eye + a / 3, (eye - a / 6) @ rates[..., n:] * h], axis=-1)
    moves = np.linalg.solve(eye - 2 * a / 3 + a @ a / 6, right)
    state = np.zeros((count, n, known + n + groups * width))
    start = np.nan_to_num(slopes.initial * good[:, 0])
    state[..., :known], state[..., known : known + n] = start[..., n : n + known], np.diag(unit)
    state[..., known + n : known + n + width] = start[..., n + known :]
    out = np.zeros((count, bins, columns, state.shape[2]))
    sums, counts = np.zeros((2, count, bins, columns))
    steep = np.nan_to_num(slopes.steep, posinf=0, neginf=0)[..., None]

    def add(into: np.ndarray, direct: np.ndarray, stop: int) -> np.ndarray:
        into[..., :known] += direct[..., :known]
        into[..., stop - width : stop] += direct[..., known:]
        return into

    def of_columns(j: int) -> np.ndarray:
        stop = known + n + (group[j] + 1) * width
        return add(observed[:, j, :, :n] @ state, observed[:, j, :, n:], stop)

    latest = earlier = of_columns(0)
    for j, moving in enumerate(steps.any(axis=0)):  # pyright: ignore[reportArgumentType]
        if moving:
            stop = known + n + (group[j] + 1) * width
            state[..., :stop] = moves[:, j, :, :n] @ state[..., :stop]
            add(state, moves[:, j, :, n:], stop)
            if slopes.totals.any():
                earlier = np.where(steps[:, j, None, None] > 0, latest, earlier)
        elif j in bin_of or slopes.totals.any():
            latest = of_columns(j)
        if j in bin_of and not moving:
            out[:, bin_of[j]] += steep[:, j] * (latest - slopes.totals[:, None] * earlier)
            sums[:, bin_of[j]] += slopes.residuals[:, j]
            counts[:, bin_of[j]] += seen[:, j]
    root = np.sqrt(np.maximum(counts, 1))
    out = np.hstack([(out / root[..., None]).reshape(count, bins * columns, -1), state])
    out = np.nan_to_num(out, posinf=0, neginf=0)
    nudges = np.split(
        out[..., known + n :].reshape(*out.shape[:2], groups, width), np.cumsum(widths)[:-1], 3
    )
    # A group's inputs are those of its middle time, among the times that count.
    counted = (steps > 0) | seen.any(axis=2)
    away = np.abs(np.arange(times) - (group + 0.5) * span + 0.5) + span * ~counted
    away = np.pad(away, ((0, 0), (0, groups * span - times)), constant_values=np.inf)
    middle = away.reshape(count, groups, span).argmin(axis=2) + np.arange(groups) * span
    return Part(
        np.hstack([(sums / root).reshape(count, -1), np.zeros((count, n))]),
        out[..., : known + n],
        [a.reshape(*a.shape[:2], -1, o) for a, o in zip(nudges, outputs, strict=True)],
        [a[np.arange(count)[:, None], middle].reshape(count, -1, a.shape[3]) for a in slopes.calls],
    )
