"""Checks the names that a config's model declares, and parses its expressions."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ude.core.errors import InputError
from ude.data.regimen import TERMS
from ude.models.events import WrittenEvent
from ude.models.observations import NOISE_KEYS, Observation
from ude.models.source import suggestion
from ude.models.syntax import Expression, parse
from ude.runs import schema
from ude.runs.config import Config
from ude.runs.document import KeyPath
from ude.runs.values import as_number

RESERVED = {"t": "the time", "pi": "the constant", "data": "the first observation"}
_KINDS = {"parameters": "a parameter", "states": "a state", "networks": "a network"}


@dataclass(frozen=True)
class Declarations:
    config: Config
    spec: schema.Model
    at: KeyPath
    """Where `spec` is in the config."""
    definitions: dict[str, Expression]
    rates: dict[str, Expression]
    """Each state's equation, or its constraint."""
    initial: dict[str, Expression]
    """The initial values that are numbers or expressions."""
    observed: dict[str, Expression]
    events: dict[str, WrittenEvent]
    noise: dict[str, Expression]
    dosing: dict[str, Expression]
    """The lags, fractions, rates and durations of doses, by their text."""
    observations: dict[str, Observation]
    """The columns that are written as mappings. Their arguments are expressions."""

    @property
    def names(self) -> list[str]:
        spec = self.spec
        return [*spec.states, *spec.parameters, *spec.define, *spec.networks]

    @property
    def _arguments(self) -> list[Expression]:
        each = (getattr(one, name) for one in self.observations.values() for name in NOISE_KEYS)
        return [expression for expression in each if expression is not None]

    def regressors(self) -> list[str]:
        """The free names that only the columns' noise uses. They may differ from row to row."""
        elsewhere = dataclasses.replace(self, observations={}).free_names()
        return [name for name in self.free_names() if name not in elsewhere]

    def free_names(self) -> list[str]:
        """The names that are used but not declared, which may be columns of the data."""
        parts = (self.definitions, self.rates, self.initial, self.observed, self.noise)
        parts += () if self.spec.python else (self.dosing,)  # they may name its fields
        written = [e for part in parts for e in part.values()]
        written += self._arguments
        written += [e for event in self.events.values() for e in event.expressions]
        used = dict.fromkeys(name for e in written for name in e.names)
        known = {*self.names, *RESERVED}
        return [name for name in used if name not in known]


