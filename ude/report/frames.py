"""A fit's summary as DataFrames."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd


def estimates(summary: dict[str, Any]) -> pd.DataFrame:
    def rows(name: str, kind: str, id: str | None, value: Any, ends: Any) -> Iterator[tuple]:
        if not isinstance(value, list):
            yield name, kind, id, value, *(ends or (None, None))
            return
        for i, part in enumerate(value):
            yield from rows(f"{name}[{i}]", kind, id, part, ends and ends[i])

    found = []
    for section, suffix in (("parameters", ""), ("initial", "(0)")):
        for name, value in summary[section].items():
            label, ends = name + suffix, summary["intervals"].get(name)
            if pooled := summary["population"].get(name):
                found += rows(label, "typical", None, pooled["typical"], pooled.get("interval"))
                found += rows(label, "sd", None, pooled["sd"], None)
            if isinstance(value, dict):
                for id, own in value.items():
                    found += rows(label, "own", id, own, (ends or {}).get(id))
            else:
                found += rows(label, "shared", None, value, ends)
    numbers = ["estimate", "lower", "upper"]
    frame = pd.DataFrame(found, columns=pd.Index(["name", "kind", "id", *numbers]))
    return frame.astype(dict.fromkeys(numbers, np.float64))


def scores(summary: dict[str, Any]) -> pd.DataFrame:
    found = [("train", "model", summary["train"])]
    found += [("held_out", name, score) for name, score in summary["held_out"].items()]
    found += [("test", "model", summary["test"])]
    found += [("test", name, score) for name, score in summary["baselines"].items()]
    frame = pd.DataFrame([{"split": a, "forecast": b, **score} for a, b, score in found if score])
    return frame.astype({"sse": np.float64, "rmse": np.float64})
