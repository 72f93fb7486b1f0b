"""The kinds of value in a config, and the wording of what is wrong with one."""

import math
import re
from typing import Annotated, Any, ClassVar, TypeVar

import jax
import pydantic
from pydantic import BeforeValidator, Field, GetPydanticSchema, TypeAdapter, model_validator
from pydantic_core import PydanticCustomError, core_schema

from ude.core.errors import InputError
from ude.data.cells import reading
from ude.models.evaluate import Evaluation
from ude.models.graph import GraphBuilder
from ude.models.source import Place, listing, suggestion
from ude.models.syntax import parse
from ude.runs.document import Document, KeyPath

S = TypeVar("S", bound="Section")


def _problem(cause: str, fix: str = "", key: str | None = None) -> PydanticCustomError:
    return PydanticCustomError("config", "{cause}", {"cause": cause, "fix": fix, "key": key})


def as_number(text: str) -> float | None:
    """The value of a plain number, or None."""
    return reading(text, ".") if re.fullmatch(r"[-+\u2212.\deE]+", text) else None


def _number(value: Any) -> Any:
    """A number, or arithmetic on numbers such as 8/3."""
    if not isinstance(value, str):
        return value
    if (plain := as_number(value)) is not None:
        return plain
    if re.fullmatch(r"[-+]?\.?inf", value, re.IGNORECASE):
        return -math.inf if value[0] == "-" else math.inf
    cause, fix = f'must be a number, not "{value[:60]}".', ""
    try:
        builder = GraphBuilder({}, {}, {})
        node = builder.add(parse(value, Place(""), ""))
    except InputError:
        if re.fullmatch(r"[-+]?\d+,\d+", value):
            fix = "Write decimals with a point, and no mark between thousands."
        raise _problem(cause, fix) from None
    if builder.graph().uses([node], "time") or re.fullmatch(r"\d+([-/])\d+\1\d+", value):
        raise _problem(cause)
    with jax.enable_x64():
        result = float(Evaluation(builder.graph(), None, {}, {}, "float64")([node])[0])
    if not math.isfinite(result):
        raise _problem(f"must be a finite number, but {value[:60]} is {result}.")
    return result


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Bound = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number)]
Text = Annotated[str, Field(min_length=1)]
Names = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
"""Lets one value stand for a list of one."""


def either(scalar: Any = None, *, mapping: Any, items: Any = None) -> GetPydanticSchema:
    """A union that is chosen by how the value is written, so that errors are about that form."""
    forms = {"<scalar>": scalar, "<mapping>": mapping, "<list>": items}
    forms = {tag: form for tag, form in forms.items() if form is not None}

    def choose(value: Any) -> str:
        if isinstance(value, dict | pydantic.BaseModel):
            return "<mapping>"
        return "<scalar>" if items is None else "<list>"

    return GetPydanticSchema(
        lambda _, handler: core_schema.tagged_union_schema(
            {tag: handler.generate_schema(form) for tag, form in forms.items()}, choose
        )
    )


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)
    _one_of: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in valid:
                raise _problem("", suggestion(key, valid, "Keys here"), key)
        data = {key: value for key, value in data.items() if value is not None}
        if cls._one_of and len(data) != 1:
            raise _problem(f"needs exactly one of {listing(valid)}.")
        return data


def validate(kind: type[S], document: Document, data: Any, at: KeyPath = ()) -> S:
    try:
        return TypeAdapter(kind).validate_python(data)
    except pydantic.ValidationError as invalid:
        raise _explain(invalid.errors()[0], document, at) from None


def _explain(error: Any, document: Document, at: KeyPath) -> InputError:
    path = (
        *at,
        *(part for part in error["loc"] if part not in ("<scalar>", "<mapping>", "<list>")),
    )
    name, kind, given = ".".join(map(str, path)), error["type"], error["input"]
    context = error.get("ctx", {})
    if kind == "config" and context["key"] is not None:
        cause = f'"{context["key"]}" is not a key of {name or "a config"}.'
        return document.key_error((*path, context["key"]), cause, context["fix"])
    if kind == "config":
        return document.value_error(path, f"{name} {context['cause']}", context["fix"])
    if kind == "missing":
        owner = ".".join(map(str, path[:-1])) or "the config"
        return document.key_error(path[:-1], f'{owner} needs the key "{path[-1]}".')
    if given is None or given == "":
        return document.key_error(path, f"{name} has no value.", "Write one after the colon.")
    if kind == "literal_error" and isinstance(given, str):
        fix = suggestion(given, re.findall("'([^']*)'", context["expected"]), "Choices")
        return document.value_error(path, f'{name} cannot be "{given[:60]}".', fix)
    wanted = {
        "model_type": "a mapping of keys to values",
        "dict_type": "a mapping of names to values",
        "list_type": "a list in [ ]",
        "string_type": "one value",
        "too_short": "a list of two numbers",
        "too_long": f"a list of at most {context.get('max_length')} numbers",
        "int_from_float": "a whole number",
        "bool_parsing": "true or false",
    }.get(kind) or error["msg"].removeprefix("Input should be ").replace("a valid", "a")
    found = {dict: "a mapping", list: f"a list of {len(given) if isinstance(given, list) else 0}"}
    shown = found.get(type(given)) or (f"{given:g}" if isinstance(given, float) else f'"{given}"')
    return document.value_error(path, f"{name} must be {wanted}, not {shown[:70]}.")
