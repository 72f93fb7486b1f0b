import numpy as np
import pandas as pd
import pytest

import ude
from ude.data import frames, store
from ude.data.read import read_data

CLEAN = "id,t,x,y\n007,0,1.5,1234.5\n007,0.5,,-2e-3\n7,0,3,4\n"


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8", **options):
        (tmp_path / "d.csv").write_bytes(text.encode(encoding))
        return read_data(tmp_path / "d.csv", **options)

    return from_text


def assert_clean(data):
    assert data.ids == ("007", "7")
    assert [t.tolist() for t in data.ts] == [[0, 0.5], [0]]
    np.testing.assert_array_equal(np.concatenate(data.ys), [[1.5, 1234.5], [np.nan, -2e-3], [3, 4]])


VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",,", ",NA,").replace(",", "   "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "rows end in a comma": CLEAN.replace("\n", ",\n").replace("y,\n", "y\n"),
    "title and comments": 'Run 3, by "A"\n\n# x, y in 5" pots\n'
    + CLEAN.replace("\n7", "\n#,,\n,,,\n7"),
    "units": CLEAN.replace("y\n", "y\n,(h),1/h,m2\n"),
    "headers": CLEAN.replace("id,t,x,y", "# ID , T,X ,y"),
    "header again": CLEAN.replace("\n7", "\nid,t,x,y\n7"),
    "dots and minus signs": CLEAN.replace(",,", ",.,").replace("-2", "\u22122"),
    "unsorted": "id,t,x,y\n007,0.5,,-2e-3\n7,0,3,4\n007,0,1.5,1234.5\n",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_untidy_files_read_as_the_clean_one(read, name):
    assert_clean(read(VARIANTS[name], id="id", columns=["x", "y"]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings(read, encoding):
    assert_clean(read(CLEAN.replace("x", "\u00b5"), encoding, id="id", columns=["\u00b5", "y"]))


def test_frames_and_workbooks(tmp_path):
    frame = pd.DataFrame(
        {
            "id": ["007", "007", "7"],
            "t": [0, 0.5, 0],
            "x": pd.array([1.5, None, 3]),
            "y": [1234.5, -2e-3, 4],
            "note": list("abc"),
        }
    )
    assert_clean(read_data(frame.set_index("t"), id="id"))
    pytest.importorskip("openpyxl")
    frame.to_excel(tmp_path / "d.xlsx", startrow=2)
    assert_clean(read_data(tmp_path / "d.xlsx", id="id"))


def test_a_row_of_totals_is_left_out_with_a_warning(read):
    with pytest.warns(ude.UdeWarning, match="line 5: .* totals"):
        assert_clean(read(CLEAN + "Total,0.5,4.5,1238.5\n", id="id"))


def test_a_first_row_of_padded_integers_is_not_taken_for_units(read):
    assert read("t , x \n0 , 2 \n1 , 3 \n").points == 2


def test_ids_are_text(read):
    ids = ("01", "1", "NA", "1.10", "1.1")
    assert read("id,t,x\n" + "".join(f"{id},0,1\n" for id in ids), id="id").ids == ids


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("t,x\n0,1\n1,<0.1\n", {}, r'line 3: "<0.1" in column x is not a number(.|\n)*`missing`'),
        ("t,x\n0,inf\n1,1\n", {}, "line 2: .* not a number"),
        ("t;x\n0;1,234\n", {}, r"could mean 1234 or 1.234(.|\n)*decimal"),
        ("t;x\n0;1,5\n1;2.5\n", {}, "line 3(.|\n)*one mark"),
        ("t,x\n0,1\n1,2,5\n", {}, "line 3: this row has 3 cells"),
        ("t,x\n0,1\n,2\n", {}, "line 3: .* no time"),
        ('t,x\n0,"1\n1,2\n2,3\n3,4\n', {}, "line 2: a quote"),
        ("time,x\n0,1\n", {"time": "tme"}, 'no column "tme"(.|\n)*Did you mean "time"'),
        ("t,x,x\n0,1,2\n", {}, '2 columns are named "x"'),
        ("t,x\n", {}, "no rows"),
        ("id,t,x\na,0,1\n,1,2\n", {"id": "id"}, "line 3: .* is empty"),
        ("t,x,w\n0,1,70\n1,2,71\n", {"covariates": ["w"]}, "line 3(.|\n)*inputs: {w: hold}"),
        ("t,x\n0,1\n1,2\n", {"start": 0.5}, "line 2: .* before the start"),
        ("t,x\n2024-01-01,1\n", {}, "time_unit"),
        ("t,x\n01/02/2024,1\n02/02/2024,1\n", {"time_unit": "d"}, "month first(.|\n)*time_format"),
        ("t,x\n23:00,1\n01:00,1\n", {"time_unit": "h"}, "midnight"),
    ],
)
def test_doubtful_files_are_refused_with_the_line_and_the_fix(read, text, options, message):
    with pytest.raises(ude.InputError, match=message):
        read(text, **options)


def test_options_settle_the_doubt(read):
    assert read("t;x\n0;1,234\n", decimal=",").ys[0].item() == 1.234
    assert read("t,x\n0,1\n1,<0.1\n2,-999\n", missing=["<0.1", "-999"]).points == 1


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["2024-02-28 12:00", "2024-03-01"], {}, [0, 36]),
        (["2024-02-28", "2024-03-01"], {"start": "2024-02-27"}, [24, 72]),
        (["12.01.2024", "13.01.2024"], {}, [0, 24]),
        (["01/02/2024", "02/02/2024"], {"time_format": "%d/%m/%Y"}, [0, 24]),
        (["8:30", "25:00:36"], {}, [8.5, 25.01]),
        (["12:30 AM", "1:00 PM"], {}, [0.5, 13]),
    ],
)
def test_dates_and_clock_times(read, cells, options, expected):
    data = read("t,x\n" + "".join(f"{cell},1\n" for cell in cells), time_unit="h", **options)
    assert data.ts[0].tolist() == pytest.approx(expected)


