"""The range, mean and period of a trajectory over a window, gathered one sample at a time.

The period is the time between *returns*: closest approaches of the whole state to the window's
first sample. So a burst of several spikes, or a doubled cycle, counts once. Under periodic forcing
the whole state includes the forcing's phase, as the two coordinates of a clock's hand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from ude.core.jaxprs import live_equations

_NEAR = 0.01  # a return comes within this share of each state's range
_REGULAR = 0.02  # the times between returns differ by no more than this share of the period
_FAR = 2.0  # in units of what is near


class Features(NamedTuple):
    low: Float[Array, "n d"]
    high: Float[Array, "n d"]
    mean: Float[Array, "n d"]
    """Over whole periods, where there is a period."""
    period: Float[Array, " n"]
    """NaN where the state does not return regularly."""
    when: Float[Array, "2 n d"]
    """When `low` and `high` were reached, as shares of the window."""
    last: Float[Array, "n d"]


class _Summary(NamedTuple):
    # One number each:
    time: Array
    away: Array
    """1 once the state has left the neighbourhood of `origin`."""
    nearest: Array
    """The least distance in the present approach..."""
    nearest_time: Array
    """...and its time."""
    returns: Array
    return_time: Array
    shortest: Array
    longest: Array
    # One number for each state:
    floor: Array
    """Differences below this are no differences."""
    origin: Array
    last: Array
    move: Array
    low: Array
    high: Array
    low_time: Array
    high_time: Array
    area: Array
    nearest_area: Array
    return_area: Array


_SCALARS = _Summary._fields.index("floor")
_VECTORS = len(_Summary._fields) - _SCALARS


def _unpack(flat: Array) -> _Summary:
    size = (flat.shape[-1] - _SCALARS) // _VECTORS
    vectors = (flat[..., _SCALARS + i * size : _SCALARS + (i + 1) * size] for i in range(_VECTORS))
    return _Summary(*(flat[..., i] for i in range(_SCALARS)), *vectors)


def _pack(summary: _Summary) -> Array:
    return jnp.concatenate([jnp.stack(summary[:_SCALARS], -1), *summary[_SCALARS:]], -1)


@jax.jit
def begin(ys: Float[Array, "n d"], floor: Float[Array, "n d"]) -> Float[Array, "n s"]:
    zero = jnp.zeros_like(ys[:, 0])
    blank = _Summary(*[zero] * _SCALARS, *[jnp.zeros_like(ys)] * _VECTORS)
    scalars = {"nearest": zero + _FAR, "shortest": zero + jnp.inf}
    return _pack(blank._replace(floor=floor, origin=ys, last=ys, low=ys, high=ys, **scalars))


def update(t: Array, y: Float[Array, " d"], flat: Float[Array, " s"]) -> Float[Array, " s"]:
    s = _unpack(flat)
    low, high = jnp.minimum(s.low, y), jnp.maximum(s.high, y)
    step, move = t - s.time, y - s.last

    # The path between two samples is taken as straight, so its bend widens what counts as near.
    bend = jnp.where(s.time > 0, jnp.abs(move - s.move) / 4, 0)
    weight = 1 / (_NEAR * (high - low) + s.floor + bend)
    gap, chord = (s.origin - s.last) * weight, move * weight
    share = jnp.clip(jnp.sum(gap * chord) / (jnp.sum(chord * chord) + 1e-30), 0, 1)
    distance = jnp.max(jnp.abs(gap - share * chord))
    closer = (s.away > 0) & (distance < jnp.minimum(s.nearest, 1))
    area = s.area + share * step * (s.last + share * move / 2)

    left = distance > _FAR
    returned, lap = left & (s.nearest < 1), s.nearest_time - s.return_time
    new = s._replace(
        time=t,
        away=jnp.where(left, 1, s.away),
        nearest=jnp.where(left, _FAR, jnp.where(closer, distance, s.nearest)),
        nearest_time=jnp.where(closer, s.time + share * step, s.nearest_time),
        nearest_area=jnp.where(closer, area, s.nearest_area),
        returns=s.returns + returned,
        return_time=jnp.where(returned, s.nearest_time, s.return_time),
        return_area=jnp.where(returned, s.nearest_area, s.return_area),
        shortest=jnp.where(returned, jnp.minimum(s.shortest, lap), s.shortest),
        longest=jnp.where(returned, jnp.maximum(s.longest, lap), s.longest),
        last=y,
        move=move,
        low=low,
        high=high,
        low_time=jnp.where(y < s.low, t, s.low_time),
        high_time=jnp.where(y > s.high, t, s.high_time),
        area=s.area + step * (s.last + move / 2),
    )
    return _pack(new)


@jax.jit
def finish(flat: Float[Array, "n s"]) -> Features:
    s = _unpack(flat)
    period = s.return_time / s.returns
    regular = (s.returns >= 2) & (s.longest - s.shortest <= _REGULAR * period)
    regular &= s.time - s.return_time < 2 * period
    span = jnp.where(regular, s.return_time, s.time)[:, None]
    mean = jnp.where(regular[:, None], s.return_area, s.area) / span
    when = jnp.stack([s.low_time, s.high_time]) / s.time[None, :, None]
    return Features(s.low, s.high, mean, jnp.where(regular, period, jnp.nan), when, s.last)


@jax.jit
def begin_forced(
    ys: Float[Array, "n d"], floor: Float[Array, "n d"], period: float
) -> Float[Array, "n s"]:
    one = jnp.ones_like(ys[:, :1])
    flat = begin(jnp.hstack([ys, one, 0 * one]), jnp.hstack([floor, one / 1000, one / 1000]))
    return jnp.hstack([flat, one * 2 * jnp.pi / period])


def update_forced(t: Array, y: Float[Array, " d"], flat: Float[Array, " s"]) -> Float[Array, " s"]:
    hand = jnp.stack([jnp.cos(flat[-1] * t), jnp.sin(flat[-1] * t)])
    return jnp.concatenate([update(t, jnp.concatenate([y, hand]), flat[:-1]), flat[-1:]])


@jax.jit
def finish_forced(flat: Float[Array, "n s"]) -> Features:
    found = finish(flat[:, :-1])
    return Features(*(x[..., :-2] if x.ndim > 1 else x for x in found))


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
