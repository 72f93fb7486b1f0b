import errno

import pytest

import ude
from ude.runs import folder

RUN = {"summary.json": '{"format": 1}', "a.txt": "old"}


def test_a_run_is_replaced_only_when_asked_and_other_folders_never(tmp_path):
    with folder.claim(tmp_path / "run", overwrite=False) as path:
        folder.write_files(path, RUN)
    (path / "mine.txt").write_text("kept")
    with pytest.raises(ude.InputError, match="--overwrite"), folder.claim(path, overwrite=False):
        pass
    with pytest.raises(ude.InputError, match="no run"), folder.claim(tmp_path, overwrite=True):
        pass
    with folder.claim(path, overwrite=True):
        folder.write_files(path, RUN | {"a.txt": "new"})
    assert [(path / name).read_text() for name in ("a.txt", "mine.txt")] == ["new", "kept"]


def test_a_new_summary_leaves_no_results_of_the_old_one(tmp_path):
    folder.write_files(tmp_path, RUN | {"weights.safetensors": "old", "report.html": "old"})
    folder.write_results(tmp_path, {"summary.json": "{}", "simulation.csv": "new"})
    assert {p.name for p in tmp_path.iterdir()} == {"summary.json", "simulation.csv", "a.txt"}


def test_two_runs_cannot_share_a_folder_and_an_unused_one_is_removed(tmp_path):
    with (
        folder.claim(tmp_path / "run", overwrite=False) as path,
        pytest.raises(ude.InputError, match="Another run"),
        folder.claim(path, overwrite=True),
    ):
        pass
    assert not path.exists()


def test_default_folders_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for expected in ("a", "a-2"):
        with folder.claim_for("a", None, overwrite=False) as path:
            folder.write_files(path, RUN)
        assert path.parts == ("runs", expected)


def test_a_full_disk_leaves_the_old_run_whole(tmp_path):
    def fail(path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    folder.write_files(tmp_path, RUN)
    with pytest.raises(ude.UdeError, match="No space"):
        folder.write_results(tmp_path, {"summary.json": "{}", "a.txt": "new", "b.txt": fail})
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == RUN
