"""An input between its samples. A cubic one is the not-a-knot spline (de Boor, 1978), which starts
anew at each repeated time."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def sampled(kind: str, knots: np.ndarray, values: np.ndarray, ts: np.ndarray) -> np.ndarray:
    if kind == "linear":
        return np.interp(ts, knots, values)
    found = values[np.maximum(np.searchsorted(knots, ts, "right") - 1, 0)]
    runs = np.split(np.arange(len(knots)), np.flatnonzero(np.diff(knots) == 0) + 1)
    for run in (run for run in runs if kind == "cubic" and len(run) > 1):
        from scipy.interpolate import CubicSpline

        inside = (ts >= knots[run[0]]) & (ts < knots[run[-1]])
        found[inside] = CubicSpline(knots[run], values[run])(ts[inside])
    return found


def cubic_pieces(ts: Float[Array, " k"], values: Float[Array, "k c"]) -> Float[Array, "k 3*c"]:
    """The coefficients of the third, second and first power of the time since each knot."""
    gaps = jnp.diff(ts, append=ts[-1:])[:, None]
    safe = jnp.where(gaps > 0, gaps, 1)
    chords = jnp.where(gaps > 0, jnp.diff(values, axis=0, append=values[-1:]), 0) / safe
    slopes = _slopes(gaps, chords)
    bend = (slopes + jnp.roll(slopes, -1, axis=0) - 2 * chords) / safe
    return jnp.hstack([bend / safe, (chords - slopes) / safe - bend, slopes])


def _slopes(gaps: Array, chords: Array) -> Array:
    """Each knot has the gap and the chord that follow it."""
    h, m = ({k: _shifted(x, k) for k in range(-3, 3)} for x in (gaps, chords))

    def end(near: int, middle: int, far: int) -> tuple[Array, Array, Array]:
        """The weights of its own slope and its neighbour's, and their sum. A run of three knots
        makes a parabola, and one of two a line."""
        span, long = h[near] + h[middle], (h[middle] > 0) & (h[far] > 0)
        total = (h[near] + 2 * span) * h[middle] * m[near] + h[near] ** 2 * m[middle]
        short = h[middle] > 0
        return (
            jnp.where(long, h[middle], 1),
            jnp.where(long, span, short),
            jnp.where(long, total / jnp.where(long, span, 1), (1 + short) * m[near]),
        )

    opens, closes = h[-1] <= 0, (h[-1] > 0) & (h[0] <= 0)
    first, last = end(0, 1, 2), end(-1, -2, -3)
    own = jnp.where(opens, first[0], jnp.where(closes, last[0], 2 * (h[-1] + h[0])))
    below = jnp.where(opens, 0, jnp.where(closes, last[1], h[0]))
    above = jnp.where(closes | (h[0] <= 0), 0, jnp.where(opens, first[1], h[-1]))
    inner = 3 * (h[0] * m[-1] + h[-1] * m[0])
    total = jnp.where(
        h[0] + h[-1] > 0, jnp.where(opens, first[2], jnp.where(closes, last[2], inner)), 0
    )
    return jax.lax.linalg.tridiagonal_solve(below[:, 0], own[:, 0], above[:, 0], total)


def _shifted(x: Array, by: int) -> Array:
    return jnp.pad(x, ((3, 3), (0, 0)))[3 + by : 3 + by + len(x)]