def test_a_sample_follows_a_dose_only_if_its_row_does(read):
    text = f"id,t,x,amt\na,0,,1\nb,0,5,1\nb,0,6,\na,0.3,7,\na,{3 * 0.1},,1\na,0.3,8,\n"
    data = read(text, id="id", doses={"amt": "x"})
    assert [y.ravel().tolist() for y in data.ys] == [[7, 8], [5, 6]]
    assert [d.seen_from.tolist() for d in data.doses["x"]] == [[0, 1], [1]]
    assert data.doses["x"][0].ts[1] == data.ts[0][1]


def test_infusions_overlap_and_may_mix_with_boluses(read):
    text = "t,x,amt,rate\n0,,10,5\n1,,3,1\n2,,7,\n9,1,,\n"
    data = read(text, doses={"amt": "x"}, rates={"amt": "rate"})
    (rate,), (bolus,) = data.inputs["amt"], data.doses["x"]
    assert (rate.ts.tolist(), rate.values.tolist()) == ([0, 1, 2, 4], [5, 6, 1, 0])
    assert (bolus.ts.tolist(), bolus.amounts.tolist()) == ([2], [7])


def test_an_input_that_ends_early_is_held_with_a_warning(read):
    with pytest.warns(ude.UdeWarning, match="given from 0 to 2, but needed from 0 to 5"):
        data = read("t,x,u\n2,,1\n0,,4\n1,,2\n5,1,\n", inputs={"u": "linear"})
    assert data.inputs["u"][0].values.tolist() == [4, 2, 1]


def test_stacked_trajectories_without_an_id_are_pointed_out(read):
    with pytest.warns(ude.UdeWarning, match="set `id` to Subject"):
        read("Subject,t,x\na,0,1\nb,0,2\n")


def test_a_stored_dataset_comes_back_whole(read):
    text = "id,t,x,amt,u,w\na,0,1,2,3,4\na,1,5,,6,\nb,2,7,,8,9\n"
    data = read(text, id="id", doses={"amt": "x"}, inputs={"u": "linear"}, covariates=["w"])
    back = store.restore(*store.dump(data, "d"), "d")
    assert repr(vars(back)) == repr(vars(data))
    np.testing.assert_equal(store.dump(back, "d"), store.dump(data, "d"))
    assert back.doses["x"][0].amounts.tolist() == [2] and back.covariates["w"].tolist() == [4, 9]


def test_written_text_cannot_become_a_formula(tmp_path):
    data = ude.Dataset([[0.0], [0.0]], [[-1.0], [2.0]], ids=["=1+1", "-3"], columns=["@x"])
    frame = frames.long_frame(data, frames.named(data.columns, data.ys), time="t", id="id")
    frames.write_csv(frame, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "id,t,'@x\n'=1+1,0.0,-1.0\n-3,0.0,2.0\n"
