"""The Python examples of each page run, in order."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

from ude.cli.main import main
from ude.core.tableaus import METHODS
from ude.fitting.likelihoods import LIKELIHOODS
from ude.fitting.schedule import SCHEDULE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(ROOT if page.parent == ROOT else tmp_path)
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


@pytest.mark.promise
def test_the_tutorial_gives_what_it_says(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "configs" / "data" / "pendulum.csv", tmp_path)
    for name, text in re.findall(r"`(\w+\.yaml)`:\n\n```yaml\n(.*?)```", page, re.S):
        Path(name).write_text(text)
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines():
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line)[1:])
    printed = capsys.readouterr().out
    assert re.search(r"friction = 0\.079\d+\*speed\*abs\(speed\)", printed)
    assert '"formula", which has no network, has the least test error' in printed
    exec(re.findall(r"```py\n(.*?)```", page, re.S)[0], {})

    def swing(t, y):
        return y[1], -9.81 / 0.75 * np.sin(y[0]) - 0.08 * y[1] * abs(y[1])

    found = pd.read_csv("forecast.csv")
    truth = solve_ivp(swing, (0, 20), [2, 0], t_eval=found["time"], rtol=1e-9).y[0]
    assert ((found["angle_lower"] < truth) & (truth < found["angle_upper"])).all()
    assert (found["angle_upper"] - found["angle_lower"]).max() < 0.15
