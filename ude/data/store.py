"""A Dataset as flat arrays and a little JSON, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ude.core.forcing import Doses, Input
from ude.data.dataset import Dataset


def dump(data: Dataset, prefix: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    arrays = {"t0": data.t0, "first": data.first}

    def ragged(name: str, **fields: Sequence[Any]) -> None:
        for field, rows in fields.items():
            arrays[f"{name}.{field}"] = np.concatenate(rows)
        arrays[f"{name}.lengths"] = np.array([len(row) for row in fields["ts"]])

    ragged("samples", ts=data.ts, ys=data.ys)
    for i, signals in enumerate(data.inputs.values()):
        ragged(f"inputs.{i}", ts=[s.ts for s in signals], values=[s.values for s in signals])
    for i, each in enumerate(data.doses.values()):
        seen = [
            np.searchsorted(t, d.ts, "right") if d.seen_from is None else d.seen_from
            for t, d in zip(data.ts, each, strict=True)
        ]
        ragged(f"doses.{i}", ts=[d.ts for d in each], amounts=[d.amounts for d in each], seen=seen)
    arrays |= {f"covariates.{i}": values for i, values in enumerate(data.covariates.values())}
    facts = {
        "ids": list(data.ids),
        "single": data.single,
        "columns": list(data.columns),
        "inputs": [[name, signals[0].kind] for name, signals in data.inputs.items()],
        "doses": [state if isinstance(state, str) else int(state) for state in data.doses],
        "covariates": list(data.covariates),
    }
    return {f"{prefix}.{k}": np.ascontiguousarray(v) for k, v in arrays.items()}, facts


def restore(arrays: dict[str, np.ndarray], facts: dict[str, Any], prefix: str) -> Dataset:
    def ragged(name: str, *fields: str) -> list[list[np.ndarray]]:
        edges = np.cumsum(arrays[f"{prefix}.{name}.lengths"])[:-1]
        return [np.split(arrays[f"{prefix}.{name}.{field}"], edges) for field in fields]

    data = Dataset(
        *ragged("samples", "ts", "ys"),
        columns=facts["columns"],
        ids=facts["ids"],
        t0=arrays[f"{prefix}.t0"],
        first=arrays[f"{prefix}.first"],
        inputs={
            name: [
                Input(t, u, kind)
                for t, u in zip(*ragged(f"inputs.{i}", "ts", "values"), strict=True)
            ]
            for i, (name, kind) in enumerate(facts["inputs"])
        },
        doses={
            state: list(map(Doses, *ragged(f"doses.{i}", "ts", "amounts", "seen")))
            for i, state in enumerate(facts["doses"])
        },
        covariates={
            name: arrays[f"{prefix}.covariates.{i}"] for i, name in enumerate(facts["covariates"])
        },
    )
    data.single = facts["single"]
    return data
