"""Workbooks, Parquet files and DataFrames, whose cells have types of their own."""

import datetime
import decimal
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import ude
from ude.data import sheets

ROWS = [["id", "t", "x"], ["007", 0, 1.234], ["007", 1, 2.5]]


@pytest.fixture
def workbook(tmp_path):
    def write(change=lambda page: None, **pages):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in (pages or {"data": ROWS}).items():
            page = book.create_sheet(title)
            for row in rows:
                page.append(row)
        change(page)
        book.save(tmp_path / "d.xlsx")
        return tmp_path / "d.xlsx"

    return write


def assert_clean(source, **options):
    data = ude.read_data(source, id="id", **options)
    assert (data.ids, data.ts[0].tolist()) == (("007",), [0, 1])
    assert data.ys[0].tolist() == [[1.234], [2.5]]


def rewrite(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))
    return path


def test_the_sheet_with_the_times_is_found_and_two_such_need_a_name(workbook):
    assert_clean(workbook(about=[["t", "hours"], ["x", "grams"]], data=ROWS, empty=[]))
    path = workbook(first=ROWS[:2], second=ROWS)
    with pytest.raises(ude.InputError, match="`sheet`: first, second"):
        ude.read_data(path)
    assert_clean(path, sheet="Second")
    with pytest.raises(ude.InputError, match='Did you mean "second"'):
        ude.read_data(path, sheet="secnd")


def test_text_with_a_decimal_comma_does_not_change_the_numbers_beside_it(workbook):
    rows = [*ROWS[:2], ["007", 1, "2,5"]]
    assert_clean(workbook(data=rows))
    assert_clean(workbook(), decimal=",")
    assert_clean(pd.DataFrame(rows[1:], columns=rows[0]))


def test_an_id_is_read_as_it_is_shown(workbook):
    def as_numbers(page):
        for row in (2, 3):
            page.cell(row, 1, 7).number_format = "000"

    assert_clean(workbook(as_numbers))
    with pytest.warns(ude.UdeWarning, match="belongs to the one above"):
        assert_clean(workbook(lambda page: page.merge_cells("A2:A3")))


def test_a_formula_needs_its_saved_value(workbook):
    path = workbook(data=[*ROWS[:2], ["007", 1, "=5/2"]])
    with pytest.raises(ude.InputError, match=r'line 3: "=5/2"(.|\n)*no saved value'):
        ude.read_data(path, id="id")
    with zipfile.ZipFile(path) as archive:
        page = archive.read("xl/worksheets/sheet1.xml")
    empty = page[page.index(b"</f>") : page.index(b"</c>", page.index(b"</f>"))]
    assert_clean(rewrite(path, empty, b"</f><v>2.5</v>"))


def test_clock_times_and_durations(workbook):
    times = [datetime.time(8, 30), datetime.timedelta(hours=25), datetime.datetime(1900, 1, 2, 6)]
    path = workbook(data=[["t", "x"], *([t, 1] for t in times)])
    assert ude.read_data(path, time_unit="h").ts[0].tolist() == [8.5, 25, 54]


def test_the_size_that_a_sheet_claims_is_not_believed(workbook):
    assert_clean(rewrite(workbook(), b'ref="A1:C3"', b'ref="A1:B2"'))
    assert_clean(rewrite(workbook(), b'ref="A1:C3"', b'ref="A1:XFD1048576"'))


def test_a_workbook_cannot_explode(workbook, monkeypatch):
    with pytest.raises(ude.InputError, match=r"unpacks to 30 MB(.|\n)*\.csv"):
        ude.read_data(rewrite(workbook(), b"<sheetData>", b"<sheetData>" + b" " * 30 * 2**20))
    monkeypatch.setattr(sheets, "MAX_CELLS", 10_000)
    with pytest.raises(ude.InputError, match="over 10,000 cells"):
        ude.read_data(workbook(lambda page: page.cell(3, 16_000, "far")))


def test_damaged_files_say_so(workbook, tmp_path):
    with pytest.raises(ude.InputError, match="damaged"):
        ude.read_data(rewrite(workbook(), b"</sheetData>", b""))
    (tmp_path / "d.parquet").write_bytes(pd.DataFrame({"t": [0], "x": [1]}).to_parquet()[:-20])
    with pytest.raises(ude.InputError, match="Parquet file cannot be read"):
        ude.read_data(tmp_path / "d.parquet")


def test_parquet_keeps_its_types(tmp_path):
    frame = pd.DataFrame(
        {
            "id": pd.Categorical(["007", "007"]),
            "t": pd.to_datetime(["2024-03-31 01:30", "2024-03-31 03:30"]).tz_localize("CET"),
            "x": [decimal.Decimal("1.234"), decimal.Decimal("2.500")],
        }
    )
    frame.set_index("id").to_parquet(tmp_path / "d.parquet")
    assert_clean(tmp_path / "d.parquet", time_unit="h")
    assert_clean(frame.assign(t=pd.to_timedelta([0, 1], "h")), time_unit="h", decimal=",")


def test_single_precision_and_long_integers():
    single = np.array([[0.1, 2], [0.3, -999.9]], np.float32)
    frame = pd.DataFrame(single, columns=["t", "x"]).assign(id=pd.array([2**60, 2**60 + 1]))
    data = ude.read_data(frame, id="id", missing=["-999.9"])
    assert (data.ids, data.t0.tolist()) == ((str(2**60), str(2**60 + 1)), [0.1, 0.3])
    assert data.points == 1
