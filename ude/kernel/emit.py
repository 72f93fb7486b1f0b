"""Write a `Program` as C++, which the headers make into a CPU or a CUDA kernel.

Only numbers reach the text: no name from a user's model does.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ude.kernel.exchange import Exchange
from ude.kernel.fields import Run
from ude.kernel.geometry import MOST_STATES_ON_STACK, exchange_scratch, states_in_thread
from ude.kernel.graph import Node
from ude.kernel.layout import padded
from ude.kernel.operations import OPERATIONS
from ude.kernel.program import Accumulator, Function, Program
from ude.kernel.schedule import GIVEN, Block, blocks, cost, is_costly, needed, rough_quotients
from ude.kernel.target import Target

_FEWEST_DEFERRED = 512  # Sums, which fill a first-level cache of 32 kB.
_FEW_RUNS = 4  # More of them go into a table.
_MOST_UNROLLED = {False: 600, True: 2400}
"""Instructions in all turns of a GPU thread's loop over a grid: in a derivative, and in a solve."""
_MOST_HELD_WEIGHTS = 64  # Scalars that such a loop may keep in registers.
_SIGNATURES = {
    "": "(const Weights& w, V t, const V* y, {array} out, V* memo)",
    "_vjp": "(const Weights& w, V t, const V* y, const V* memo, const {array} ct, M live, V* out, "
    "Sums& a)",
}


def literal(value: float) -> str:
    if math.isfinite(value):
        return f"real({value!r})"
    return "NOT_A_NUMBER" if math.isnan(value) else "INFINITE" if value > 0 else "-INFINITE"


def signature(name: str) -> str:
    array = "Matrix" if name.startswith("linear") else "V*"
    return _SIGNATURES["_vjp" * name.endswith("_vjp")].format(array=array)


def recalling(program: Program, name: str, lines: list[str]) -> list[str]:
    """The body of a function that may read the past. See history.h."""
    if not program.hybrid.field.lags:
        return lines
    return ["recall(w, t);", *lines, *["deposit(w, a, live);"] * name.endswith("_vjp")]


def looking_up(node: Node, table: Callable[[tuple], str]) -> str:
    """With `{}` for the offset, the count and the index. `table` names an array of constants."""
    if (source := node.data[0]) == "own":
        return "look_up(w, {}, {}, {})"
    return f"look_up({'w.matrices' if source == 'shared' else table(source)} + {{}}, {{}}, {{}})"


def adding_at(node: Node) -> str:
    """The same, and then for the value."""
    return f"add_at_{node.data[0]}(a, live, {{}}, {{}}, {{}}, {{}})"


def array_sizes(program: Program, stack: int, memo: str = "0") -> str:
    guards, slots = program.guards.size, program.hybrid.slots
    sizes = f"constexpr int GUARDS = {guards}, HELD = {3 if slots else 1} * GUARDS + {slots};"
    return f"{sizes}\nconstexpr i64 MODEL_STACK = {stack};\nconstexpr int MEMO = {memo};"


