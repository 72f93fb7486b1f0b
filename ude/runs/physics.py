"""A config whose known physics is an SBML file: the file's contents, under the config's own."""

import warnings
from pathlib import Path
from typing import Any

import jax

from ude.core.errors import UdeWarning
from ude.data.text import read_bytes
from ude.formats.sbml.events import diluted
from ude.formats.sbml.read import Changes, Sbml, reach, read_sbml
from ude.formats.sbml.time import LEADS, at_time, leading
from ude.models.evaluate import Evaluation
from ude.models.graph import GraphBuilder
from ude.models.source import listing, suggestion
from ude.models.syntax import NAME, Expression, parse
from ude.runs import schema
from ude.runs.document import Document, KeyPath
from ude.runs.schema import given_start
from ude.runs.values import as_number


def merge_sbml(
    spec: schema.Model, path: Path, keys: schema.ConfigKeys, document: Document, at: KeyPath
) -> schema.Model:
    if spec.python is not None:
        raise document.key_error((*at, "sbml"), "a model is either `python` or `sbml`.")
    own = {
        name: parse(text, document.value(*at, key, name), f"the expression for {name}")
        for key in ("replace", "define", "equations", "constraints", "states")
        for name, text in getattr(spec, key).items()
        if isinstance(text, str)
    }
    data = keys.data or schema.Data()
    changes = Changes(
        {name: own[name] for name in (*spec.replace, *spec.define)},
        [
            *spec.equations,
            *spec.constraints,
            *data.inputs,
            *{data.time} - {*spec.parameters, *spec.define},
        ],
        [state for event in spec.events.values() for state in event.set],
    )
    sbml = read_sbml(read_bytes(path), str(path), changes)
    _check_names(spec, sbml, document, at)
    clocks = {"t", *{data.time} - {*sbml.places, *spec.parameters, *spec.states, *spec.define}}
    time = 0.0 if data.start is None else given_start(keys)
    sections: dict[str, dict[str, Any]] = {k: {} for k in ("parameters", "states", "define")}
    sections |= {"equations": {}, "constraints": {}}

    def put(section: str, name: str, expression: Expression) -> None:
        if section == "states" and time is not None:
            expression = at_time(expression, {**rules, **changes.rules}, clocks, time)
        is_number = section == "parameters"
        sections[section][name] = as_number(expression.text) if is_number else expression.text
        for places in (document.keys, document.values):
            places.setdefault((*at, section, name), expression.place)

    starts = _starts(spec, sbml)
    rules = {k: v for k, v in sbml.definitions.items() if k not in spec.replace}
    for name in (name for name in (*spec.replace, *spec.equations) if f"{name}.rate" in rules):
        if name in spec.replace:
            cause = f"the SBML model uses rateOf({name}), which a formula for {name} does not give."
            fix = f"Put {name} under `states` and `equations`."
            raise document.key_error((*at, "replace", name), cause, fix)
        rules[f"{name}.rate"] = parse(spec.equations[name], own[name].place, own[name].role)
    acting = [each for event in sbml.events.values() for each in event.expressions]
    written = (*sbml.rates.values(), *own.values(), *acting)
    roots = [name for each in written for name in each.names]
    used = reach([*roots, *rules, *sbml.rates], starts | rules)
    moving = {"t", *sbml.rates, *spec.replace, *spec.equations, *spec.constraints}
    for name, start in starts.items():
        if start is None and name in used:
            fix = "Give it one under `parameters` or `states` in the config."
            raise sbml.places[name].error(f"{name} has no value.", fix)
        if start is None:
            continue
        if name in (*sbml.rates, *spec.equations, *spec.constraints):
            put("states", name, start)
        elif as_number(start.text) is not None:
            put("parameters", name, start)
        elif moving.isdisjoint(reach([name], starts | rules)):
            put("define", name, start)
        else:  # it keeps what the initial values give it
            put("states", name, start)
            put("equations", name, parse("0", start.place, ""))
    for name, rate in sbml.rates.items():
        if name not in spec.constraints and not (name in sbml.algebraic and name in spec.equations):
            put("constraints" if name in sbml.algebraic else "equations", name, rate)
    for name, rule in (rules | {name: own[name] for name in spec.replace}).items():
        put("define", name, rule)

    mentioned = {name for expression in own.values() for name in expression.names}
    mentioned |= _other_names(spec, document)
    flowing = {
        name for name, rate in (sections["equations"] | spec.equations).items() if rate != "0"
    } | {*sbml.algebraic, *spec.constraints}
    unchanged = {name: rule for name, rule in rules.items() if rule is sbml.definitions[name]}
    sections["events"] = {}
    for name, (when, sets, _) in sbml.events.items():
        document.keys.setdefault((*at, "events", name), when.place)
        when = leading(when, unchanged, flowing, LEADS[keys.solver.precision])
        new = {state: each.text for state, each in sets.items()}
        sections["events"][name] = schema.EventKeys(when=when.text, set=new)
    for key in ("parameters", "define"):
        for name in getattr(spec, key).keys() - sbml.places.keys() - mentioned:
            cause = f'"{name}" is not in {path.name}, and nothing uses it.'
            raise document.key_error((*at, key, name), cause, suggestion(name, sbml.places, "Ids"))
    merged = {key: section | getattr(spec, key) for key, section in sections.items()}
    for name, event in spec.events.items() if sbml.ruled else ():
        place = document.value(*at, "events", name)
        sets = {k: parse(v, place, f"the new {k} of {name}") for k, v in event.set.items()}
        kept = {k: v.text for k, v in diluted(sets, sbml.ruled, {**rules, **changes.rules}).items()}
        merged["events"][name] = event.model_copy(update={"set": kept | event.set})
    order = [name for name in (*sbml.rates, *merged["states"]) if name in merged["states"]]
    merged["states"] = {name: merged["states"][name] for name in order}
    model = spec.model_copy(update=merged | {"sbml": None, "replace": {}})
    varied = [name for each in (keys.simulate, data.generate) if each for name in each.vary]
    for name in (name for name in sbml.events if name in sbml.eager and name not in spec.events):
        _check_start(name, sbml.events[name].when, model, varied, time)
    return model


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
    observed = ((document.data.get("data") or {}).get("observe") or {}).values()
    texts = [
        str(text)
        for each in observed
        for text in (each.values() if isinstance(each, dict) else [each])
    ]
    texts += [text for event in spec.events.values() for text in (event.when, *event.set.values())]
    text = " ".join([*texts, *spec.noise.values()])
    return {*NAME.findall(text), *text.split("`")[1::2]}


