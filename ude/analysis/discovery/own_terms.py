"""Reads the terms that a user adds to the library."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from ude.analysis.discovery.shapes import OWN, Shape, renamed
from ude.analysis.discovery.wording import quoted
from ude.models.graph import GraphBuilder
from ude.models.source import Place, listing
from ude.models.syntax import Expression, parse

_MOST_CONSTANTS = 4


def own_shapes(
    texts: Sequence[str], inputs: Sequence[Sequence[str]], taken: Collection[str]
) -> list[list[Shape]]:
    """For each network, the terms that are functions of its `inputs`.

    Any other name is a constant to estimate, unless it is `taken` by the model.
    """
    shapes: list[list[Shape]] = [[] for _ in inputs]
    every = dict.fromkeys(name for names in inputs for name in names)
    for text in dict.fromkeys(texts):
        term = parse(text, Place("terms", text=text), "the term")
        GraphBuilder(dict.fromkeys(term.names, "parameter"), {}, {}).add(term)
        names = [name for name in term.names if name != "pi"]
        fix = f"Write it with the inputs of one network: {listing(map(quoted, every))}."
        used, constants = [n for n in names if n in every], [n for n in names if n not in every]
        for step in term.steps:
            if step.kind == "name" and step.value in constants and step.value in (*taken, "t"):
                cause = (
                    f'uses "{step.value}", a name in the model that is not an input of a network.'
                )
                raise term.error(cause, step.start, step.end, f"{fix} Give constants new names.")
        fitting = [k for k, each in enumerate(inputs) if used and set(used) <= set(each)]
        if not fitting:
            cause = "mixes the inputs of several networks." if used else "uses no input."
            raise term.error(cause, 0, len(text), fix)
        shape = _without_coefficient(term, used, constants)
        if len(shape.constants) > _MOST_CONSTANTS:
            cause = f"has {len(shape.constants)} constants ({listing(shape.constants)})."
            raise term.error(cause, 0, len(text), f"Put numbers for all but {_MOST_CONSTANTS}.")
        for k in fitting:
            bound = tuple(list(inputs[k]).index(name) for name in used)
            shapes[k].append(
                Shape(shape.text, OWN, shape.inputs, shape.constants, shape.kinds, bound=bound)
            )
    return shapes


def _without_coefficient(term: Expression, inputs: list[str], constants: list[str]) -> Shape:
    """Every term gets a coefficient, so a constant that only multiplies it is dropped."""

    def shape(text: str, names: Sequence[str]) -> Shape:
        # The graph's time is no input, so an input that is called t needs another name.
        aliases = {name: f"{name} " for name in inputs}
        text = renamed(text, {name: f"`{alias}`" for name, alias in aliases.items()})
        return Shape(text, OWN, tuple(aliases.values()), tuple(names), ("any",) * len(names))

    last = term.steps[-1]
    product = last.kind in ("name", "call") or last.value in ("*", "/", "^")
    text = term.text.strip() if product else f"({term.text.strip()})"
    rng = np.random.default_rng(0)
    x, values = (rng.uniform(0.1, 2, (len(each), 64)) for each in (inputs, constants))
    for name in list(constants):
        doubled = values * np.where(np.array(constants) == name, 2, 1)[:, None]
        before, after = (shape(text, constants)(x, each) for each in (values, doubled))
        ratios = (after / before)[np.isfinite(after / before)]
        if len(ratios) > 1 and np.allclose(ratios, ratios[0], rtol=1e-9, atol=0):
            text = re.sub(r"^1\s*\*(?!\*)\s*", "", renamed(text, {name: "1"}))
            values, constants = (
                values[np.array(constants) != name],
                [c for c in constants if c != name],
            )
    return shape(text, constants)
