"""How a model depends on time itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from jaxtyping import Array, Float

from ude.core.jaxprs import live_equations

Model = Callable[[Any, Array, Any], Array]

_SAMPLES = 2**16
_ALIKE = 1e-3  # Of the forcing's variance.


def reads_time(model: Model, y: Float[np.ndarray, " d"]) -> bool:
    jaxpr = jax.make_jaxpr(lambda t, y: model(t, y, None))(np.zeros((), y.dtype), y).jaxpr
    eqns = live_equations(jaxpr.eqns, jaxpr.outvars)
    return any(v is jaxpr.invars[0] for v in (*jaxpr.outvars, *(v for e in eqns for v in e.invars)))


def forcing_period(
    model: Model, ys: Float[np.ndarray, "n d"], window: Float[np.ndarray, " t"]
) -> float | None:
    """The time in which the rates at fixed states repeat, if they do so twice in the window.

    It may be a whole fraction of that time, where one harmonic drowns the rest.
    """
    ts, step = np.linspace(window[0], window[-1], max(_SAMPLES, 4 * len(window)), retstep=True)
    mix = np.random.default_rng(0).uniform(1, 2, ys.shape)

    def blend(t: Array) -> Array:
        return jnp.nansum(mix * jax.vmap(model, (None, 0, None))(t, jnp.asarray(ys), None))

    signal = np.asarray(jax.lax.map(blend, ts.astype(ys.dtype), batch_size=256), np.float64)
    if not 0 < np.ptp(signal) < np.inf:
        return None
    mismatch = _mismatch((signal - signal.mean()) / np.ptp(signal))
    # A period falls between samples, so its mismatch may be up to that of one sample's shift.
    alike = mismatch <= _ALIKE + mismatch[1]
    dips = scipy.signal.find_peaks(-mismatch)[0]
    dips = dips[alike[dips] & (dips > alike.argmin())]
    if not len(dips):
        return None
    # Each doubling of the lag halves the error.
    period, laps = float(dips[0]), 1
    while (wanted := 2 * laps * period) < len(mismatch):
        nearest = dips[np.abs(dips - wanted).argmin()]
        if abs(nearest - wanted) > 3:
            break
        period, laps = nearest / (2 * laps), 2 * laps
    return float(period * step)


def _mismatch(signal: Float[np.ndarray, " n"]) -> Float[np.ndarray, " lags"]:
    """The mean square by which each shift of up to half its length changes it, in variances."""
    n, energy = len(signal), np.r_[0, np.cumsum(signal**2)]
    lags = np.arange(n // 2)
    products = scipy.signal.correlate(signal, signal, method="fft")[n - 1 + lags]
    return (energy[n - lags] + energy[n] - energy[lags] - 2 * products) / (n - lags) / signal.var()