def _check_start(
    name: str, when: Expression, model: schema.Model, varied: list[str], time: float | None
) -> None:
    """SBML fires this event at the start if its trigger holds there, and a config's never do."""
    given = {**model.parameters, **model.states, **model.define}
    guesses = {k: v.guess for k, v in given.items() if isinstance(v, schema.Estimated)}
    texts = {k: str(v) for k, v in (given | guesses).items() if v != "data" and k not in varied}
    known = {k: parse(text, when.place, f"the value of {k}") for k, text in texts.items()}
    names = reach(when.names, known)
    used = {k: known[k] for k in names if k in known}
    calls = {step.value for each in used.values() for step in each.steps if step.kind == "call"}
    unknown = names - {*used, "pi", *([] if time is None else ["t"])} | calls & {*model.networks}
    if not unknown:
        builder = GraphBuilder({}, {}, used)
        test = builder.add(when)
        with jax.enable_x64():
            if Evaluation(builder.graph(), time, {}, {}, "float64")([test])[0]:
                cause = f"{name} fires at the start, which is supported in PEtab problems only."
                raise when.place.error(cause, "Put its effect in the initial values.")
    if open_ := sorted(unknown | names & guesses.keys()):
        message = (
            f"{when.place}: SBML fires {name} at the start if its trigger holds there, but here it "
            f"never does. That depends on {listing(open_)}. Keep the trigger false at the start, "
            "or use a PEtab problem."
        )
        warnings.warn(message, UdeWarning, stacklevel=2)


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
