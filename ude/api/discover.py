"""`discover`: from a fitted network to an equation."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ude.analysis.discovery.findings import conclude
from ude.analysis.discovery.library import Library, own_shapes
from ude.analysis.discovery.search import Search
from ude.analysis.discovery.shapes import FAMILIES, POLYNOMIAL, built_in, quoted
from ude.analysis.discovery.survey import Role, survey
from ude.api.candidate import Candidate, Source
from ude.api.discovered_config import written_inputs
from ude.api.discovery import Discovery
from ude.api.outcome import Outcome
from ude.api.petab_result import PetabResult
from ude.api.result import Result, outcome_of
from ude.core.errors import InputError
from ude.fitting.devices import working_on
from ude.models.source import suggestion
from ude.optim.monitor import Monitor, Progress

_MOST_TERMS = 12
_MOST_OUTPUTS = 16


def discover(
    result: Result,
    *,
    terms: Sequence[str] = (),
    families: Sequence[str] = FAMILIES,
    max_terms: int | None = None,
    progress: Callable[[Progress], bool | None] | None = None,
) -> Discovery:
    """Find short formulas to take the place of a fit's networks, and rank them.

    The networks only propose. Each formula is refitted through the ODE against the training data.

    Args:
        terms: Further candidates, written as in a config with a network's inputs, such as
            "x/(K + x)^2". Any new name in them is a constant to estimate.
        families: The built-in candidates to use, from "polynomial", "saturating", "power", "exp",
            "log", "sign" and "sine".
        max_terms: The most terms in the formula for one output; by default 4.
        progress: As in `fit`.
    """
    if isinstance(result, PetabResult):
        raise InputError("Formulas cannot be found for a PEtab problem.")
    if not isinstance(result, Result):
        fix = "Pass what ude.fit, ude.train or ude.load returned."
        raise InputError(f"discover needs a fit, not a {type(result).__name__}.\n{fix}")
    terms, families = _texts("terms", terms), _texts("families", families)
    for family in families:
        if family not in FAMILIES:
            fix = suggestion(family, FAMILIES, "Families")
            raise InputError(f'There is no family of terms "{family}".\n{fix}')
    if not terms and not families:
        raise InputError("There are no candidates.\nGive some families or some terms.")
    if max_terms is not None and not (type(max_terms) is int and 1 <= max_terms <= _MOST_TERMS):
        raise InputError(
            f"max_terms must be a whole number from 1 to {_MOST_TERMS}, not {max_terms!r}."
        )
    outcome, monitor = outcome_of(result), Monitor(progress)
    layout = outcome.record.task.layout
    if layout.shared == layout.physical:
        fix = "Put a network where something may be missing, and fit again."
        raise InputError(f"The model has no network to replace.\n{fix}")

    if layout.system.triggers is not None or outcome.record.task.loss.likelihood.stepwise:
        cause = "events" if layout.system.triggers is not None else 'the loss "transitions"'
        raise InputError(f"Formulas cannot be found for a fit with {cause}.")

    if layout.system.plan.mass or layout.system.plan.delayed:
        cause = "a delay" if layout.system.plan.delayed else "constraints or a mass matrix"
        raise InputError(f"Formulas cannot be found for a fit with {cause}.")

    kinds = [each.distribution for each in layout.system.plan.noise]
    if any(kinds[c : c + 1] == ["binomial"] for _, c in layout.system.plan.regressors):
        raise InputError("Formulas cannot be found for a fit with a column of trials.")

    with working_on("cpu", 0), np.errstate(all="ignore"):
        found = survey(outcome.record, outcome.data, monitor)
        for role in found.roles:
            if role.outputs > _MOST_OUTPUTS:
                raise InputError(
                    f'The network "{role.name}" has {role.outputs} outputs, and formulas can be '
                    f"found for at most {_MOST_OUTPUTS}.\nWhere all follow one law, fit a small "
                    "network and call it for each, as with jax.vmap."
                )
        taken = _names_in(outcome)
        inputs = [_input_names(outcome, role, taken) for role in found.roles]
        own = own_shapes(terms, [[name.strip("`") for name in each] for each in inputs], taken)
        libraries = [
            Library(k, role, (*built_in(families), *own[k]), POLYNOMIAL in families, max_terms)
            for k, role in enumerate(found.roles)
        ]
        search = Search(found, libraries)
        search.run()
        findings = conclude(search)
    sizes = [np.abs(x).max(axis=1) for x in search.inputs]
    source = Source(outcome, found.sites, libraries, inputs, sizes, taken, findings)
    candidates = [Candidate(source, place) for place in range(len(findings.ranked))]
    return Discovery(candidates, source, monitor)


def _texts(name: str, given: Sequence[str]) -> list[str]:
    given = [given] if isinstance(given, str) else given
    if not isinstance(given, list | tuple) or not all(isinstance(text, str) for text in given):
        raise InputError(f"{name} must be a list of strings, not {given!r}.")
    return list(given)


def _names_in(outcome: Outcome) -> set[str]:
    record, data = outcome.record, outcome.data
    names = {*record.states, *record.columns, *record.parameters, *data.inputs, *data.covariates}
    declared = outcome.origin.setup.declared.names if outcome.origin else ()
    return {*names, *declared, *outcome.axes.values()}


def _input_names(outcome: Outcome, role: Role, taken: set[str]) -> list[str]:
    """Expressions for a network's inputs. One that is no fixed expression is u1, u2 and so on."""
    if outcome.origin is not None and not outcome.origin.setup.parts.is_python:
        known = written_inputs(outcome.origin.setup.declared, role.name)
    else:
        known = [name and quoted(name) for name in role.inputs]
    names: list[str] = []
    for i, name in enumerate(known, 1):
        spare = (letter for n in itertools.count(1) if (letter := f"{'u' * n}{i}") not in taken)
        names.append(name if name and name not in names else next(spare))
    return names
