"""interface.txt pins the public interface. Programs rely on it, so it may only grow."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import ude
from ude.analysis.extremes import Extremes
from ude.analysis.spectra import DiffusionMap, Spectrum
from ude.api.attractors import Basins
from ude.api.candidate import Candidate
from ude.api.compare import Comparison
from ude.api.discovery import Discovery
from ude.api.inference import Profiles, Samples
from ude.core.solution import EventLog
from ude.formats.petab.problem import PetabProblem
from ude.formats.torch.network import ImportedNetwork
from ude.pinn.fields import Fields

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
PINNED = Path(__file__).with_name("interface.txt").read_text().splitlines()


def call(name, function):
    signature = inspect.signature(function)
    given = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    bare = signature.replace(
        parameters=[p for p in given if p.name != "self"], return_annotation=signature.empty
    )
    return name + str(bare).replace("'", '"')


def returned():
    kinds = [Basins, Candidate, Comparison, DiffusionMap, Discovery, EventLog, Extremes, Fields]
    kinds += [ImportedNetwork, PetabProblem, Profiles, Samples, Spectrum]
    kinds += [*(getattr(ude, n) for n in ude.__all__)]
    return {kind.__name__: kind for kind in kinds}


def test_the_reference_has_every_name_and_member():
    entries = re.findall(r"^::: (\S+)\n(?:.*members: \[(.*)\])?", PAGE.read_text(), re.M)
    exported = {path[4:] for path, _ in entries if path.count(".") == 1}
    assert exported == set(ude.__all__) == set(dir(ude))
    shown = {f"{path.split('.')[-1]}.{m}" for path, ms in entries if ms for m in ms.split(", ")}
    assert shown == {name for line in PINNED if "." in (name := line.partition("(")[0])}


def test_the_arguments_and_their_defaults():
    calls = {name: line for line in PINNED if "." not in (name := line.partition("(")[0])}
    for name, text in calls.items():
        assert call(name, getattr(ude, name)) == text
    others = {"InputError", "Result", "Solution", "Status", "UdeError", "UdeWarning"}
    assert set(calls) == set(ude.__all__) - others


def test_the_members():
    for name, text in (line.split(".", 1) for line in PINNED if "." in line.partition("(")[0]):
        kind, member = returned()[name], text.partition("(")[0]
        if member != text:
            assert call(member, getattr(kind, member)) == text
        else:
            assigned = re.findall(r"self\.(\w+)", inspect.getsource(kind))
            assert member in {*dir(kind), *inspect.get_annotations(kind), *assigned}, name


def test_no_modules_import_each_other_in_a_circle():
    root, imports = Path(ude.__file__).parent, {}
    files = {
        ".".join(file.relative_to(root.parent).with_suffix("").parts): file
        for file in root.rglob("*.py")
        if file.stem != "__init__"
    }
    for name, file in files.items():
        nodes = [n for n in ast.walk(ast.parse(file.read_bytes())) if isinstance(n, ast.ImportFrom)]
        named = {n.module for n in nodes} | {f"{n.module}.{a.name}" for n in nodes for a in n.names}
        imports[name] = named & files.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files) > 200
