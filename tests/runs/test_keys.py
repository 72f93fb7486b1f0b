"""The keys of a config are a promise: one may be added here, but none renamed or removed."""

import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
SCHEMA = json.loads((ROOT / "configs" / "schema.json").read_text())
KEYS = {
    "Config": "model petab data simulate attractors fit solver",
    "Model": "parameters states networks define equations constraints events noise python sbml "
    "replace",
    "Estimated": "guess min max per pool correlated prior",
    "Observed": "value integral distribution sd size df trials lower_limit upper_limit",
    "PriorKeys": "normal lognormal",
    "NetworkSpec": "outputs hidden activation min max zero_at_zero",
    "EventKeys": "when set stop",
    "Data": "path generate time id start observe inputs doses rates durations covariates test "
    "decimal missing time_unit time_format sheet encoding long wide ignore",
    "Dose": "to by lag fraction rate duration",
    "LongKeys": "names values",
    "Wide": "names values",
    "Test": "path last ids warmup",
    "Simulate": "times trajectories seed vary",
    "Generate": "times trajectories seed vary model noise",
    "Variation": "uniform normal grid",
    "Range": "from to step",
    "Attractors": "grid window until tolerance",
    "FitKeys": "loss seed starts optimizer steps finish weight_decay holdout horizon shooting "
    "collocation batch seconds cross_validate nominal",
    "CrossValidate": "by folds",
    "SolverKeys": "method rtol atol dt max_steps max_events engine precision device",
}


def test_the_keys_are_these():
    schema = runpy.run_path(str(ROOT / "scripts" / "config_schema.py"))["json_schema"]()
    sections = {"Config": schema, **schema["$defs"]}
    found = {name: set(section["properties"]) for name, section in sections.items()}
    assert found == {name: set(keys.split()) for name, keys in KEYS.items()}
    assert schema == SCHEMA, "Run scripts/config_schema.py."


def test_an_editor_accepts_every_example():
    pages = "".join((ROOT / "docs" / f"{p}.md").read_text() for p in ("config", "data", "dosing"))
    texts = re.findall(r"```yaml\n([^`]*)```", pages)
    texts += [path.read_text() for path in (ROOT / "configs").glob("*.yaml")]
    texts.append("{model: {networks: {U: {hidden: 8}}}, data: {missing: -999}, fit: {steps: 1e3}}")
    validator = jsonschema.Draft202012Validator(SCHEMA)
    assert len(texts) > 10
    for text in texts:
        validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    ["modle: {}", "fit: {loss: logs}", "fit: {holdout: 1}", "model: {states: {x: {min: 0}}}"],
)
def test_an_editor_marks_mistakes(text):
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(yaml.safe_load(text))
