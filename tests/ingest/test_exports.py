"""Tables as spreadsheets, data frames, Spark and `cat` write them."""

from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import pytest

from feedloom import ConfigError, Engine, InputError, config
from feedloom.ingest import Reading, read
from feedloom.ingest.staging import MAX_BATCH_CHARACTERS, zstd


def read_user_item_pairs(source, **options):
    with read(events=source, reading=Reading(**options)) as log:
        return [(event.user, event.item) for event in log.events()]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffuser,item\r\n1,a\r\n\ufeffuser,item\r\n2,b\r\n",
        '\ufeff"user","item"\n1,a\n\ufeff"user","item"\n2,b\n',
        "user;item;\n1;a;\nuser;item;\n2;b;\n",
        '# exported today\n```json\n{"user": 1, "item": "a"}\n\ufeff{"user": 2, "item": "b"}\n```\n',
        zstd.compress(b"user,item\n1,a\n") + zstd.compress(b"2,b\n"),
    ],
)
def test_concatenated_and_fenced_files_match_a_clean_file(write_file, content):
    assert read_user_item_pairs(write_file(content)) == [("1", "a"), ("2", "b")]


def test_a_directory_expands_to_its_files(tmp_path):
    with pytest.raises(InputError, match="is an empty directory"):
        read_user_item_pairs(tmp_path)
    for name, text in {
        "part-0": "user,item\n1,a",
        "part-1": "user,item\n2,b",
        "_SUCCESS": "",
        ".part-0.crc": "x",
    }.items():
        (tmp_path / name).write_text(text)
    assert read_user_item_pairs(tmp_path) == [("1", "a"), ("2", "b")]
    (tmp_path / "type=like").mkdir()
    with pytest.raises(InputError, match="contains the subdirectory type=like"):
        read_user_item_pairs(tmp_path)


@pytest.mark.parametrize(
    ("other_id", "corrupted_id"),
    [("7", "1,23457E+18"), ("7", "1.2345678E18"), ("7", "9007199254740992.0"), ("85123A", "1.2E+11"), ("ann", "#REF!")],
)
def test_an_id_that_lost_digits_is_a_bad_row(write_file, other_id, corrupted_id):
    path = write_file(f"user;item\n{other_id};a\n{corrupted_id};b\n")
    with pytest.raises(InputError, match="line 3, column 'user'"):
        read_user_item_pairs(path)
    assert (corrupted_id, "b") in read_user_item_pairs(path, verbatim_ids=True)


def test_a_time_that_lost_digits_is_a_bad_row(write_file):
    path = write_file("user,item,time\n1,a,1.70672E+12\n")
    with pytest.raises(InputError, match=r"line 2, column 'time'.*lost its last digits"):
        read_user_item_pairs(path)
    assert read_user_item_pairs(path, time_unit="ms") == [("1", "a")]


def test_null_markers_in_ids_and_unsplit_tags_are_noted(write_file):
    with read(
        events=write_file("user,item\nann,a\nNULL,a\nNULL,b\n"), items=write_file('item,tags\na,"x, y"\nb,z\n')
    ) as log:
        assert "Rows of events whose user is 'NULL', which is read as an id, not as null: 2." in log.notes
        assert any("--tag-separator can split: 1." in note for note in log.notes)


def test_object_columns_are_converted_value_by_value():
    ids = pd.Series([*range(100, 5100), "007", 12.0, 2**70, b"raw"], dtype=object)
    tags = [{"x"}, ("y", "z"), np.array(["q"]), None] * 1251
    frame = pd.DataFrame({"item": ids, "tags": tags, "month": pd.period_range("2024-01", periods=len(ids), freq="D")})
    with read(items=frame) as log:
        actual = {item.id: item.tags for item in log.items()}
    assert [actual[name] for name in ("007", "12", str(2**70), "raw")] == [["x"], ["y", "z"], ["q"], []]
    assert frame["item"][0] == 100


def test_a_frame_with_an_arrow_stream_is_read():
    with duckdb.connect() as db:
        stream = db.sql("SELECT 9223372036854775807 AS user, '007' AS item").__arrow_c_stream__
        assert read_user_item_pairs(SimpleNamespace(columns=[], __arrow_c_stream__=stream)) == [
            ("9223372036854775807", "007")
        ]


