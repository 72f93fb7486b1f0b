"""Reads the tables that a config names."""

import difflib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ude.core.errors import InputError, UdeWarning
from ude.data.dataset import Dataset
from ude.data.dosing import routes
from ude.data.frames import excerpt
from ude.data.read import unclaimed
from ude.data.sources import read_table
from ude.data.table import Table
from ude.data.tabulate import tabulate
from ude.models.source import suggestion
from ude.runs import schema
from ude.runs.declarations import Declarations, dose_entries
from ude.runs.document import KeyPath
from ude.runs.values import as_number


class Reading(NamedTuple):
    data: Dataset
    excerpt: Callable[[], bytes]
    """Makes a CSV file of only the columns that were read."""


def _named_columns(spec: schema.Data) -> Iterator[tuple[KeyPath, str]]:
    yield ("data", "time"), spec.time
    if spec.id is not None:
        yield ("data", "id"), spec.id
    for key in ("inputs", "doses"):
        yield from ((("data", key, name), name) for name in getattr(spec, key))
    yield from dose_entries(spec, ["by"])
    for key in ("rates", "durations"):
        columns = getattr(spec, key).items()
        yield from ((("data", key, k), v) for k, v in columns if as_number(v) is None)
    yield from ((("data", "covariates", i), name) for i, name in enumerate(spec.covariates))


def read_dataset(
    declared: Declarations,
    source: Path | pd.DataFrame,
    *,
    like: Dataset | None = None,
    optional: bool = False,
) -> Reading:
    """With `like`, the table is a further record, with the columns of that one.

    With `optional`, it need not hold the observed columns.
    """
    document, spec = declared.config.document, declared.config.keys.data
    assert spec is not None
    states, named = list(declared.spec.states), list(_named_columns(spec))
    if spec.generate is not None and spec.id is None and like is not None and not like.single:
        spec = spec.model_copy(update={"id": "id"})
    for path, state in dose_entries(spec, ["to"]):
        if state not in states:
            cause = f'the doses in {path[2]} go to "{state}", which is not a state.'
            raise document.value_error(path, cause, suggestion(state, states, "States"))
    keys = spec.model_dump(include={"doses", "long", "wide"}, exclude_none=True)
    for name, dose in keys["doses"].items():
        try:
            routes(name, dose)
        except InputError as error:
            raise declared.config.blame(("data", "doses", name), error) from None
    labels = [name for _, name in dose_entries(spec, ["by"])]
    numeric = [name for path, name in named if path[1] not in ("time", "id") and name not in labels]
    table = read_table(
        source,
        time=spec.time,
        id=spec.id,
        wanted=[*(spec.observe or states), *numeric, *declared.free_names()],
        more=not states,
        dosing=bool(spec.doses),
        long=keys.get("long"),
        wide=keys.get("wide"),
        ignore=spec.ignore,
        decimal=spec.decimal,
        missing=spec.missing,
        sheet=spec.sheet,
        encoding=spec.encoding,
    )
    if like is None:
        observed = [] if optional else [(("data", "observe", k), k) for k in spec.observe]
        for path, name in (*named, *observed):
            if table.find(name) is None:
                cause = f'{Path(table.file).name} has no column "{name}".'
                if path not in document.keys and path not in document.values:
                    cause += " Name the column of times with `time`."
                error = document.key_error if path[-1] == name else document.value_error
                raise error(path, cause, table.hint(name))
        claimed = [name for _, name in named]
        columns = list(spec.observe) or _state_columns(declared, table, claimed, optional)
        free = [name for name in declared.free_names() if name not in (*spec.inputs, spec.time)]
        free = [name for name in free if _owns(table, name, [*claimed, *columns])]
        regressors = [name for name in free if name in declared.regressors()]
        covariates = [*spec.covariates, *(name for name in free if name not in regressors)]
    else:
        columns, covariates = list(like.columns), list(like.covariates)
        regressors = list(like.regressors)
    limits = {name: each.lower_limit for name, each in declared.observations.items()}

    def timing(entries: dict[str, str]) -> dict[str, str | float]:
        return {k: v if (number := as_number(v)) is None else number for k, v in entries.items()}

    data, read = tabulate(
        table,
        time=spec.time,
        id=spec.id,
        columns=columns,
        start=spec.start,
        inputs=spec.inputs,
        doses=keys["doses"],
        rates=timing(spec.rates),
        durations=timing(spec.durations),
        covariates=list(dict.fromkeys(covariates)),
        regressors=regressors,
        limits={name: limit for name, limit in limits.items() if limit is not None},
        time_unit=spec.time_unit,
        time_format=spec.time_format,
        optional=optional,
        chosen=bool(states),
    )
    return Reading(data, lambda: excerpt(table, read))


def _owns(table: Table, name: str, others: list[str]) -> bool:
    """Whether `name` is a column. One that differs in case counts, unless it is another's."""
    index = table.find(name)
    if index is None or table.names[index] == name:
        return index is not None
    return all(table.find(other) != index for other in others if other != name)


def _state_columns(
    declared: Declarations, table: Table, claimed: list[str], optional: bool
) -> list[str]:
    states = list(declared.spec.states)
    if not states:
        return unclaimed(table, claimed, False)
    for name in () if optional else declared.spec.define:
        if f"{name}.amount" in states and name not in claimed and name in table.names:
            message = (
                f'{table.file}: the column "{name}" is not used. Its compartment changes size, so '
                f"the state is {name}.amount. List the columns under `observe`, as {name}: {name}."
            )
            warnings.warn(message, UdeWarning, stacklevel=2)
    exact = [name for name in (*states, *declared.free_names()) if name in table.names]
    columns = [s for s in states if s not in claimed and _owns(table, s, [*claimed, *exact])]
    if optional:
        return columns or [s for s in states if table.find(s) is None]
    if not columns or len({table.find(name) for name in columns}) < len(columns):
        cause = f"no column of {Path(table.file).name} is named as a state ({', '.join(states)})."
        fix = f"Map columns with `observe: {{column: expression}}`. {table.hint(states[0])}"
        raise declared.config.document.key_error(("data", "path"), cause, fix)
    spare = unclaimed(table, [*claimed, *columns, *exact], True)
    for state in (s for s in states if s not in columns):
        lowered = {name.lower(): name for name in spare}
        near = difflib.get_close_matches(state.lower(), lowered, 1, 0.6)
        near = near or [name for name in lowered if name.startswith(f"{state.lower()} ")]
        if near:
            message = (
                f"{table.file}: the state {state} is not observed, and the column "
                f'"{lowered[near[0]]}" is not used. If they are the same, rename the column or '
                "list it under `observe`."
            )
            warnings.warn(message, UdeWarning, stacklevel=2)
    return columns
