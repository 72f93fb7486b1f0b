"""A problem's YAML file, and the tables and other files that it names."""

import csv
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ude.core.errors import InputError
from ude.data.text import decode, read_bytes
from ude.formats.libraries import folder_of, library
from ude.formats.petab.formula import ID, as_number
from ude.formats.plain_yaml import read_yaml
from ude.formats.sbml.read import Sbml, read_sbml
from ude.formats.torch.arrays import read_arrays
from ude.formats.torch.network import ImportedNetwork, parse_network
from ude.models.source import Place, listing, suggestion


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    place: Place

    def text(self, column: str) -> str:
        """Empty if the column or the value is missing."""
        text = self.cells.get(column, "")
        return "" if text.lower() == "nan" else text

    def error(self, cause: str, fix: str = "") -> InputError:
        return self.place.error(cause, fix)

    def required(self, column: str) -> str:
        if not self.text(column):
            raise self.error(f"{column} has no value.")
        return self.text(column)

    def id(self, column: str) -> str:
        if not ID.fullmatch(text := self.required(column)):
            fix = "Use letters, digits and underscores, and do not start with a digit."
            raise self.error(f'{column} cannot be "{text[:60]}".', fix)
        return text

    def number(self, column: str, default: float | None = None, *, finite: bool = True) -> float:
        if default is not None and not self.text(column):
            return default
        value = as_number(text := self.required(column))
        if value is None or (finite and math.isinf(value)):
            raise self.error(f'{column} must be a {"finite " * finite}number, not "{text[:60]}".')
        return value

    def choice(self, column: str, choices: Collection[str], default: str | None = None) -> str:
        text = self.required(column) if default is None else self.text(column) or default
        if text not in choices:
            fix = suggestion(text, choices, "Choices")
            raise self.error(f'the {column} "{text[:60]}" is not supported.', fix)
        return text

    def items(self, column: str) -> list[str]:
        return [item.strip() for item in self.text(column).split(";")] if self.text(column) else []


def read_table(raw: bytes, file: str, required: Sequence[str]) -> list[Row]:
    lines = decode(raw, file).split("\n")
    reader, rows, header = csv.reader(lines, delimiter="\t"), [], []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            place = Place(file, reader.line_num, 0, lines[reader.line_num - 1])
            if any(cells) and not header:
                header = cells
                _check_header(header, required, place)
            elif any(cells):
                if any(c for i, c in enumerate(cells) if i >= len(header) or not header[i]):
                    raise place.error("this row has a value in a column with no name.")
                cells += [""] * (len(header) - len(cells))
                rows.append(Row({k: v for k, v in zip(header, cells, strict=False) if k}, place))
    except csv.Error as error:
        raise Place(file, reader.line_num).error(f"the table cannot be read: {error}.") from None
    return rows


def _check_header(header: list[str], required: Sequence[str], place: Place) -> None:
    for name in required:
        if name not in header:
            fix = f"Its columns, split at tabs, are: {listing(header)}."
            raise place.error(f"the table has no column {name}.", fix)
    for name in header:
        if name and header.count(name) > 1:
            raise place.error(f"the column {name} is given twice.")


def by_id(rows: Iterable[Row], column: str) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for row in rows:
        if (id := row.id(column)) in found:
            raise row.error(f'"{id}" is given twice; it is also in {found[id].place}.')
        found[id] = row
    return found


PROBLEM = "problem.yaml"
_COPY = "petab_"
_COLUMNS = {
    "parameter": ("parameterId", "estimate"),
    "observable": ("observableId", "observableFormula", "noiseFormula"),
    "measurement": ("observableId", "time", "measurement"),
    "condition": ("conditionId",),
    "experiment": ("experimentId", "time"),
    "mapping": ("petabEntityId",),
    "hybridization": ("targetId", "targetValue"),
}
_V1_KEYS = {f"{k}_files" for k in ("sbml", "measurement", "condition", "observable")}
_SCIML_KEYS = ("version", "required", "neural_networks", "hybridization_files", "array_files")


@dataclass
class Files:
    place: Place
    version: int = 1
    model: Sbml = field(default_factory=Sbml)
    model_id: str = ""
    tables: dict[str, list[Row]] = field(default_factory=lambda: {k: [] for k in _COLUMNS})
    networks: dict[str, ImportedNetwork] = field(default_factory=dict)
    ahead: set[str] = field(default_factory=set)
    """The networks that are evaluated once, before the model is initialised."""
    arrays: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict)
    copies: dict[str, bytes] = field(default_factory=dict)
    """The whole problem as it was read, for one flat folder. It starts at `PROBLEM`."""
    notes: list[str] = field(default_factory=list)


def read_files(path: Path) -> Files:
    reader = _FilesReader(path)
    spec = read_yaml(read_bytes(path), str(path))
    written = str(spec.get("format_version"))
    if written.split(".")[0] not in ("1", "2"):
        raise reader.error(f"format_version is {written}, but only PEtab 1 and 2 are supported.")
    reader.files.version = version = int(written[0])
    _validate(spec | {"format_version": version}, version, reader.files.place)
    reader.extensions(spec.get("extensions") or {})
    reader.version_1(spec) if version == 1 else reader.version_2(spec)
    reader.files.copies[PROBLEM] = yaml.safe_dump(spec, sort_keys=False).encode()
    return reader.files


