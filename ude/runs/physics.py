"""A config whose known physics is an SBML file: the file's contents, under the config's own."""

from pathlib import Path
from typing import Any

from ude.data.text import read_bytes
from ude.formats.sbml import Sbml, reach, read_sbml
from ude.models.source import suggestion
from ude.models.syntax import Expression, parse
from ude.runs import schema
from ude.runs.document import Document, KeyPath
from ude.runs.values import as_number


def merge_sbml(spec: schema.Model, path: Path, document: Document, at: KeyPath) -> schema.Model:
    if spec.python is not None:
        raise document.key_error((*at, "sbml"), "a model is either `python` or `sbml`.")
    sbml = read_sbml(read_bytes(path), str(path))
    _check_names(spec, sbml, document, at)
    own = {
        name: parse(text, document.value(*at, key, name), f"the expression for {name}")
        for key in ("replace", "define", "equations", "states")
        for name, text in getattr(spec, key).items()
        if isinstance(text, str)
    }
    sections: dict[str, dict[str, Any]] = {k: {} for k in ("parameters", "states", "define")}
    sections["equations"] = {}

    def put(section: str, name: str, expression: Expression) -> None:
        is_number = section == "parameters"
        sections[section][name] = as_number(expression.text) if is_number else expression.text
        for places in (document.keys, document.values):
            places.setdefault((*at, section, name), expression.place)

    starts = _starts(spec, sbml)
    rules = {k: v for k, v in sbml.definitions.items() if k not in spec.replace}
    roots = [name for each in (*sbml.rates.values(), *own.values()) for name in each.names]
    used = reach([*roots, *rules, *sbml.rates], starts | rules)
    moving = {"t", *sbml.rates, *spec.replace, *spec.equations}
    for name, start in starts.items():
        if start is None and name in used:
            fix = "Give it one under `parameters` or `states` in the config."
            raise sbml.places[name].error(f"{name} has no value.", fix)
        if start is None:
            continue
        if name in sbml.rates or name in spec.equations:
            put("states", name, start)
        elif as_number(start.text) is not None:
            put("parameters", name, start)
        elif moving.isdisjoint(reach([name], starts | rules)):
            put("define", name, start)
        else:  # it keeps what the initial values give it
            put("states", name, start)
            put("equations", name, parse("0", start.place, ""))
    for name, rate in sbml.rates.items():
        put("equations", name, rate)
    for name, rule in (rules | {name: own[name] for name in spec.replace}).items():
        put("define", name, rule)

    mentioned = {name for expression in own.values() for name in expression.names}
    mentioned |= _observed_names(document)
    for key in ("parameters", "define"):
        for name in getattr(spec, key).keys() - sbml.places.keys() - mentioned:
            cause = f'"{name}" is not in {path.name}, and nothing uses it.'
            raise document.key_error((*at, key, name), cause, suggestion(name, sbml.places, "Ids"))
    merged = {key: section | getattr(spec, key) for key, section in sections.items()}
    order = [name for name in (*sbml.rates, *merged["states"]) if name in merged["states"]]
    merged["states"] = {name: merged["states"][name] for name in order}
    return spec.model_copy(update=merged | {"sbml": None, "replace": {}})


def _starts(spec: schema.Model, sbml: Sbml) -> dict[str, Expression | None]:
    """The file's initial values that the config leaves in force."""
    replaced = {*spec.parameters, *spec.states, *spec.replace}
    starts = {name: start for name, start in sbml.initial.items() if name not in replaced}
    for species, (state, home) in sbml.amounts.items():
        if (start := starts.pop(species, None)) and state in starts:
            starts[state] = parse(f"({start.text})*`{home}`", start.place, start.role)
        elif state in starts:
            starts[state] = None
    return starts


def _observed_names(document: Document) -> set[str]:
    observed = (document.data.get("data") or {}).get("observe") or {}
    places = {column: document.value("data", "observe", column) for column in observed}
    parsed = (parse(observed[c], places[c], f"the observable {c}") for c in observed)
    return {name for expression in parsed for name in expression.names}


def _check_names(spec: schema.Model, sbml: Sbml, document: Document, at: KeyPath) -> None:
    homes = dict.fromkeys(sbml.constants, "parameters") | dict.fromkeys(sbml.rates, "states")
    homes |= dict.fromkeys(sbml.definitions, "replace")
    for key in ("parameters", "states", "define", "replace"):
        for name in getattr(spec, key):
            home, path = homes.get(name), (*at, key, name)
            if name in sbml.amounts:
                cause = f"{name} is in a compartment that changes size."
                raise document.key_error(path, cause, f"Set the state {sbml.amounts[name][0]}.")
            if key == "replace" and home is None:
                cause = f'"{name}" is not a reaction, a rule or a parameter of the SBML model.'
                choices = [name for name, home in homes.items() if home != "states"]
                raise document.key_error(path, cause, suggestion(name, choices, "Those are"))
            freed = key == "replace" or (key == "states" and name in spec.equations)
            if home not in (None, key) and not (freed and home == "parameters"):
                fix = f"Set it under `{home}`." + " Its rate goes under `equations`." * (
                    home == "states"
                )
                raise document.key_error(path, f"{name} is already in the SBML model.", fix)
