"""Turns an SBML model into ude's expressions.

A species is a concentration or an amount, as in the model's own formulas. Only a concentration in
a compartment that changes size is solved for as an amount, named "S.amount".
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ude.formats import formulas as f
from ude.formats.formulas import Translation, own_name, reach
from ude.formats.sbml.events import SbmlEvent, in_turn, undelayed
from ude.formats.sbml.file import open_sbml
from ude.formats.sbml.mathml import Translator
from ude.models.events import WrittenEvent
from ude.models.graph import matching
from ude.models.source import Place
from ude.models.syntax import Expression, parse


@dataclass
class Sbml:
    """Each name is a state, a definition or a constant. The last have only an initial value."""

    initial: dict[str, Expression | None] = field(default_factory=dict)
    """For states and constants; None where the file gives no value."""
    rates: dict[str, Expression] = field(default_factory=dict)
    algebraic: list[str] = field(default_factory=list)
    """The states whose entry in `rates` is the algebraic rule that determines them."""
    definitions: dict[str, Expression] = field(default_factory=dict)
    """Assignment rules, and the rate of each reaction under its id."""
    amounts: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For a species that is solved for as an amount: that state, and its compartment."""
    ruled: dict[str, str] = field(default_factory=dict)
    """The compartment of each concentration that has a rate rule."""
    species: set[str] = field(default_factory=set)
    events: dict[str, WrittenEvent] = field(default_factory=dict)
    """A constant that an event sets is a state, with a rate of zero."""
    eager: set[str] = field(default_factory=set)
    """The events that fire at the start if their test holds there."""
    places: dict[str, Place] = field(default_factory=dict)
    joined: bytes | None = None
    """The model as one file, if it takes parts from others."""

    @property
    def constants(self) -> list[str]:
        return [name for name in self.initial if name not in (*self.rates, *self.amounts)]


class Changes(NamedTuple):
    """What a config does to a model, which decides whether a compartment changes size."""

    rules: Mapping[str, Expression] = {}
    moving: Collection[str] = ()
    """The names that it lets change with time."""
    reset: Collection[str] = ()
    """Those that its events set."""


def read_sbml(raw: bytes, file: str, changes: Changes | None = None) -> Sbml:
    document, joined = open_sbml(raw, file)
    model = _SbmlReader(document.getModel(), file, changes or Changes()).read()
    model.joined = joined
    return model


def _id(element: Any) -> str:
    return own_name(element.getId())


