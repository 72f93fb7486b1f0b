"""Write a `Program` of many scalar operations as tables, with a loop that runs through them.

A compiler takes minutes over a large reaction network and its derivatives, but not over a table.
Operations that do not depend on one another are sorted by kind, so that each kind is a tight loop.

A long sum in the rates is rounded only once. In a reaction network, fast reactions nearly cancel.
The rounding of partial sums would break its conservation laws, and a stiff method would crawl to
follow that noise.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container
from typing import NamedTuple

from ude.kernel.emit import adding_at, array_sizes, literal, looking_up, recalling, signature
from ude.kernel.graph import Node
from ude.kernel.operations import OPERATIONS
from ude.kernel.program import Function, Program
from ude.kernel.schedule import needed

_MOST_REPEATED = 64  # Terms of a partial sum that each of its users adds up again.
_STRUCTS = """\
// The operands are the result, the counts of terms to add and to subtract, and then those terms.
// Knuth's two-sum keeps what each addition loses.
template <bool EXACT, class Index> FN const Index* add_up(V* r, const Index* p) {{
  V sum = {{}}, lost = {{}};
  const auto add = [&](V x) {{
    const V next = sum + x, part = next - sum;
    if (EXACT) lost += (sum - (next - part)) + (x - part);
    sum = next;
  }};
  const Index* term = p + 3;
  for (int n = p[1]; n; --n) add(r[*term++]);
  for (int n = p[2]; n; --n) add(-r[*term++]);
  r[p[0]] = EXACT ? sum + keep(lost == lost, lost) : sum;
  return term;
}}
struct Weights : Context {{
  V own[{own} + 1];
  FN void load_shared(const real* from) {{ matrices = from; }}
  FN void load_own(int l, const real* from) {{ fetch<{own}, 1>(own, l, owned[l] = from); }}
}};
struct Sums : Totals {{
  V shared[SHARED_GRADIENT + 1], own[OWN_GRADIENT + 1];
  FN void clear() {{ zero<ROW + 1>(row), zero<OWN_GRADIENT + 1>(own); }}
  FN void clear_shared(const Weights&) {{ zero<SHARED_GRADIENT + 1>(shared); }}
  FN void flush_shared(const Weights&) {{
    flush<SHARED_GRADIENT, 1, 1, 0>(shared, shared_gradient);
  }}
  FN void flush_own(int l, real* to) {{ flush<OWN_GRADIENT, 1, 1, 0>(own, l, to); }}
}};"""


class Statement(NamedTuple):
    text: str
    """With `{}` for each operand."""
    operands: tuple[Node | int, ...]
    """A node stands for its register."""


class Tabulator:
    def __init__(self, program: Program) -> None:
        self.program, self.registers = program, 1
        self.constants: dict[Node, int] = {}
        self.tables: dict[tuple, str] = {}

    def texts(self) -> tuple[str, str]:
        """What comes before model.h, and after it."""
        functions = [self._function(*item) for item in self.program.functions.items()]
        tables = {("0", *(node.data for node in self.constants)): "CONSTANTS"} | self.tables
        arrays = [
            f"TABLE real {name}[] = {{{', '.join(literal(float.fromhex(x)) for x in values)}}};"
            for values, name in tables.items()
        ]
        structs = _STRUCTS.format(own=self.program.variant.layout.size("own"))
        return array_sizes(self.program, self.registers), "\n".join([*arrays, structs, *functions])

    def _function(self, name: str, function: Function) -> str:
        kinds: dict[str, int] = {}
        table = self._table(self._groups(function), kinds)
        kind = "unsigned short" if max(table, default=0) < 2**16 else "int"
        head = [
            f"TABLE {kind} {name}_table[] = {{{','.join(map(str, [*table, 0]))}}};",
            f"CALLED void {name}{signature(name)} {{",
        ]
        lines = [
            "  V r[MODEL_STACK];",
            f"  constexpr bool exact = {int(name in ('rhs', 'linear'))};",
            f"  for (const {kind}* p = {name}_table; int count = *p++;) switch (*p++) {{",
        ]
        for text, index in kinds.items():
            operands = [f"p[{i}]" for i in range(text.count("{}"))]
            loop = f"for (; count; --count, p += {len(operands)})"
            lines.append(f"    case {index}: {loop} {text.format(*operands)}; break;")
        return "\n".join([*head, *recalling(self.program, name, [*lines, "  }"]), "}"])

    def _groups(self, function: Function) -> list[list[Statement]]:
        """Each has statements of one kind, which need only the results of earlier groups."""
        levels: dict[Node, int] = {}
        groups: dict[tuple[int, str], list[Statement]] = defaultdict(list)
        for node, statement in self._statements([*function.outputs, *function.effects]):
            reads = (x for x in statement.operands if isinstance(x, Node) and x is not node)
            levels[node] = 1 + max((levels[x] for x in reads), default=0)
            groups[levels[node], statement.text].append(statement)
        for i, node in enumerate(function.outputs):
            statement = Statement("out[{}] = r[{}]", (i, node))
            groups[levels[node] + 1, statement.text].append(statement)
        return [sorted(group, key=lambda x: len(x.operands)) for _, group in sorted(groups.items())]

    def _table(self, groups: list[list[Statement]], kinds: dict[str, int]) -> list[int]:
        """Each group's length and kind, then its operands. A register is used again once free."""
        last = {x: i for i, group in enumerate(groups) for each in group for x in each.operands}
        registers: dict[Node, int] = {}
        table, free, count = [], [], 0
        for i, group in enumerate(groups):
            table += [len(group), kinds.setdefault(group[0].text, len(kinds))]
            operands = [x for statement in group for x in statement.operands]
            nodes = dict.fromkeys(x for x in operands if isinstance(x, Node))
            for node in (x for x in nodes if x not in registers):
                registers[node], count = (free.pop(), count) if free else (count, count + 1)
            table += [registers[x] if isinstance(x, Node) else x for x in operands]
            free += [registers[node] for node in nodes if last[node] == i]
        self.registers = max(self.registers, count)
        return table

    def _statements(self, roots: list[Node]) -> list[tuple[Node, Statement]]:
        nodes, wanted, found = needed(roots), set(roots), []
        uses = Counter(x for node in nodes for x in node.args) + Counter(roots)
        lengths: dict[Node, int] = {}  # Of the partial sums that are no statements of their own.
        for node in (x for x in nodes if x.op in ("add", "sub", "neg")):
            length = sum(lengths.get(x, 1) for x in node.args)
            if uses[node] == 1 or length <= _MOST_REPEATED:
                lengths[node] = length
        for node in (x for x in reversed(nodes) if x in wanted):
            added, taken = _terms(node, lengths) if node.op in ("add", "sub") else ([], [])
            statement = self._statement(node)
            if len(added) + len(taken) > 2:
                operands = (node, len(added), len(taken), *added, *taken)
                statement = Statement("p = add_up<exact>(r, p)", operands)
            wanted.update(x for x in statement.operands if isinstance(x, Node))
            found.append((node, statement))
        return found[::-1]

    def _statement(self, node: Node) -> Statement:
        op, data = node.op, node.data
        if op == "const":
            index = self.constants.setdefault(node, 1 + len(self.constants))
            return Statement("r[{}] = all(CONSTANTS[{}])", (node, index))
        if op == "load":
            array = {"shared": "matrices", "own": "own"}[data[0]]
            return Statement(f"r[{{}}] = all(w.{array}[{{}}])", (node, data[1]))
        if op == "name" and (entry := re.fullmatch(r"(.*)\[(\d+)\]", data)):
            return Statement(f"r[{{}}] = {entry[1]}[{{}}]", (node, int(entry[2])))
        if op == "name":
            return Statement(f"r[{{}}] = {data}", (node,))
        if op == "put" and (entry := re.fullmatch(r"\((.*) \+ (\d+)\)", data)):
            return Statement(f"({entry[1]})[{{}}] = r[{{}}]", (int(entry[2]), *node.args))
        values = ["(M)r[{}]" if x.is_mask else "r[{}]" for x in node.args]
        if op == "look_up":
            text = looking_up(node, lambda x: self.tables.setdefault(x, f"T{len(self.tables)}"))
            return Statement(
                f"r[{{}}] = {text.format('{}', '{}', *values)}", (node, *data[1:], *node.args)
            )
        if op == "add_at":
            return Statement(adding_at(node).format("{}", "{}", *values), (*data[1:], *node.args))
        if op == "add_to":
            text = f"gather(a.{data.buffer}[{{}}], {', '.join(values)})"
            return Statement(text, (data.offset, *node.args))
        return Statement(
            f"r[{{}}] = (V)({OPERATIONS[op].text.format(*values)})", (node, *node.args)
        )


def _terms(whole: Node, partial: Container[Node]) -> tuple[list[Node], list[Node]]:
    """Those that a sum adds, and those that it subtracts."""
    sides, waiting = ([], []), [(whole, False)]
    while waiting:
        node, minus = waiting.pop()
        if node is whole or node in partial:
            flips = {"add": (False, False), "sub": (False, True), "neg": (True,)}[node.op]
            waiting += [(x, minus ^ flip) for x, flip in zip(node.args, flips, strict=True)]
        else:
            sides[minus].append(node)
    return sides
