"""A view in one file, so that runs are compared without their code and without a solve."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ude.core.errors import InputError
from ude.data.text import read_bytes
from ude.fitting.results.checks import PopulationCheck
from ude.optim.monitor import Progress
from ude.report.learned import LearnedOutput
from ude.report.view import Curve, Size, Split, View

FORMAT = 1
_PLAIN = ("config", "time", "id", "columns", "hidden", "single", "continued")


def dump(view: View) -> bytes:
    arrays: dict[str, np.ndarray] = {}

    def record(fields: Any) -> dict[str, Any]:
        """With each array replaced by its name in the file."""
        found = fields._asdict()
        for key, value in found.items():
            if isinstance(value, np.ndarray):
                found[key] = {"array": str(len(arrays))}
                arrays[str(len(arrays))] = np.array(value, order="C")
        return found

    curves = [(split, id) for split, ids in view.shown().items() for id in ids]
    facts = {key: getattr(view, key) for key in _PLAIN} | {
        "format": FORMAT,
        "steady": view.steady,
        "unit": view.unit,
        "measured": view.measured,
        "check": view.check and record(view.check),
        "size": record(view.size),
        "history": [record(line) for line in view.history],
        "splits": {name: record(split) for name, split in view.splits.items()},
        "curves": [[*key, record(view.curve(*key))] for key in curves],
        "terms": [record(term) for term in view.terms],
    }
    text = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    return safetensors.numpy.save(arrays | {"facts": text}, {"ude_format": str(FORMAT)})


def restore(path: Path, name: str, summary: dict[str, Any]) -> View:
    def fill(kind: Any, fields: dict[str, Any]) -> Any:
        return kind(
            **{k: arrays[v["array"]] if isinstance(v, dict) else v for k, v in fields.items()}
        )

    raw = read_bytes(path)
    try:
        arrays = safetensors.numpy.load(raw)
        facts = json.loads(arrays["facts"].tobytes())
        if facts["format"] != FORMAT:
            raise InputError(f"{path} has format {facts['format']}.\nUpgrade ude to open it.")
        terms = [fill(LearnedOutput, term) for term in facts["terms"]]
        check = fill(PopulationCheck, facts["check"]) if facts.get("check") else None
        return View(
            name=name,
            summary=summary,
            size=fill(Size, facts["size"]),
            history=[fill(Progress, line) for line in facts["history"]],
            splits={key: fill(Split, split) for key, split in facts["splits"].items()},
            curves={(split, id): fill(Curve, curve) for split, id, curve in facts["curves"]},
            learn=lambda: terms,
            unit=facts.get("unit", 1.0),
            measured=facts.get("measured", False),
            simulate=lambda: check,
            steady=facts.get("steady", []),
            **{key: facts[key] for key in _PLAIN},
        )
    except (KeyError, TypeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path}: the file is damaged.\nDelete it: the rest of the run can stand in for it."
        ) from error
