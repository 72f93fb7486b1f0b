"""Warnings about columns that are not used, but whose names suggest that they matter."""

import warnings
from collections.abc import Sequence

import numpy as np

from ude.core.errors import UdeWarning
from ude.data import cells
from ude.data.layout import fold
from ude.data.table import Table, spell

_ID_NAMES = ("id", "subject", "trajectory", "patient", "experiment", "treatment")
_NOT_MEASURED = "is read as a measurement. If it is not one, leave its value empty"
_FLAGS = {
    **dict.fromkeys(("mdv", "evid", "blq", "bql", "cens"), _NOT_MEASURED),
    **dict.fromkeys(("addl", "ss"), "gives one dose at most. Give each dose its own row"),
}


def mention_ids(table: Table, used: Sequence[str]) -> None:
    for name in table.names:
        if fold(name) in _ID_NAMES and name not in used and len(set(table.text(name))) > 1:
            message = (
                f"{table.file}: rows that share a time are read as replicates of one trajectory. "
                f"For one trajectory for each {name}, set `id` to {name}."
            )
            warnings.warn(message, UdeWarning, stacklevel=4)


def mention_flags(table: Table, observed: np.ndarray, used: Sequence[str]) -> None:
    """The codes of pharmacometric tables. `observed` lists the rows that hold an observation."""
    for name, column in zip(table.names, table.columns, strict=True):
        if (effect := _FLAGS.get(fold(name))) is None or fold(name) in map(fold, used):
            continue
        for row in np.sort(observed) if effect == _NOT_MEASURED else range(len(table)):
            if (code := spell(column[row])) != "0" and cells.reading(code, "."):
                message = f"{name} is {code}, but that column is not used, so the row {effect}."
                warnings.warn(f"{table.place(int(row))}: {message}", UdeWarning, stacklevel=4)
                break
