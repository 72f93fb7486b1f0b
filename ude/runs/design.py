"""The trajectories that a `simulate` or `generate` section asks for, as a Dataset."""

import math
from collections.abc import Sequence

import numpy as np

from ude.core.errors import InputError
from ude.data.dataset import MAX_VALUES, Dataset
from ude.models.source import suggestion
from ude.runs import schema
from ude.runs.assemble import start_name
from ude.runs.declarations import Declarations
from ude.runs.document import KeyPath

MAX_TRAJECTORIES = 5_000_000
MAX_GRID = 50_000_000


def _steps(start: float, to: float, step: float) -> float:
    count = (to - start) / step if step else -1
    asked = f"from {start:g} to {to:g} in steps of {step:g}"
    if count < -1e-9:
        raise InputError(f"{asked} never gets there. Give the step the sign of its direction.")
    if count > MAX_GRID:
        raise InputError(f"{asked} gives over {MAX_GRID:,} values. Take a larger step.")
    return max(count, 0)


def grid(start: float, to: float, step: float) -> np.ndarray:
    """Evenly spaced values, with both ends."""
    count = _steps(start, to, step)
    # Rounding undoes the error of the product, so that 3 x 0.1 is 0.3.
    digits = 14 - math.floor(math.log10(max(abs(start), abs(to), abs(step))))
    values = start + step * np.arange(math.floor(count + 1e-9) + 1)
    values = np.round(values, digits) if abs(digits) <= 22 else values
    values[0] = start
    if abs(count - round(count)) <= 1e-9 * max(count, 1):
        return np.append(values[: round(count)], to)
    return np.append(values, to)


def sample_times(declared: Declarations, spec: schema.Simulate, at: KeyPath) -> np.ndarray:
    if isinstance(spec.times, schema.Range):
        _size(declared, spec.times, (*at, "times"))
        times = grid(spec.times.start, spec.times.to, spec.times.step)
    else:
        times = np.array(spec.times)
    gaps, may_fall = np.diff(times), not isinstance(spec, schema.Generate)
    if not len(times) or ((gaps < 0).any() and not (may_fall and (gaps <= 0).all())):
        cause = f"give at least one time, and let them only rise{' or only fall' * may_fall}."
        raise declared.config.document.key_error((*at, "times"), cause)
    return times


def _size(declared: Declarations, spec: schema.Range, at: KeyPath) -> int:
    """How many values a grid has, found without making it."""
    try:
        count = _steps(spec.start, spec.to, spec.step)
    except InputError as error:
        raise declared.config.blame(at, error) from None
    return math.ceil(count - 1e-9 * max(count, 1)) + 1


def draw(declared: Declarations, spec: schema.Simulate, at: KeyPath) -> tuple[int, dict]:
    """How many trajectories there are, and each varied name's value in each.

    The grids multiply. Without `trajectories` each of their points is one trajectory; with it,
    each point is repeated that often, with its own random draws.
    """
    model, document = declared.spec, declared.config.document
    ranges, count = {}, spec.trajectories or 1
    for name, way in spec.vary.items():
        known = [*model.parameters, *model.states]
        if name not in known and name not in declared.free_names() and model.python is None:
            cause = f'"{name}" is to vary, but is not a parameter or a state.'
            raise document.key_error((*at, "vary", name), cause, suggestion(name, known, "Names"))
        if way.grid:
            ranges[name] = way.grid
            count *= _size(declared, way.grid, (*at, "vary", name, "grid"))
        elif (way.uniform and not 0 <= way.uniform[1] - way.uniform[0] < math.inf) or (
            way.normal and way.normal[1] < 0
        ):
            cause = "write uniform: [low, high], or normal: [mean, sd] with an sd of 0 or more."
            raise document.key_error((*at, "vary", name), cause)
    width = max(len(model.states), len(declared.observed), 1)
    size = count * max(len(sample_times(declared, spec, at)) * width, len(spec.vary))
    if count > MAX_TRAJECTORIES or size > MAX_VALUES:
        cause = f"this asks for {_many(count)} trajectories and {_many(size)} values."
        fix = (
            f"The limits are {MAX_TRAJECTORIES:,} and {MAX_VALUES:,}. Save fewer times, or call "
            "ude.solve_ensemble on one part at a time."
        )
        raise document.key_error(at, cause, fix)

    values, repeats = {}, count
    for name, way in spec.vary.items():
        # Each name has its own stream, so adding a name leaves the others' draws as they were.
        rng = np.random.default_rng([spec.seed, *name.encode()])
        if way.uniform:
            drawn = rng.uniform(way.uniform[0], way.uniform[1], count)
        elif way.normal:
            drawn = rng.normal(way.normal[0], way.normal[1], count)
        else:
            points = grid(ranges[name].start, ranges[name].to, ranges[name].step)
            repeats //= len(points)
            drawn = np.resize(np.repeat(points, repeats), count)
        values[start_name(name) if name in model.states else name] = drawn
    return count, values


def _many(count: int) -> str:
    return f"{count:,}" if count < 10**18 else "over 10^18"


def blank_data(
    times: np.ndarray, t0: float, count: int, values: dict[str, np.ndarray], columns: Sequence[str]
) -> Dataset:
    data = Dataset([times] * count, columns=columns, covariates=values)
    data.single = count == 1
    # A Dataset sorts its times, but a simulation may run backwards.
    data.ts, data.t0 = (times,) * count, np.full(count, t0)
    return data
