"""Multiple shooting (Bock and Plitt, 1984): short segments, each from its own node.

A growing penalty on the gaps draws them together. It tames a fit that a single run cannot follow,
and it is the only fit that a chaotic record has.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ude.core.errors import InputError
from ude.fitting.problem.batches import segments
from ude.fitting.problem.inverse import Optimum, Problem
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.objective import Linearisation, Objective
from ude.fitting.problem.regularisation import Setting, first_setting
from ude.fitting.stages.trainer import LEAST_DECAY, Start, Trainer

LINKS = (10.0, 100.0, 1000.0)
"""Weights of a gap of one spread. The first is that of an observation."""
_CLOSE = 20.0  # Per cent of the variance.


class Shooting(NamedTuple):
    objective: Objective
    pieces: np.ndarray
    """Each piece's trajectory, first row and end row."""

    def with_nodes(self, problem: Problem, z: np.ndarray, states: list | None = None) -> np.ndarray:
        states = states or problem.states(z)
        nodes = np.array([states[i][row] * (row > 0) for i, row, _ in self.pieces])
        return np.r_[z, (nodes / problem.task.spread).ravel()]

    def tighten(self, z: np.ndarray, setting: Setting) -> Linearisation:
        for link in LINKS[:-1]:
            z = minimise(self.objective, z, setting._replace(link=link), None, 40, 1e-4).point.z
        return minimise(self.objective, z, setting._replace(link=LINKS[-1]), None, 40, 1e-5).point

    def chaos(self, point: Linearisation) -> float:
        """The most that a trajectory magnifies a change in its start, as a power of ten.

        Growth away from a small start magnifies too, and so does a cycle that repels. So only a
        close fit counts that swings to and fro, and that stretches more than it inflates in both
        halves of its span.
        """
        assert point.transfers is not None
        if point.failed.any() or 2 * point.cost > _CLOSE * self.objective.points:
            return 0.0
        nodes = point.z[self.objective.task.size :].reshape(len(self.pieces), -1)
        edges, most = np.flatnonzero(self.pieces[:, 1] == 0)[1:], 0.0
        for path, transfers in zip(
            np.split(nodes, edges), np.split(point.transfers, edges), strict=True
        ):
            if len(path) > 1 and max(map(_swings, path[1:].T)) >= 4:
                halves = min(map(_growth, np.array_split(transfers, 2)))
                most = max(most, min(_growth(transfers), 4 * halves))
        return most


def _swings(values: np.ndarray) -> int:
    away = values - values.mean()
    return int(np.count_nonzero(np.diff(np.sign(away[np.abs(away) > 0.5 * away.std()]))))


def _growth(transfers: np.ndarray) -> float:
    total, product = 0.0, np.eye(transfers.shape[-1])
    for transfer in transfers:
        product = transfer @ product
        size = float(np.abs(product).max()) + 1e-300
        product, total = product / size, total + np.log10(size)
    return total - max(np.linalg.slogdet(transfers)[1].sum() / np.log(10), 0.0)


