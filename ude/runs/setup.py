"""Everything that a config describes, ready for `ude.fit`."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from ude.core.errors import InputError, UdeWarning
from ude.data.continuing import continued
from ude.data.dataset import Dataset
from ude.data.first import check_first_observations, check_same_start
from ude.data.folds import make_folds
from ude.fitting.likelihoods import LIKELIHOODS, check_domain
from ude.fitting.options import FINISHES
from ude.models.equations import Equations
from ude.models.faults import blind_spots
from ude.models.source import suggestion
from ude.runs import forward, schema, tables
from ude.runs.assemble import Assembled, assemble
from ude.runs.code import model_of
from ude.runs.config import Config
from ude.runs.declarations import Declarations, declare
from ude.runs.generate import generate
from ude.runs.values import as_number
from ude.solving.times import check_clock

_OPTIMIZERS = (
    *("adam", "adamw", "adabelief", "adagrad", "adamax", "amsgrad", "lamb", "lion"),
    *("nadam", "novograd", "radam", "rmsprop", "sgd", "yogi"),
)


@dataclass(frozen=True)
class Setup:
    declared: Declarations
    parts: Assembled
    data: Dataset
    test: Dataset | None
    files: dict[str, bytes]
    """What was read of each table, as a CSV file, by its role: "data" or "test"."""

    @property
    def config(self) -> Config:
        return self.declared.config

    @property
    def warmup(self) -> int:
        test = self.config.keys.data.test if self.config.keys.data else None
        return test.warmup if isinstance(test, schema.Test) else 0

    def problem(self) -> dict[str, Any]:
        """The arguments of `ude.fit` that describe the model."""
        parts = self.parts
        with jax.enable_x64():
            breaks = forward.breaks_for(parts, self.data, self.test)
        problem = {"y0": parts.y0 or None, "observe": parts.observe, "breaks": breaks}
        return problem | ({"events": Equations.events} if self.declared.events else {})

    def options(self) -> dict[str, Any]:
        """The arguments of `ude.fit` that the `fit` and `solver` sections set."""
        keys = self.config.keys
        if keys.model.noise:
            cause = "a fit estimates a model's drift, not its `noise`."
            fix = "Remove it, and set fit.loss to transitions. To make data, see data.generate."
            raise self.config.document.key_error(("model", "noise"), cause, fix)
        options = keys.fit.model_dump(exclude_none=True) | keys.solver.model_dump()
        if folds := options.pop("cross_validate", None):
            try:
                list(make_folds(self.data, **folds, seed=keys.fit.seed))
            except InputError as error:
                raise self.config.blame(("fit", "cross_validate"), error) from None
        if keys.fit.loss not in LIKELIHOODS:
            cause = f'fit.loss cannot be "{keys.fit.loss}".'
            fix = suggestion(keys.fit.loss, LIKELIHOODS, "Choices")
            raise self.config.document.value_error(("fit", "loss"), cause, fix)
        try:
            if not (self.declared.observations or self.data.censored):
                check_domain(keys.fit.loss, self.data)
        except InputError as error:
            raise self.config.blame(("fit", "loss"), error) from None
        return with_optimizers(self.config, options)


def with_optimizers(config: Config, options: dict[str, Any]) -> dict[str, Any]:
    """With optax's optimisers in place of their names."""
    for key, words in (("optimizer", ()), ("finish", FINISHES)):
        if key in options and options[key] not in words:
            options[key] = _optimizer(config, key, options[key], words)
    return options


def prepare(config: Config, *, fitting: bool = True) -> Setup:
    """Unless it is for `fitting`, the data need hold no observation."""
    with jax.enable_x64():
        declared = declare(config)
        data, test, files = read_all(declared, fitting=fitting)
        setup = rebuild(declared, data, test, files, model_of(declared))
    parts = setup.parts
    starts = [s for s, entry in zip(parts.states, parts.y0, strict=True) if isinstance(entry, str)]
    check_first_observations(data, parts.states, {name: parts.sources[name] for name in starts})
    for note in blind_spots(parts.equations, parts.y0 if fitting else None):
        warnings.warn(note, UdeWarning, stacklevel=2)
    if fitting and parts.equations.uses("time"):
        spans = np.array([[ts[-1]] for ts in data.ts]) - data.t0[:, None]
        check_clock(data.t0, spans, np.dtype(config.keys.solver.precision))
    return setup


