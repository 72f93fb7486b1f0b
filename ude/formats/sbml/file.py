"""Opens an SBML file, and refuses by name what ude cannot solve."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.parsers import expat

from ude.data.text import decode, is_file, read_bytes
from ude.formats.libraries import library
from ude.models.source import Place

_DEEPEST = 1000
_PACKAGE = re.compile(r"http://www\.sbml\.org/sbml/level3/version\d+/(\w+)/version\d+")
_ACCEPTED = ("comp", "l3v2extendedmath", "layout", "render", "groups")
_BUILT_IN = {
    **{"time": "second", "substance": "mole"},
    **{"length": "metre", "area": "metre", "volume": "litre"},
}
_CONVERT = "Put the factor in the formulas, and remove the units that differ from the model's."
_WHOLE, _REAL = r"[-+]?\d+", r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_NUMBERS = {
    **{"integer": _WHOLE, "rational": rf"{_WHOLE}(\s*<sep/>\s*{_WHOLE})?"},
    **{"real": _REAL, "e-notation": rf"{_REAL}(\s*<sep/>\s*{_WHOLE})?"},
}


def open_sbml(raw: bytes, file: str) -> tuple[Any, bytes | None]:
    """The library's document, flattened, and its text if parts of it came from other files.

    The document owns its model, so keep it while that is in use.
    """
    document, joined = _parsed(raw, file, ())
    if document.isPackageEnabled("comp"):
        flatten(document, file)
    _check_constructs(document.getModel(), file)
    return document, library("libsbml").writeSBMLToString(document).encode() if joined else None


def _parsed(raw: bytes, file: str, including: tuple[Path, ...]) -> tuple[Any, bool]:
    """A document, and whether it includes other files. `including` are those that led to it."""
    text = decode(raw, file).lstrip()
    _check_xml(text, file)
    _check_numbers(text, file)
    _check_packages(text, file)
    libsbml = library("libsbml")
    if text.startswith("<?xml"):  # the text is decoded, whatever encoding this declares
        text = text[text.index("?>") + 2 :]
    document = libsbml.readSBMLFromString(f'<?xml version="1.0" encoding="UTF-8"?>{text}')
    # Reading checks the syntax only. The library's full check refuses models that tools accept.
    for error in map(document.getError, range(document.getNumErrors())):
        unused = error.getErrorId() == libsbml.RequiredPackagePresent
        if error.getSeverity() >= libsbml.LIBSBML_SEV_ERROR and not unused:
            cause = f"this is not valid SBML: {error.getShortMessage()}."
            raise Place(file, error.getLine()).error(
                cause, error.getMessage().strip().split("\n")[-1].strip()
            )
    if document.getModel() is None:
        raise Place(file).error("the file holds no SBML model.")
    chain = (*including, Path(file).resolve())

    def open_source(source: str, place: Place) -> Any:
        if re.match(r"[A-Za-z][\w+.-]+:", source := source.removeprefix("file:")):
            fix = "Download the file, and give its path."
            raise place.error(f"{source} is a URL, and opening a model fetches nothing.", fix)
        if not is_file(path := Path(file).parent / unquote(source)):
            raise place.error(f"there is no file {path}.", "A source is relative to this file.")
        if path.resolve() in chain:
            raise place.error(f"{source} includes itself.")
        return _parsed(read_bytes(path), str(path), chain)[0]

    return document, include_external(document, file, open_source)


def _check_packages(text: str, file: str) -> None:
    """A package that could change the mathematics is refused where the file first uses it."""
    parser, required = expat.ParserCreate("utf-8", " "), set()

    def start(tag: str, attributes: dict[str, str]) -> None:
        for name in (tag, *attributes):
            space, _, word = name.rpartition(" ")
            if word == "required" and tag.endswith(" sbml"):
                required.update([space] if attributes[name].strip() in ("true", "1") else [])
            elif space in required:
                package = match[1] if (match := _PACKAGE.fullmatch(space)) else space
                if package not in _ACCEPTED:
                    cause = f'the SBML package "{package}" is not supported.'
                    raise Place(file, parser.CurrentLineNumber).error(cause)

    parser.StartElementHandler = start
    _parse(parser, text, file)


def _parse(parser: Any, text: str, file: str) -> None:
    try:
        parser.Parse(text.encode(), True)
    except expat.ExpatError as error:
        cause = f"this is not valid XML: {expat.ErrorString(error.code)}."
        raise Place(file, error.lineno).error(cause) from None


def _check_xml(text: str, file: str) -> None:
    """Entities could name other files, and the library recurses as deep as the file nests."""
    parser, depth = expat.ParserCreate("utf-8"), 0

    def refuse(cause: str) -> None:
        raise Place(file, parser.CurrentLineNumber).error(cause)

    def step(change: int) -> None:
        nonlocal depth
        if (depth := depth + change) > _DEEPEST:
            refuse(f"the file is nested over {_DEEPEST:,} deep.")

    parser.StartDoctypeDeclHandler = lambda *_: refuse("a DOCTYPE is not read. Remove it.")
    parser.StartElementHandler = lambda *_: step(1)
    parser.EndElementHandler = lambda *_: step(-1)
    _parse(parser, text, file)


def _check_numbers(text: str, file: str) -> None:
    """The library reads as much of a number as it can, so it takes 2,5 for 2."""
    parser, parts, given, path = expat.ParserCreate("utf-8"), [], {}, []

    def start(tag: str, attributes: dict[str, str]) -> None:
        path.append(tag.split(":")[-1])
        if path[-1] == "cn":
            parts.clear()
            given.update({"type": "real", "base": "10"} | attributes)
        elif path[-1] == "sep":
            parts.append("<sep/>")

    def end(_: str) -> None:
        if path.pop() != "cn" or {"annotation", "annotation-xml", "notes"}.intersection(path):
            return
        number, kind = "".join(parts).strip(), given["type"]
        if given["base"] != "10" or not re.fullmatch(_NUMBERS.get(kind, _REAL), number):
            cause = f'"{number[:40]}" is not a decimal number of the type {kind}.'
            raise Place(file, parser.CurrentLineNumber).error(cause)

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = parts.append
    parser.Parse(text.encode(), True)


def _converting(model: Any) -> Iterator[Any]:
    """Early versions let a rate, or a species' size, have units of its own."""
    for reaction in model.getListOfReactions():
        if (law := reaction.getKineticLaw()) is not None and not (
            _is_same(model, law.getTimeUnits(), "time")
            and _is_same(model, law.getSubstanceUnits(), "substance")
        ):
            yield reaction
    for species in model.getListOfSpecies():
        home = model.getCompartment(species.getCompartment())
        if species.isSetSpatialSizeUnits() and home is not None:
            usual = {1: "length", 2: "area"}.get(home.getSpatialDimensions(), "volume")
            if not _is_same(model, species.getSpatialSizeUnits(), home.getUnits() or usual):
                yield species


