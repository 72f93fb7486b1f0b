"""A config whose known physics is an SBML file: the file's contents, under the config's own."""

from pathlib import Path
from typing import Any

import jax

from ude.data.text import read_bytes
from ude.formats.sbml import Sbml, reach, read_sbml
from ude.models.evaluate import Evaluation
from ude.models.graph import GraphBuilder
from ude.models.source import suggestion
from ude.models.syntax import NAME, Expression, parse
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
    acting = [each for event in sbml.events.values() for each in event.expressions]
    written = (*sbml.rates.values(), *own.values(), *acting)
    roots = [name for each in written for name in each.names]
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
    mentioned |= _other_names(spec, document)
    sections["events"] = {name: _event(sbml, name, document, at) for name in sbml.events}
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


def _other_names(spec: schema.Model, document: Document) -> set[str]:
    """The words in the config's observables, events and noise."""
    texts = [*((document.data.get("data") or {}).get("observe") or {}).values()]
    texts += [text for event in spec.events.values() for text in (event.when, *event.set.values())]
    text = " ".join([*texts, *spec.noise.values()])
    return {*NAME.findall(text), *text.split("`")[1::2]}


def _event(sbml: Sbml, name: str, document: Document, at: KeyPath) -> schema.Event:
    when, sets, _ = sbml.events[name]
    if name in sbml.eager:
        known = sbml.definitions | {k: v for k, v in sbml.initial.items() if v is not None}
        builder = GraphBuilder(
            {}, {}, {k: known[k] for k in reach(when.names, known) if k in known}
        )
        test = builder.add(when)
        with jax.enable_x64():
            if Evaluation(builder.graph(), 0.0, {}, {}, "float64")([test])[0]:
                cause = f"{name} fires at the start, which is supported in PEtab problems only."
                raise when.place.error(cause, "Put its effect in the initial values.")
    document.keys.setdefault((*at, "events", name), when.place)
    return schema.Event(when=when.text, set={state: each.text for state, each in sets.items()})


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
