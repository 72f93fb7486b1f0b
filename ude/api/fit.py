"""`fit`: from a model and data to a result."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from ude.api.outcome import Outcome
from ude.api.result import Result
from ude.data.continuing import continued
from ude.data.dataset import Dataset
from ude.fitting.driver import run_fit
from ude.fitting.options import Options
from ude.fitting.problem.planning import default_y0
from ude.fitting.problem.preparing import warn_of_interrupt
from ude.fitting.problem.system import is_entry
from ude.optim.monitor import Progress


def fit(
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
    test: Dataset | None = None,
    test_args: PyTree = None,
    warmup: int = 0,
    loss: str | Callable[..., Any] = "scaled",
    seed: int = 0,
    starts: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    finish: str | optax.GradientTransformation = "auto",
    weight_decay: float | None = None,
    holdout: float = 0.25,
    horizon: bool = True,
    collocation: bool | None = None,
    shooting: int | None = None,
    batch: int | None = None,
    seconds: float | None = None,
    progress: Callable[[Progress], bool | None] | None = None,
    method: Any = None,
    rtol: float | None = None,
    atol: Any = None,
    dt: float | None = None,
    max_steps: int | None = None,
    max_events: int | None = None,
    engine: str = "auto",
    precision: str = "float64",
    device: str = "auto",
) -> Result:
    """Estimate every `Parameter` and floating array of `model(t, y, args)` from `data`.

    No option is required. Those that default to None are chosen from the model and the data.

    Args:
        y0: The initial state; by default each trajectory's first observations. Its entries may be
            numbers, `Parameter`s, the word "data", or functions of `(model, args)`. A list of
            them makes a vector, and an `(N, ...)` array gives each trajectory a row.
        args: Fixed values for the model, with one leading row for each trajectory if the data has
            several. By default the data's covariates, by name.
        observe: `observe(t, y, args)` gives the data's columns; by default they are the states.
            A method of the model sees the model's current estimates.
        states: Names for the states.
        breaks: Further times on which steps land, or a function of `(model, args)`.
        events: An `Event`, a list of them, or a function of the model that returns them. As with
            `observe`, a condition or reset that is a method of the model sees its estimates.
        mass: As in `solve`. The initial value of a state with a constraint is only a guess.
        test, test_args: Data that is only scored, beside the physics alone and a naive forecast.
        warmup: How many first rows of each test trajectory set its estimated initial values.
        loss: "scaled", "squares", "log", "gaussian", "lognormal", "poisson", "robust",
            "transitions" (for the paths of an SDE), or a function of one trajectory's
            `(predicted, observed)` whose sum is to be minimised.
        seed: Decides all that is random.
        starts: How many starting points to try.
        optimizer, steps: The first-order stage, in place of Adam, and its length. Without a network
            it takes the place of the search.
        finish: The last stage: "auto", "lm" (Levenberg-Marquardt), "lbfgs", "none" or an optax
            optimiser.
        weight_decay: The networks' penalty, in place of one chosen by held-out error. It multiplies
            the squared distance of the weights from their start, and is added to the mean squared
            error in units of the data's spread. A `Network`'s last layer decays to zero, and in
            the last Levenberg-Marquardt stage all its layers do.
        holdout: The share of the training data by which starts and weight decay are chosen. The
            final model is fitted to all of it. With 0, the training error chooses.
        horizon: Whether to fit the early rows first.
        collocation: Whether to begin with a stage that needs no solver. By default it runs if the
            first starts disagree or fit poorly. With `steps=0, finish="none"` it is the whole fit,
            good to about 1 % on dense samples. It cannot follow events.
        shooting: Segments for each trajectory in multiple shooting; 1 switches it off.
        batch: Trajectories in each first-order step: by default 64, or 1,024 for each GPU.
        seconds: A budget, which counts compilation. At its end the best fit so far is scored and
            returned, as it is after Ctrl-C.
        progress: Called with `(stage, step, total, loss, held_out, seconds)`, as a named tuple.
            Returning True ends the fit as a spent budget does.
        method, rtol, atol, dt, max_steps, max_events, engine: As in `solve`.
        precision: "float64" or "float32", for the solves.
        device: "cpu", "gpu", or "auto" for a GPU from 1,024 trajectories on.
    """
    options = Options.among(locals())
    if isinstance(data, Dataset) and isinstance(test, Dataset) and not warmup:
        entries = jax.tree.leaves(default_y0(y0), is_leaf=is_entry)
        test = continued(data, test, [isinstance(entry, str) for entry in entries])
    parts = {"y0": y0, "observe": observe, "states": states, "breaks": breaks, "events": events}
    parts["mass"] = mass
    record = run_fit(
        model, data, options, args=args, test=test, test_args=test_args, progress=progress, **parts
    )
    if record.interrupted:
        warn_of_interrupt()
    return Result(Outcome(record, data, test, test_args, warmup))