def test_the_engine_rejects_a_frame_as_a_list_of_ids():
    with Engine("memory://") as engine, pytest.raises(InputError, match=r"is a data frame.*feedloom\.ingest\.read"):
        engine.remove_items(pd.DataFrame({"item": ["a"]}))


def test_long_rows_are_staged_in_smaller_batches():
    row_counts = []
    rows = ({"item": n, "body": "x" * 20_000} for n in range(1200))
    read(items=rows, progress=lambda stage, row_count, total: row_counts.append(row_count)).close()
    assert row_counts[-1] == 1200 and np.diff(row_counts).max() * 20_000 < 1.1 * MAX_BATCH_CHARACTERS


def test_records_with_too_many_keys_are_rejected():
    with pytest.raises(InputError, match="row 999: the records have more than 1,000 different keys"):
        read_user_item_pairs({"user": 1, "item": 1, f"key{n}": n} for n in range(10**9))


def test_a_toml_error_escapes_invisible_characters(write_file):
    with pytest.raises(ConfigError, match=r"line 2.*'like =\\xa03'"):
        config.load(write_file("[events]\r\nlike =\xa03\r\n"))


def read_items(source, **options):
    with read(items=source, reading=Reading(**options)) as log:
        return sorted(log.items(), key=lambda item: item.id)


@pytest.mark.parametrize("title", ["", "Product,Spring\n"])
def test_a_data_row_is_not_detected_as_the_header(write_file, title):
    rows = ",post_type,owner_type\np1,video,user\np2,article,page\np3,video,page\n"
    assert [item.id for item in read_items(write_file(f"{title}post_id{rows}"))] == ["p1", "p2", "p3"]
    with pytest.raises(InputError, match="no item column among 'pid'"):
        read_items(write_file(f"pid{rows}"))


def test_a_repeated_header_may_be_padded_or_in_another_case(write_file):
    assert read_user_item_pairs(write_file("user;item\n a ; 1 \n User ; ITEM \nuser;2\n")) == [
        ("a", "1"),
        ("user", "2"),
    ]


@pytest.mark.parametrize("null_marker", ["NULL", r"\N", pd.NA])
def test_database_null_markers_are_missing_values(null_marker):
    fields = ("author", "title", "tags", "original")
    empty, full = read_items(
        [{"id": "a"} | dict.fromkeys(fields, null_marker), {"id": "b"} | dict.fromkeys(fields, "x")]
    )
    assert [getattr(empty, field) for field in fields] == [None, None, [], None]
    assert [getattr(full, field) for field in fields] == ["x", "x", ["x"], "x"]


@pytest.mark.parametrize(
    "no_expiry_marker", ["0", "99991231", "9999-12-31 23:59:59", "2999-01-01", "infinity", "0000-00-00"]
)
@pytest.mark.parametrize("day", ["20300131", "20300131.0", "2030-01-31"])
def test_a_no_expiry_marker_does_not_affect_other_dates(write_file, day, no_expiry_marker):
    assert [item.expires for item in read_items(write_file(f"id,expires\na,{day}\nb,{no_expiry_marker}\n"))] == [
        1896048000,
        None,
    ]


def test_an_expiry_in_the_wrong_unit_does_not_mean_never(write_file):
    with pytest.raises(InputError, match="is too far in the future"):
        read_items(write_file("id,expires\na,1896048000000\n"), time_unit="s")


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["20240131", "2024013", "20240201"], "line 3, column 'time': '2024013' is not a time"),
        (["45322", "0", "45323"], "could be a spreadsheet's day number"),
        (["31012024", "1022024"], "could be a date or seconds"),
    ],
)
def test_numeric_dates_are_never_parsed_as_unix_seconds(write_file, times, message):
    with pytest.raises(InputError, match=message):
        read_user_item_pairs(write_file("user,item,time\n" + "".join(f"1,a,{time}\n" for time in times)))