class _SbmlReader:
    def __init__(self, model: Any, file: str, changes: Changes) -> None:
        self.model, self.file, self.changes, self.out = model, file, changes, Sbml()
        self.translate = Translator(model, self._rate_of)
        self.differentiated: dict[str, None] = {}
        self.flows: dict[str, Translation] = {}

    def read(self) -> Sbml:
        model, out = self.model, self.out
        for each in model.getListOfCompartments():
            sized = each.isSetSize() or each.getLevel() == 1  # where the default is 1
            self._declare(each, f.number(each.getSize()) if sized else None)
        for each in model.getListOfParameters():
            self._declare(each, f.number(each.getValue()) if each.isSetValue() else None)
        for each in model.getListOfSpecies():
            self._declare(each, self._species_value(each))
            out.species.add(_id(each))
        for reaction in model.getListOfReactions():
            self._reaction(reaction)
        assigned = set()
        for each in model.getListOfInitialAssignments():
            if (name := self._target(each, each.getSymbol())) in assigned:
                raise self._place(each).error(f"{name} has two initial assignments.")
            assigned.add(name)
            out.initial[name] = self._math(each, f"the initial value of {name}")
        for rule in (rule for rule in model.getListOfRules() if not rule.isAlgebraic()):
            name = self._target(rule, rule.getVariable())
            if name in out.rates:
                raise self._place(rule).error(f"{name} has two rules.")
            if rule.isRate():
                out.rates[name] = self._math(rule, f"the rate rule for {name}")
            else:
                out.definitions[name] = self._math(rule, f"the assignment rule for {name}")
                del out.initial[name]
        events = list(model.getListOfEvents())
        assignments = [each for event in events for each in event.getListOfEventAssignments()]
        changed = [self._target(each, each.getVariable()) for each in assignments]
        self._algebraic_rules()
        self._balances([*changed, *self.changes.reset])
        for name in (name for name in changed if name not in out.amounts):
            out.rates.setdefault(name, parse("0", out.places[name], ""))
        acting, slots = undelayed(self._events(events))
        self._check_guesses()
        for name in self.differentiated:
            if name not in out.initial or name in (*out.amounts, *out.algebraic):
                cause = f"rateOf({name}) is supported only for states and constants."
                raise out.places.get(name, Place(self.file)).error(cause)
            still = parse("0", out.places[name], "")
            out.definitions[f"{name}.rate"] = out.rates.get(name, still)
        rules = {**out.definitions, **self.changes.rules}
        out.events, out.eager, zeros = in_turn(acting, rules, out.amounts, out.ruled)
        for name, zero in (slots | zeros).items():
            out.initial[name], out.rates[name], out.places[name] = zero, zero, zero.place
        order = [out.amounts.get(name, (name,))[0] for name in out.initial]
        out.rates = {name: out.rates[name] for name in order if name in out.rates}
        return out

    def _place(self, element: Any) -> Place:
        return Place(self.file, element.getLine())

    def _name(self, element: Any, name: str) -> None:
        if name in self.out.places:
            raise self._place(element).error(f'the id "{name}" is used twice.')
        self.out.places[name] = self._place(element)

    def _declare(self, element: Any, value: Translation | None, name: str = "") -> None:
        self._name(element, name := name or _id(element))
        role = f"the initial value of {name}"
        self.out.initial[name] = value and parse(value.text, self._place(element), role)

    def _target(self, element: Any, id: str) -> str:
        if own_name(id) not in self.out.initial:
            raise self._place(element).error(f'"{id}" is set, but is not defined or has a rule.')
        return own_name(id)

    def _formula(self, element: Any, role: str, local: Mapping[str, Translation]) -> Translation:
        try:
            return self.translate(element.getMath(), local)
        except f.Untranslatable as fault:
            raise self._place(element).error(f"{role} {fault}.") from None

    def _math(self, element: Any, role: str) -> Expression:
        return parse(self._formula(element, role, {}).text, self._place(element), role)

    def _rate_of(self, name: str) -> Translation:
        self.differentiated[name] = None
        return f.symbol(f"{name}.rate")

    def _is_amount(self, species: Any) -> bool:
        home = self.model.getCompartment(species.getCompartment())
        if home is None:
            raise self._place(species).error(f"the species {species.getId()} has no compartment.")
        # In Level 3 a compartment of no dimensions may have a size, and then it is like any other.
        setters = self.model.getInitialAssignmentBySymbol, self.model.getRuleByVariable
        sized = home.isSetSize() or any(find(home.getId()) is not None for find in setters)
        point = home.getSpatialDimensionsAsDouble() == 0 and not (sized and home.getLevel() >= 3)
        return species.getHasOnlySubstanceUnits() or point

    def _species_value(self, species: Any) -> Translation | None:
        size, is_amount = f.symbol(own_name(species.getCompartment())), self._is_amount(species)
        if species.isSetInitialAmount() and species.isSetInitialConcentration():
            cause = f"{species.getId()} has both an initial amount and an initial concentration."
            raise self._place(species).error(cause, "Remove one.")
        if species.isSetInitialAmount():
            value = f.number(species.getInitialAmount())
            return value if is_amount else f.binary("/", value, size)
        if species.isSetInitialConcentration():
            value = f.number(species.getInitialConcentration())
            return f.binary("*", value, size) if is_amount else value
        return None

    def _reaction(self, reaction: Any) -> None:
        name, law, local = _id(reaction), reaction.getKineticLaw(), {}
        if law is None:
            raise self._place(reaction).error(f'the reaction "{name}" has no kinetic law.')
        for each in map(law.getParameter, range(law.getNumParameters())):
            own = f"{reaction.getId()}.{each.getId()}"
            self._declare(each, f.number(each.getValue()) if each.isSetValue() else None, own)
            local[each.getId()] = f.symbol(own)
        self._name(reaction, name)
        role = f"the rate of {name}"
        rate = self._formula(law, role, local)
        self.out.definitions[name] = parse(rate.text, self._place(law), role)
        sides = {"-": reaction.getListOfReactants(), "+": reaction.getListOfProducts()}
        for sign, references in sides.items():
            for reference in references:
                count, species = self._stoichiometry(reference), reference.getSpecies()
                if self.model.getSpecies(species) is None:
                    raise self._place(reference).error(f'there is no species "{species}".')
                flow = f.symbol(name) if count.text == "1" else f.binary("*", count, f.symbol(name))
                if species in self.flows:
                    self.flows[species] = f.binary(sign, self.flows[species], flow)
                else:
                    self.flows[species] = f.negative(flow) if sign == "-" else flow

    def _stoichiometry(self, reference: Any) -> Translation:
        role = f"the stoichiometry of {reference.getSpecies()}"
        if reference.isSetStoichiometryMath():
            return self._formula(reference.getStoichiometryMath(), role, {})
        known = reference.isSetStoichiometry() or reference.getLevel() < 3
        value = f.number(reference.getStoichiometry() / reference.getDenominator())
        if reference.isSetId() and reference.getLevel() >= 3:
            self._declare(reference, value if known else None)
            return f.symbol(_id(reference))
        if not known:
            raise self._place(reference).error(f"{role} has no value.")
        return value

    def _algebraic_rules(self) -> None:
        """Each determines one variable that nothing else does."""
        model, out = self.model, self.out
        species = [
            s
            for s in model.getListOfSpecies()
            if s.getBoundaryCondition() or s.getId() not in self.flows
        ]
        elements = (*model.getListOfCompartments(), *model.getListOfParameters(), *species)
        free = {_id(x) for x in elements if not x.getConstant()} - {*out.rates, *out.definitions}
        rules = [
            self._math(r, "an algebraic rule") for r in model.getListOfRules() if r.isAlgebraic()
        ]
        choices = {i: free & reach(rule.names, out.definitions) for i, rule in enumerate(rules)}
        for i, name in matching(choices).items():
            if name is None:
                cause = "this algebraic rule has no variable left to determine."
                raise rules[i].place.error(cause, "Remove it, or let one of its names vary freely.")
            out.algebraic.append(name)
            out.rates[name] = rules[i]
            out.initial[name] = out.initial[name] or parse("1", out.places[name], "")

    def _check_guesses(self) -> None:
        """The initial value of what a rule determines is only a guess."""
        out = self.out
        known = {name: x for name, x in out.initial.items() if x is not None} | out.definitions
        for name, start in out.initial.items() if out.algebraic else ():
            used = (
                start and name not in (*out.algebraic, *out.amounts) and reach(start.names, known)
            )
            if start and used and (guessed := used.intersection(out.algebraic)):
                cause = f"{start.role} uses {min(guessed)}, which an algebraic rule determines."
                raise start.place.error(cause, "Give it as a number, or as an amount.")

    def _balances(self, changed: list[str]) -> None:
        """Give each species that reactions or its compartment change a rate."""
        model, out = self.model, self.out
        fed = [s for s in model.getListOfSpecies() if s.getId() in self.flows]
        fed = {_id(s) for s in fed if not (s.getBoundaryCondition() or s.getConstant())}
        moving = {"t", *out.rates, *fed, *changed, *self.changes.moving}
        moving |= {f"{name}.rate" for name in self.differentiated}
        # A size may follow a concentration, which in turn follows its own compartment's size.
        follows = {
            _id(s): parse(f.symbol(own_name(s.getCompartment())).text, self._place(s), "")
            for s in model.getListOfSpecies()
            if not self._is_amount(s)
        } | {**out.definitions, **self.changes.rules}
        for species in model.getListOfSpecies():
            name, home = _id(species), own_name(species.getCompartment())
            place, rate = self._place(species), f.number(0)
            if name in out.rates or name in out.definitions:
                if name in fed:
                    raise place.error(f"the species {name} is changed by a rule and by reactions.")
                if name in out.rates and not self._is_amount(species):
                    out.ruled[name] = home
                continue
            if name in self.changes.rules and name not in fed:
                continue
            if name in fed:
                rate = self.flows[species.getId()]
                if factor := species.getConversionFactor() or model.getConversionFactor():
                    rate = f.binary("*", f.symbol(own_name(factor)), rate)
            role, size = f"the rate of change of {name}", f.symbol(home)
            if self._is_amount(species) or moving.isdisjoint(reach([home], follows)):
                rate = rate if self._is_amount(species) else f.binary("/", rate, size)
                out.rates |= {name: parse(rate.text, place, role)} if name in fed else {}
                continue
            state = f"{name}.amount"
            self._declare(species, f.binary("*", f.symbol(name), size), state)
            out.amounts[name], out.rates[state] = (state, home), parse(rate.text, place, role)
            out.definitions[name] = parse(f.binary("/", f.symbol(state), size).text, place, name)

    def _events(self, elements: list[Any]) -> dict[str, SbmlEvent]:
        """Those that can act, by falling priority and then in the file's order."""
        events: dict[str, SbmlEvent] = {}
        ranks: dict[str, float] = {}
        for index, element in enumerate(elements):
            name, trigger = element.getId() or f"event {index + 1}", element.getTrigger()
            if name in events:
                raise self._place(element).error(f'the id "{name}" is used twice.')
            if trigger is None or not trigger.isSetMath():
                continue  # SBML says that it never fires
            values = {}
            for each in element.getListOfEventAssignments():
                if (target := own_name(each.getVariable())) in values:
                    raise self._place(each).error(f"{name} sets {each.getVariable()} twice.")
                values[target] = self._math(each, f"the new {target} of {name}")
            when = self._math(trigger, f"the trigger of {name}")
            if not values:
                continue
            eager, early = not trigger.getInitialValue(), element.getUseValuesFromTriggerTime()
            events[name] = SbmlEvent(when, values, eager, trigger.getPersistent(), early)
            if element.isSetDelay() and element.getDelay().isSetMath():
                wait = self._math(element.getDelay(), f"the delay of {name}")
                events[name] = events[name]._replace(delay=wait)
            if len(elements) > 1 and element.isSetPriority() and element.getPriority().isSetMath():
                ranks[name] = self._priority(element.getPriority(), name, ranks)
        return {name: events[name] for name in sorted(events, key=lambda n: -ranks.get(n, 0))}

    def _priority(self, element: Any, name: str, taken: Mapping[str, float]) -> float:
        text = self._formula(element, role := f"the priority of {name}", {}).text
        if not re.fullmatch(r"-?\d[\d.]*(e[-+]\d+)?", text):
            raise self._place(element).error(f"{role} is a formula, which is not supported.")
        if float(text) in taken.values():
            cause = f"{role} equals another, which asks for a random order. That is not supported."
            raise self._place(element).error(cause, "Give each event its own.")
        return float(text)
