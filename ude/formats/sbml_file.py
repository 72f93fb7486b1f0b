"""Opens an SBML file, and refuses by name what ude cannot solve."""

from typing import Any
from xml.parsers import expat

from ude.data.text import decode
from ude.formats.libraries import library
from ude.models.source import Place

_DEEPEST = 1000
_WITHOUT_EFFECT = ("l3v2extendedmath", "layout", "render", "groups")


def open_sbml(raw: bytes, file: str) -> Any:
    """The library's document. It owns its model, so keep it while that is in use."""
    text = decode(raw, file).lstrip()
    _check_xml(text, file)
    libsbml = library("libsbml")
    if text.startswith("<?xml"):  # the text is decoded, whatever encoding this declares
        text = text[text.index("?>") + 2 :]
    document = libsbml.readSBMLFromString(f'<?xml version="1.0" encoding="UTF-8"?>{text}')
    for plugin in map(document.getPlugin, range(document.getNumPlugins())):
        name = plugin.getPackageName()
        if name not in _WITHOUT_EFFECT and document.getPackageRequired(name):
            fix = "Flatten the model first." if name == "comp" else ""
            raise Place(file).error(f'the SBML package "{name}" is not supported.', fix)
    # Reading checks the syntax only. The library's full check refuses models that tools accept.
    for error in map(document.getError, range(document.getNumErrors())):
        if error.getSeverity() >= libsbml.LIBSBML_SEV_ERROR:
            cause = f"this is not valid SBML: {error.getShortMessage()}."
            raise Place(file, error.getLine()).error(
                cause, error.getMessage().strip().split("\n")[-1].strip()
            )
    if document.getModel() is None:
        raise Place(file).error("the file holds no SBML model.")
    _check_constructs(document.getModel(), file)
    return document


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
    try:
        parser.Parse(text.encode(), True)
    except expat.ExpatError as error:
        cause = f"this is not valid XML: {expat.ErrorString(error.code)}."
        raise Place(file, error.lineno).error(cause) from None


def _check_constructs(model: Any, file: str) -> None:
    rules, reactions = model.getListOfRules(), model.getListOfReactions()
    events = model.getListOfEvents()
    refused = [
        *((r, "an algebraic rule", "Solve it for one variable.") for r in rules if r.isAlgebraic()),
        *((r, "a fast reaction", "Give it a finite rate.") for r in reactions if r.getFast()),
        *((c, "a constraint", "Remove it.") for c in model.getListOfConstraints()),
        *((e, "an event with a delay", "") for e in events if e.isSetDelay()),
        *(
            (e, "an event with a priority", "")
            for e in events
            if e.isSetPriority() and len(events) > 1
        ),
    ]
    for element, kind, fix in refused:
        name = f' ("{element.getId()}")' if element.getId() else ""
        raise Place(file, element.getLine()).error(f"{kind}{name} is not supported.", fix)
