"""docs/api.md pins the public interface. Programs rely on it, so it may only grow."""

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


def test_the_names():
    assert set(re.findall(r"\bude\.(\w+)", PAGE.read_text())) == set(ude.__all__) == set(dir(ude))


def test_the_arguments_and_their_defaults():
    calls = re.findall(r"^ude\.((\w+)\(.*)", PAGE.read_text().replace("\n    ", " "), re.M)
    for text, name in calls:
        assert call(name, getattr(ude, name)) == text
    others = {"InputError", "Result", "Solution", "Status", "UdeError", "UdeWarning"}
    assert {name for _, name in calls} == set(ude.__all__) - others


def test_the_members():
    rows = re.findall(r"^\| `(?:ude\.)?(\w+)` \|.*\| (`.*`) \|$", PAGE.read_text(), re.M)
    assert len(rows) == 18
    for name, members in rows:
        kind = returned()[name]
        assigned = re.findall(r"self\.(\w+)", inspect.getsource(kind))
        for text in re.findall(r"`(.*?)`", members):
            member = text.partition("(")[0]
            if member != text:
                assert call(member, getattr(kind, member)) == text
            else:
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
