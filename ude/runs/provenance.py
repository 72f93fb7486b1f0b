"""What a run was made from, and whether a fit that is about to begin is the same one."""

import hashlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any

from ude.core.errors import InputError
from ude.data.text import read_bytes
from ude.formats.plain_yaml import read_yaml
from ude.runs.folder import CONFIG

_PACKAGES = ("ude", "jax", "jaxlib", "diffrax", "equinox", "optax", "numpy", "scipy")
_MEANINGS = {
    "data_sha256": "the data",
    "train": "the data's names",
    "test": "the test data's names",
    "problem_sha256": "the PEtab problem's YAML file",
    "model_sha256": "the model's Python file",
}


def sha256(*parts: bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def versions() -> dict[str, str | None]:
    """None for a checkout that is run without being installed."""

    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {name: version(name) for name in _PACKAGES}


def code() -> dict[str, str | None]:
    """The versions, and ude's source, since a checkout changes while its version stands."""
    files = sorted(Path(__file__).parents[1].rglob("*"))
    source = sha256(*(file.read_bytes() for file in files if file.suffix in (".py", ".h")))
    return versions() | {"ude's source": source[:12]}


def changes(path: Path, stored: dict[str, Any], text: str, state: dict[str, Any]) -> list[str]:
    """How a config's `text` and `state` differ from those in `path`. A budget does not count."""
    old, new = (
        dict(_settings(read_yaml(raw, str(path / CONFIG)), ""))
        for raw in (read_bytes(path / CONFIG), text.encode())
    )
    found = [
        f"{key} was {old.get(key, 'not set')}, and is now {new.get(key, 'not set')}"
        for key in old | new
        if old.get(key) != new.get(key) and key != "fit.seconds"
    ]
    if not found and [k for k in old if k in new] != [k for k in new if k in old]:
        found.append("the order of the config's names has changed")
    differing = [what for key, what in _MEANINGS.items() if stored.get(key) != state.get(key)]
    return found + [f"{what} changed" for what in differing]


def _settings(value: Any, at: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _settings(each, f"{at}.{key}" if at else str(key))
    elif at in ("model.python", "data.generate.model") or at.endswith(
        ("generate.model.python", "generate.model.sbml")
    ):
        yield at, PurePath(str(value)).name  # a project may move
    else:
        yield at, value


def refusal(path: Path, cause: str, differences: list[str], fix: str) -> InputError:
    lines = "".join(f"  {line}\n" for line in differences[:8])
    return InputError(f"{path} cannot be resumed: {cause}.\n{lines}{fix}")
