"""Observables and their measurements: what is predicted for each row, and its likelihood."""

import math
import re
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.formats.formulas import reach
from ude.formats.petab.cases import Cases
from ude.formats.petab.files import Files
from ude.formats.petab.formula import translate
from ude.formats.petab.priors import SCALES
from ude.formats.petab.symbols import Symbols
from ude.formats.petab.tables import Row, by_id
from ude.models.source import suggestion
from ude.models.syntax import Expression, parse

_DISTRIBUTIONS = ("normal", "laplace", "log-normal", "log-laplace")
_ROLES = ("observable", "noise")


@dataclass(frozen=True)
class Noise:
    """One entry for each row of the measurement table."""

    measured: np.ndarray
    base: np.ndarray
    """As in `SCALES`."""
    laplace: np.ndarray

    def residuals(self, simulated: Float[Array, " m"], sigma: Float[Array, " m"]) -> Array:
        logs, base = self.base > 0, np.where(self.base > 0, self.base, 1)
        ratio = jnp.where(logs, simulated, 1) / np.where(logs, self.measured, 1)
        return jnp.where(logs, jnp.log(ratio) / base, simulated - self.measured) / sigma

    def costs(self, residuals: Float[Array, " m"], sigma: Float[Array, " m"]) -> Array:
        """Minus the log of each measurement's density."""
        stretch = np.where(self.base > 0, self.measured * self.base, 1)
        constant = np.log(stretch * np.where(self.laplace, 2, math.sqrt(2 * math.pi)))
        misfit = jnp.where(self.laplace, jnp.abs(residuals), residuals**2 / 2)
        return misfit + jnp.log(sigma) + constant


class Observables:
    """In expressions, an observable is "ID.observable", and its noise is "ID.noise"."""

    def __init__(self, files: Files, symbols: Symbols) -> None:
        self.table = table = by_id(files.tables["observable"], "observableId")
        self._symbols, self._version = symbols, files.version
        measurements = files.tables["measurement"]
        self.rows: dict[str, list[int]] = {}
        for index, row in enumerate(measurements):
            if (id := row.required("observableId")) not in table:
                fix = suggestion(id, table, "Observables")
                raise row.error(f'there is no observable "{id}".', fix)
            self.rows.setdefault(id, []).append(index)
        placeholders = {id: self._placeholders(id) for id in table}
        written = {
            f"{id}.{role}": self._formula(id, role, placeholders[id])
            for id in table
            for role in _ROLES
        }
        needed = reach([f"{id}.{role}" for id in self.rows for role in _ROLES], written)
        self.definitions = {name: each for name, each in written.items() if name in needed}
        self.covariates: dict[str, dict[str, np.ndarray]] = {}
        for id, rows in self.rows.items():
            cases = self._overrides(id, placeholders[id], [measurements[i] for i in rows])
            self.definitions |= cases.definitions
            self.covariates[id] = cases.covariates
            behind = reach([f"{id}.{role}" for role in _ROLES], written)
            for other in table.keys() - {id}:
                if f"{other}.observable" in behind and placeholders[other][0]:
                    raise table[id].error(f"{id} uses {other}, whose placeholders it cannot fill.")
        self.noise = self._noise(measurements)

    def _placeholders(self, id: str) -> list[list[str]]:
        row = self.table[id]
        if self._version == 2:
            return [row.items(f"{role}Placeholders") for role in _ROLES]
        text, found = f"{row.text('observableFormula')} {row.text('noiseFormula')}", []
        for role in _ROLES:
            numbers = set(re.findall(rf"\b{role}Parameter([0-9]+)_{id}\b", text))
            if numbers != {str(n + 1) for n in range(len(numbers))}:
                raise row.error(f"the {role}Parameters of {id} must count from 1, with no gap.")
            found.append([f"{role}Parameter{n + 1}_{id}" for n in range(len(numbers))])
        return found

    def _formula(self, id: str, role: str, placeholders: list[list[str]]) -> Expression:
        symbols, row, about = self._symbols, self.table[id], f"the {role}Formula of {id}"

        def resolve(word: str) -> str:
            if any(word in each for each in placeholders):
                return f"{id}.{word}"
            name = symbols.name(word)
            known = name in symbols.initial or name in symbols.definitions
            return f"{word}.observable" if word in self.table and not known else name

        formula = translate(row.required(f"{role}Formula"), resolve, row.place, about)
        return parse(formula.text, row.place, about)

    def _overrides(self, id: str, placeholders: list[list[str]], rows: list[Row]) -> Cases:
        cases = Cases(len(rows))
        for role, names in zip(_ROLES, placeholders, strict=True):
            given = [row.items(column := f"{role}Parameters") for row in rows]
            for row, items in zip(rows, given, strict=True):
                if len(items) != len(names):
                    counts = f"{len(items)} values, but {id} has {len(names)} such placeholders"
                    raise row.error(f"{column} has {counts}.")
            for k, name in enumerate(names):
                about = f"the value for {name}"
                each = [
                    (translate(items[k], self._symbols.name, row.place, about), row.place)
                    for row, items in zip(rows, given, strict=True)
                ]
                cases.define(f"{id}.{name}", each, about)
        return cases

    def _noise(self, measurements: list[Row]) -> Noise:
        measured = np.array([row.number("measurement") for row in measurements])
        base, laplace = np.zeros(len(measured)), np.zeros(len(measured), bool)
        for id, rows in self.rows.items():
            row = self.table[id]
            kind = row.choice("noiseDistribution", _DISTRIBUTIONS, "normal")
            scale = row.choice("observableTransformation", SCALES, "lin")
            if kind.startswith("log-") and SCALES[scale]:
                raise row.error(f"{id} has both {kind} noise and a {scale} transformation.")
            base[rows], laplace[rows] = SCALES[scale] + kind.startswith("log-"), "laplace" in kind
        for index in np.flatnonzero((base > 0) & (measured <= 0)):
            raise measurements[index].error("a measurement on a log scale must be above zero.")
        return Noise(measured, base, laplace)
