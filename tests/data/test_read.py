import numpy as np
import pandas as pd
import pytest

import ude
from ude.data import store
from ude.data.read import read_data

CLEAN = "id,t,x,y\n007,0,1.5,1234.5\n007,0.5,,-2e-3\n7,0,3,4\n"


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
    "units with digits": CLEAN.replace("y\n", "y\n,h,1,x10-3\n"),
    "comments after values": CLEAN.replace("3,4", "3,4  # late, by 5 min"),
    "comments after spaces": CLEAN.replace(",,", ",NA,")
    .replace(",", " ")
    .replace(" 4", " 4 # a 5"),
    "headers": CLEAN.replace("id,t,x,y", "# ID , T,X ,y"),
    "header again": CLEAN.replace("\n7", "\nid,t,x,y\n7"),
    "dots and minus signs": CLEAN.replace(",,", ",.,").replace("-2", "\u22122"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "long preamble": "gain,7\n" * 400 + CLEAN,
    "header in two rows": CLEAN.replace("id,t,x,y", "id,t,Level,\n,,x,y"),
    "header and units again": CLEAN.replace("\n7", "\nid,t,x,y\n7").replace("y\n", "y\n,h,g,g\n"),
    "note beside": CLEAN.replace("\n", ",,\n").replace("4,,", "4,,cloudy") + ",,,,,see book\n",
    "note of two lines": CLEAN.replace("\n", ",\n")
    .replace("y,", "y,note")
    .replace("4,", '4,"thin, pale,\ncold, wet,\nand late"'),
    "ids marked as text": CLEAN.replace("007", '="007"'),
    "odd spaces": CLEAN.replace("1234", "\u200e1\u202f234").replace("7,", "7\u00a0,"),
    "dashes": CLEAN.replace(",,", ",\u2014,").replace("-2", "\u20132"),
    "Fortran": CLEAN.replace("2e-3", "0.2D-02"),
    "zeros at the end": CLEAN + "\0" * 20,
    "unsorted": "id,t,x,y\n007,0.5,,-2e-3\n7,0,3,4\n007,0,1.5,1234.5\n",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", VARIANTS)
def test_untidy_files_read_as_the_clean_one(read, name):
    assert_clean(read(VARIANTS[name], id="id", columns=["x", "y"]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings(read, encoding):
    assert_clean(read(CLEAN.replace("x", "\u00b5"), encoding, id="id", columns=["\u00b5", "y"]))


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1251", "\u043a\u043e\u0442"), ("cp1250", "\u0165a"), ("shift_jis", "\u8868\u3001")],
)
def test_other_encodings_are_pointed_out_and_can_be_named(tmp_path, encoding, name):
    (path := tmp_path / "d.csv").write_text(f"id,t,x\n{name},0,1\n", encoding)
    if encoding == "cp1251":  # it is valid as Windows-1252 too
        assert read_data(path, id="id").ys[0].tolist() == [[1]]
    else:
        with pytest.raises(ude.InputError, match="set `encoding`"):
            read_data(path, id="id")
    assert read_data(path, id="id", encoding=encoding).ids == (name,)
    path.write_text(f"id,t,x\n{name},0,1\n", "utf-8")
    assert read_data(path, id="id", encoding=encoding).ids == (name,)
    with pytest.raises(ude.InputError, match='no encoding "hex"'):
        read_data(path, id="id", encoding="hex")


def test_a_hash_inside_a_row_starts_no_comment(read):
    data = read("t,note,x,id\n0,vial 3 # b,5,rat #1\n0,,6,rat #2\n", id="id", columns=["x"])
    assert (data.ids, data.first.tolist()) == (("rat #1", "rat #2"), [[5], [6]])


def test_truth_values_are_numbers(read):
    data = read("t,x,u\n0,1,TRUE\n1,2,false\n", inputs={"u": "hold"})
    assert data.inputs["u"][0].values.tolist() == [1, 0]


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
    frame.to_excel(tmp_path / "d.xlsx", startrow=2)
    assert_clean(read_data(tmp_path / "d.xlsx", id="id"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Total,0.5,4.5,1238.5\n", "line 5: .* totals"),
        (CLEAN + "Mean,,2.25,413\nSD,,1.1,712\n", "line 5: .* totals"),
        (CLEAN + "\nSource: book 3, page 4\n", "line 6: .* notes"),
        (CLEAN.replace("\n007,0.5", "\n,0.5"), "line 3: .* belongs to the one above"),
        (CLEAN.replace("\n", ",\n").replace("4,\n", "4,5\n"), "line 4: the numbers to the right"),
        (
            CLEAN.replace(",x", ",,x").replace(",0,", ",0,9,").replace(",,-", ",9,,-"),
            "column 3 has",
        ),
    ],
)
def test_what_is_left_out_or_filled_in_is_mentioned(read, text, message):
    with pytest.warns(ude.UdeWarning, match=message):
        assert_clean(read(text, id="id", columns=["x", "y"]))


def test_a_first_row_of_padded_integers_is_not_taken_for_units(read):
    assert read("t , x \n0 , 2 \n1 , 3 \n").points == 2


@pytest.mark.parametrize(
    "ids",
    [
        ("01", "1", "NA", "1.10", "1.1"),
        ("1e3", "1000", "nan", "None", "null", "-", ".", "TRUE", "true", "2024-01-01", "1:30"),
        ("12345678901234567890", "12345678901234567891"),
        ("#1", "#2"),
        ("mean", "a", "total"),
    ],
)
@pytest.mark.parametrize("end", ["", ",", ",,"])
def test_ids_are_text_and_no_column_shifts(read, ids, end):
    rows = (f"{id},{t},{i}{end}\n" for i, id in enumerate(ids) for t in (0, 1))
    data = read("id,t,x\n" + "".join(rows), id="id")
    assert data.ids == ids and data.first.ravel().tolist() == list(range(len(ids)))
    assert all(t.tolist() == [0, 1] for t in data.ts)


def test_an_accent_is_one_letter_however_it_is_stored(read):
    assert read("id,t,x\n\u00e9,0,1\ne\u0301,1,2\n", id="id").ids == ("\u00e9",)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("t,x\n0,1\n1,<LOQ\n", {}, r'line 3: "<LOQ" in column x is not a number(.|\n)*`missing`'),
        ("t,x\npredose,<0.1\n1,2\n", {}, 'line 2: "predose"'),
        ("t,x\npredose,BLQ\n1,2\n", {}, 'line 2: "predose"'),
        ("t,x\n0 h,\n1,2\n", {}, 'line 2: "0 h"'),
        ("t,x,y\n0,1,BLQ\n1,2,BLQ\n", {}, 'line 2: "BLQ"(.|\n)*limit of detection'),
        ("x,t\n1,0\n#DIV/0!,1\n", {}, 'line 3: "#DIV/0!"'),
        ("t,x\n0,1\n#####,2\n", {}, 'line 3: "#####"'),
        ("id,t,x\na,0,1\n#1-b,0,1\n", {"id": "id"}, "line 3: .* an id or the start of a comment"),
        ('t,x,note\n0,1,a\n1,2,"\n2,3,"\n3,4,\n', {}, "line 3: a quote"),
        ('t,x,note\n0,1,"a\n1,2,b\n', {}, "line 2: a quote"),
        ("t,x\n0,1\n1,2\n\nt,x,y\n0,3,4\n", {}, "line 1: a table starts here, .* on line 5"),
        ("t;x\n0.5;1,234\n", {}, r"could mean 1234 or 1.234"),
        ("t,x\n0,1\n1,2\n", {"start": "0,500"}, "not a time"),
        ("t,x\n0,inf\n1,1\n", {}, "line 2: .* not a number"),
        ("t;x\n0;1,234\n", {}, r"could mean 1234 or 1.234(.|\n)*decimal"),
        ("t;x\n0;1,5\n1;2.5\n", {}, "line 3(.|\n)*one mark"),
        ("t,x\n0,1\n1,2,5\n", {}, "line 3: this row has 3 cells"),
        ("t,x\n0,1\n,2\n", {}, "line 3: .* no time"),
        ('t,x\n0,"1\n1,2\n2,3\n3,4\n', {}, "line 2: a quote"),
        ("time,x\n0,1\n", {"time": "tme"}, 'no column "tme"(.|\n)*Did you mean "time"'),
        ("t (h),x (g)\n0,1\n1,2\n", {}, r'no column "t"(.|\n)*: t \(h\), x \(g\)'),
        ("t (h)\tx\n0\t1\n1\t2\n", {}, r'no column "t"(.|\n)*: t \(h\), x'),
        ('"t" "x"\n"1" 0 5\n"2" 1 6\n', {}, "line 2(.|\n)*row.names = FALSE"),
        ("t,x\n5-Mar,1\n9-Mar,2\n", {"time_unit": "d"}, "line 2(.|\n)*`time_format`"),
        ("t,x\n1e308,1\n", {"time_unit": "d", "time_format": "excel"}, "line 2: .* not a date"),
        pytest.param("t,x\n0," + "1" * 200_000, {}, "line 2: a cell has over", id="long cell"),
        ("t,x,x\n0,1,2\n", {}, '2 columns are named "x"'),
        ("t,x\n", {}, "no rows"),
        ("id,t,x\na,0,1\n,1,2\na,2,3\n", {"id": "id"}, "line 3: .* is empty"),
        ("t,x,w\n0,1,70\n1,2,71\n", {"covariates": ["w"]}, "line 3(.|\n)*inputs: {w: hold}"),
        ("t,x\n0,1\n1,2\n", {"start": 0.5}, "line 2: .* before the start"),
    ],
)
def test_doubtful_files_are_refused_with_the_line_and_the_fix(read, text, options, message):
    with pytest.raises(ude.InputError, match=message):
        read(text, **options)


