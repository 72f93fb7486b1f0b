"""Check the user's times, and count them from `t0` while they are still float64."""

import warnings
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np

from ude.core.errors import InputError, UdeWarning
from ude.core.forcing import Doses, Input, InputKind
from ude.solving.schedule import Signal, Timeline
from ude.solving.state import StateLayout, as_array, is_traced


def read_timeline(
    ts: Any,
    t0: Any,
    inputs: list[Input],
    doses: Doses | None,
    breaks: Any,
    layout: StateLayout,
    n: int | None,
) -> tuple[Timeline, tuple[Signal, ...]]:
    """Each part has one trajectory's shape, or a leading axis of `n` where they differ."""
    in_float32, (ts, t0) = getattr(ts, "dtype", None) == np.float32, _read_saves(ts, t0, n)
    if in_float32 and is_traced((ts, t0)):
        ts = jnp.where(_has_merged(ts, t0, jnp)[..., None], jnp.nan, ts)
    elif in_float32 and _has_merged(ts, t0, np).any():
        raise InputError(
            f"ts is in float32, too coarse for times as late as {np.abs(t0).max():.3g}. Give it in "
            "NumPy float64, or count the time from a later origin."
        )
    # Trajectories that all start together keep sharing their other times.
    together = not is_traced(t0) and t0.size and np.ptp(t0) == 0
    start = np.asarray(t0.flat[0]) if together else t0

    def cast(values: Any) -> Any:
        return values.astype(layout.dtype)

    def elapsed(times: Any) -> Any:
        return times - start[..., None]

    knots, kinds = [], []
    for signal in inputs:
        times, values, shape = _read_input(signal, ts, start, n)
        knots.append((cast(elapsed(times)), cast(values)))
        kinds.append(Signal(signal.kind, shape))
    dosing = switches = None
    if doses is not None:
        times, amounts, seen_from = _read_doses(doses, ts, start, layout, n)
        dosing = (cast(elapsed(times)), amounts, seen_from) if times.shape[-1] else None
    if breaks is not None:
        times = _series(breaks, "breaks", n)
        if not is_traced(times) and np.isnan(times).any():
            raise InputError("breaks holds NaN. Use infinity for a break that never comes.")
        switches = (cast(elapsed(times)), cast(times)) if times.shape[-1] else None
    return Timeline(cast(start), cast(elapsed(ts)), tuple(knots), dosing, switches), (*kinds,)


def _has_merged(ts: Any, t0: Any, xp: Any) -> Any:
    """Whether float32 times start so late that rounding has moved them by much of their gaps."""
    start, span = xp.abs(t0), xp.abs(ts[..., -1] - t0)
    spacing = np.finfo(np.float32).eps * start
    late = (start > 2**24) & (span < 1e3 * spacing * (ts.shape[-1] - 1))
    return late | ((span > 0) & (span < 64 * spacing))


def span_of(ts: Any, t0: Any, n: int | None) -> tuple[Any, Any]:
    """The earliest and the latest time of a solve."""
    ts, t0 = _read_saves(ts, t0, n)
    xp = jnp if is_traced((ts, t0)) else np
    ends = xp.concatenate([xp.ravel(t0), xp.ravel(ts[..., -1])])
    return (ends.min(), ends.max()) if ends.size else (0.0, 0.0)


def _read_saves(ts: Any, t0: Any, n: int | None) -> tuple[Any, Any]:
    ts = _series(ts, "ts", n)
    if ts.shape[-1] == 0:
        raise InputError("ts is empty. Give at least one time at which to save the state.")
    t0 = ts[..., 0] if t0 is None else _series(t0, "t0", n, rank=0)
    if not is_traced((ts, t0)):
        _check_order(ts, t0)
    return ts, t0


def check_clock(t0: Any, elapsed: Any, dtype: Any) -> None:
    """For a model that reads the time: warn if its floats cannot tell the solve's times apart."""
    if is_traced((t0, elapsed)) or not np.size(elapsed):
        return
    start, span = np.abs(t0).max(), np.abs(np.asarray(elapsed)[..., -1]).max()
    if 0 < span < 1e3 * (gap := np.spacing(np.asarray(start, dtype))):
        fix = "Count the time from a later origin" + ", or use float64" * (dtype == np.float32)
        message = f"The model reads t, which {np.dtype(dtype)} holds only to {gap:.2g} here. {fix}."
        warnings.warn(message, UdeWarning, stacklevel=4)


