"""What the stages of a fit hand on to each other."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from ude.data.dataset import Dataset
from ude.fitting.problem.inverse import Optimum, Problem
from ude.fitting.problem.parameter_layout import Layout
from ude.fitting.problem.shares import Shares
from ude.fitting.results.record import Fit, Score
from ude.fitting.stages.model_selection import Holdout
from ude.fitting.stages.trainer import Start, Trainer


class SimpleTerm(NamedTuple):
    """An optimum with simple terms in place of the networks' layers."""

    layout: Layout
    z: np.ndarray
    text: str


class Training(NamedTuple):
    """Networks that are being trained."""

    whole: Trainer
    inner: Trainer
    """Without the held-out part."""
    holdout: Holdout | None
    candidates: list[Start]
    reserves: Iterator[list[Start]]
    """Further rounds of starts."""
    strongest: float
    """The weight decay at the top of the regularisation path."""
    simple: list[SimpleTerm]
    """If the networks start from the first of these."""


class Learned(NamedTuple):
    """Networks that have been trained."""

    decay: float
    scores: dict[str, Score]
    """On the held-out part, of fits that had not seen it."""
    work: float
    """Solver steps times weights, for one trajectory."""
    finished: bool = True
    """Whether a second-order stage earned its place."""
    simple: str = ""
    """The simple terms, if they alone are the answer."""


class Rival(NamedTuple):
    """Another local optimum."""

    z: np.ndarray
    loss: float = 0.0
    """By how much its log-likelihood is below the estimate's, once that is known."""
    term: SimpleTerm | None = None
    """If it has other simple terms than the estimate."""


class Marginal(NamedTuple):
    """What a population's likelihood gives, once each trajectory's values are integrated out."""

    log_likelihood: float
    covariance: np.ndarray
    """Of the head."""
    limits: np.ndarray
    """As `Fit.pool_limits`."""


class FitState(NamedTuple):
    problem: Problem
    """As the user gave it."""
    shares: Shares | None
    """If several processes make the fit together."""
    device: str
    keep_args: bool
    test: Dataset | None
    test_args: PyTree
    optimum: Optimum | None = None
    """The estimate so far."""
    physics: Optimum | None = None
    """The estimate with the networks switched off, if there are any."""
    training: Training | None = None
    learned: Learned | None = None
    rivals: tuple[Rival, ...] = ()
    marginal: Marginal | None = None
    noise_unknowns: int = 0
    """How many unknowns only the observation models depend on."""
    final: bool = False
    """Whether the estimate has stopped moving."""
    fit: Fit | None = None
    """Once the estimate is scored."""

    @property
    def best(self) -> Optimum:
        """For a stage that follows the search."""
        assert self.optimum is not None
        return self.optimum

    @property
    def has_networks(self) -> bool:
        layout = self.problem.task.layout
        return layout.shared > layout.physical


class Stage(NamedTuple):
    run: Callable[[FitState], FitState]
    applies: Callable[[FitState], object] = lambda _: True