def test_options_settle_the_doubt(read):
    assert read("t;x\n0;1,234\n", decimal=",").ys[0].item() == 1.234
    assert read("t,x\n5-Mar,1\n9-Apr,2\n", time_unit="d", time_format="%d-%b").ts[0][1] == 35
    assert read("t,x\n0,1\n1,<0.1\n2,-999\n", missing=["<0.1", "-999"]).points == 1
    assert read("t;x\n0;1,5\n1;-999,00\n", missing=-999).points == 1


def test_a_sample_follows_a_dose_only_if_its_row_does(read):
    text = f"id,t,x,amt\na,0,,1\nb,0,5,1\nb,0,6,\na,0.3,7,\na,{3 * 0.1},,1\na,0.3,8,\n"
    data = read(text, id="id", doses={"amt": "x"})
    assert [y.ravel().tolist() for y in data.ys] == [[7, 8], [5, 6]]
    assert [d.seen_from.tolist() for d in data.doses["x"]] == [[0, 1], [1]]
    assert data.doses["x"][0].ts[1] == data.ts[0][1]


@pytest.mark.parametrize(
    ("dose", "sample"),
    [(3 * 0.1, 0.3), (0.3, 3 * 0.1), (sum([0.01] * 9999), 99.99), (1900.1 + 0.1 + 0.1, 1900.3)],
)
def test_times_that_differ_by_rounding_are_one(read, dose, sample):
    data = read(f"t,x,amt\n{dose - 99},1,\n{dose},,1\n{sample},2,\n", doses={"amt": "x"})
    assert data.doses["x"][0].ts.tolist() == [data.ts[0][1]]
    assert data.doses["x"][0].seen_from.tolist() == [1]


