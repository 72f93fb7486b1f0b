import re
from pathlib import Path

import pytest

import ude
from ude.api.simulate import ensemble
from ude.runs import schema
from ude.runs.config import read_config
from ude.runs.setup import prepare

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = [
    pytest.param(match[1], match[2], id=f"{page}-{number}")
    for page in ("config", "data", "dosing", "delays", "observations")
    for number, match in enumerate(
        re.finditer(
            r"(?:```csv\n([^`]*)```\s*)?```yaml\n([^`]*)```",
            (ROOT / "docs" / f"{page}.md").read_text(),
        )
    )
]


@pytest.fixture
def written(tmp_path, table, text):
    (tmp_path / "c.yaml").write_text(text)
    config = read_config(tmp_path / "c.yaml")
    if table:
        (tmp_path / config.keys.data.path).write_text(table)
    return config


@pytest.mark.filterwarnings("error::ude.UdeWarning")
@pytest.mark.parametrize(("table", "text"), EXAMPLES)
def test_each_example_is_a_valid_config(written, text):
    if written.keys.data is None:
        assert len(ensemble(written)[1]) == (300 if "trajectories" in text else 1)
    else:
        setup = prepare(written)
        assert setup.data.points > 3 and setup.options()["seed"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("table", "text"), [e for e in EXAMPLES if "data:" in e.values[1]])
def test_each_example_fits(written):
    summary = ude.train(written.document.file).summary
    assert summary["failed_trajectories"] == 0 and summary["engine"] == "fused"


def test_every_key_is_in_the_reference():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "config.md").read_text()))
    sections = [kind for kind in vars(schema).values() if hasattr(kind, "model_fields")]
    keys = {field.alias or name for kind in sections for name, field in kind.model_fields.items()}
    assert keys - words == set()
