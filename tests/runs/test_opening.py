"""Run folders that come from someone else, or from another machine."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import yaml

import ude
from ude.cli.main import main

STORED = Path(__file__).with_name("format_1")
CODE = "m.py:make"


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Makes a stored run with one key of its config changed, and a file that must not be run."""
    monkeypatch.chdir(tmp_path)

    def make(key, value, name="ended", **state):
        run = shutil.copytree(STORED / name, Path("run"))
        home = run if name == "ended" else run / "checkpoint"
        holder = keys = yaml.safe_load((home / "config.yaml").read_text())
        *outer, last = key.split(".")
        for part in outer:
            holder = holder[part]
        holder[last] = value
        (home / "config.yaml").write_bytes(raw := yaml.safe_dump(keys, sort_keys=False).encode())
        state["config_sha256"] = hashlib.sha256(raw).hexdigest()
        stored = json.loads((home / "state.json").read_text())
        (home / "state.json").write_text(json.dumps(stored | state))
        (home / "m.py").write_text("open('ran', 'w').close()")
        (home / "other.yaml").write_text(f"model: {{python: '{CODE}', states: {{x: 1, v: 0}}}}")
        return run

    yield make
    assert not Path("ran").exists()


def status(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code


def test_a_python_model_waits_to_be_given(theirs, capsys):
    run = theirs("model", {"python": CODE})
    for command in ("predict", "discover"):
        assert status(command, run) == 2 and "--model" in capsys.readouterr().err
    assert status("export", run, "--out", "m.xml") == 2
    assert ude.compare(run).best is None
    (run / "report.safetensors").unlink()
    assert status("compare", run) == 2 and "Python code" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "value", "wanted"),
    [
        ("model", {"python": CODE}, "model.python="),
        ("data.generate.model", {"python": CODE}, "data.generate.model.python="),
        ("data.generate.model", "other.yaml", "data.generate.model="),
    ],
)
def test_resuming_waits_to_be_given_the_code(theirs, key, value, wanted, capsys):
    run = theirs(key, value, "unfinished")
    config = run / "checkpoint" / "config.yaml"
    assert status("train", config, "--out", run, "--resume") == 2
    assert wanted in capsys.readouterr().err
    with pytest.raises(ude.InputError, match=wanted):
        ude.train(config, out=run, resume=True)


def test_code_that_is_given_does_run(theirs):
    run = theirs("model", {"python": CODE}, "unfinished")
    given = [f"model.python={CODE}", "data={path: d.csv}"]
    Path("d.csv").write_text("t,x\n0,1\n1,2")
    with pytest.raises(ude.InputError, match='no function "make"'):
        ude.train(run / "checkpoint" / "config.yaml", given, out=run, resume=True)
    Path("ran").unlink()


@pytest.mark.slow
def test_the_code_that_made_the_data_is_never_needed(theirs):
    run = theirs("data.generate.model", {"python": CODE}, tables=["m.py"])
    assert status("predict", run) == 0
    found = ude.discover(ude.load(run), families=["sine"], max_terms=1)
    assert found.result.summary["test"]["points"] == 20
    assert not (found.save("formula") / "m.py").exists()


def test_a_run_from_a_gpu_opens_without_one(theirs):
    stored = json.loads((STORED / "ended" / "state.json").read_text())["fit"]
    result = ude.load(theirs("solver.device", "gpu", fit=stored | {"device": "gpu"}))
    assert result.predict().equals(ude.load(STORED / "ended").predict())
