"""Runs that the first release wrote. Every later one must read them, so never write them anew.

They fit a damped pendulum, whose restoring force is -x + U(x), to generated data.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
from scipy.integrate import solve_ivp

import ude

STORED = Path(__file__).with_name("format_1")
ENDED, UNFINISHED = STORED / "ended", STORED / "unfinished"
SUMMARY = json.loads((ENDED / "summary.json").read_text())


def key_paths(value, at=()):
    inner = value.items() if isinstance(value, dict) else ()
    return {at}.union(*(key_paths(each, (*at, key)) for key, each in inner))


def test_it_predicts_what_it_did_and_what_is_true():
    result, table = ude.load(ENDED), pd.read_csv(ENDED / "predictions.csv")
    assert result.summary["parameters"] == SUMMARY["parameters"]
    assert key_paths(result.summary) >= key_paths(SUMMARY)
    train = table[table["split"] == "train"]
    found = result.predict()[["x", "v"]].to_numpy()
    np.testing.assert_allclose(found, train[["x", "v"]], atol=1e-5)

    ts = train["t"].unique()
    truth = [
        solve_ivp(lambda t, y: (y[1], -np.sin(y[0]) - 0.3 * y[1]), ts[[0, -1]], (x, 0), t_eval=ts)
        for x in (1, 2)
    ]
    np.testing.assert_allclose(found, np.concatenate([each.y.T for each in truth]), atol=0.03)


def test_it_is_compared_from_its_stored_view():
    row = ude.compare(ENDED).to_frame().iloc[0]
    assert row["test_rmse"] == pytest.approx(SUMMARY["test"]["rmse"])
    assert row["c"] == SUMMARY["parameters"]["c"]


def test_a_checkpoint_gives_its_estimates():
    with pytest.warns(ude.UdeWarning, match="has not ended"):
        summary = ude.load(UNFINISHED).summary
    assert summary["stopped"] and summary["train"]["sse"] == pytest.approx(1.502297, rel=1e-4)


@pytest.mark.promise
def test_a_run_that_is_saved_today_holds_all_that_it_did(tmp_path):
    new = ude.load(ENDED).save(tmp_path / "run")
    for old in ENDED.iterdir():
        file = new / old.name
        if old.suffix == ".json":
            then, now = (json.loads(each.read_text()) for each in (old, file))
            assert now["format"] == 1 and key_paths(now) >= key_paths(then)
        elif old.suffix == ".safetensors":
            then, now = (safetensors.safe_open(each, "numpy") for each in (old, file))
            assert now.metadata() == {"ude_format": "1"} and {*now.keys()} >= {*then.keys()}
        else:
            assert file.read_text().splitlines()[0] == old.read_text().splitlines()[0]


@pytest.mark.promise
def test_other_code_does_not_resume_it(tmp_path):
    run = shutil.copytree(UNFINISHED, tmp_path / "run")
    with pytest.raises(ude.InputError, match=r"written by other code(.|\n)*ude's source was"):
        ude.train(run / "checkpoint" / "config.yaml", out=run, resume=True)
