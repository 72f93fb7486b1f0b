"""The trajectories that a `simulate` or `generate` section asks for, as a Dataset."""

import math
from collections.abc import Sequence

import numpy as np

from ude.core.errors import InputError
from ude.data.dataset import Dataset
from ude.models.source import suggestion
from ude.runs import schema
from ude.runs.assemble import start_name
from ude.runs.declarations import Declarations
from ude.runs.document import KeyPath

MAX_TRAJECTORIES = 5_000_000
MAX_VALUES = 500_000_000


def grid(start: float, to: float, step: float) -> np.ndarray:
    """Evenly spaced values, with both ends."""
    count = (to - start) / step if step else math.inf
    if not -1e-9 <= count <= MAX_VALUES // 10:
        problem = "never gets there" if count < 0 or not step else "gives too many values"
        raise InputError(f"from {start:g} to {to:g} in steps of {step:g} {problem}.")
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
        times = _grid(declared, spec.times, (*at, "times"))
    else:
        times = np.array(spec.times)
    gaps, may_fall = np.diff(times), not isinstance(spec, schema.Generate)
    if not len(times) or ((gaps < 0).any() and not (may_fall and (gaps <= 0).all())):
        cause = f"give at least one time, and let them only rise{' or only fall' * may_fall}."
        raise declared.config.document.key_error((*at, "times"), cause)
    return times


def _grid(declared: Declarations, spec: schema.Range, at: KeyPath) -> np.ndarray:
    try:
        return grid(spec.start, spec.to, spec.step)
    except InputError as error:
        raise declared.config.blame(at, error) from None


def draw(declared: Declarations, spec: schema.Simulate, at: KeyPath) -> tuple[int, dict]:
    """How many trajectories there are, and each varied name's value in each.

    The grids multiply. Without `trajectories` each of their points is one trajectory; with it,
    each point is repeated that often, with its own random draws.
    """
    model, document = declared.spec, declared.config.document
    grids = {}
    for name, way in spec.vary.items():
        known = [*model.parameters, *model.states]
        if name not in known and name not in declared.free_names() and model.python is None:
            cause = f'"{name}" is to vary, but is not a parameter or a state.'
            raise document.key_error((*at, "vary", name), cause, suggestion(name, known, "Names"))
        if way.grid:
            grids[name] = _grid(declared, way.grid, (*at, "vary", name, "grid"))
        elif (way.uniform and way.uniform[0] > way.uniform[1]) or (
            way.normal and way.normal[1] < 0
        ):
            cause = "write uniform: [low, high], or normal: [mean, sd] with an sd of 0 or more."
            raise document.key_error((*at, "vary", name), cause)
    repeats = spec.trajectories or 1
    count = repeats * math.prod(map(len, grids.values()))
    size = count * len(sample_times(declared, spec, at)) * max(len(model.states), 1)
    if count > MAX_TRAJECTORIES or size > MAX_VALUES:
        cause = f"this asks for {count:,} trajectories and {size:,} values."
        fix = (
            f"The limits are {MAX_TRAJECTORIES:,} and {MAX_VALUES:,}. Save fewer times, or call "
            "ude.solve_ensemble on one part at a time."
        )
        raise document.key_error(at, cause, fix)

    points = dict(zip(grids, np.meshgrid(*grids.values(), indexing="ij"), strict=True))
    values = {}
    for name, way in spec.vary.items():
        # Each name has its own stream, so adding a name leaves the others' draws as they were.
        rng = np.random.default_rng([spec.seed, *name.encode()])
        if way.uniform:
            drawn = rng.uniform(way.uniform[0], way.uniform[1], count)
        elif way.normal:
            drawn = rng.normal(way.normal[0], way.normal[1], count)
        else:
            drawn = np.repeat(points[name].ravel(), repeats)
        values[start_name(name) if name in model.states else name] = drawn
    return count, values


def blank_data(
    times: np.ndarray, count: int, values: dict[str, np.ndarray], columns: Sequence[str]
) -> Dataset:
    data = Dataset([times] * count, columns=columns, covariates=values)
    data.single = count == 1
    # A Dataset sorts its times, but a simulation may run backwards.
    data.ts, data.t0 = (times,) * count, np.full(count, times[0])
    return data
