import csv
import io
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ude
from ude.data import frames

IDS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "a;=1", "a\t=1", "'=1", "'a", "#1", "# a", "-3", '="7"']


def write(path, ids, column="x"):
    data = ude.Dataset([[0.0, 1.0]] * len(ids), [[-1.0, 2.0]] * len(ids), ids=ids, columns=[column])
    frame = frames.long_frame(data, frames.named(data.columns, data.ys), time="t", id="id")
    frames.write_csv(frame, path)
    return path.read_text("utf-8")


def assert_no_formula(text):
    for separator in ",;\t":
        for row in csv.reader(io.StringIO(text), delimiter=separator):
            for cell in row:
                assert not re.match(r"\s*([=@]|[-+](?![\d.]+(e-?\d+)?([,;]|$)))", cell), cell


def test_text_cannot_become_a_formula_and_reads_back(tmp_path):
    text = write(tmp_path / "out.csv", IDS, "@x")
    assert text.startswith("id,t,'@x\n'=1+1,0.0,-1.0\n") and "\n-3,0.0" in text
    assert_no_formula(text)
    back = ude.read_data(tmp_path / "out.csv", id="id")
    assert (list(back.ids), back.columns) == (IDS, ("@x",))


@pytest.mark.filterwarnings("error")
def test_any_ids_read_back(tmp_path):
    name = st.text("=+-@'\"#;, \ta1", min_size=1, max_size=5).map(str.strip).filter(bool)

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.lists(name, min_size=1, max_size=4, unique=True))
    def check(ids):
        assert_no_formula(write(tmp_path / "out.csv", ids))
        assert list(ude.read_data(tmp_path / "out.csv", id="id").ids) == ids

    check()


def test_numbers_that_are_held_as_text_stay_numbers():
    frames.write_csv(pd.DataFrame({"a": ["-1e-3", "1;-2"]}), text := io.StringIO())
    assert text.getvalue() == "a\n-1e-3\n1;-2\n"
