"""The config that a run folder keeps: overrides applied, defaults written out, paths its own."""

from collections.abc import Mapping
from typing import Any

import yaml

from ude.runs.code import split_reference
from ude.runs.config import Config


def as_read(config: Config) -> dict[str, Any]:
    """With its paths as they were written, so the files need not exist."""
    return _pruned(config.keys.model_dump(by_alias=True, exclude_none=True))


def resolved(config: Config, copies: Mapping[str, str]) -> str:
    """`copies` names the folder's own copy of the "data" and "test" tables."""
    keys = as_read(config)
    data = keys.get("data", {})
    if "data" in copies:
        data["path"] = copies["data"]
    if "test" in copies:
        test = data["test"] if isinstance(data["test"], dict) else {}
        data["test"] = test | {"path": copies["test"]}
    generate, at = data.get("generate", {}), ("data", "generate", "model")
    if isinstance(generate.get("model"), str):
        generate["model"] = str(config.file(generate["model"], *at).resolve())
    if "sbml" in (truth := generate.get("model", {})) and isinstance(truth, dict):
        truth["sbml"] = str(config.file(truth["sbml"], *at, "sbml").resolve())
    for model, path in ((keys["model"], ("model",)), (generate.get("model"), at)):
        if isinstance(model, dict) and "python" in model:
            file, name = split_reference(model["python"])
            model["python"] = f"{config.file(file, *path, 'python').resolve()}:{name}"
    return to_yaml(keys)


def to_yaml(keys: dict[str, Any]) -> str:
    return yaml.safe_dump(
        keys, sort_keys=False, default_flow_style=False, allow_unicode=True, width=1_000_000
    )


def _pruned(value: Any) -> Any:
    """Without the empty sections. An empty `hidden` stays, since it is not the default."""
    if not isinstance(value, dict):
        return value
    return {k: _pruned(v) for k, v in value.items() if v not in ({}, []) or k == "hidden"}
