"""The loss and the step beneath `ude.fit`, for a training loop of one's own."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.fitting import descent
from ude.fitting.finishing import with_own_loss
from ude.fitting.monitor import Monitor
from ude.fitting.options import Options
from ude.fitting.penalty import Setting, first_setting
from ude.fitting.preparing import guess_of, prepare, scale_states, scale_zero_guesses
from ude.fitting.scaling import scale_networks
from ude.fitting.task import Task
from ude.fitting.weights import decayed


class Problem(eqx.Module):
    """A model beside its data, as pure functions of one vector `z` of unknowns.

    The coordinates of `z` are free of units, so that one learning rate suits them all. It computes
    in JAX's current default float type. The arguments are those of `ude.fit`.
    """

    start: Float[Array, " size"]
    """The guesses and the networks' present weights."""
    _task: Task
    _setting: Setting
    _bounds: tuple[Any, Any]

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
        options = Options(
            loss=loss,
            weight_decay=weight_decay,
            method=method,
            rtol=rtol,
            atol=atol,
            dt=dt,
            max_steps=max_steps or 100_000,
            max_events=max_events,
            engine=engine,
            precision=jnp.result_type(float).name,
        )
        with jax.enable_x64():
            context = prepare(
                model,
                data,
                options,
                Monitor(),
                y0=y0,
                args=args,
                observe=observe,
                states=states,
                breaks=breaks,
                events=events,
            )
            context = scale_zero_guesses(scale_states(context, guess_of(context.task)))
            layout = scale_networks(context, guess_of(context.task))
        context = context.with_task(layout=layout)
        start = layout.expand(layout.from_values(layout.guess()), len(data))
        weight = 1 / np.asarray(context.task.loss.spread)
        setting = first_setting(context.task)._replace(weight=weight)
        self._setting = decayed(context, setting, start, weight_decay)
        self._task = with_own_loss(context, loss).task if callable(loss) else context.task
        self.start, self._bounds = jnp.asarray(start), layout.bounds(len(data))

    def __hash__(self) -> int:
        """So that `jax.jit(problem.loss)` works, though arrays have no hash."""
        return id(self)

    def loss(self, z: Float[Array, " size"], *, horizon: Any = 1.0) -> Float[Array, ""]:
        """Half the mean squared residual in units of the data's spread, plus any penalties.

        Each point of a failed trajectory costs more than a solved point can, and has no gradient.

        Args:
            horizon: The share of each trajectory's rows that counts.
        """
        return descent.cost(self._task, z, self._setting._replace(horizon=horizon)).charged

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
        setting = self._setting._replace(horizon=horizon)
        found, gradient = descent.value_and_grad(self._task, z, setting, key, batch)

        def value(z: Array) -> Array:
            return descent.cost(self._task, z, setting, key, batch).charged

        z, state = descent.update(optimizer, z, state, found, gradient, value, self._bounds)
        return z, state, found.charged

    def model(self, z: Float[Array, " size"]) -> Any:
        """With plain arrays. A per-trajectory value has a leading axis of trajectories."""
        layout = self._task.layout
        own = z[layout.head :].reshape(self._task.count, layout.own)
        arrays = layout.arrays(z[: layout.shared], False, z.dtype) | layout.arrays(
            own, True, z.dtype
        )
        return layout.fill(arrays).model
