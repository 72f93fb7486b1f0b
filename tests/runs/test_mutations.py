"""Damaged configs and tables are read, or refused with a message. Nothing else may happen."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ude
from ude.runs.config import read_config
from ude.runs.setup import prepare

FILES = {
    "c.yaml": "model:\n  parameters: {k: {guess: 1, min: 0}}\n  states: {A: 0}\n  equations:\n"
    "    A: -k*A + u\ndata:\n  path: d.csv\n  id: id\n  inputs: {u: linear}\n  doses: {amt: A}\n"
    "  observe: {c: A/w}\n  test: {last: 0.3}\n",
    "d.csv": "id,t,w,u,amt,c\na,0,2,1,10,\na,1,2,,,4.5\na,2,2,3,,2.5\nb,0,3,0,5,1\nb,4,3,1,,0.5\n",
}
PIECES = [*",;\t\n\"'#:{}[]()-*&!|. 0t", "", "1e999", "nan", "null", "2024-01-01", "12:30", "<<: "]


@pytest.mark.filterwarnings("ignore::ude.UdeWarning")
@pytest.mark.parametrize("name", FILES)
def test_damage_gives_a_clear_error_or_none(tmp_path, name):
    words = re.findall(r"\w+|\W", FILES[name])
    edits = st.dictionaries(st.integers(0, len(words) - 1), st.sampled_from(PIECES), max_size=3)

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(edits)
    def attempt(changes):
        for file, text in FILES.items():
            (tmp_path / file).write_text(text)
        (tmp_path / name).write_text("".join(changes.get(i, w) for i, w in enumerate(words)))
        with contextlib.suppress(ude.InputError) if changes else contextlib.nullcontext():
            assert prepare(read_config(tmp_path / "c.yaml")).parts.states

    attempt()
