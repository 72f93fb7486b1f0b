"""Simulated trajectories, as a config's `simulate` or `generate` section asks for them."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ude.core.errors import InputError, UdeError, UdeWarning
from ude.core.solution import succeeded
from ude.data.dataset import MAX_VALUES, Dataset
from ude.models.source import suggestion
from ude.runs import forward, schema
from ude.runs.assemble import Assembled, assemble, start_name
from ude.runs.code import model_of
from ude.runs.config import Config, read_config
from ude.runs.declarations import Declarations, declare
from ude.runs.document import KeyPath
from ude.runs.schema import given_start
from ude.runs.values import as_number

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


_AT = ("data", "generate")


def design_ensemble(
    declared: Declarations,
    spec: schema.Simulate,
    at: KeyPath,
    base: Dataset | None = None,
    start: float | None = None,
) -> tuple[Assembled, Dataset]:
    """The model and trajectories of `spec`. `base` supplies inputs, doses and covariates.

    Without one, the initial values hold at `start`, or else at the first time.
    """
    document = declared.config.document
    if not declared.spec.states:
        raise document.key_error(("model",), "to be simulated, the model needs `states`.")
    times = sample_times(declared, spec, at)
    count, values = draw(declared, spec, at)
    if base is None:
        for state, value in declared.spec.states.items():
            if value == "data" and start_name(state) not in values:
                cause = f"{state} is to start from the data, but here there are none."
                fix = "Give it a number, or list it under `vary`."
                raise document.value_error((*declared.at, "states", state), cause, fix)
        start = float(times[0]) if start is None else start
        may_fall = not isinstance(spec, schema.Generate)
        gaps = np.diff(times, prepend=start)
        if (gaps < 0).any() and not (may_fall and (gaps <= 0).all()):
            cause = f"the times must lead away from {start:g}, where the initial values hold."
            raise document.key_error((*at, "times"), cause, "To move those, set data.start.")
        columns = list(declared.observed or declared.spec.states)
        data = blank_data(times, start, count, values, columns)
    elif len(base) > 1 and (count > 1 or values):
        cause = "the data has several trajectories, so they cannot also be varied."
        raise document.key_error(at, cause, "Remove `vary` and `trajectories`, or `data`.")
    elif times[0] > times[-1] or times[0] < base.t0.max():
        cause = f"the times must rise from the data's start, {base.t0.max():g}, or later."
        raise document.key_error((*at, "times"), cause)
    else:
        data = base.at_table_times(times)
        if count > 1 or values:
            data = data.take(np.zeros(count, int))
            data.ids, data.single = tuple(map(str, range(count))), count == 1
            data.covariates |= values
    parts = assemble(declared, data, python=model_of(declared))
    return forward.with_slack(parts, data, declared.config.keys.solver), data


def generate(declared: Declarations, spec: schema.Generate) -> Dataset:
    config, truth = declared.config, _true_model(declared.config, spec)
    parts, blank = design_ensemble(truth, spec, _AT, start=_true_start(config, spec, truth))
    # The data are to be exact, whatever the tolerances of the fit.
    solver = config.keys.solver.model_copy(
        update={"precision": "float64", "rtol": 1e-9, "atol": None, "dt": None, "max_steps": None}
    )
    if truth.noise:
        solver = config.keys.solver.model_copy(update={"precision": "float64", "method": None})
    run = forward.simulate(parts, blank, solver, spec.seed)
    good = np.flatnonzero(succeeded(run.status))
    if failure := forward.explain_failure(parts, blank, solver, run):
        if not len(good):
            raise UdeError(f"The data could not be generated. {failure}")
        warnings.warn(f"Left out of the generated data: {failure}", UdeWarning, stacklevel=2)

    columns = [c for c in blank.columns if truth.observed or c in (declared.spec.states or [c])]
    if not columns:
        raise config.document.key_error(_AT, "the two models have no state in common.")
    ys = np.stack(run.columns)[good][..., [blank.columns.index(c) for c in columns]]
    noise = np.random.default_rng([spec.seed, 0]).normal(size=ys.shape)
    known = {k: v[good] for k, v in blank.covariates.items() if _is_known(declared, k)}
    data = Dataset(
        blank.ts[0],
        ys + noise * _noise(config, spec, columns, ys),
        columns=columns,
        ids=[blank.ids[i] for i in good],
        t0=given_start(config.keys),
        covariates=known,
    )
    data.single = blank.single
    return data


def _true_model(config: Config, spec: schema.Generate) -> Declarations:
    if isinstance(spec.model, str):
        return declare(read_config(config.file(spec.model, *_AT, "model")))
    if spec.model is None:
        return declare(config)
    if spec.model.sbml or spec.model.replace:
        return declare(config, config.with_sbml(spec.model, *_AT, "model"), (*_AT, "model"))
    own: dict[str, Any] = {key: getattr(spec.model, key) for key in spec.model.model_fields_set}
    if "equations" in own:
        own = {"python": None, "networks": {}, "define": {}, "constraints": {}, "events": {}} | own
    base = schema.Model() if spec.model.python else config.keys.model
    base = base.model_copy(update={"states": config.keys.model.states})
    return declare(config, base.model_copy(update=own), (*_AT, "model"))


def _true_start(config: Config, spec: schema.Generate, truth: Declarations) -> float | None:
    written = truth.config.document.data.get("model", {}).get("sbml")
    of_sbml = written or (isinstance(spec.model, schema.Model) and spec.model.sbml)
    starts = given_start(config.keys), given_start(truth.config.keys), 0.0 if of_sbml else None
    return next((start for start in starts if start is not None), None)


def _is_known(declared: Declarations, name: str) -> bool:
    """Whether the fit is told a varied value: not if it estimates it, or reads it from the data."""
    spec = declared.spec
    starts = {start_name(state): value for state, value in spec.states.items()}
    if name.endswith("(0)"):
        return isinstance(starts.get(name), str) and starts[name] != "data"
    return not isinstance(spec.parameters.get(name), schema.Estimated)


def _noise(config: Config, spec: schema.Generate, columns: list[str], ys: np.ndarray) -> np.ndarray:
    """Each column's standard deviation."""
    each = spec.noise if isinstance(spec.noise, dict) else dict.fromkeys(columns, spec.noise or "0")
    sds = np.zeros(len(columns))
    for name, text in each.items():
        at = (*_AT, "noise", name) if isinstance(spec.noise, dict) else (*_AT, "noise")
        if name not in columns:
            fix = suggestion(name, columns, "Columns")
            raise config.document.key_error(at, f'"{name}" is not a generated column.', fix)
        level, c = as_number(text.removesuffix("%").strip()), columns.index(name)
        if level is None or not 0 <= level < np.inf:
            fix = "Give a standard deviation, as in 0.1, or a share of the column's, as in 2%."
            raise config.document.value_error(at, f'the noise cannot be "{text}".', fix)
        sds[c] = level * ys[..., c].std() / 100 if text.endswith("%") else level
    return sds