def _validate(spec: dict[str, Any], version: int, place: Place) -> None:
    path = folder_of("petab") / "schemas" / f"petab_schema.v{version}.0.0.yaml"
    schema, jsonschema = yaml.safe_load(path.read_bytes()), library("jsonschema")
    validator = jsonschema.validators.validator_for(schema)(schema)
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(spec))
    except TypeError:
        raise place.error("a key is a number or a truth value. Put it in quotes.") from None
    if error is not None:
        at = ".".join(map(str, error.absolute_path)) or "the problem"
        raise place.error(f"{at} is not valid PEtab {version}: {error.message[:200]}.")


class _FilesReader:
    """Each location that is read is replaced, in the YAML's data, by the name of its copy."""

    def __init__(self, path: Path) -> None:
        self.folder, self.files = path.parent, Files(Place(str(path)))

    def error(self, cause: str, fix: str = "") -> InputError:
        return self.files.place.error(cause, fix)

    def read(self, holder: Any, key: Any) -> tuple[bytes, str]:
        if not isinstance(location := holder[key], str):
            raise self.error(f"{location!r} is not the name of a file.")
        if re.match(r"[A-Za-z][\w+.-]+://", location):
            fix = "Download the file, and give its path."
            raise self.error(f"{location} is a URL, and opening a problem fetches nothing.", fix)
        raw = read_bytes(path := self.folder / location)
        name = _COPY + re.sub(r"[^\w.-]", "_", path.name.removeprefix(_COPY))[-100:]
        while self.files.copies.setdefault(name, raw) != raw:
            name = f"{_COPY}_{name.removeprefix(_COPY)}"
        holder[key] = name
        return raw, str(path)

    def each(self, holder: dict[str, Any], key: str) -> list[tuple[bytes, str]]:
        given = holder.get(key) or []
        holder[key] = list(given) if isinstance(given, list) else [given]
        return [self.read(holder[key], i) for i in range(len(holder[key]))]

    def tables(self, holder: dict[str, Any], kind: str, key: str = "") -> None:
        for raw, file in self.each(holder, key or f"{kind}_files"):
            self.files.tables[kind] += read_table(raw, file, _COLUMNS[kind])

    def model(self, holder: Any, key: Any) -> None:
        self.files.model = model = read_sbml(*self.read(holder, key))
        if model.joined is not None:
            self.files.copies[holder[key]] = model.joined

    def version_1(self, spec: dict[str, Any]) -> None:
        if len(spec["problems"]) != 1 or len(spec["problems"][0]["sbml_files"]) != 1:
            raise self.error("a problem with several models, or with none, is not supported.")
        problem = spec["problems"][0]
        problem.pop("visualization_files", None)
        for key in problem.keys() - _V1_KEYS:
            if problem[key]:
                raise self.error(f'"{key}" is not supported in a PEtab 1 problem.')
        self.model(problem["sbml_files"], 0)
        self.tables(spec, "parameter", "parameter_file")
        for kind in ("observable", "measurement", "condition"):
            self.tables(problem, kind)

    def version_2(self, spec: dict[str, Any]) -> None:
        if len(spec["model_files"]) != 1:
            raise self.error("a problem with several models, or with none, is not supported.")
        ((self.files.model_id, model),) = spec["model_files"].items()
        if model["language"].lower() != "sbml":
            fix = "Export the model as SBML."
            raise self.error(f'the model language "{model["language"]}" is not supported.', fix)
        self.model(model, "location")
        for kind in [kind for kind in _COLUMNS if kind != "hybridization"]:
            self.tables(spec, kind)

    def extensions(self, extensions: Any) -> None:
        if not isinstance(extensions, dict) or (extensions and self.files.version == 1):
            raise self.error("extensions are not supported in a PEtab 1 problem.")
        for name, spec in extensions.items():
            if name in ("sciml", "petab_sciml"):
                self.sciml(spec)
            elif isinstance(spec, dict) and spec.get("required") is False:
                self.files.notes.append(f'The optional PEtab extension "{name}" is not used.')
            else:
                raise self.error(f'the extension "{name}" is not supported.')

    def sciml(self, spec: dict[str, Any]) -> None:
        if "neural_nets" in spec and "neural_networks" not in spec:  # as petab_sciml 0.0.3 has it
            spec["neural_networks"] = spec.pop("neural_nets")
        files, networks = self.files, spec.get("neural_networks") or {}
        for key in spec.keys() - set(_SCIML_KEYS):
            raise self.error(f'"{key}" is not supported in the SciML extension.')
        if not isinstance(networks, dict):
            raise self.error("neural_networks must hold each network under its id.")
        for name, each in networks.items():
            kinds = {"location": str, "format": str, "pre_initialization": bool}
            if not isinstance(each, dict) or {k: type(v) for k, v in each.items()} != kinds:
                cause = "needs location, format and pre_initialization (true or false), no more."
                raise self.error(f"the network {name} {cause}")
            if each["format"].lower() != "yaml":
                cause = f'the network format "{each["format"]}" is code, which is never run.'
                raise self.error(cause, "Export the network to PEtab SciML's YAML format.")
            files.networks[name] = parse_network(*self.read(each, "location"), name)
            files.ahead |= {name} if each["pre_initialization"] else set()
        self.tables(spec, "hybridization")
        for raw, file in self.each(spec, "array_files"):
            for at, array in read_arrays(raw, file).items():
                if (at[0], len(at)) not in (("inputs", 3), ("parameters", 4)):
                    raise Place(file).error(f"{'/'.join(at)} is neither an input nor a weight.")
                if not np.array_equal(files.arrays.setdefault(at, array), array):
                    raise Place(file).error(f"{'/'.join(at)} is in another array file too.")
