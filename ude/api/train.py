"""`train`: from a config to a result."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ude.api import petab_result, saving
from ude.api.cross_validate import cross_validate
from ude.api.fit import fit
from ude.api.outcome import Origin, Outcome
from ude.api.result import Result, outcome_of, result_of
from ude.core.errors import InputError, UdeError
from ude.data.text import read_bytes
from ude.fitting.monitor import Progress
from ude.models.switches import Breaks
from ude.runs import folder, forward
from ude.runs.config import Config, read_config
from ude.runs.petab import fit_problem, read_problem
from ude.runs.resolved import resolved
from ude.runs.setup import Setup, prepare

Watch = Callable[[Progress], bool | None]


def train(
    config: "str | os.PathLike[str]",
    overrides: Sequence[str] = (),
    *,
    out: "str | os.PathLike[str] | None" = None,
    overwrite: bool = False,
    progress: Watch | None = None,
) -> Result:
    """Fit the model of a YAML config to its data, or fit a PEtab problem.

    Args:
        overrides: Changes to the config, each written as "key.path=value".
        out: A run folder to write. It is checked before the fit begins.
        overwrite: Whether to replace a run that `out` already holds.
        progress: As in `fit`.
    """
    keys = read_config(config, overrides)
    with folder.claim(Path(out), overwrite=overwrite) if out else contextlib.nullcontext() as path:
        result = fitter(keys)(progress)
        if path is not None:
            write_run(result, path)
    return result


def fitter(config: Config) -> Callable[[Watch | None], Result]:
    """Read what the config names, and return the function that fits it."""
    if config.keys.petab is None:
        return functools.partial(fit_setup, prepare(config))
    likelihood = read_problem(config)
    return lambda progress: petab_result.PetabResult(fit_problem(config, likelihood, progress))


def write_run(result: Result, path: Path) -> None:
    if isinstance(result, petab_result.PetabResult):
        petab_result.write_run(result, path)
    else:
        saving.write_run(outcome_of(result), path)


def fit_setup(setup: Setup, progress: Watch | None) -> Result:
    config, parts, problem = setup.config, setup.parts, setup.problem()
    names = {role: role + (path.suffix.lower() or ".csv") for role, path in setup.files.items()}
    tables = {names[role]: read_bytes(path) for role, path in setup.files.items()}
    origin = Origin(setup, config.name, resolved(config, names), tables)
    try:
        result = fit(
            parts.model,
            setup.data,
            states=parts.states or None,
            test=setup.test,
            warmup=setup.warmup,
            progress=progress,
            **problem,
            **setup.options(),
        )
    except InputError:
        raise
    except UdeError as error:
        raise UdeError(f"{error}\n{_failure_at_guesses(setup)}".strip()) from None
    outcome = dataclasses.replace(outcome_of(result), origin=origin)
    if isinstance(planned := problem["breaks"], Breaks):
        needed = outcome.switches(setup.data)
        if needed is not None and not planned.has_room_for(needed):
            outcome.record.notes.append(
                "The fitted model switches far more often than at its guesses, so the fit could "
                "not land on every switch. Fit again, with these estimates as the guesses."
            )
    if config.keys.fit.cross_validate is not None:
        outcome = _cross_validated(outcome, setup, problem, progress)
    return result_of(outcome)


def _cross_validated(
    outcome: Outcome, setup: Setup, problem: dict[str, Any], progress: Watch | None
) -> Outcome:
    spec, parts = setup.config.keys.fit.cross_validate, setup.parts
    assert spec is not None

    def watch(line: Progress) -> bool:
        line = line._replace(stage=f"cross-validation, {line.stage}")
        if progress is not None and progress(line) is True:
            raise UdeError("it was interrupted.")
        return False

    options = {**problem, **setup.options(), **spec.model_dump(), "progress": watch}
    try:
        table = cross_validate(parts.model, setup.data, states=parts.states or None, **options)
    except UdeError as error:  # the fit itself stands
        outcome.record.notes.append(f"Cross-validation was not finished: {error}")
        return outcome
    folds = table.astype(object).where(table.notna(), None).to_dict("records")
    return dataclasses.replace(outcome, cross_validation={"by": spec.by, "folds": folds})


def _failure_at_guesses(setup: Setup) -> str:
    parts, solver = setup.parts, setup.config.keys.solver
    if parts.is_python:
        return ""
    data = setup.data.take(range(min(len(setup.data), 64)))
    failure = forward.explain_failure(parts, data, solver, forward.simulate(parts, data, solver))
    return failure and f"At the guesses: {failure}"
