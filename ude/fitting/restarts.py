"""Starts for the networks, and what is tried when they end in a poor fit."""

from collections.abc import Iterator

import numpy as np

from ude.fitting.first_order import batch_size
from ude.fitting.search import GOOD
from ude.fitting.starts import scatter
from ude.fitting.trainer import Candidate, Error, Trainer
from ude.fitting.unknowns import Layout
from ude.fitting.weights import draw_weights

FAIR = 50.0
"""The misfit of a model that explains half of the variance."""


def rounds(
    trainer: Trainer, layout: Layout, base: np.ndarray, decay: float
) -> Iterator[list[Candidate]]:
    """Sets of starts. Where there are only the guesses to go by, most stray from those.

    `layout` holds the networks as they were given, before this fit has scaled them.
    """
    context, rng = trainer.context, trainer.context.rng(5)
    size = trainer.price
    count = context.options.starts or (
        1 if batch_size(context) else int(np.clip(3e7 / size, 1, 4 if trainer.anchored else 8))
    )
    for turn in range(1 if context.options.starts else int(np.clip(4e6 / size, 1, 4))):
        strays = scatter(context, rng, count, 0.5)
        near = count if trainer.anchored else 0 if turn else -(-count // 2)
        zs = [base if k < near else strays[k] for k in range(count)]
        zs = [draw_weights(layout, z, rng, first=not turn and not k) for k, z in enumerate(zs)]
        yield [Candidate(z, z, decay) for z in zs]


def is_stuck(error: Error, best: Error) -> bool:
    """Held-out error cannot tell: a flat line forecasts better than a cycle that is out of step."""
    return error > (best[0], max(1.2 * best[1], min(4 * best[1], GOOD), 1.0))


def unstuck(
    trainer: Trainer, candidates: list[Candidate], starts: Iterator[list[Candidate]]
) -> list[Candidate]:
    """Those that are not stuck, best first. While all fit poorly and disagree, more are tried."""
    found: list[tuple[Error, Candidate]] = []
    while True:
        for candidate in candidates:
            if not candidate.finished and trainer.error(candidate) > (0, GOOD):
                candidate = trainer.finish(candidate)
            found.append((trainer.error(candidate), candidate))
            loss = min(found, key=lambda pair: pair[0])[0][1] / 2
            trainer.context.monitor.report("network starts", len(found), None, loss)
        found.sort(key=lambda pair: pair[0])
        fair = [candidate for error, candidate in found if not is_stuck(error, found[0][0])]
        agreed = found[0][0] < (0, FAIR) and 2 * len(fair) > len(found)
        if found[0][0] < (0, GOOD) or agreed or trainer.context.monitor.should_stop():
            return fair
        if not (candidates := next(starts, [])):
            return fair
        # Adam ends in other basins than Levenberg-Marquardt does, and often in better ones.
        gentler = [candidate._replace(decay=candidate.decay / 10) for candidate in candidates]
        ends = zip(trainer.descend(gentler), candidates, strict=True)
        candidates = [candidate._replace(z=end.z) for end, candidate in ends]
