"""Translates SBML's mathematics, with the model's function definitions put in place."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from ude.formats import formulas as f
from ude.formats.formulas import Translation, Untranslatable
from ude.formats.libraries import library

_AVOGADRO = 6.02214179e23  # as SBML Level 3 fixes it
_TESTS = {"EQ": "==", "NEQ": "!=", "LT": "<", "LEQ": "<=", "GT": ">", "GEQ": ">="}
_CONSTANTS = {
    **{"CONSTANT_E": math.e, "CONSTANT_PI": math.pi, "NAME_AVOGADRO": _AVOGADRO},
    **{"CONSTANT_TRUE": 1.0, "CONSTANT_FALSE": 0.0},
}


class Translator:
    """`rate_of` gives the formula that stands for the rate of change of a name."""

    def __init__(self, model: Any, rate_of: Callable[[str], Translation]) -> None:
        names = vars(library("libsbml")).items()
        self._kinds = {
            code: name.removeprefix("AST_")
            for name, code in names
            if name.startswith("AST_") and isinstance(code, int) and "TYPECODE" not in name
        }
        self._functions = {each.getId(): each for each in model.getListOfFunctionDefinitions()}
        self._rate_of = rate_of

    def __call__(self, node: Any, local: Mapping[str, Translation]) -> Translation:
        if node is None:
            raise Untranslatable("has no formula")
        try:
            return self._node(node, local)
        except RecursionError:
            raise Untranslatable(
                "is nested too deeply, or has a function that calls itself"
            ) from None

    def _node(self, node: Any, local: Mapping[str, Translation]) -> Translation:
        kind = self._kinds.get(node.getType(), "")
        if node.isNumber():
            # The library multiplies the two parts of 1.1e-5, which is not the nearest float.
            if kind == "REAL_E":
                mantissa = Decimal(repr(node.getMantissa()))
                return f.number(float(f"{mantissa:f}e{node.getExponent()}"))
            return f.number(node.getValue())
        if kind in _CONSTANTS:
            return f.number(_CONSTANTS[kind])
        if kind == "NAME_TIME":
            return f.TIME
        if kind == "NAME":
            return local.get(node.getName()) or f.symbol(f.own_name(node.getName()))
        children = _children(node)
        if kind in ("PLUS", "TIMES"):  # a long sum arrives as a deep tree
            later = []
            while children and children[0].getType() == node.getType():
                later, children = [*children[1:], *later], _children(children[0])
                if not children:
                    break
            children = [*children, *later]
        args = [self._node(child, local) for child in children]
        if kind == "FUNCTION":
            return self._defined(node.getName(), args)
        if kind == "FUNCTION_RATE_OF" and len(args) == 1:
            return self._rate_of(args[0].text.strip("`"))
        if test := _TESTS.get(kind.removeprefix("RELATIONAL_")):
            return f.chained(test, args)
        return _operation(kind.removeprefix("FUNCTION_"), args)

    def _defined(self, name: str, args: list[Translation]) -> Translation:
        function = self._functions.get(name)
        if function is None or function.getBody() is None:
            raise Untranslatable(f'calls the function "{name}", which the model does not define')
        names = [function.getArgument(i).getName() for i in range(function.getNumArguments())]
        if len(names) != len(args):
            raise Untranslatable(f"gives {name} {len(args)} arguments, but it takes {len(names)}")
        return self._node(function.getBody(), dict(zip(names, args, strict=True)))


def _children(node: Any) -> list[Any]:
    return [node.getChild(i) for i in range(node.getNumChildren())]


def _operation(kind: str, args: list[Translation]) -> Translation:
    match kind, args:
        case "PLUS" | "TIMES", _:
            return f.joined("+", args, 0) if kind == "PLUS" else f.joined("*", args, 1)
        case "MINUS", [a]:
            return f.negative(a)
        case "MINUS" | "DIVIDE" | "POWER", [a, b]:
            return f.binary({"MINUS": "-", "DIVIDE": "/", "POWER": "^"}[kind], a, b)
        case "ROOT", [degree, a] if degree.text != "2":
            return f.binary("^", a, f.binary("/", f.number(1), degree))
        case "ROOT", [_, a] | [a]:
            return f.written("sqrt", a)
        case "LOG", [a]:
            return f.written("log10", a)
        case "LOG", [base, a]:
            return f.binary("/", f.written("log", a), f.written("log", base))
        case "QUOTIENT" | "REM", [a, b]:
            ratio = f.binary("/", a, b)
            size = f.written("floor", f.written("abs", ratio))
            whole = f.binary("*", f.written("sign", ratio), size)
            return whole if kind == "QUOTIENT" else f.binary("-", a, f.binary("*", b, whole))
        case "LOGICAL_AND" | "LOGICAL_OR", [a]:
            return f.binary("!=", a, f.number(0))
        case "LOGICAL_AND" | "LOGICAL_OR", _:
            return f.joined(kind[8:].lower(), args, kind == "LOGICAL_AND")
        case "LOGICAL_XOR", _:
            return f.joined("!=", [f.binary("!=", a, f.number(0)) for a in args], 0)
        case "LOGICAL_NOT", [a]:
            return f.written("not", a)
        case "LOGICAL_IMPLIES", [a, b]:
            return f.binary("or", f.written("not", a), b)
        case "DELAY", [_, _]:
            return f.written("delay", *args)
    return f.call("ceil" if kind == "CEILING" else kind.lower(), args)