class Emitter:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.loads: dict[Node, str] = {}
        self.divisors: dict[Node, str] = {}
        self.slots: dict[Any, str] = {}
        self.memo: dict[Node, str] = {}
        """Where `rhs` leaves each costly value for `rhs_vjp`."""
        self.memo_size, self.stack = "0", 0
        """The second is what the functions' own arrays take, in numbers for each trajectory."""
        self.tables: dict[str, str] = {}
        functions = program.functions
        # Found from the slopes alone, so that all of a model's kernels round them alike.
        slopes = functions["rhs"].outputs[: program.hybrid.field.size]
        self.rough_quotients = set() if target.cuda else rough_quotients(slopes)
        if "rhs_vjp" in functions and "linear" not in functions:
            self._remember(functions["rhs"], functions["rhs_vjp"])

    def _remember(self, forward: Function, backward: Function) -> None:
        dear = {node for node in needed(_roots(forward)) if is_costly(node) or node.op == "sum"}
        kept = [x for x in needed(_roots(backward), dear) if x in dear]
        widths: Counter[int] = Counter()
        room = self.target.longest_memo(self.program.hybrid.field.dtype.itemsize)
        if sum(self.target.entries(node.width) for node in kept) <= room:
            for node in kept:
                self.memo[node] = self.memo_size
                widths[node.width] += 1
                self.memo_size = " + ".join(f"{n} * PER({width})" for width, n in widths.items())
            self.stack += sum(node.width for node in kept)

    def texts(self) -> tuple[str, str]:
        """What comes before model.h, and after it."""
        functions = [self._function(*item) for item in self.program.functions.items()]
        if self.target.cuda and self.program.variant.role == "cotangent":
            functions.append(self._function("rhs_memo", Function([], [*self.memo])))
        sizes = array_sizes(self.program, self.stack, self.memo_size)
        tables = [text.replace("@", name) for text, name in self.tables.items()]
        return sizes, "\n".join([*tables, *self._weights(), *self._sums(), *functions])

    def _weights(self) -> list[str]:
        members, fill = [], {"shared": ["    matrices = from;"], "own": ["    owned[l] = from;"]}
        for node, name in self.loads.items():
            buffer, offset, stride = node.data
            kind, lane = ("Weight", "") if buffer == "shared" else ("V", ", l")
            members.append(f"  {kind} {name}[PER({node.width})];")
            fill[buffer].append(
                f"    fetch<{node.width}, {stride}>({name}{lane}, from + {offset});"
            )
            if inverse := self.divisors.get(node):
                members.append(f"  {kind} {inverse};")
                fill[buffer].append(f"    {inverse} = 1 / {name}[0];")
        return [
            "struct Weights : Context {",
            *members,
            "  FN void load_shared(const real* from) {",
            *fill["shared"],
            "  }",
            "  FN void load_own(int l, const real* from) {",
            *fill["own"],
            "  }",
            "};",
        ]

    def _sums(self) -> list[str]:
        members, resets, flush = [], {"shared": [], "own": []}, {"shared": [], "own": []}
        for slot, place in self._outer_sums().items():
            name = self.slots[slot]
            members.append(f"  OuterSum<{slot.rows}, {slot.columns}, {place}> {name};")
            resets["shared"].append(f"    {name}.clear(w.scratch);")
            flush["shared"].append(f"    {name}.flush(w.scratch, to + {slot.offset});")
        for slot, name in (item for item in self.slots.items() if not self.is_tiled(item[0])):
            resets[slot.buffer].append(f"    zero<sizeof {name} / sizeof *{name}>({name});")
            kind = "Register" if slot.buffer == "shared" else "V"
            members.append(f"  {kind} {name}[PER({slot.rows}) * {slot.columns}];")
            shape = f"{slot.rows}, {slot.down}, {slot.columns}, {slot.across}"
            lane = ", l" if slot.buffer == "own" else ""
            if self.defers(slot):
                members.append(f"  Pending<{slot.rows}, {slot.columns}> {name}_pending;")
                resets[slot.buffer].append(f"    {name}_pending.count = 0;")
                flush[slot.buffer].append(f"    {name}_pending.drain({name});")
            if slot.by_lanes:
                line = f"flush_parts({name}{lane}, to + {slot.offset});"
            else:
                line = f"flush<{shape}>({name}{lane}, to + {slot.offset});"
            flush[slot.buffer].append(f"    {line}")
        return [
            "struct Sums : Totals {",
            *members,
            "  FN void clear() {",
            "    zero<ROW + 1>(row);",
            *resets["own"],
            "  }",
            "  FN void clear_shared(const Weights& w) {",
            *resets["shared"],
            "  }",
            "  FN void flush_shared(const Weights& w) {",
            "    real* const to = shared_gradient;",
            *flush["shared"],
            "  }",
            "  FN void flush_own(int l, real* to) {",
            *flush["own"],
            "  }",
            "};",
        ]

    def _outer_sums(self) -> dict[Accumulator, int]:
        """Each one's place in the scratch, or -1 for the registers.

        The smallest go there, if the team has no neighbour whose work would hide its atomics.
        """
        target, itemsize = self.target, self.program.hybrid.field.dtype.itemsize
        room = target.spare_numbers(itemsize) if target.resident == 1 else 0
        end, places = exchange_scratch(target, itemsize), {}
        for slot in sorted(filter(self.is_tiled, self.slots), key=lambda s: s.rows * s.columns):
            size = padded(slot.rows) * padded(slot.columns)
            room -= max(size / target.team, 8)
            places[slot] = -1 if room >= 0 else end
            end += size * (room < 0)
        return places

    def is_tiled(self, slot: Accumulator) -> bool:
        fits = padded(slot.rows) + padded(slot.columns) <= self.target.exchange
        return self.target.tiled and slot.buffer == "shared" and slot.columns > 1 and fits

    def _function(self, name: str, function: Function) -> str:
        backward = name.endswith("_vjp")
        given = self.memo if name == "rhs_vjp" else {}
        writer = _Writer(self, needed(_roots(function), given), given, backward)
        lines = writer.lines(self.memo if name in ("rhs", "rhs_memo") else {})
        lines += [f"out[{i}] = {writer.value(node)};" for i, node in enumerate(function.outputs)]
        self.stack += sum(node.width for node in writer.arrays)
        # A copy of the model in each stage is slow to compile, which only a long sweep repays.
        sweeps = name == "rhs" and self.target.paired and self.program.variant.fold
        small = sum(map(cost, writer.nodes)) < (300 if sweeps else 100)
        if self.target.cuda:  # Only arrays that are in memory anyway can be passed to a call.
            states = states_in_thread(self.program.hybrid.field.size, self.target)
            small = states <= MOST_STATES_ON_STACK["explicit"] and not self.target.sparse
        head = f"{'FN' if small else 'CALLED'} void {name}{signature(name)} {{"
        return "\n".join(
            [head, *(f"  {line}" for line in recalling(self.program, name, lines)), "}"]
        )

    def reciprocal(self, node: Node) -> str:
        """The C expression of one over a parameter, which is worked out once for a whole solve."""
        return f"all(w.{self.divisors.setdefault(node, f'q{len(self.divisors)}')})"

    def table(self, kind: str, items: Iterable[str]) -> str:
        """The name of an array of constants."""
        text = f"TABLE {kind} @[] = {{{', '.join(items)}}};"
        return self.tables.setdefault(text, f"T{len(self.tables)}")

    def constants(self, values: tuple[str, ...]) -> str:
        return self.table("real", (literal(float.fromhex(x)) for x in values))

    def defers(self, slot: Accumulator) -> bool:
        """Whether its outer products are added in batches; see `Pending` in wide_cpu.h."""
        in_lanes = not (self.target.cuda or self.target.spread)
        return (
            in_lanes
            and slot.buffer == "shared"
            and slot.columns > 1
            and slot.rows * slot.columns >= _FEWEST_DEFERRED
        )

    def slot(self, slot: Accumulator) -> str:
        if slot.buffer == "row":
            return f"(a.row + {slot.offset})"
        return "a." + self.slots.setdefault(slot, f"s{len(self.slots)}")