def test_early_times_in_a_long_record_stay_apart(read):
    times = [0, *(10.0**k for k in range(-8, 12))]
    assert read("t,x\n" + "".join(f"{t},1\n" for t in times)).ts[0].tolist() == times


def test_infusions_overlap_and_may_mix_with_boluses(read):
    text = "t,x,amt,rate\n0,,10,5\n1,,3,1\n2,,7,\n9,1,,\n"
    data = read(text, doses={"amt": "x"}, rates={"amt": "rate"})
    (rate,), (bolus,) = data.inputs["amt"], data.doses["x"]
    assert (rate.ts.tolist(), rate.values.tolist()) == ([0, 1, 2, 4], [5, 6, 1, 0])
    assert (bolus.ts.tolist(), bolus.amounts.tolist()) == ([2], [7])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("key", "value"), [("rates", 1e-320), ("rates", 1e20), ("durations", 1e-20)]
)
def test_an_infusion_that_rounding_would_lose_is_refused(read, key, value):
    with pytest.raises(ude.InputError, match=r"line 3: .* too short or too long"):
        read(f"t,x,amt,r\n0,1,,\n5,,10,{value}\n", doses={"amt": "x"}, **{key: {"amt": "r"}})


def test_an_input_that_ends_early_is_held_with_a_warning(read):
    with pytest.warns(ude.UdeWarning, match="given from 0 to 2, but needed from 0 to 5"):
        data = read("t,x,u\n2,,1\n0,,4\n1,,2\n5,1,\n", inputs={"u": "linear"})
    assert data.inputs["u"][0].values.tolist() == [4, 2, 1]


def test_a_stored_dataset_comes_back_whole(read):
    text = "id,t,x,amt,u,w\na,0,1,2,3,4\na,1,5,,6,\nb,2,7,,8,9\n"
    data = read(text, id="id", doses={"amt": "x"}, inputs={"u": "linear"}, covariates=["w"])
    back = store.restore(*store.dump(data, "d"), "d")
    assert repr(vars(back)) == repr(vars(data))
    np.testing.assert_equal(store.dump(back, "d"), store.dump(data, "d"))
    assert back.doses["x"][0].amounts.tolist() == [2] and back.covariates["w"].tolist() == [4, 9]