def make_shooting(problem: Problem, **choices: object) -> Shooting | None:
    """None if shooting is switched off, or the trajectories are too short to divide."""
    if problem.task.layout.system.plan.has_memory:
        if (problem.options.shooting or 1) > 1:
            raise InputError(
                "A model with a delay or an integral cannot start anew in a segment. Drop shooting."
            )
        return None
    wanted, rows = problem.options.shooting, np.array([len(t) for t in problem.data.ts])
    observed = np.array([np.isfinite(y).any(axis=1).sum() for y in problem.data.ys])
    counts = np.minimum(observed // 3, 100) if wanted is None else np.minimum(rows, wanted)
    if counts.max() < (2 if wanted else 4):
        return None
    pieces = segments(problem.data, np.maximum(counts, 1).tolist())
    objective = Objective(problem.packed(pieces).task, problem.monitor, nodes=True, **choices)  # pyright: ignore[reportArgumentType]
    # A start that was read from a noisy observation may move; one that was given may not.
    measured = np.array([c is not None for c in problem.task.layout.system.plan.from_data])
    later = np.array([piece.start > 0 for piece in pieces])
    objective.free[problem.task.size :] = (later[:, None] | measured).ravel()
    return Shooting(objective, np.array(pieces))


class Shot(NamedTuple):
    candidate: Start
    shooting: Shooting
    point: Linearisation
    """With the nodes."""
    chaotic: bool


def _setting(whole: Trainer, candidate: Start) -> Setting:
    # The noise that a free run has left says nothing about the segments.
    return whole.penalised(candidate, first_setting(whole.problem.task))._replace(link=LINKS[-1])


def shoot(whole: Trainer, candidate: Start) -> Shot | None:
    """Multiple shooting from a candidate's start."""
    problem = whole.problem
    if problem.monitor.should_stop() or (shooting := make_shooting(problem)) is None:
        return None
    objective, start = shooting.objective, shooting.with_nodes(problem, candidate.origin)
    point = shooting.tighten(start, _setting(whole, candidate))
    problem.monitor.report("shooting", 1, 1, point.cost / objective.points)
    candidate = candidate._replace(z=point.z[: problem.task.size], finished=False)
    return Shot(candidate, shooting, point, shooting.chaos(point) > 3)


def _only(shooting: Shooting, kept: np.ndarray) -> Objective:
    """The same program, in which only these pieces count and only their nodes move."""
    whole = shooting.objective
    followed = kept & np.append(kept[1:], False)
    batches = tuple(
        dataclasses.replace(
            batch,
            seen=batch.seen & kept[batch.piece, None, None],
            linked=batch.linked & followed[batch.piece],
        )
        for batch in whole.task.batches
    )
    part = Objective(whole.task.but(batches=batches), whole.monitor, nodes=True)
    moving = np.repeat(kept, len(whole.task.spread))
    part.free = whole.free & np.r_[np.ones(whole.task.size, bool), moving]
    return part


def in_segments(whole: Trainer, shot: Shot) -> tuple[Optimum, float]:
    """The fit and its decay.

    No part of a chaotic record can be forecast. So a decay is judged by how closely the trained
    model can shadow the held-out segments, when only their nodes may move.
    """
    problem, objective, candidate = whole.problem, shot.shooting.objective, shot.candidate
    if problem.options.weight_decay is not None:
        return Optimum(
            problem, objective, shot.point.z, _setting(whole, candidate)
        ), candidate.decay
    rows, starts, _ = shot.shooting.pieces.T
    late = starts > (1 - problem.options.holdout) * np.array(
        [len(problem.data.ts[i]) for i in rows]
    )
    inner, held = _only(shot.shooting, ~late), _only(shot.shooting, late)
    held.free[: problem.task.size] = False
    z, found = shot.point.z, []
    while True:
        setting = _setting(whole, candidate)
        point = minimise(inner, z, setting, None, 25, 1e-3).point
        natural = point.squares.sum() / 100 / inner.points**2
        loss, error = point.piece_costs.sum() / inner.points, np.nan
        if late.any():
            point = minimise(held, point.z, setting._replace(share=0.0), None, 15, 1e-3).point
            error = np.nan if point.failed.any() else point.cost / held.points
        z = point.z
        found.append((np.nan_to_num(error, nan=np.inf), candidate.decay, z))
        problem.monitor.reached(problem.task, z, setting)
        problem.monitor.report("segments", len(found), None, loss, error)
        if candidate.decay < max(natural, LEAST_DECAY) or problem.monitor.should_stop():
            break
        candidate = candidate._replace(decay=candidate.decay / 10)
    _, decay, z = min(found, key=lambda each: each[:2])
    setting = _setting(whole, candidate._replace(decay=decay))
    z = minimise(objective, z, setting, "all data", 40, 1e-5).point.z
    return Optimum(problem, objective, z, setting), decay
