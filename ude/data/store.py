"""A Dataset as flat arrays and a little JSON, and back.

The fields of `Route`, `Dosing` and `Resets` are stored by name, so their names must last.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ude.core.forcing import Doses, Input
from ude.data.dataset import Dataset
from ude.data.regimen import Dosing, Resets, Route


def dump(data: Dataset, prefix: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    arrays = {"t0": data.t0, "first": data.first}
    arrays |= {} if data.epochs is None else {"epochs": data.epochs}

    def ragged(name: str, **fields: Sequence[Any]) -> None:
        for field, rows in fields.items():
            arrays[f"{name}.{field}"] = np.concatenate(rows)
        arrays[f"{name}.lengths"] = np.array([len(row) for row in fields["ts"]])

    ragged("samples", ts=data.ts, ys=data.ys)
    arrays |= {"since": data.since} if np.isfinite(data.since).any() else {}
    arrays |= {"samples.censored": np.concatenate(data.censored)} if data.censored else {}
    for i, each in enumerate(data.regressors.values()):
        arrays[f"samples.regressors.{i}"] = np.concatenate(each)
    for i, signals in enumerate(data.inputs.values()):
        ragged(f"inputs.{i}", ts=[s.ts for s in signals], values=[s.values for s in signals])
    if data.resets is not None:
        ragged("resets", **dict(zip(Resets._fields, zip(*data.resets, strict=True), strict=True)))
    for i, (key, each) in enumerate(data.doses.items()):
        if isinstance(key, Route):
            ragged(f"doses.{i}", **dict(zip(Dosing._fields, zip(*each, strict=True), strict=True)))
            continue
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
        "doses": list(map(_dump_key, data.doses)),
        "covariates": list(data.covariates),
    }
    facts |= {"start_given": True} if data.start_given else {}
    facts |= {"regressors": list(data.regressors)} if data.regressors else {}
    facts |= {"calendar": data.calendar} if data.calendar else {}
    return {f"{prefix}.{k}": np.ascontiguousarray(v) for k, v in arrays.items()}, facts


def _dump_key(key: Route | str | int) -> Any:
    if isinstance(key, Route):
        return key._asdict() | {"to": _dump_key(key.to)}
    return key if isinstance(key, str) else int(key)


def restore(arrays: dict[str, np.ndarray], facts: dict[str, Any], prefix: str) -> Dataset:
    def ragged(name: str, *fields: str) -> list[list[np.ndarray]]:
        edges = np.cumsum(arrays[f"{prefix}.{name}.lengths"])[:-1]
        return [np.split(arrays[f"{prefix}.{name}.{field}"], edges) for field in fields]

    doses: dict[Any, Any] = {}
    for i, key in enumerate(facts["doses"]):
        if isinstance(key, dict):
            doses[Route(**key)] = list(map(Dosing, *ragged(f"doses.{i}", *Dosing._fields)))
        else:
            doses[key] = list(map(Doses, *ragged(f"doses.{i}", "ts", "amounts", "seen")))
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
        doses=doses,
        covariates={
            name: arrays[f"{prefix}.covariates.{i}"] for i, name in enumerate(facts["covariates"])
        },
    )
    data.single, data.start_given = facts["single"], "start_given" in facts
    data.epochs = arrays.get(f"{prefix}.epochs")
    data.since = arrays.get(f"{prefix}.since", data.since)
    data.calendar = tuple(facts["calendar"]) if "calendar" in facts else None
    if f"{prefix}.samples.censored" in arrays:
        data.censored = tuple(ragged("samples", "censored")[0])
    for i, name in enumerate(facts.get("regressors", ())):
        data.regressors[name] = tuple(ragged("samples", f"regressors.{i}")[0])
    if f"{prefix}.resets.ts" in arrays:
        data.resets = tuple(map(Resets, *ragged("resets", *Resets._fields)))
    return data
