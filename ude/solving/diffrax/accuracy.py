"""The error test of a step, by the rules of `core/control.py`. Nothing here is differentiated.

Arrays have a row for the states, and then one for their tangent if there is one.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.core import control


class Tolerances(NamedTuple):
    rtol: Array
    tangent_rtol: Array
    atol: Float[Array, " d"]
    follows: bool


class Sizes(NamedTuple):
    peak: Float[Array, "r d"]
    noisy: Array
    blurred: Array
    age: Array


class TrialStep(NamedTuple):
    start: Float[Array, "r d"]
    first: Float[Array, "r d"]
    last: Float[Array, "r d"]
    """How far an entry would move in the whole step at its first pace, and at its last."""
    end: Float[Array, "r d"]
    error: Float[Array, "r d"]
    time: Array
    size: Array


def _scale(given: Tolerances, peak: Array, trial: TrialStep) -> Float[Array, "r d"]:
    size, tiny = jnp.maximum(jnp.abs(trial.start), jnp.abs(trial.end)), jnp.finfo(peak.dtype).tiny
    floor = given.atol
    if given.follows:
        unit = control.default_tolerances(peak.dtype)[1]
        floor = unit * jnp.minimum(jnp.maximum(peak[0], size[0]), 1) + tiny
    scale = given.rtol * size[0] + floor
    if len(peak) == 1:
        return scale[None]
    # A tangent that is small beside the largest needs no finer test than its state gets.
    reach = jnp.max(peak[1] / jnp.maximum(scale, given.atol))
    least = jnp.maximum(peak[1], reach * floor)
    return jnp.stack([scale, given.tangent_rtol * jnp.maximum(size[1], least) + tiny])


def _norm(error: Array, scale: Array, trial: TrialStep) -> Array:
    """A tangent that is already lost is left out."""
    ratio = jnp.where(jnp.isfinite(trial.start), error / scale, 0)
    return jnp.sqrt(jnp.mean(jnp.where(jnp.isnan(ratio), jnp.inf, ratio) ** 2, axis=1).max())


def judge(
    given: Tolerances, sizes: Sizes, trial: TrialStep, horizon: Array, span: Array
) -> tuple[Array, Float[Array, "r d"], Sizes]:
    """The step's error in tolerances, those tolerances, and the sizes so far."""
    peak = jnp.where(
        jnp.isfinite(trial.start), jnp.maximum(sizes.peak, jnp.abs(trial.start)), sizes.peak
    )
    scale = _scale(given, peak, trial)
    error = _norm(trial.error, scale, trial)
    is_state = np.arange(len(peak))[:, None] == 0
    sized, eps = ~is_state | given.follows, jnp.finfo(peak.dtype).eps
    if not sized.any():
        return error, scale, sizes

    brief = control.BRIEF * eps * jnp.maximum(trial.time, eps * span)
    change, miss = jnp.abs(trial.end - trial.start), jnp.abs(trial.error)
    most = jnp.where(is_state, given.atol, jnp.inf)
    rtol = given.tangent_rtol if len(peak) > 1 else given.rtol
    ahead = jnp.minimum(control.AHEAD, 0.01 * rtol) * horizon / trial.size
    quickens = jnp.abs(trial.last) >= 0.999 * change
    extra = jnp.where(quickens, ahead * jnp.maximum(jnp.abs(trial.end) - peak, 0), 0)
    share = trial.size / trial.time
    power, later = trial.first / (share * trial.start), trial.last * (1 + 1 / share) / trial.end
    steady = is_state & (power > control.STEEP) & (jnp.abs(later - power) < 0.5 * share * power)
    gain = (span / (trial.time + trial.size)) ** (power - control.STEEP)
    extra += jnp.where(steady, given.rtol * jnp.abs(trial.end) * gain, 0)
    extra = jnp.where(trial.size <= brief, most, jnp.minimum(extra, most))
    scale += jnp.where(sized & (error > 1) & ~jnp.isnan(extra), extra, 0)
    sizes = sizes._replace(peak=peak)
    if given.follows:
        scale, sizes = _blur(sizes, trial, scale, given.rtol, error > 1, trial.size > brief)
    peak, unit = sizes.peak, control.default_tolerances(peak.dtype)[1]

    crawls = trial.size < jnp.maximum(control.CRAWL * span, 4 * brief)
    binds = sized & crawls & (miss > 0.01 * change) & (miss <= scale)
    binds &= (miss > 0.01 * scale) | (trial.size <= brief)
    raised = jnp.minimum(miss * span / trial.size, most)
    raised /= jnp.where(is_state, unit, given.tangent_rtol)
    proven = binds & (sizes.noisy >= control.NOISY)
    peak = jnp.where(proven & jnp.isfinite(raised), jnp.maximum(peak, raised), peak)
    noisy = jnp.where(proven.any(), 0, sizes.noisy + binds.any())
    counted = jnp.where(is_state | (trial.size > brief), trial.error, 0)
    error = jnp.where(error > 1, _norm(counted, scale, trial), error)
    return error, scale, sizes._replace(peak=peak, noisy=noisy)


def _blur(
    sizes: Sizes, trial: TrialStep, scale: Array, rtol: Array, hard: Array, long: Array
) -> tuple[Array, Sizes]:
    """Looks for the noise of a field, and raises the states' tolerances above it.

    Those of their tangents follow from the next step on.
    """
    peak, miss, age = sizes.peak, jnp.abs(trial.error), sizes.age + 1
    listens, tests = age >= control.PATIENCE, age > control.PATIENCE
    largest = jnp.max(jnp.abs(trial.start), axis=1, keepdims=True)
    rounding = control.ROUNDINGS * jnp.finfo(peak.dtype).eps * largest
    bursts = hard & jnp.any((miss > scale) & (miss < rounding) & (miss > 0.01 * peak))
    least = jnp.where((hard | listens) & (sizes.blurred >= control.NOISY), rounding[0], 0)
    unit = control.default_tolerances(peak.dtype)[1]
    scale = scale.at[0].max(jnp.minimum(least, unit))
    miss = jnp.where(tests, control.SHORTER * miss, miss)
    binds = (scale < rounding) & (miss > 0.05 * scale)
    change = jnp.abs(trial.end - trial.start)
    hums = long & jnp.any(binds & (miss > jnp.minimum(100 * rtol, 0.01) * change))
    return scale, sizes._replace(
        peak=peak.at[0].max(least / unit),
        blurred=jnp.where(tests & hums, control.NOISY, sizes.blurred + bursts),
        age=jnp.where(tests | (listens & ~hums), 0, age),
    )


def shortened(sizes: Sizes, step: Array, time: Array) -> Array:
    """The next step's size, if error control asks for `step`."""
    roomy = step > control.SHORTER * control.BRIEF * jnp.finfo(step.dtype).eps * time
    return jnp.where(roomy & (sizes.age >= control.PATIENCE), step / control.SHORTER, step)
