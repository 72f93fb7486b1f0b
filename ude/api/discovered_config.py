"""Rewrites a config with formulas in place of its networks."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import yaml

from ude.analysis.discovery.wording import operand
from ude.api.outcome import Origin
from ude.models.observations import NOISE_KEYS
from ude.models.syntax import Expression
from ude.runs.declarations import Declarations
from ude.runs.resolved import to_yaml

Write = Callable[[str, int, Sequence[str]], str]
"""From a network, one of its outputs and the texts of its inputs, to a formula."""

_KEPT_IN_FIT = ("seed", "shooting")


class _Value(NamedTuple):
    """A part of an expression, with the changes that are to be made inside it."""

    start: int
    end: int
    edits: list[tuple[int, int, str]]
    call: tuple[str, list[str]] | None = None
    """If the part is all the outputs of a network: that network, and its inputs."""


class _Rewriter:
    def __init__(self, declared: Declarations, write: Write) -> None:
        self.declared, self.write = declared, write

    def text(self, expression: Expression) -> str | None:
        """None for the definition of all the outputs of a network, which is no longer needed."""
        value = self._value(expression)
        if value.call:
            several = self.declared.spec.networks[value.call[0]].outputs > 1
            return None if several else self.write(value.call[0], 0, value.call[1])
        return _edited(expression.text, value._replace(start=0, end=len(expression.text)))

    def _value(self, expression: Expression) -> _Value:
        stack: list[_Value] = []
        for step in expression.steps:
            taken = [stack.pop() for _ in range(step.arity)][::-1]
            if step.kind == "index":
                first = taken[0]
                edits = [*self._output(first, int(step.value)).edits, (step.start, step.end, "")]
                # Brackets around the call lie between the two, or just before them.
                opened = expression.text[first.end : step.start].count(")")
                start = first.start
                for _ in range(opened):
                    start = expression.text.rindex("(", 0, start)
                stack.append(_Value(start, step.end, edits))
                continue
            taken = [self._output(value, 0) if value.call else value for value in taken]
            call = None
            if step.kind == "call" and step.value in self.declared.spec.networks:
                call = step.value, [_edited(expression.text, value) for value in taken]
            elif step.kind == "name" and step.value in self.declared.definitions:
                call = self._value(self.declared.definitions[step.value]).call
                call = call if call and self.declared.spec.networks[call[0]].outputs > 1 else None
            stack.append(_Value(step.start, step.end, [e for v in taken for e in v.edits], call))
        return stack[0]

    def _output(self, value: _Value, output: int) -> _Value:
        assert value.call is not None
        text = operand(self.write(value.call[0], output, value.call[1]))
        return _Value(value.start, value.end, [(value.start, value.end, text)])


def _edited(text: str, value: _Value) -> str:
    parts, at = [], value.start
    for start, end, new in sorted(value.edits):
        parts, at = [*parts, text[at:start], new], end
    return "".join([*parts, text[at : value.end]])


def _sections(declared: Declarations) -> dict[tuple[str, ...], dict[str, Expression]]:
    """The expressions that the config holds, by the path of their mapping."""
    models, added = declared.observations, {f"{name}.total" for name in declared.observations}
    found: dict[tuple[str, ...], dict[str, Expression]] = {}
    for name, each in models.items():
        parts = {key: getattr(each, key) for key in NOISE_KEYS if getattr(each, key) is not None}
        found["data", "observe", name] = parts | {
            "integral" if each.is_total else "value": each.value
        }
    return found | {
        ("model", "define"): declared.definitions,
        ("model", "equations"): {k: v for k, v in declared.rates.items() if k not in added},
        ("model", "states"): {k: v for k, v in declared.initial.items() if k not in added},
        ("data", "observe"): {k: v for k, v in declared.observed.items() if k not in models},
    }


def written_inputs(declared: Declarations, network: str) -> list[str | None]:
    """Each input as it was written. None where calls differ, or it holds another network."""
    calls = []

    def note(name: str, output: int, inputs: Sequence[str]) -> str:
        if name == network:
            calls.append([" ".join(text.split()) for text in inputs])
        return "\0"

    rewriter = _Rewriter(declared, note)
    for section in _sections(declared).values():
        for expression in section.values():
            rewriter.text(expression)
    columns = zip(*calls, strict=True)
    return [
        c[0] if len({t.replace(" ", "") for t in c}) == 1 and "\0" not in c[0] else None
        for c in columns
    ]


def original_keys(origin: Origin) -> dict[str, Any]:
    """The fit's config, with generated data that no longer depends on the fitted model."""
    keys = yaml.safe_load(origin.text)
    model, generate = keys["model"], keys["data"].get("generate")
    if generate is not None and not isinstance(own := generate.get("model", {}), str):
        lacking = ("parameters", "states") if "equations" in own else tuple(model)
        lacking = ("states",) if "python" in own else () if "sbml" in own else lacking
        generate["model"] = {k: copy.deepcopy(model[k]) for k in lacking if k in model} | own
    return keys


def put_formulas(
    keys: dict[str, Any], declared: Declarations, write: Write, estimates: Mapping[str, Any]
) -> None:
    """The `estimates` of parameters and initial values, by name, become their guesses."""
    rewriter = _Rewriter(declared, write)
    for path, section in _sections(declared).items():
        for name, expression in section.items():
            mapping = functools.reduce(operator.getitem, path, keys)
            if (text := rewriter.text(expression)) is None:
                del mapping[name]
            else:
                mapping[name] = text
    for section in ("parameters", "states"):
        for name, spec in keys["model"].get(section, {}).items():
            if isinstance(spec, dict):
                value = estimates.get(f"{name}(0)" if section == "states" else name, spec["guess"])
                value = np.median(list(value.values())) if isinstance(value, dict) else value
                spec["guess"] = float(np.clip(value, spec.get("min", -np.inf), spec.get("max")))


def finished(
    keys: dict[str, Any], constants: Mapping[str, float], starts: Mapping[str, float], loss: str
) -> str:
    """`starts` are initial values to estimate where they were read from the data."""
    model = keys["model"]
    model["states"] |= {name: {"guess": value} for name, value in starts.items()}
    own = {name: {"guess": value} for name, value in constants.items()}
    sections = {"parameters": model.get("parameters", {}) | own}
    sections |= {name: model.get(name) for name in ("states", "define", "equations")}
    keys["model"] = {name: section for name, section in sections.items() if section}
    keys["fit"] = {"loss": loss} | {
        k: v for k, v in keys.get("fit", {}).items() if k in _KEPT_IN_FIT
    }
    return to_yaml(keys)