def rebuild(
    declared: Declarations,
    data: Dataset,
    test: Dataset | None,
    files: dict[str, bytes],
    python: Any,
) -> Setup:
    with jax.enable_x64():
        parts = assemble(declared, data, python=python)
        parts = forward.with_slack(parts, data, declared.config.keys.solver)
    return Setup(declared, parts, data, test, files)


def read_all(
    declared: Declarations, *, fitting: bool
) -> tuple[Dataset, Dataset | None, dict[str, bytes]]:
    """The training data, the test data and their files."""
    config, spec, files = declared.config, declared.config.keys.data, {}
    if spec is None:
        fix = "Add `data:` with the `path` of a table, or run `ude simulate`."
        raise config.document.key_error((), "the config has no data.", fix)
    if (spec.path is None) == (spec.generate is None):
        raise config.document.key_error(("data",), "data needs either `path` or `generate`.")
    if spec.generate is not None:
        allowed = {"generate", "observe", "test", "time", "id", "start"}
        for key in sorted(spec.model_fields_set - allowed):
            if getattr(spec, key):
                raise config.document.key_error(("data", key), f"`{key}` needs data from a `path`.")
        data = generate(declared, spec.generate)
    else:
        path = config.file(spec.path or "", "data", "path")
        data, excerpt = tables.read_dataset(declared, path, optional=not fitting)
        files = {"data": excerpt()} if fitting else {}
    if spec.test is None or not fitting:
        return data, None, files

    at = ("data", "test")
    test = schema.Test(path=spec.test) if isinstance(spec.test, str) else spec.test
    if sum(value is not None for value in (test.path, test.last, test.ids)) != 1:
        raise config.document.key_error(at, "data.test needs exactly one of path, last, ids.")
    if test.path is not None:
        path = config.file(test.path, *at, *([] if test is not spec.test else ["path"]))
        other, excerpt = tables.read_dataset(declared, path, like=data)
        files["test"] = excerpt()
        if not test.warmup:
            states = declared.spec.states.items()
            other = continued(data, other, [entry == "data" for _, entry in states])
            estimated = [name for name, entry in states if isinstance(entry, schema.Estimated)]
            check_same_start(estimated, data, other)
        return data, other, files
    if test.last is not None and test.warmup:
        cause = "`last` continues the training record, so it needs no `warmup`."
        raise config.document.key_error((*at, "warmup"), cause)
    try:
        return *data.split(last=test.last, ids=test.ids), files
    except InputError as error:
        raise config.blame(at, error) from None


def _optimizer(config: Config, key: str, spec: str | dict[str, str], words: tuple) -> Any:
    """An optax optimiser from its name, or from a mapping of `name` and its arguments."""
    at, document = ("fit", key), config.document
    given = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = given.pop("name", "adam")
    make = None if name.startswith("_") else getattr(optax, name, None)
    arguments = list(inspect.signature(make).parameters) if inspect.isfunction(make) else []
    if make is None or arguments[:1] != ["learning_rate"] or name.startswith("scale"):
        fix = suggestion(name, [*words, *_OPTIMIZERS], "Some choices")
        raise document.value_error(at, f'"{name}" is not an optimiser of optax.', fix)
    options: dict[str, Any] = {"learning_rate": 1e-2}
    for option, text in given.items():
        if option not in arguments:
            fix = suggestion(option, ["name", *arguments], "Keys here")
            raise document.key_error((*at, option), f'"{option}" is not a key of {name}.', fix)
        number = as_number(text)
        options[option] = {"true": True, "false": False}.get(text.lower(), number)
        if options[option] is None:
            raise document.value_error((*at, option), f"{option} must be a number, true or false.")
        if number is not None and text.isdecimal():
            options[option] = int(text)
    try:
        return make(**options)
    except (TypeError, ValueError, AssertionError) as error:
        raise document.key_error(at, f"optax.{name} refuses these values: {error}") from None