def declare(
    config: Config,
    spec: schema.Model | None = None,
    at: KeyPath = ("model",),
    *,
    observe: bool = True,
) -> Declarations:
    spec, data, document = spec or config.keys.model, config.keys.data, config.document
    if config.keys.petab is not None:
        fix = "A PEtab problem works with ude train, simulate, check and predict."
        raise document.key_error(("petab",), "this needs a config with a `model`.", fix)

    def section(name: str) -> KeyPath:
        # The model that generates data takes the sections that it lacks from the fitted one.
        return (*at, name) if (*at, name) in document.keys else ("model", name)

    def declared() -> Iterator[tuple[KeyPath, str]]:
        for name, kind in (*_KINDS.items(), ("define", "a definition")):
            yield from (((*section(name), key), kind) for key in getattr(spec, name))
        yield from ((("data", "inputs", key), "an input") for key in (data.inputs if data else ()))

    seen: dict[str | int, tuple[KeyPath, str]] = {}
    for path, kind in declared():
        name = str(path[-1])
        if name in RESERVED:
            raise document.key_error(path, f'"{name}" stands for {RESERVED[name]}.', "Rename it.")
        if not name.strip() or "`" in name or name.endswith("(0)"):
            raise document.key_error(path, f'"{name}" cannot be used as a name.', "Rename it.")
        if name in seen:
            cause = (
                f'"{name}" is {kind}, but also {seen[name][1]} ({document.key(*seen[name][0])}).'
            )
            raise document.key_error(path, cause, "Remove or rename one.")
        seen[name] = path, kind

    if spec.python is not None:
        for name in (
            "parameters",
            "networks",
            "define",
            "equations",
            "constraints",
            "events",
            "noise",
        ):
            if getattr(spec, name):
                cause = f"a Python model cannot also have `{name}`."
                raise document.key_error(section(name), cause, "Only `states` may go with it.")
    elif not spec.states:
        raise document.key_error(at, "the model needs `states`, each with its initial value.")
    for name in spec.equations:
        if name not in spec.states:
            cause = f'there is an equation for "{name}", which is not a state.'
            fix = suggestion(name, spec.states, "States")
            raise document.key_error((*section("equations"), name), cause, fix)
    for name in (name for name in spec.constraints if name in spec.equations):
        cause = f"{name} has both an equation and a constraint."
        raise document.key_error((*section("constraints"), name), cause, "Remove one.")
    for path, name in dose_entries(data if observe else None, ["to"]):
        if name in spec.constraints:
            cause = f"{name} is set by its constraint, so a dose cannot be added to it."
            raise document.value_error(path, cause, "Give it to a state that has an equation.")
    targets = [
        (*section(key), name) for key in ("noise", "constraints") for name in getattr(spec, key)
    ]
    targets += [(*section("events"), k, "set", s) for k, v in spec.events.items() for s in v.set]
    for path in (path for path in targets if path[-1] not in spec.states):
        fix = suggestion(str(path[-1]), spec.states, "States")
        raise document.key_error(path, f'"{path[-1]}" is not a state.', fix)
    if spec.noise and config.keys.solver.dt is None:
        cause = "a model with noise is solved with a fixed step."
        raise document.key_error(section("noise"), cause, "Give one, as in solver: {dt: 0.01}.")
    for name in () if spec.python else spec.states:
        if name not in spec.equations and name not in spec.constraints:
            fix = "Give its rate of change under `equations`; 0 keeps it constant."
            raise document.key_error((*section("states"), name), f"{name} has no equation.", fix)

    def parsed(path: KeyPath, texts: dict, role: str) -> dict[str, Expression]:
        return {k: parse(v, document.value(*path, k), role.format(k)) for k, v in texts.items()}

    def event(name: str, keys: schema.EventKeys) -> WrittenEvent:
        path = (*section("events"), name)
        if not (keys.set or keys.stop):
            raise document.key_error(path, f"the event {name} needs `set`, or `stop: true`.")
        when = parse(keys.when, document.value(*path, "when"), f"the condition of {name}")
        return WrittenEvent(when, parsed((*path, "set"), keys.set, "the new {}"), bool(keys.stop))

    observed, observations, totals = {}, {}, {}
    for name, keys in data.observe.items() if data and observe else ():
        path = ("data", "observe", name)
        if isinstance(keys, str):
            observed[name] = parse(keys, document.value(*path), f"the observable {name}")
            continue
        observations[name] = found = _observation(config, path, keys)
        observed[name] = found.value
        if found.is_total:
            if spec.python or f"{name}.total" in seen:
                fix = (
                    "In a Python model, add a state for it, and observe ude.Observation(total=...)."
                )
                raise document.key_error(path, f"the state {name}.total cannot be added.", fix)
            totals[f"{name}.total"] = found.value
            observed[name] = parse(f"`{name}.total`", document.key(*path), found.value.role)
    zeros = {name: parse("0", rate.place, rate.role) for name, rate in totals.items()}
    written = {k: v for k, v in spec.states.items() if isinstance(v, str) and v != "data"}
    return Declarations(
        config,
        spec.model_copy(update={"states": spec.states | dict.fromkeys(totals, "0")}),
        section("states")[:-1],
        parsed(section("define"), spec.define, "the definition of {}"),
        parsed(section("equations"), spec.equations, "the equation for {}")
        | parsed(section("constraints"), spec.constraints, "the constraint of {}")
        | totals,
        parsed(section("states"), written, "the initial value of {}") | zeros,
        observed,
        {name: event(name, keys) for name, keys in spec.events.items()},
        parsed(section("noise"), spec.noise, "the noise on {}"),
        {
            text: parse(text, document.value(*path), f"the {path[3]} of {path[2]}")
            for path, text in dose_entries(data if observe else None, TERMS)
        },
        observations,
    )


def _observation(config: Config, path: KeyPath, keys: schema.Observed) -> Observation:
    document, given = config.document, keys.model_dump(exclude_none=True)
    if ("value" in given) == ("integral" in given):
        raise document.key_error(path, f"{path[-1]} needs either `value` or `integral`.")
    for key in given.keys() & {"value", "integral", *NOISE_KEYS}:
        if key in NOISE_KEYS and (number := as_number(given[key])) is not None and number <= 0:
            raise document.value_error((*path, key), f"the {key} of {path[-1]} must be above 0.")
        given[key] = parse(given[key], document.value(*path, key), f"the {key} of {path[-1]}")
    try:
        return Observation(total=given.pop("integral", None), **given)
    except InputError as error:
        raise config.blame(path, error) from None


def dose_entries(data: schema.Data | None, keys: Sequence[str]) -> Iterator[tuple[KeyPath, str]]:
    """What `doses` holds under these keys, for every column and code."""
    for name, dose in data.doses.items() if data else ():
        at = ("data", "doses", name)
        if isinstance(dose, str):
            yield from [(at, dose)] * ("to" in keys)
            continue
        for key in keys:
            if isinstance(value := getattr(dose, key), dict):
                yield from (((*at, key, code), text) for code, text in value.items())
            elif value is not None:
                yield (*at, key), value
