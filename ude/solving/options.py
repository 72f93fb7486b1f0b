"""Check the options of a solve."""

import difflib
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ude.core.control import default_tolerances
from ude.core.errors import InputError, UdeWarning
from ude.solving.state import StateLayout, as_array, is_traced

DEFAULT_MAX_STEPS = 1_000_000


def choose(option: str, value: Any, choices: Sequence[str]) -> str:
    name = str(value).lower()
    if name in choices:
        return name
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f' Did you mean "{close[0]}"?' if close else ""
    raise InputError(f"{option}={value!r} is not known.{hint} Choose from: {', '.join(choices)}.")


def read_max_steps(max_steps: Any) -> int:
    return DEFAULT_MAX_STEPS if max_steps is None else read_count("max_steps", max_steps)


def read_count(name: str, count: Any) -> int:
    if not isinstance(count, numbers.Real) or not 1 <= count < 2**31 or count % 1:  # pyright: ignore[reportOperatorIssue]
        raise InputError(f"{name} must be a whole number from 1 to 2**31 - 1, not {count!r}.")
    return int(float(count))


def read_control(rtol: Any, dt: Any, dtype: np.dtype) -> Any:
    """`Problem.control`."""
    rtol = _number("rtol", default_tolerances(dtype)[0] if rtol is None else rtol)
    step = 0.0 if dt is None else _number("dt", dt)
    if dt is not None and not is_traced(step) and step == 0:
        raise InputError("dt must be above zero. Leave it out for adaptive steps.")
    if dt is None and not is_traced(rtol) and 0 < rtol < np.finfo(dtype).eps:
        fix = " Enable jax_enable_x64 and give y0 in float64." if dtype == np.float32 else ""
        message = f"rtol={float(rtol):g} is finer than {dtype.name} can hold.{fix}"
        warnings.warn(message, UdeWarning, stacklevel=4)
    xp = jnp if is_traced((rtol, step)) else np
    # A tangent has no `atol` to fall back on.
    of_tangent = xp.where(
        rtol > 0, xp.maximum(rtol, 10 * np.finfo(dtype).eps), default_tolerances(dtype)[0]
    )
    return xp.asarray([rtol, step, of_tangent], dtype)


def read_atol(atol: Any, layout: StateLayout) -> list[Any] | None:
    """One tolerance for each leaf of the state."""
    if atol is None:
        return None
    if jax.tree.structure(atol) == jax.tree.structure(0) and np.ndim(atol) == 0:
        return [_number("atol", atol)] * len(layout.shapes)
    leaves = layout.match(atol, "atol")
    if not is_traced(leaves) and not all(np.all(np.asarray(x) >= 0) for x in leaves):
        raise InputError("Every entry of atol must be zero or more.")
    return leaves


def _number(name: str, value: Any) -> Any:
    array = as_array(value, name)
    if array.ndim or not (is_traced(array) or 0 <= np.asarray(array) < np.inf):
        raise InputError(f"{name} must be one finite number, not below zero, but it is {value!r}.")
    return array if is_traced(array) else np.asarray(array)
