"""The parser of expressions. It gives a list of operations in postfix order, and runs nothing."""

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ude.core.errors import InputError
from ude.models.source import Place

MAX_LENGTH = 100_000
MAX_NESTING = 100

NAME = re.compile(r"[^\W\d]\w*")
_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    rf"|(?P<name>{NAME.pattern}|`[^`]+`)"
    r"|(?P<symbol>\*\*|<=|>=|==|!=|&&|\|\||\S)"
)
_SPELLINGS = {
    **{"**": "^", "&&": "and", "&": "and", "||": "or", "|": "or"},
    **{"\u2212": "-", "\u2013": "-", "\u00d7": "*", "\u00b7": "*", "\u22c5": "*"},
    **{"\u2264": "<=", "\u2265": ">=", "\u2260": "!="},
}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_NOT, _COMPARE, _SIGN = 3, 4, 7
_BINDING = {
    **{"or": 1, "and": 2, "+": 5, "-": 5, "*": 6, "/": 6, "%": 6, "^": 8},
    **dict.fromkeys(COMPARISONS, _COMPARE),
}


class Step(NamedTuple):
    """One operation, which takes `arity` values off the stack and leaves one."""

    kind: Literal["number", "name", "operator", "call", "index", "chain"]
    value: str
    arity: int
    start: int
    end: int


@dataclass(frozen=True)
class Expression:
    text: str
    place: Place
    role: str
    """How messages refer to it, such as "the equation for x"."""
    steps: tuple[Step, ...] = ()

    def error(self, cause: str, start: int, end: int, fix: str = "") -> InputError:
        place = self.place.within(self.text, start)
        return place.error(f"{self.role} {cause}", fix, width=max(end - start, 1))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(s.value for s in self.steps if s.kind == "name"))


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


def parse(text: str, place: Place, role: str) -> Expression:
    source = Expression(text, place, role)
    if len(text) > MAX_LENGTH:
        fix = "Split it into named parts under `define`."
        raise source.error(f"is longer than {MAX_LENGTH:,} characters.", 0, 1, fix)
    parser = _Parser(source)
    parser.expression(0, 0)
    if parser.next.kind != "end":
        raise parser.unexpected("an operator")
    return Expression(text, place, role, tuple(parser.steps))


class _Parser:
    """Precedence climbing. Only nesting recurses, so a sum may have any number of terms."""

    def __init__(self, source: Expression) -> None:
        self.source = source
        self.steps: list[Step] = []
        self.tokens = [_Token("end", "", len(source.text), len(source.text))]
        self.tokens += reversed(
            [
                _Token(m.lastgroup or "", _SPELLINGS.get(m[0], m[0]), m.start(), m.end())
                for m in _TOKEN.finditer(source.text)
            ]
        )
        self.end = 0

    @property
    def next(self) -> _Token:
        return self.tokens[-1]

    def take(self) -> _Token:
        self.end = self.next.end
        return self.tokens.pop()

    def expression(self, weakest: int, depth: int) -> None:
        start = self.next.start
        if depth > MAX_NESTING:
            fix = "Split it into named parts under `define`."
            raise self.source.error(f"is nested over {MAX_NESTING} deep.", start, start, fix)
        self.operand(depth)
        while (binding := _BINDING.get(self.next.text, 0)) > weakest:
            if binding == _COMPARE:
                chain = []
                while self.next.text in COMPARISONS:
                    chain.append(self.take().text)
                    self.expression(_COMPARE, depth + 1)
                self.steps.append(Step("chain", " ".join(chain), len(chain) + 1, start, self.end))
            else:
                operator = self.take().text
                self.expression(_SIGN if operator == "^" else binding, depth + 1)
                self.steps.append(Step("operator", operator, 2, start, self.end))

    def operand(self, depth: int) -> None:
        if self.next.kind not in ("number", "name") and self.next.text not in ("-", "+", "("):
            raise self.unexpected("a number, a name or a bracket")
        token = self.take()
        negation = token.text == "not" and self.next.kind in ("name", "number")
        if token.kind == "number":
            if math.isinf(float(token.text)):
                raise self.source.error("has a number that is too large.", token.start, token.end)
            self.steps.append(Step("number", token.text, 0, token.start, token.end))
        elif token.text in ("-", "+") or (negation and self.next.text not in _BINDING):
            self.expression(_NOT if negation else _SIGN, depth + 1)
            if token.text != "+":
                name = "not" if negation else "neg"
                self.steps.append(Step("operator", name, 1, token.start, self.end))
        elif token.text == "(":
            self.expression(0, depth + 1)
            self.close(token, ")")
        elif self.next.text == "(":
            self.call(token, depth)
        else:
            self.steps.append(Step("name", token.text.strip("`"), 0, token.start, token.end))
        if self.next.text == "[":
            bracket = self.take()
            if not re.fullmatch("[0-9]{1,9}", self.next.text):
                raise self.unexpected("a whole number from 0")
            index = self.take().text
            self.close(bracket, "]")
            self.steps.append(Step("index", index, 1, bracket.start, self.end))

    def call(self, name: _Token, depth: int) -> None:
        bracket, count = self.take(), 0
        while self.next.text != ")" or count:
            self.expression(0, depth + 1)
            count += 1
            if self.next.text != ",":
                break
            self.take()
        self.close(bracket, ")")
        self.steps.append(Step("call", name.text.strip("`"), count, name.start, self.end))

    def close(self, opening: _Token, closing: str) -> None:
        if self.next.kind == "end":
            fix = "Close it. Inside {} or [], put an expression that has commas in quotes."
            cause = f'has a "{opening.text}" that is never closed.'
            raise self.source.error(cause, opening.start, opening.end, fix)
        if self.next.text != closing:
            raise self.unexpected(f'an operator or "{closing}"')
        self.take()

    def unexpected(self, wanted: str) -> InputError:
        token, fix = self.next, ""
        if token.kind == "end":
            return self.source.error(f"ends where it needs {wanted}.", token.start, token.end)
        if token.text in ("if", "?"):
            fix = "Write a choice as where(condition, a, b)."
        elif token.text == "=":
            fix = "Write only the right-hand side; compare with ==."
        elif token.text == ",":
            fix = "Write decimals with a point, as in 0.5."
        elif token.kind == "name" or token.text == "(":
            fix = "Write a product with *, as in 2*x; a name with spaces goes in `backticks`."
        cause = f'has "{token.text[:40]}" where it needs {wanted}.'
        return self.source.error(cause, token.start, token.end, fix)