def test_a_date_and_a_time_of_day_in_two_columns_are_joined(write_file):
    with read(events=write_file("user;item;Date;Time\n1;a;31.01.2024;18:05\n1;b;01.02.2024;\n")) as log:
        assert ([event.time for event in log.events()], log.notes) == ([1706724300, 1706745600], [])


@pytest.mark.parametrize("nested", [["a", "b"], {"0": "a"}, "['a', 'b']"])
def test_a_list_or_an_object_is_not_an_id(nested):
    with pytest.raises(InputError, match=r"row 1, column 'item'.*is a list or an object"):
        read_user_item_pairs([{"user": 1, "item": nested}])
    assert read_user_item_pairs([{"user": "{6F96-19FF}", "item": "[x]"}]) == [("{6F96-19FF}", "[x]")]


@pytest.mark.parametrize(
    ("full", "empty"),
    [("['a' \"b's c\"]", "[]"), ("['a', \"b's c\"]", "[]"), ("[a, 'b\\'s c']", "[]"), ('{a,"b\'s c"}', "{}")],
)
def test_all_list_syntaxes_give_the_same_tags(full, empty):
    actual = read_items([{"id": "1", "tags": full}, {"id": "2", "tags": empty}])
    assert [item.tags for item in actual] == [["a", "b's c"], []]


def test_brackets_are_part_of_a_tag_among_plain_ones():
    assert [item.tags for item in read_items([{"id": 1, "tags": "[draft]"}, {"id": 2, "tags": "x"}])] == [
        ["[draft]"],
        ["x"],
    ]


def test_a_frame_and_its_csv_give_the_same_attributes(write_file):
    frame = pd.DataFrame({"id": ["a", "b"], "stocked": [True, False], "size": [42, None]})
    for source in (frame, write_file(frame.to_csv(index=False))):
        actual = read_items(source, attributes=["stocked", "size"])
        assert [item.attributes for item in actual] == [{"stocked": "true", "size": "42"}, {"stocked": "false"}]


def test_a_row_of_totals_is_a_bad_row(write_file):
    path = write_file("id,author\n12.0,1\n13.0,2\nTotal,\n")
    with pytest.raises(InputError, match="line 4, column 'id': 'Total' looks like the label of a row of totals"):
        read_items(path)
    assert [item.id for item in read_items(path, skip_bad_rows=True)] == ["12", "13"]


def test_quotes_that_pair_up_across_rows_of_tsv_are_reported(write_file):
    with pytest.raises(InputError, match=r"line 2: the row has a quote that spans the next 2 rows; .*--quoting none"):
        read_items(write_file('id\ttitle\n1\t"Unfinished\n2\tx\n3\tPizza 12"\n'))
    assert read_items(write_file('id\ttitle\n1\t"Two\nlines"\n'))[0].title == "Two\nlines"


def test_an_unused_column_may_have_any_type(tmp_path):
    duckdb.sql(r"SELECT 1 AS user, 'a' AS item, '\xFF\x00'::BLOB AS hash").write_parquet(str(tmp_path / "part-0"))
    (tmp_path / "part-1").touch()
    frame = pd.DataFrame({"user": [1], "item": ["a"], "band": pd.cut([5], 2), "rare": pd.arrays.SparseArray([0])})
    assert read_user_item_pairs(tmp_path) == read_user_item_pairs(frame) == [("1", "a")]
    assert read_user_item_pairs([frame, frame.assign(user=2)]) == [("1", "a"), ("2", "a")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"user,item\n" + b"1,a\n" * 5000 + b"2,caf\xe9\n", r"not utf-8 text \(line 5002: the byte 0xE9\)"),
        (b"ARROW1\0\0\xff\xff", "is a Feather file"),
        (b"events.csv".ljust(257, b"\0") + b"ustar\00000", "is a tar archive"),
        (b"user,item,item\n1,a,b\n", "rename or delete one"),
    ],
    ids=["encoding", "feather", "tar", "twice"],
)
def test_an_unsupported_file_error_names_the_cause(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_user_item_pairs(write_file(content))


@pytest.mark.parametrize(("source", "message"), [({"user": [1]}, "must be a path"), ([(1, "a")], "have no keys")])
def test_unsupported_python_inputs_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        read_user_item_pairs(source)