def _series(value: Any, name: str, n: int | None, rank: int = 1) -> Any:
    array = as_array(value, name)
    each = n is not None and array.ndim == rank + 1 and array.shape[0] == n
    if array.ndim != rank and not each:
        one, many = ("be a vector", f"({n}, length)") if rank else ("be one number", f"({n},)")
        other = "" if n is None else f", or have shape {many} to differ between trajectories"
        raise InputError(f"{name} has shape {array.shape}. It must {one}{other}.")
    if is_traced(array):
        return array
    return np.asarray(array, np.float64)


def _check_order(ts: np.ndarray, t0: np.ndarray) -> None:
    def place(index: np.ndarray) -> str:
        return f"ts[{', '.join(map(str, index[-ts.ndim :]))}]"

    if not np.isfinite(ts).all():
        index = np.argwhere(~np.isfinite(ts))[0]
        raise InputError(
            f"{place(index)} is {ts[tuple(index)]}. Times must be finite; "
            "pad a ragged row by repeating its last time."
        )
    if not np.isfinite(t0).all():
        raise InputError("t0 must be finite.")
    elapsed = ts - t0[..., None]
    gaps = np.diff(elapsed, prepend=0)
    direction = np.sign(np.take_along_axis(gaps, np.argmax(gaps != 0, -1)[..., None], -1))
    if (gaps * direction < 0).any():
        index = np.argwhere(gaps * direction < 0)[0]
        raise InputError(
            f"The times change direction at {place(index)} = {ts[tuple(index[-ts.ndim :])]:g}. "
            "Starting from t0 (by default the first of them), ts must only rise or only fall; "
            "repeats are allowed. Sort them first."
        )


def _read_input(signal: Input, ts: Any, start: Any, n: int | None) -> tuple[Any, Any, tuple]:
    """The times, the values with one last axis, and the shape of one value."""
    if not isinstance(signal, Input):
        raise InputError(
            f"inputs holds a {type(signal).__name__}. Wrap each signal: ude.Input(times, values)."
        )
    if signal.kind not in get_args(InputKind):
        raise InputError(f'An input\'s kind is "hold", "linear" or "cubic", not {signal.kind!r}.')
    times = _series(signal.ts, "An input's ts", n)
    values, count = as_array(signal.values, "An input's values"), times.shape[-1]
    vector = values.ndim > 2 or (
        values.ndim == 2 and len(values) == count and values.shape != (n, count)
    )
    values = _series(values, "An input's values", n, 1 + vector)
    shape, values = (values.shape[-1:], values) if vector else ((), values[..., None])
    if not 0 < count == values.shape[-2]:
        raise InputError(
            f"An input has {count} times and {values.shape[-2]} values. "
            "It needs one value for each time, and at least one."
        )
    if not all(is_traced(x) or np.isfinite(x).all() for x in (times, values)):
        raise InputError("An input holds NaN or infinity. Leave those samples out.")
    if not is_traced((times, ts, start)):
        early = np.minimum(start, ts[..., -1]) < times.min(-1)
        late = (np.maximum(start, ts[..., -1]) > times.max(-1)) & (signal.kind != "hold")
        if np.any(early | late):
            message = "The solve runs outside an input's times, where it keeps its nearest value."
            warnings.warn(message, UdeWarning, stacklevel=5)
    return times, values, shape


def _read_doses(
    doses: Doses, ts: Any, start: Any, layout: StateLayout, n: int | None
) -> tuple[Any, Any, Any]:
    if not isinstance(doses, Doses):
        raise InputError(f"doses is a {type(doses).__name__}. Use ude.Doses(times, amounts).")
    times = _series(doses.ts, "The doses' ts", n)
    leaves = layout.match(doses.amounts, "The doses' amounts", times.shape)
    if not is_traced((times, ts, start, leaves)):
        given = sum(
            np.any(np.asarray(x) != 0, axis=tuple(range(times.ndim, x.ndim))) for x in leaves
        )
        if np.any(ts[..., -1] < start):
            raise InputError("Doses need time to run forward, but ts falls.")
        if np.isnan(times).any() or np.any((times < start[..., None]) & (given > 0)):
            raise InputError(
                "A dose's time is NaN or before the start of the solve. "
                "Set t0= to the first dose's time or earlier."
            )
    if doses.seen_from is None:
        # Counted before the cast, which can make two close times equal.
        seen_from = (ts[..., None, :] <= times[..., :, None]).sum(-1)
    else:
        seen_from = _series(doses.seen_from, "The doses' seen_from", n)
        if seen_from.shape[-1] != times.shape[-1]:
            raise InputError("The doses' seen_from needs one index for each dose.")
    return times, layout.flatten(leaves, times.shape), seen_from.astype(jnp.int32)
