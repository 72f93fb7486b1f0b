"""Loads a model from `file.py:function`. This is the only place where the user's code is run."""

import hashlib
import importlib.util
import inspect
import linecache
import sys
import traceback
from pathlib import Path
from typing import Any

import jax

from ude.core.errors import InputError
from ude.data.text import read_bytes
from ude.models.source import Place, suggestion
from ude.runs.config import Config
from ude.runs.declarations import Declarations

_MODULE = "_ude_model_"


def split_reference(reference: str) -> tuple[str, str]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f'"{reference}" does not name a model. Write it as file.py:make_model.')
    return file, name


def model_of(declared: Declarations) -> Any:
    """The model that a config's `python` key points to, or None if it has no such key."""
    if declared.spec.python is None:
        return None
    config = declared.config
    at = (*declared.at, "python")
    try:
        file, name = split_reference(declared.spec.python)
    except InputError as error:
        raise config.blame(at, error) from None
    return load_model(config.file(file, *at), name, config.keys.fit.seed)


def source_hash(config: Config) -> str | None:
    if config.keys.model.python is None:
        return None
    file = config.file(split_reference(config.keys.model.python)[0], "model", "python")
    return hashlib.sha256(read_bytes(file)).hexdigest()


def load_model(path: Path, name: str, seed: int) -> Any:
    """Call the function, with a random key if it needs an argument, and return its model."""
    read_bytes(path)
    path = path.resolve()
    label = f"{_MODULE}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(label, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[label] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
        if not callable(make := getattr(module, name, None)):
            own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == label]
            cause = f'there is no function "{name}".'
            raise Place(str(path)).error(cause, suggestion(name, own, "It defines"))
        needed = [
            p
            for p in inspect.signature(make).parameters.values()
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        if len(needed) > 1:
            cause = f"{name} must take no argument, or a random key, and return the model."
            raise Place(str(path)).error(cause)
        model = make(**{p.name: jax.random.key(seed) for p in needed})
    except InputError:
        raise
    except Exception as error:
        raise blame_model(error) or InputError(
            f"{path}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(str(path.parent))
    if not callable(model):
        cause = f"{name} returned {type(model).__name__}, not a model that takes (t, y, args)."
        raise Place(str(path)).error(cause)
    return model


def blame_model(error: Exception) -> InputError | None:
    """The error as a fault in the user's model file, if it came through one."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).startswith(_MODULE):
            file = frame.f_code.co_filename
            place = Place(file, line, 0, linecache.getline(file, line))
            return place.error(f"{type(error).__name__}: {error}")
    return None
