"""The keys of a config, and what each may hold."""

# Pydantic copies a default that is mutable.
# ruff: noqa: RUF012

from typing import Annotated, Literal

from pydantic import Field

from ude.data.dates import DATE
from ude.runs.values import (
    Bound,
    Count,
    Names,
    Number,
    Positive,
    Section,
    Text,
    Whole,
    as_number,
    either,
)

Pair = Annotated[list[Number], Field(min_length=2, max_length=2)]
Share = Annotated[Number, Field(gt=0, lt=1)]


class OneOf(Section):
    _one_of = True


class PriorKeys(OneOf):
    normal: Pair | None = None
    lognormal: Pair | None = None


class Estimated(Section):
    guess: Number
    min: Bound | None = None
    max: Bound | None = None
    per: Literal["id"] | None = None
    pool: bool | None = None
    correlated: bool | None = None
    prior: PriorKeys | None = None


class NetworkSpec(Section):
    outputs: Annotated[Count, Field(le=100_000)] = 1
    hidden: Annotated[list[Annotated[Count, Field(le=8192)]], Names, Field(max_length=64)] = [16]
    activation: str = "tanh"
    min: Number | None = None
    max: Number | None = None
    zero_at_zero: bool | None = None


class EventKeys(Section):
    when: Text
    set: dict[str, Text] = {}
    stop: bool | None = None


class Model(Section):
    parameters: dict[str, Annotated[Number | Estimated, either(Number, mapping=Estimated)]] = {}
    states: dict[str, Annotated[str | Estimated, either(Text, mapping=Estimated)]] = {}
    networks: dict[str, NetworkSpec] = {}
    define: dict[str, Text] = {}
    equations: dict[str, Text] = {}
    constraints: dict[str, Text] = {}
    events: dict[str, EventKeys] = {}
    noise: dict[str, Text] = {}
    python: str | None = None
    sbml: str | None = None
    replace: dict[str, Text] = {}


class Range(Section):
    start: Number = Field(alias="from")
    to: Number
    step: Number


class Variation(OneOf):
    uniform: Pair | None = None
    normal: Pair | None = None
    grid: Range | None = None


class Simulate(Section):
    times: Annotated[list[float] | Range, either(mapping=Range, items=list[Number])]
    trajectories: Count | None = None
    seed: Whole = 0
    vary: dict[str, Variation] = {}


class Generate(Simulate):
    model: Annotated[str | Model, either(Text, mapping=Model)] | None = None
    noise: Annotated[str | dict[str, str], either(Text, mapping=dict[str, Text])] | None = None


class Test(Section):
    path: str | None = None
    last: Share | None = None
    ids: Annotated[list[str], Names] | None = None
    warmup: Whole = 0


ByCode = Annotated[str | dict[str, str], either(Text, mapping=dict[str, Text])]


class Dose(Section):
    to: ByCode
    by: str | None = None
    lag: ByCode | None = None
    fraction: ByCode | None = None
    rate: ByCode | None = None
    duration: ByCode | None = None


class LongKeys(Section):
    names: Text
    values: Text


class Wide(Section):
    names: Text | None = None
    values: Text


class Observed(Section):
    value: Text | None = None
    integral: Text | None = None
    distribution: (
        Literal["normal", "lognormal", "student_t", "poisson", "negative_binomial", "binomial"]
        | None
    ) = None
    sd: Text | None = None
    size: Text | None = None
    df: Text | None = None
    trials: Text | None = None
    lower_limit: Number | None = None
    upper_limit: Number | None = None


class Data(Section):
    path: str | None = None
    generate: Generate | None = None
    time: str = "t"
    id: str | None = None
    start: str | None = None
    observe: dict[str, Annotated[str | Observed, either(Text, mapping=Observed)]] = {}
    inputs: dict[str, Literal["hold", "linear", "cubic"]] = {}
    doses: dict[str, Annotated[str | Dose, either(Text, mapping=Dose)]] = {}
    rates: dict[str, Text] = {}
    durations: dict[str, Text] = {}
    covariates: Annotated[list[str], Names] = []
    long: LongKeys | None = None
    wide: Wide | None = None
    ignore: Annotated[list[str], Names] = []
    test: Annotated[str | Test, either(Text, mapping=Test)] | None = None
    decimal: Literal[".", ","] | None = None
    missing: Annotated[list[str], Names] = []
    time_unit: Literal["s", "min", "h", "d"] | None = None
    time_format: str | None = None
    sheet: str | None = None
    encoding: str | None = None


Optimizer = Annotated[str | dict[str, str], either(Text, mapping=dict[str, Text])]


class CrossValidate(Section):
    by: Literal["future", "trajectory"] = "future"
    folds: Annotated[Count, Field(le=10_000)] = 3


class FitKeys(Section):
    """Keys left out are chosen by `ude.fit`."""

    loss: str = "scaled"
    seed: Whole = 0
    starts: Annotated[Count, Field(le=100_000)] | None = None
    optimizer: Optimizer | None = None
    steps: Whole | None = None
    finish: Optimizer | None = None
    weight_decay: Annotated[Number, Field(ge=0)] | None = None
    holdout: Annotated[Number, Field(ge=0, lt=1)] | None = None
    horizon: bool | None = None
    shooting: Count | None = None
    collocation: bool | None = None
    batch: Count | None = None
    seconds: Positive | None = None
    cross_validate: CrossValidate | None = None
    nominal: bool | None = None


class SolverKeys(Section):
    method: str | None = None
    rtol: Annotated[Number, Field(ge=0, lt=1)] | None = None
    atol: Annotated[Number, Field(ge=0)] | None = None
    dt: Positive | None = None
    max_steps: Count | None = None
    max_events: Count | None = None
    engine: Literal["auto", "fused", "diffrax"] = "auto"
    precision: Literal["float64", "float32"] = "float64"
    device: Literal["auto", "cpu", "gpu"] = "auto"


class Attractors(Section):
    grid: dict[str, Range]
    window: Range
    until: Positive | None = None
    tolerance: Share | None = None


class ConfigKeys(Section):
    model: Model = Model()
    petab: str | None = None
    data: Data | None = None
    simulate: Simulate | None = None
    attractors: Attractors | None = None
    fit: FitKeys = FitKeys()
    solver: SolverKeys = SolverKeys()


def given_start(keys: ConfigKeys) -> float | None:
    """`data.start`, unless it is absent or a clock time. Dates count from it, so a date is 0."""
    if keys.data is None or keys.data.start is None:
        return None
    return 0.0 if DATE.match(keys.data.start) else as_number(keys.data.start)


def starting_at_zero(keys: ConfigKeys) -> ConfigKeys:
    """SBML's initial values hold at 0. This is written out, so a run folder keeps it."""
    data = keys.data or Data()
    if data.start is not None or not (keys.data or keys.simulate):
        return keys
    return keys.model_copy(update={"data": data.model_copy(update={"start": "0"})})
