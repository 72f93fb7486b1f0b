"""Real processes, ended by real signals, and then resumed."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ude

pytestmark = pytest.mark.slow
CONFIG = (Path(__file__).parents[1] / "logistic_network.yaml").read_text()
FITS = {"marquardt": "fit={starts: 3}", "adam": "fit={steps: 8000, batch: 3, finish: lbfgs}"}
# Saving at every step puts many kills in the middle of a save.
EAGER = "from ude.runs import checkpoint as c; c.SOONEST = c.LATEST = 0\n"


def launch(folder, *arguments, prelude="", verb="train"):
    code = f"{prelude}from ude.cli.main import main; main()"
    command = [sys.executable, "-c", code, verb, "c.yaml", *arguments]
    with open(folder / "log", "w") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def wait(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.002)


def saves(file, count):
    """A condition that holds once the file has been replaced so many times."""
    seen = set()

    def condition():
        seen.add(file.stat().st_mtime_ns if file.exists() else None)
        return len(seen) > count

    return condition


@pytest.fixture(scope="module", params=FITS)
def whole(request, tmp_path_factory):
    folder, fit = tmp_path_factory.mktemp("runs"), FITS[request.param]
    (folder / "c.yaml").write_text(CONFIG)
    assert launch(folder, fit, "--out", "whole").wait() == 0
    return folder, fit


def assert_resumes_to_the_whole(folder, fit, name):
    assert launch(folder, fit, "--out", name, "--resume").wait() == 0, (folder / "log").read_text()
    run, whole = folder / name, folder / "whole"
    assert {p.name for p in run.iterdir()} == {p.name for p in whole.iterdir()}
    for file in ("weights.safetensors", "predictions.csv"):
        assert (run / file).read_bytes() == (whole / file).read_bytes()


@pytest.mark.promise("marquardt")
def test_ten_kills_change_nothing(whole):
    (folder, fit), rng = whole, random.Random(0)
    home = folder / "killed" / "checkpoint"
    moments = [home.exists]
    moments += [saves(home / "progress.safetensors", rng.randint(4, 30)) for _ in range(7)]
    moments += [lambda: any(home.parent.glob(".writing-*")), (home.parent / "summary.json").exists]
    for moment in moments:
        process = launch(folder, fit, "--out", "killed", "--resume", prelude=EAGER)
        wait(process, moment)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        assert process.wait() == -signal.SIGKILL, (folder / "log").read_text()
    assert_resumes_to_the_whole(folder, fit, "killed")


def test_signals_save_the_best_so_far_and_change_nothing(whole):
    folder, fit = whole
    home = folder / "stopped" / "checkpoint"
    for number in (signal.SIGINT, signal.SIGTERM):
        process = launch(folder, fit, "--out", "stopped", "--resume", prelude=EAGER)
        wait(process, saves(home / "progress.safetensors", 40))
        process.send_signal(number)
        assert process.wait() == 1 and "--resume" in (folder / "log").read_text()
    with pytest.warns(ude.UdeWarning, match="has not ended"):
        assert ude.load(home).summary["stopped"]
    assert_resumes_to_the_whole(folder, fit, "stopped")


def test_a_spent_budget_can_be_raised(whole):
    folder, fit = whole
    assert launch(folder, fit, "fit.seconds=0.05", "--out", "short").wait() == 0
    assert json.loads((folder / "short" / "summary.json").read_text())["stopped"]
    assert_resumes_to_the_whole(folder, fit, "short")


@pytest.mark.promise("train-fused")
@pytest.mark.parametrize("engine", ["fused", "diffrax"])
@pytest.mark.parametrize("verb", ["train", "simulate"])
def test_a_signal_ends_a_solve_that_would_take_hours(verb, engine, tmp_path):
    (tmp_path / "d.csv").write_text("t,x\n0,1\n2e8,0\n")
    (tmp_path / "c.yaml").write_text(
        "model:\n  parameters: {k: {guess: 1}}\n  states: {x: 1, v: 0}\n"
        "  equations: {x: v, v: -k*x}\ndata: {path: d.csv}\n"
        f"solver: {{engine: {engine}, max_steps: 2000000000}}"
    )
    process = launch(tmp_path, "--out", "run", verb=verb)
    try:
        wait(process, (tmp_path / "run").exists)
        time.sleep(30)  # for it to compile
        with pytest.raises(ude.InputError, match="Another run"):
            ude.train(tmp_path / "c.yaml", out=tmp_path / "run", overwrite=True)
        assert process.poll() is None
        process.send_signal(signal.SIGTERM if verb == "train" else signal.SIGINT)
        assert process.wait(20) == 1
        assert ("--resume" if verb == "train" else "Interrupted") in (tmp_path / "log").read_text()
    finally:
        process.kill()
