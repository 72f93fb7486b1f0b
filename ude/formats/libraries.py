"""The libraries of the optional extra, which are slow to import and may be absent."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from ude.core.errors import InputError


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise InputError(
            f"SBML and PEtab files need the package {package}, which is not installed.\n"
            'In a checkout of ude, run: pip install ".[petab]"'
        )
    return Path(spec.origin).parent


def library(name: str) -> Any:
    folder_of(name.partition(".")[0])
    return importlib.import_module(name)
