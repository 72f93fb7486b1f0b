"""Parsed expressions, joined into one graph in which each distinct operation appears once."""

import graphlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ude.models.operations import OPERATIONS
from ude.models.source import suggestion
from ude.models.syntax import Expression, Step

LEAVES = ("number", "time", "state", "parameter", "input", "covariate")
LOGS_OF_BASES = {math.log(base): base for base in (2.0, 10.0)}
_ALIASES = {"ln": "log", "pow": "^", "mod": "%", "step": "heaviside"} | {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}
_ARITY = {
    **{name: each.arity for name, each in OPERATIONS.items() if name != "neg"},
    # These are written in terms of those.
    **dict.fromkeys(("log2", "log10", "cot", "ceil", "heaviside", "not", "relu"), 1),
    **{"%": 2, "clip": 3},
}
FUNCTIONS = sorted(name for name in (*_ARITY, *_ALIASES, "delay") if name.isidentifier())


class ExpressionNode(NamedTuple):
    op: str
    args: tuple[int, ...] = ()
    value: float | str | int | None = None


class SourceSpan(NamedTuple):
    """The text that a node was first written as."""

    expression: Expression
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.expression.text[self.start : self.end]


@dataclass(frozen=True)
class ExpressionGraph:
    """Nodes in an order in which each comes after its arguments."""

    nodes: tuple[ExpressionNode, ...]
    origins: tuple[SourceSpan, ...] = field(compare=False, repr=False)

    def needed(self, outputs: Iterable[int]) -> list[int]:
        """The nodes that `outputs` are computed from, themselves included, in order."""
        found = set(outputs)
        for index in range(max(found, default=-1), -1, -1):
            if index in found:
                found.update(self.nodes[index].args)
        return sorted(found)

    def computed(self, leaves: Mapping[str, Any], apply: Callable[..., Any]) -> list[Any]:
        """Every node's value, from those of the named leaves and from `apply(op, *arguments)`."""
        values: list[Any] = []
        for op, args, value in self.nodes:
            if args:
                values.append(apply(op, *(values[a] for a in args)))
            else:
                values.append(value if op == "number" else leaves[str(value)])
        return values

    def uses(self, outputs: Iterable[int], op: str) -> list:
        """The names of the leaves, or networks, of one kind behind `outputs`."""
        nodes = (self.nodes[i] for i in self.needed(outputs))
        return list(dict.fromkeys(node.value for node in nodes if node.op == op))

    def calls(self, network: str) -> tuple[list[str], list[int]]:
        """A network's inputs as they were written, and which of its outputs are used."""
        found = [i for i, n in enumerate(self.nodes) if (n.op, n.value) == ("network", network)]
        each = zip(*(self.nodes[i].args for i in found), strict=True)
        inputs = [" or ".join(dict.fromkeys(self.origins[a].text for a in args)) for args in each]
        used = {int(n.value or 0) for n in self.nodes if n.op == "output" and n.args[0] in found}
        return inputs, sorted(used)

    def saturation(self, quotient: int) -> tuple[int, int] | None:
        """The state y and the constant K, if a quotient is a multiple of y/(K + y)."""
        above, below = self.nodes[quotient].args
        factors, waiting = set(), [above]
        while waiting:
            if (index := waiting.pop()) not in factors:
                factors.add(index)
                op, args, _ = self.nodes[index]
                waiting += {"*": args, "neg": args, "/": args[:1]}.get(op, ())
        terms = self.nodes[below].args if self.nodes[below].op == "+" else ()
        for y, half in zip(terms, terms[::-1], strict=True):
            if y in factors and self.nodes[y].op == "state" and not self.uses([half], "state"):
                return y, half
        return None

    def depends(self, *ops: str) -> list[bool]:
        """For each node, whether it is, or is computed from, an operation among `ops`."""
        flags: list[bool] = []
        for node in self.nodes:
            flags.append(node.op in ops or any(flags[a] for a in node.args))
        return flags


