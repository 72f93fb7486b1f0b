import datetime

import pytest

import ude


def table(cells):
    return "t,x\n" + "".join(f'"{cell}",1\n' for cell in cells)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("cells", "options", "hours"),
    [
        (["2024-02-28 12:00", "2024-03-01"], {}, [0, 36]),
        (["2024-02-28", "2024-03-01"], {"start": "2024-02-27"}, [24, 72]),
        (["2024-02-28", "2024-03-01"], {"start": datetime.date(2024, 2, 27)}, [24, 72]),
        (["12.01.2024", "13.01.2024"], {}, [0, 24]),
        (["1/12/2024 11:00 PM", "1/13/2024 1:30 AM"], {}, [0, 2.5]),
        (["1/12/24", "1/13/24 1:30", "1/13/24 2:00:36"], {}, [0, 25.5, 26.01]),
        (["31-Jan-24", "2-Feb-24"], {}, [0, 48]),
        (["31 Jan 2024", "2 Feb 2024"], {}, [0, 48]),
        (["Jan 31, 2024", "Feb 2, 2024"], {}, [0, 48]),
        (["01/02/2024", "02/02/2024"], {"time_format": "%d/%m/%Y"}, [0, 24]),
        (["2024-03-31T01:00+01:00", "2024-03-31T04:00+02:00"], {}, [0, 2]),
        (["2024-03-31 01:00:00 UTC", "2024-03-31 04:00:00 UTC"], {}, [0, 3]),
        (["2024-01-01T09:00Z"], {"start": "2024-01-01 08:00+01:00"}, [2]),
        (["45321.33333333", "45323.85416667"], {"time_format": "excel"}, [0, 60.5]),
        (["45321.5"], {"time_format": "excel", "start": "2024-01-30"}, [12]),
        (["1700000000", "1700005400"], {"time_format": "unix"}, [0, 1.5]),
        (["20240131", "20240201"], {"time_format": "%Y%m%d"}, [0, 24]),
        (["8:30", "25:00:36"], {}, [8.5, 25.01]),
        (["26:00", "2:00"], {}, [2, 26]),
        (["-0:15", "0:30"], {}, [-0.25, 0.5]),
        (["8:30", "10:00"], {"start": "8:00"}, [8.5, 10]),
        (["12:30 AM", "1:00 PM"], {}, [0.5, 13]),
        (["30:00", "90:00"], {"time_format": "%M:%S"}, [0.5, 1.5]),
        (["00:03.6", "30:00.0"], {}, [0.001, 0.5]),
        (["0 days 01:30:00", "2 days 00:00:00"], {}, [1.5, 48]),
    ],
)
def test_dates_and_clock_times(read, cells, options, hours):
    assert read(table(cells), time_unit="h", **options).ts[0].tolist() == pytest.approx(hours)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["2024-01-01"], {"time_unit": None}, "time_unit"),
        (["01/02/2024", "02/02/2024"], {}, "month first(.|\n)*time_format"),
        (["01/02/24", "02/02/24"], {}, "time_format"),
        (["28 Feb 08:00", "1 Mar 08:00"], {}, "time_format"),
        (["2024-01-01", "now"], {}, "line 3: .* not a date"),
        (["2024-01-01 08:00+01:00", "2024-01-01 09:00"], {}, "line 3: .* no time zone"),
        (["2024-01-01 08:00+01:00"], {"start": "2024-01-01 07:00"}, "no time zone"),
        (["45321", "45323"], {}, "time_format: excel"),
        (["1700000000", "1700005400"], {}, "time_format: unix"),
        (["20240131", "20240201"], {}, 'time_format: "%Y%m%d"'),
        (["23:00", "01:00"], {}, "line 3(.|\n)*midnight"),
        (["23:00", "01:00"], {"time_format": "%H:%M"}, "midnight"),
        (["23h00", "01h00"], {"time_format": "%Hh%M"}, "midnight"),
        (["0:30", "1:00"], {"time_unit": "s"}, "minutes and seconds(.|\n)*time_format"),
    ],
)
def test_doubtful_times_name_the_key_that_settles_them(read, cells, options, message):
    with pytest.raises(ude.InputError, match=message):
        read(table(cells), **{"time_unit": "h"} | options)


@pytest.mark.parametrize(
    ("days", "hours"),
    [(["2024-01-30", "2024-01-31"], [0, 25.5]), (["30.01.2024", "31.01.2024"], [0, 25.5])],
)
def test_a_date_and_a_clock_time_in_two_columns(read, days, hours):
    text = f"Date,Time,x\n{days[0]},08:00,1\n{days[1]},09:30,2\n"
    data = read(text, time="date + time", time_unit="h")
    assert (data.ts[0].tolist(), data.columns) == (hours, ("x",))
    with pytest.raises(ude.InputError, match=r"time: Date \+ time"):
        read(text, time="time", time_unit="h")
    with pytest.warns(ude.UdeWarning, match=r"time: date \+ Time"):
        read(text, time="date", time_unit="h")


def test_a_count_of_days_and_a_clock_time(read):
    data = read("day,at,x\n0,23:00,1\n1,01:30,2\n", time="day + at", time_unit="h")
    assert data.ts[0].tolist() == [23, 25.5]