def _roots(function: Function) -> list[Node]:
    return [*function.outputs, *function.effects]


class _Writer:
    """Writes the body of one function, or of a `while_loop` in it."""

    def __init__(
        self,
        emitter: Emitter,
        nodes: Iterable[Node],
        given: dict[Node, str],
        backward: bool,
        outer: "_Writer | None" = None,
    ) -> None:
        """`outer` writes the function around a loop, and has all the other nodes."""
        self.emitter, self.given, self.backward, target = emitter, given, backward, emitter.target
        self.nodes = [node for node in nodes if node not in given and node.op not in GIVEN]
        self.prefix = f"{outer.prefix}v" if outer else "v"
        self.names = {node: f"{self.prefix}{i}" for i, node in enumerate(self.nodes)}
        self.blocks = blocks(self.nodes, short_chains=not (target.cuda or target.on_grid))
        home = {node: i for i, block in enumerate(self.blocks) for node in block.nodes}
        self.arrays = {node for node in self.nodes if node.op in ("pack", "matvec", "gather")} | {
            arg
            for node in self.nodes
            for arg in node.args
            if arg.width > 1 and home.get(arg, home[node]) != home[node]
        }
        if outer:
            self.names, self.arrays = outer.names | self.names, outer.arrays | self.arrays
        self.written: list[str] = []
        self.exchange = Exchange(target, self.written, self._array, self._matrix, backward)

    def lines(self, memo: dict[Node, str]) -> list[str]:
        lines, exchange = self.written, self.exchange
        for block in self.blocks:
            if block.width > 1:
                lines += self._loop(block, memo)
                continue
            for node in block.nodes:
                if exchange.awaited.intersection(node.args):
                    exchange.finish()
                lines += self._statement(node, memo)
            exchange.finish()
            kept = (node for node in block.nodes if node.op == "matvec" and node in memo)
            lines += [f"copy<{x.width}>(memo + {memo[x]}, {self.names[x]});" for x in kept]
        return lines

    def value(self, node: Node) -> str:
        """A node's C expression. A vector is read at the loop's index."""
        index = "r" if node.width > 1 else "0"
        if node.op == "const":
            return f"all({literal(node.value)})"
        if node.op == "name":
            return str(node.data) + "[r]" * (node.width > 1)
        if pointer := self._in_memory(node):
            return f"entry<{node.width}, {node.data[2]}>({pointer}, {index})"
        if node.op == "load":
            return f"all({self._array(node)}[{index}])"
        stored = node in self.given or node in self.arrays
        return f"{self._array(node)}[{index}]" if stored else self.names[node]

    def _in_memory(self, node: Node) -> str | None:
        """Where a weight lies that is read at each use, since a team's registers are scarce."""
        if node.op == "load" and node.data[0] == "shared" and self.emitter.target.exchange:
            return f"aligned(w.matrices) + {node.data[1]}"
        return None

    def _matrix(self, node: Node) -> str:
        """A `matvec`'s matrix, as tiles_cuda.h reads it."""
        (offset, down, across), shape = node.data, (node.width, node.args[0].width)
        if copy := self.emitter.program.variant.layout.copy_of(shape, node.data):
            return f"Packed<{shape[0]}, {shape[1]}>{{w.matrices + {copy.place.offset}}}"
        return f"Strided<{shape[0]}, {down}, {shape[1]}, {across}>{{w.matrices + {offset}}}"

    def _array(self, node: Node) -> str:
        if node in self.given:
            return f"(memo + {self.given[node]})"
        if node.op == "name":
            return str(node.data)
        if node.op == "table":
            return self.emitter.constants(node.data)
        if node.op == "load":
            loads = self.emitter.loads
            return "w." + loads.setdefault(node, f"p{len(loads)}")
        return self.names[node]

    def _statement(self, node: Node, memo: dict[Node, str]) -> list[str]:
        name, data, args, target = self.names[node], node.data, node.args, self.emitter.target
        if node.op == "pack":
            puts = (f"put_element<{i}>({name}, {self.value(x)});" for i, x in enumerate(args))
            return [f"V {name}[PER({node.width})] = {{}};", *puts]
        if node.op == "gather":
            return self._gather_by_threads(node) if target.cuda else self._gather(node)
        if node.op == "matvec" and target.tiled and self.exchange.holds(node.width, args[0].width):
            self.exchange.multiply(node)
            return [f"V {name}[PER({node.width})];"]
        if node.op == "matvec":
            offset, down, across = data
            copy = self.emitter.program.variant.layout.copy_of((node.width, args[0].width), data)
            if copy and copy.order == "columns":
                offset, down, across = copy.place.offset, 1, node.width
            shape = f"{node.width}, {down}, {args[0].width}, {across}"
            return [
                f"V {name}[PER({node.width})];",
                f"matvec<{shape}>(w.matrices + {offset}, {self._array(args[0])}, {name});",
            ]
        if node.op == "outer_to" and self.emitter.is_tiled(data):
            self.exchange.add_outer(node, self.emitter.slot(data))
            return []
        if node.op == "outer_to":
            sums, vectors = self.emitter.slot(data), ", ".join(map(self._array, args))
            if self.emitter.defers(data):
                return [f"{sums}_pending.add({sums}, {vectors});"]
            return [f"add_outer<{args[0].width}, {args[1].width}>({sums}, {vectors});"]
        if node.op == "loop":
            return self._while(node)
        if node.op == "pick":
            return [f"const V {name} = element<{data}>({self._array(args[0])});"]
        return self._elementwise(node, memo)

    def _while(self, node: Node) -> list[str]:
        """Each lane keeps its values once its own test has failed."""
        (carried, following, body), name = node.data, self.names[node]
        self.exchange.forget()
        self.names |= {x: f"{name}[{i}]" for i, x in enumerate(carried)}
        inner = _Writer(self.emitter, body, self.given, self.backward, self)
        *first, test = map(self.value, node.args[: len(following)])
        turn = inner.lines({})
        turn.append(f"const V next[] = {{{', '.join(map(inner.value, following))}}};")
        each = f"UNROLL for (int i = 0; i < {len(carried)}; ++i) {name}[i] ="
        self.emitter.stack += sum(x.width for x in inner.arrays)
        return [
            f"V {name}[] = {{{', '.join(first)}}};",
            f"M {name}_on = w.busy & ({test} != 0);",
            f"NO_UNROLL for (int turn = 0; turn < MOST_TURNS && any({name}_on); ++turn) {{",
            *(f"  {line}" for line in turn),
            f"  {each} select({name}_on, next[i], {name}[i]);",
            f"  {name}_on &= next[{len(carried)}] != 0;",
            "}",
            f"{each} select({name}_on, all(NOT_A_NUMBER), {name}[i]);",
        ]

    def _gather(self, node: Node) -> list[str]:
        (into, parts), size = node.data, f"PER({node.width})"
        name = into or self.names[node]
        lines = [f"V {name}[{size}];"] * (into is None) + [f"{name}[{size} - 1] = V{{}};"]
        for source, runs in zip(node.args, parts, strict=True):
            whole, texts = source.width > 1, [f"{{{', '.join(map(str, run))}}}" for run in runs]
            given = f"{name}, {self._array(source) if whole else '&x'}"
            if len(runs) <= _FEW_RUNS:
                text = " ".join(f"copy_run({given}, {run});" for run in texts)
            else:
                text = f"copy_runs({given}, {self.emitter.table('Run', texts)}, {len(runs)});"
            lines.append(text if whole else f"{{ const V x = {self.value(source)}; {text} }}")
        return lines

    def _gather_by_threads(self, node: Node) -> list[str]:
        (into, parts), size = node.data, f"PER({node.width})"
        name = into or self.names[node]
        self.written += [f"V {name}[{size}];"] * (into is None) + [f"zero<{size}>({name});"]

        def take(runs: tuple[Run, ...], source: str) -> str:
            if len(runs) <= _FEW_RUNS:
                shapes = (", ".join(map(str, run)) for run in runs)
                return " ".join(f"take_run<{shape}>({name}, {source});" for shape in shapes)
            elements = np.full(node.width, -1)
            for place, first, length, stride in runs:
                elements[place : place + length] = first + stride * np.arange(length)
            table = self.emitter.table("int", map(str, elements))
            return f"take_listed<{node.width}>({name}, {source}, {table});"

        for source, runs in zip(node.args, parts, strict=True):
            if source.width == 1:
                self.written.append(take(runs, self.value(source)))
            elif source.op == "table":
                self.written.append(take(runs, self._array(source)))
            elif (pointer := self._in_memory(source)) and source.data[2] == 1:
                self.written.append(take(runs, pointer))
            elif len(runs) <= _FEW_RUNS and all(r[0] == r[1] and r[3] == 1 for r in runs):
                array = self._array(source)
                self.written += [f"keep_run<{r[0]}, {r[2]}>({name}, {array});" for r in runs]
            else:
                self.exchange.read(node, source, functools.partial(take, runs))
        return []

    def _elementwise(self, node: Node, memo: dict[Node, str]) -> list[str]:
        operands = [self.value(arg) for arg in node.args]
        index = "r" if node.width > 1 else "0"
        if node.op == "add_at":
            return [f"{adding_at(node).format(*node.data[1:], *operands)};"]
        if node.op == "sum":
            terms = (f"within<{node.args[0].width}>(r, {x})" for x in operands)
            return [f"gather({self.names[node]}_sum, {', '.join(terms)});"]
        if node.op == "put" and node.width > 1:  # Past its end, a vector holds margins of 1.
            inside = f"within<{node.width}>(r, all(real(1))) > 0"
            return [f"{node.data}[r] = select({inside}, {operands[0]}, all(real(1)));"]
        if node.op == "put":
            return [f"{node.data}[0] = {operands[0]};"]
        if node.op == "add_to" and node.data.by_lanes:
            terms = (f"within<{node.width}>(r, {x})" for x in operands)
            return [f"gather({self.emitter.slot(node.data)}[0], {', '.join(terms)});"]
        if node.op == "add_to":
            return [f"gather({self.emitter.slot(node.data)}[{index}], {', '.join(operands)});"]
        value = self.value(node)
        kind = "" if node in self.arrays else "const M " if node.is_mask else "const V "
        if node.op == "look_up":
            text, operands = looking_up(node, self.emitter.constants), [*node.data[1:], *operands]
        else:
            text = f"{{0}}[{node.data}]" if node.op == "result" else OPERATIONS[node.op].text
        if node in self.emitter.rough_quotients:
            text, operands[1] = OPERATIONS["mul"].text, self.emitter.reciprocal(node.args[1])
        lines = [f"{kind}{value} = {text.format(*operands)};"]
        return lines + [f"memo[{memo.get(node)} + {index}] = {value};"] * (node in memo)

    def _loop(self, block: Block, memo: dict[Node, str]) -> list[str]:
        sums = [node for node in block.nodes if node.op == "sum"]
        lines = [f"V {self.names[node]}_sum = all(real(0));" for node in sums]
        lines += [
            f"{'M' if node.is_mask else 'V'} {self.names[node]}[PER({block.width})];"
            for node in block.nodes
            if node in self.arrays
        ]
        each, target = sum(map(cost, block.nodes)) / block.width, self.emitter.target
        most = _MOST_UNROLLED[self.emitter.program.variant.role == "solve"]
        long = target.cuda and target.on_grid and each * target.entries(block.width) > most
        lines.append(f"OVER{'_LONG' if long else '_SHORT' * (each <= 12)}(r, {block.width}) {{")
        if long:  # A branch is cheaper than a mask on each term of each sum.
            masks = any(node.op == "keep" and node in self.arrays for node in block.nodes)
            live = "true" if masks else self.exchange.live
            lines.append(f"  if (!inside<{block.width}>(r) || !{live}) continue;")
        weights = {x for node in block.nodes for x in node.args if x.op == "load"}
        lines += ["  read_again();"] * (long and len(weights) > _MOST_HELD_WEIGHTS)
        lines += [f"  {line}" for node in block.nodes for line in self._elementwise(node, memo)]
        lines.append("}")
        for node in sums:
            lines.append(f"const V {self.names[node]} = total({self.names[node]}_sum);")
            lines += [f"memo[{memo.get(node)}] = {self.names[node]};"] * (node in memo)
        return lines