def matching(choices: Mapping[Any, Collection[str]]) -> dict[Any, str | None]:
    """Gives as many keys as can be one of their choices each, and no choice twice."""
    if not (names := sorted({name for each in choices.values() for name in each})):
        return dict.fromkeys(choices)
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    table = csr_array([[int(name in each) for name in names] for each in choices.values()])
    found = maximum_bipartite_matching(table, "column")
    return {key: names[i] if i >= 0 else None for key, i in zip(choices, found, strict=True)}


class GraphBuilder:
    """Resolves names and checks calls. `leaves` maps each name to its kind, one of `LEAVES`."""

    def __init__(
        self,
        leaves: Mapping[str, str],
        networks: Mapping[str, int],
        definitions: Mapping[str, Expression],
    ) -> None:
        self.leaves, self.outputs = leaves, networks
        self.network_inputs: dict[str, int] = {}
        self._nodes: list[ExpressionNode] = []
        self._origins: list[SourceSpan] = []
        self._known: dict[ExpressionNode, int] = {}
        self.defined = dict.fromkeys(definitions, -1)
        needs = {k: [n for n in e.names if n in definitions] for k, e in definitions.items()}
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            cause = f"depends on itself: {' -> '.join(cycle)}."
            raise definitions[cycle[0]].error(cause, 0, len(definitions[cycle[0]].text)) from None
        for name in order:
            self.defined[name] = self.add(definitions[name], whole_network=True)

    def graph(self) -> ExpressionGraph:
        return ExpressionGraph(tuple(self._nodes), tuple(self._origins))

    def add(self, expression: Expression, *, whole_network: bool = False) -> int:
        """Add an expression and return its node."""
        stack: list[tuple[int, Step]] = []
        for step in expression.steps:
            self._at = SourceSpan(expression, step.start, step.end)
            taken = [stack.pop() for _ in range(step.arity)][::-1]
            if step.kind == "index":
                stack.append((self._index(taken[0][0], int(step.value)), step))
            else:
                stack.append((self._step(step, [self._scalar(*item) for item in taken]), step))
        return stack[0][0] if whole_network else self._scalar(*stack[0])

    def node(self, op: str, *args: int, value: float | str | int | None = None) -> int:
        node = ExpressionNode(op, args, value)
        if node not in self._known:
            self._known[node] = len(self._nodes)
            self._nodes.append(node)
            self._origins.append(self._at)
        return self._known[node]

    def _number(self, value: float) -> int:
        return self.node("number", value=value)

    def _step(self, step: Step, args: list[int]) -> int:
        if step.kind == "number":
            return self._number(float(step.value))
        if step.kind == "name":
            return self._name(step)
        if step.kind == "chain":
            tests = [self.node(op, *args[i : i + 2]) for i, op in enumerate(step.value.split())]
            for test in tests[1:]:
                tests[0] = self._apply("and", [tests[0], test])
            return tests[0]
        if step.kind == "call":
            return self._call(step, args)
        return self._apply(step.value, args)

    def _name(self, step: Step) -> int:
        name, (expression, start, end) = step.value, self._at
        if name == "t":
            return self.node("time")
        if name == "pi":
            return self._number(math.pi)
        if name in self.defined:
            return self.defined[name]
        if name in self.leaves:
            return self.node(self.leaves[name], value=name)
        if name in self.outputs:
            fix = f"Give it its inputs, as in {name}(x, y)."
            raise expression.error(f'uses the network "{name}" as a number.', start, end, fix)
        fix = suggestion(name, [*self.leaves, *self.defined], "Names in this model")
        raise expression.error(f'uses "{name}", which is not defined.', start, end, fix)

    def _call(self, step: Step, args: list[int]) -> int:
        name, (expression, start, end) = step.value, self._at
        if name in self.outputs:
            wanted = self.network_inputs.setdefault(name, len(args))
            if not args or wanted != len(args):
                elsewhere = f", but {wanted} elsewhere" if wanted else ""
                cause = f"gives the network {name} {len(args)} inputs{elsewhere}."
                raise expression.error(cause, start, end)
            return self.node("network", *args, value=name)
        if name == "delay":
            return self._delay(args)
        op = _ALIASES.get(name, name)
        if op not in _ARITY:
            fix = suggestion(name, [*self.outputs, *FUNCTIONS], "Networks and functions")
            if name in self.leaves or name in self.defined:
                fix = f"Use {name} with no brackets, or write a product as {name}*(...)."
            cause = f'calls "{name}", which is not a function or a network.'
            raise expression.error(cause, start, start + len(name), fix)
        if len(args) != (_ARITY[op] or max(len(args), 2)):
            cause = f"gives {name} {len(args)} arguments; it takes {_ARITY[op] or '2 or more'}."
            raise expression.error(cause, start, end)
        return self._apply(op, args)

    def _delay(self, args: list[int]) -> int:
        (expression, start, end), graph = self._at, self.graph()
        if len(args) not in (2, 3):
            fix = "Write delay(x, tau), or delay(x, tau, past) to give x before the start."
            raise expression.error(f"gives delay {len(args)} arguments.", start, end, fix)
        if any(graph.uses(args[1:2], op) for op in ("time", "state", "input")):
            fix = "It may use numbers, parameters and covariates."
            raise expression.error("has a delay that changes during the solve.", start, end, fix)
        if inputs := graph.uses(args, "input"):
            fix = "Shift that column's times, or delay a state that it drives."
            raise expression.error(f"delays the input {inputs[0]}.", start, end, fix)
        if graph.uses(args, "delay"):
            raise expression.error("delays another delay.", start, end, "Take one, of their sum.")
        return self.node("delay", *args)

    def _apply(self, op: str, args: list[int]) -> int:
        """Add an operation, rewritten in terms of the few that are evaluated directly."""
        node, number, x = self.node, self._number, args[0]
        match op:
            case "neg" if self._nodes[x].op == "number":
                return number(-float(self._nodes[x].value or 0))
            case "and":
                return node("where", x, node("!=", args[1], number(0.0)), number(0.0))
            case "or":
                return node("where", x, number(1.0), node("!=", args[1], number(0.0)))
            case "not" | "heaviside" | "relu":
                return node({"not": "==", "heaviside": ">=", "relu": "max"}[op], x, number(0.0))
            case "log2" | "log10":
                return node("/", node("log", x), number(math.log(int(op[3:]))))
            case "cot":
                return node("/", node("cos", x), node("sin", x))
            case "ceil":
                return node("neg", node("floor", node("neg", x)))
            case "%":
                return node("-", x, node("*", args[1], node("floor", node("/", *args))))
            case "clip":
                return node("min", node("max", x, args[1]), args[2])
            case "min" | "max":
                for other in args[1:]:
                    x = node(op, x, other)
                return x
        return node(op, *args)

    def _index(self, target: int, index: int) -> int:
        node, (expression, start, end) = self._nodes[target], self._at
        if node.op != "network":
            raise expression.error("indexes something that is not a network.", start, end)
        count = self.outputs[str(node.value)]
        if index >= count:
            cause = f"asks for output {index} of {node.value}, which has outputs 0 to {count - 1}."
            raise expression.error(cause, start, end, "Count from 0, or raise its `outputs`.")
        return self.node("output", target, value=index)

    def _scalar(self, index: int, step: Step) -> int:
        node = self._nodes[index]
        if node.op != "network":
            return index
        if (count := self.outputs[str(node.value)]) > 1:
            cause = f"uses all {count} outputs of {node.value} as one number."
            raise self._at.expression.error(cause, step.start, step.end, "Choose one, as in [0].")
        return self.node("output", index, value=0)
