import pytest

from feedloom import InputError
from feedloom.ingest import Reading, parse_timestamp, read

MIDNIGHT = 1706659200  # 2024-01-31
EVENING = MIDNIGHT + 18 * 3600 + 5 * 60


def parse_times(*texts, **options):
    records = [{"user": n, "item": "a", "time": text} for n, text in enumerate(texts)]
    with read(events=records, reading=Reading(**options)) as log:
        return [event.time for event in sorted(log.events(), key=lambda event: int(event.user))]


def read_items(path, **options):
    with read(items=path, reading=Reading(**options)) as log:
        return list(log.items())


def test_common_time_formats_give_the_same_timestamp():
    texts = [
        *(f"{EVENING}{zeros}" for zeros in ("", ".0", ",0", "000", "000000", "000000000")),
        "1.7067243e9",
        "2024-01-31T18:05:00Z",
        "2024-01-31 18:05",
        "2024-01-31t18:05z",
        "2024-01-31T23:35:00.000+05:30",
        "2024-01-31 13:05:00 -0500",
        "2024-01-31 18:05:00 UTC",
        "2024/1/31 18:05:00",
        "31/01/2024 18:05",
        "31.01.24, 18:05:00,0",
        "31 Jan 2024 6:05 pm",
        "31-JAN-24 18:05",
        "January 31, 2024 6:05:00\u202fPM",
        "Wed, 31 Jan 2024 18:05:00 GMT",
        "31st January 2024 18:05",
        "20240131T180500Z",
        "20240131T190500+0100",
        "31/Jan/2024:19:05:00 +0100",
        "Wed Jan 31 18:05:00 2024",
        "Wed Jan 31 19:05:00 +0100 2024",
        "Wed Jan 31 2024 19:05:00 GMT+0100 (Central European Standard Time)",
    ]
    assert dict(zip(texts, parse_times(*texts), strict=True)) == dict.fromkeys(texts, EVENING)


@pytest.mark.parametrize(
    ("texts", "options", "expected"),
    [
        (["1/31/2024", "2/1/2024 12:00 AM"], {}, [MIDNIGHT, MIDNIGHT + 86400]),
        (["31/1/2024", "1/2/2024"], {}, [MIDNIGHT, MIDNIGHT + 86400]),
        (["01.02.2024"], {}, [MIDNIGHT + 86400]),
        (["02/01/2024"], {"date_order": "mdy"}, [MIDNIGHT + 86400]),
        (["20240131"], {}, [MIDNIGHT]),
        (["20240131180500"], {}, [EVENING]),
        (["45322.75"], {"time_unit": "excel"}, [MIDNIGHT + 18 * 3600]),
        (["45322"], {"time_unit": "s"}, [45322]),
        (["1500"], {"time_unit": "ms"}, [1.5]),
        (["1706724300.123", "2024-01-31T18:05:00.1234Z"], {}, [EVENING + 0.123] * 2),
        (["Wed Jan 31 19:05:00 +0100 2024"], {"time_format": "%a %b %d %H:%M:%S %z %Y"}, [EVENING]),
        (
            ["2024-01-31 13:05", "31 Jan 2024 13:05", "2024-01-31T18:05Z"],
            {"timezone": "America/New_York"},
            [EVENING] * 3,
        ),
    ],
)
def test_the_column_or_an_option_determines_the_time_format(texts, options, expected):
    assert parse_times(*texts, **options) == expected


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/01/2024", "01/02/2024"], "row 2, column 'time': '01/02/2024' is an ambiguous date; pass --date-order"),
        (["31/01/2024", "01/31/2024"], "has the day first, but '01/31/2024' has the month first"),
        (["45322.75"], "could be a spreadsheet's day number"),
        (["1995"], "could be a year"),
        (["2024-02-30"], "is not a time"),
        (["2024-01-31 18:05 IST"], "is not a time"),
        (["18:05:00"], "is not a time"),
        (["inf"], "is not a time"),
        (["1969-12-31"], "is before 1970"),
        (["9999-12-31"], "is too far in the future"),
    ],
)
def test_an_ambiguous_or_invalid_time_is_rejected(texts, message):
    with pytest.raises(InputError, match=message):
        parse_times(*texts)


def test_a_single_timestamp_is_parsed_like_a_column():
    assert parse_timestamp("31 Jan 2024") == MIDNIGHT
    with pytest.raises(InputError, match=r"^--now: '1/2/2024' is an ambiguous date"):
        parse_timestamp("1/2/2024", name="--now")
    with pytest.raises(InputError, match=r"^--now: 'soon' is not a time"):
        parse_timestamp("soon", name="--now")


def test_numbers_may_have_decimal_commas_and_null_markers(write_file):
    first, second = read_items(
        write_file("item;lat;lon;quality;created\na;40,5;−73,25;5e-1;1969-12-31\nb;NaN;n/a;;5\n")
    )
    assert (first.lat, first.lon, first.quality, first.created) == (40.5, -73.25, 0.5, -86400)
    assert (second.lat, second.lon, second.quality) == (None, None, None)


def test_tags_may_be_separated_or_listed(write_file):
    path = write_file("item\ttags\na\t x | y||\nb\t[\"x\", \"y\"]\nc\t['x', 'y']\nd\t[draft]\ne\t\nf\tcafe\u0301\n")
    assert [item.tags for item in read_items(path)] == [["x", "y"]] * 3 + [["[draft]"], [], ["café"]]


@pytest.mark.parametrize(
    ("authors", "options", "expected"),
    [
        (["007", "7", "7.0"], {}, ["007", "7", "7.0"]),
        (["12.0", "", "NaN"], {}, ["12", None, None]),
        (["12,0", "13,0"], {}, ["12", "13"]),
        (["12", "NULL"], {}, ["12", None]),
        (["nan", "null", "bob", "1e+5"], {}, ["nan", "null", "bob", "1e+5"]),
        (["12.0", "NULL", "1.2E+18"], {"verbatim_ids": True}, ["12.0", "NULL", "1.2E+18"]),
    ],
)
def test_ids_are_unchanged_unless_the_whole_column_is_floats(authors, options, expected):
    items = read_items([{"item": n, "author": author} for n, author in enumerate(authors)], **options)
    assert [item.author for item in items] == expected
