"""The Python examples of each page run, in order."""

import re
import runpy
from pathlib import Path
from unittest import mock

import pytest

from ude.core.tableaus import METHODS
from ude.fitting.likelihoods import LIKELIHOODS
from ude.fitting.schedule import SCHEDULE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    # The page on architecture extends these.
    schedule = list(SCHEDULE)
    request.addfinalizer(lambda: SCHEDULE.__setitem__(slice(None), schedule))
    names = {"__name__": "example"}
    with mock.patch.dict(LIKELIHOODS), mock.patch.dict(METHODS):
        for example in examples(page):
            exec(compile(example, str(page), "exec", dont_inherit=True), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_the_list_of_fused_operations_is_current():
    script = runpy.run_path(str(ROOT / "scripts/list_operations.py"))
    text = script["PAGE"].read_text(encoding="utf-8")
    assert "`tan`, `tanh`" in text
    assert text == script["updated"](), "run scripts/list_operations.py"