def _is_same(model: Any, own: str, usual: str) -> bool:
    def meaning(name: str) -> Any:
        if (definition := model.getUnitDefinition(name)) is None:
            return [(_BUILT_IN.get(name, name), 1 + (name == "area"), 1.0)]
        kind = library("libsbml").UnitKind_toString
        return sorted(
            (kind(unit.getKind()), unit.getExponent(), unit.getMultiplier() * 10 ** unit.getScale())
            for unit in definition.getListOfUnits()
        )

    return not own or meaning(own) == meaning(usual)


def _check_constructs(model: Any, file: str) -> None:
    reactions = model.getListOfReactions()
    refused = [
        *((r, "a fast reaction", "Give it a finite rate.") for r in reactions if r.getFast()),
        *((c, "a constraint", "Remove it.") for c in model.getListOfConstraints()),
        *((each, "an implied conversion of units", _CONVERT) for each in _converting(model)),
    ]
    for element, kind, fix in refused:
        name = f' ("{element.getId()}")' if element.getId() else ""
        raise Place(file, element.getLine()).error(f"{kind}{name} is not supported.", fix)


Opener = Callable[[str, Place], Any]
"""Gives the document that a `source` names, with all its own external models included."""


def include_external(document: Any, file: str, open_source: Opener) -> bool:
    """Copies into a document the models that it takes from other files. Whether there were any.

    So the library opens no file by itself, and each passes ude's checks.
    """
    comp: Any = document.getPlugin("comp")
    libsbml = library("libsbml")
    if comp is None:
        return False
    count = comp.getNumExternalModelDefinitions()
    for external in [comp.removeExternalModelDefinition(0) for _ in range(count)]:
        place, source = Place(file, external.getLine()), external.getSource()
        other = open_source(source, place)
        if (other.getLevel(), other.getVersion()) != (document.getLevel(), document.getVersion()):
            raise place.error(f"{source} has another SBML level or version.", "Convert it first.")
        other.enablePackage(comp.getURI(), "comp", True)
        models = [other.getModel(), *other.getPlugin("comp").getListOfModelDefinitions()]
        ids = {model.getId(): f"{external.getId()}__{model.getId()}" for model in models}
        if (wanted := external.getModelRef() or models[0].getId()) not in ids:
            raise place.error(f'{source} has no model "{wanted}".')
        ids[wanted] = external.getId()
        for copy in map(libsbml.ModelDefinition, models):
            copy.setId(ids[copy.getId()])
            for submodel in copy.getPlugin("comp").getListOfSubmodels():
                submodel.setModelRef(ids.get(submodel.getModelRef(), submodel.getModelRef()))
            if comp.addModelDefinition(copy) != libsbml.LIBSBML_OPERATION_SUCCESS:
                fix = (
                    "Declare the same SBML packages in both files, and give each model its own id."
                )
                raise place.error(f"the models of {source} cannot be included.", fix)
    return count > 0


def flatten(document: Any, file: str) -> None:
    """In place. The id `x` of a submodel `part` becomes `part__x`."""
    libsbml, log = library("libsbml"), document.getErrorLog()
    options = libsbml.ConversionProperties()
    options.addOption("flatten comp", True)
    options.addOption("performValidation", False)  # It refuses models that tools accept.
    options.addOption(
        "abortIfUnflattenable", "none"
    )  # Packages with an effect are refused earlier.
    log.clearLog()
    status = document.convert(options)
    # A reference that leads nowhere is only logged, and the parts are then left unconnected.
    logged = map(log.getError, range(log.getNumErrors()))
    errors = [e for e in logged if e.getPackage() == "comp" and e.isError()]
    if errors or status != libsbml.LIBSBML_OPERATION_SUCCESS:
        line = errors[-1].getLine() if errors else 0
        detail = errors[-1].getMessage().strip().split("\n")[-1].strip() if errors else ""
        raise Place(file, line).error("its submodels cannot be joined into one model.", detail)
