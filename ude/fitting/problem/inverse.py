"""The inverse problem: the object that `ude.fit` works on, and that a user's own loop can."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.fitting.options import Options
from ude.fitting.problem.forward import ForwardProblem
from ude.fitting.problem.network_scaling import scale_networks
from ude.fitting.problem.objective import Objective
from ude.fitting.problem.parameter_layout import Layout
from ude.fitting.problem.preparing import find_unknowns, guess_of, make_task, scale_zero_guesses
from ude.fitting.problem.programs import cost, value_and_grad
from ude.fitting.problem.regularisation import Setting, decayed, first_setting
from ude.fitting.problem.task import residuals, simulate, split
from ude.fitting.problem.tolerances import scale_states
from ude.optim.gradient_methods import projected_step
from ude.optim.monitor import Monitor


class Problem(ForwardProblem):
    """A model beside its data, as pure functions of one vector `z` of unknowns.

    The coordinates of `z` are free of units, so that one learning rate suits them all. It computes
    in JAX's current default float type. The arguments are those of `ude.fit`.
    """

    def __init__(
        self,
        model: Any,
        data: Dataset,
        *,
        y0: PyTree = None,
        args: PyTree = None,
        observe: Callable[..., Any] | None = None,
        states: Sequence[str] | None = None,
        breaks: Any = None,
        events: Any = None,
        mass: Any = None,
        loss: str | Callable[..., Any] = "scaled",
        weight_decay: float = 0.0,
        method: Any = None,
        rtol: float | None = None,
        atol: Any = None,
        dt: float | None = None,
        max_steps: int | None = None,
        max_events: int | None = None,
        engine: str = "auto",
    ) -> None:
        max_steps, precision = max_steps or 100_000, jnp.result_type(float).name
        options = Options.among(locals())
        parts = {"y0": y0, "observe": observe, "states": states, "breaks": breaks, "events": events}
        with jax.enable_x64():
            layout, args = find_unknowns(model, data, args, loss, mass=mass, **parts)
            made = self.beside(layout, data, args, options, Monitor())
            made = scale_zero_guesses(scale_states(made, guess_of(made.task)))
            made = made.with_task(layout=scale_networks(made, guess_of(made.task)))
        super().__init__(**vars(made.exact() if made.task.loss.noise else made))

    @classmethod
    def beside(
        cls, layout: Layout, data: Dataset, args: PyTree, options: Options, monitor: Monitor
    ) -> Self:
        """Before anything is solved, so the states and the networks have no scales yet."""
        task = make_task(layout, data, options)
        if task.loss.likelihood.stepwise:
            options = dataclasses.replace(options, horizon=False, shooting=1)
        return cls.of(task, data, args, options, monitor).on(data, args)

    @property
    def start(self) -> Float[Array, " size"]:
        """The guesses and the networks' present weights."""
        return jnp.asarray(self._start)

    @property
    def _start(self) -> np.ndarray:
        layout = self.task.layout
        return layout.expand(layout.from_values(layout.guess()), self.task.count)

    def with_own_loss(self) -> Self:
        """With the user's function, if the loss is one, in place of least squares."""
        function = self.options.loss if callable(self.options.loss) else None
        return self.with_task(loss=dataclasses.replace(self.task.loss, function=function))

    def _setting(self, horizon: Any) -> Setting:
        spread, decay = np.asarray(self.task.loss.spread), self.options.weight_decay
        weight = np.ones_like(spread) if self.task.loss.exact else 1 / spread
        setting = first_setting(self.task)._replace(weight=weight, horizon=horizon)
        return decayed(self.task, setting, self._start, decay) if decay else setting

    def residuals(self, z: Float[Array, " size"]) -> Float[Array, " points"]:
        """One for each observation, by trajectory, row and column, in units of the data's spread.

        Half their mean square is `loss`, less any penalties. A failed trajectory's are NaN.
        """
        task, weight, found, owners = self.task, self._setting(1.0).weight, [], []
        for batch in task.batches:
            paths, seen = simulate(task, batch, *split(task, batch, z)), np.nonzero(batch.seen)
            r = residuals(task, batch, paths, weight)
            found.append(jnp.where(paths.ok[:, None, None], r, jnp.nan)[seen])
            owners.append(batch.trajectory[seen[0]])
        return jnp.concatenate(found)[np.argsort(np.concatenate(owners), kind="stable")]

    def loss(self, z: Float[Array, " size"], *, horizon: Any = 1.0) -> Float[Array, ""]:
        """Half the mean squared residual in units of the data's spread, plus any penalties.

        With observation models, it is minus the mean log-likelihood instead.

        Each point of a failed trajectory costs more than a solved point can, and has no gradient.

        Args:
            horizon: The share of each trajectory's rows that counts.
        """
        return cost(self.with_own_loss().task, z, self._setting(horizon)).charged

    def step(
        self,
        z: Float[Array, " size"],
        state: optax.OptState,
        optimizer: optax.GradientTransformation,
        *,
        horizon: Any = 1.0,
        batch: int | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " size"], optax.OptState, Float[Array, ""]]:
        """One update within the bounds: the new `z` and state, and the loss before it.

        Args:
            batch, key: Estimate the gradient from this many trajectories, drawn with this key.
        """
        if (batch is None) != (key is None):
            raise InputError("A minibatch needs both batch= and key=.")
        task, setting = self.with_own_loss().task, self._setting(horizon)
        found, gradient = value_and_grad(task, z, setting, key, batch)

        def value(z: Array) -> Array:
            return cost(task, z, setting, key, batch).charged

        bounds = task.layout.bounds(task.count)
        z, state = projected_step(optimizer, z, state, found.charged, gradient, value, bounds)
        return z, state, found.charged

    def model(self, z: Float[Array, " size"]) -> Any:
        """With plain arrays. A per-trajectory value has a leading axis of trajectories."""
        layout = self.task.layout
        own = z[layout.head :].reshape(self.task.count, layout.per_trajectory)
        arrays = layout.arrays(z[: layout.shared], False, z.dtype) | layout.arrays(
            own, True, z.dtype
        )
        return layout.fill(arrays).model


class Optimum(NamedTuple):
    problem: Problem
    objective: Objective
    z: np.ndarray
    """It ends with the nodes if the objective has them."""
    setting: Setting

    @property
    def unknowns(self) -> np.ndarray:
        return self.z[: self.problem.task.size]
