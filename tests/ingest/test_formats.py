import bz2
import gzip
import json
import lzma
import os
import threading
import zipfile
from datetime import UTC, datetime

import duckdb
import pandas as pd
import pytest

from feedloom import Event, InputError, Item
from feedloom.ingest import Reading, read

CLEAN_CSV = "user,item,type,time\n007,-9222795471790223670,like,1700000000\n7,b,view,1700000060\n"
EXPECTED_EVENTS = [Event("007", "-9222795471790223670", "like", 1700000000.0), Event("7", "b", "view", 1700000060.0)]


def read_events(source, **options):
    with read(events=source, reading=Reading(**options)) as log:
        return list(log.events())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", " , "),
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace("\n", "\r\n", 1).rstrip(),
        CLEAN_CSV.replace("\n", ",\n\n  \n,,,\n"),
        "```csv\n" + CLEAN_CSV.replace("\n", "\n---,-,-,\n", 1) + "```\n",
        "Export of users, items and more\n\nsep=,\n" + CLEAN_CSV,
        CLEAN_CSV.replace("\n7", "\nuser,item,type,time\n7"),
        'Timestamp,Event Type,movieId,USER_ID,note\n1700000060,View,b,7,"a,\nb"\n'
        "1700000000,LIKE,-9222795471790223670,007,\n",
        '{"userId": "007", "item": -9222795471790223670, "type": "like", "ts": 1700000000}\n\n'
        '{"ts": 1700000060000, "userId": 7, "item": "b", "more": {"a": 1}}\n',
    ],
)
def test_text_format_variants_match_a_clean_file(write_file, text):
    assert read_events(write_file(text)) == EXPECTED_EVENTS


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_detected_from_content(write_file, compress):
    assert read_events(write_file(compress(CLEAN_CSV.encode()))) == EXPECTED_EVENTS


def test_a_zip_archive_must_contain_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "one.zip", "w") as archive:
        archive.writestr("events.csv", CLEAN_CSV)
    assert read_events(tmp_path / "one.zip") == EXPECTED_EVENTS
    with zipfile.ZipFile(tmp_path / "one.zip", "a") as archive:
        archive.writestr("more.csv", CLEAN_CSV)
    with pytest.raises(InputError, match="workbook or an archive of several files"):
        read_events(tmp_path / "one.zip")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[CLEAN_CSV], daemon=True).start()
    assert read_events(pipe) == EXPECTED_EVENTS


def test_parquet_keeps_types_and_its_path_is_not_a_glob(tmp_path):
    duckdb.sql("""SELECT 9223372036854775807 AS item, ['a|b', 'c'] AS tags, 12::DOUBLE AS author, 0.5::FLOAT AS quality,
                         TIMESTAMPTZ '2023-11-14 23:13:20+01' AS created""").to_parquet(str(tmp_path / "a.parquet"))
    duckdb.sql("SELECT 'decoy' AS item").to_parquet(str(tmp_path / "[a]'x.parquet"))
    path = (tmp_path / "a.parquet").rename(tmp_path / "[a]'*.parquet")
    with read(items=path) as log:
        assert list(log.items()) == [Item("9223372036854775807", "12", 1700000000.0, tags=["a|b", "c"], quality=0.5)]


def test_a_url_is_a_path_that_does_not_exist():
    with pytest.raises(InputError, match=r"cannot read s3://bucket/e\.parquet: No such file"):
        read_events("s3://bucket/e.parquet")


def test_column_names_and_options_are_never_sql(write_file):
    name = "x\"); DROP TABLE events; --'"
    path = write_file(json.dumps({name: "ann", "item": "a", "type": name, "time": "'1'2024"}))
    events = read_events(path, columns={"user": name}, event_types={name: "like"}, time_format="'%m'%Y")
    assert events == [Event("ann", "a", "like", 1704067200.0)]


def test_a_frame_reads_like_a_file():
    frame = pd.DataFrame(
        {
            "user_id": ["007", "7"],
            "item_id": [-9222795471790223670, "b"],
            "type": pd.Categorical(["like", "view"]),
            "time": pd.to_datetime([1700000000, 1700000060], unit="s", utc=True).tz_convert("Asia/Kolkata"),
        }
    )
    assert read_events(frame) == EXPECTED_EVENTS


def test_a_frame_may_have_nulls_lists_and_a_named_index():
    frame = pd.DataFrame({"id": [1, 2], "author": [9, None], "tags": [["x", "y"], []]}).set_index("id")
    with read(items=frame) as log:
        assert list(log.items()) == [Item("1", "9", tags=["x", "y"]), Item("2", tags=[])]


def test_a_long_id_converted_to_a_float_is_rejected():
    with pytest.raises(InputError, match=r"the events frame, row 2, column 'item': .* reformatted as a number"):
        read_events(pd.DataFrame({"user": [1, 2], "item": [5.0, float(2**62 + 1)]}))


def test_dicts_and_several_files_are_inputs_too(write_file):
    records = (
        {"user": e.user, "item": e.item, "type": e.type, "time": datetime.fromtimestamp(e.time, UTC)}
        for e in EXPECTED_EVENTS
    )
    assert read_events(records) == EXPECTED_EVENTS
    header, first, second = CLEAN_CSV.splitlines()
    assert (
        read_events([write_file(f"{header}\n{second}"), write_file(f"{header}\n{first}".replace(",", ";"))])
        == EXPECTED_EVENTS
    )
    assert read_events([]) == read_events(write_file(header)) == []


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(write_file, encoding):
    path = write_file("user,item,time\nzoë,café,5\n".encode(encoding))
    with pytest.raises(InputError, match=r"is not utf-8 text.*--encoding"):
        read_events(path)
    assert read_events(path, encoding=encoding) == [Event("zoë", "café", "view", 5.0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ('[{"user": 1, "item": 2}]', "write it as JSON Lines"),
        (CLEAN_CSV.encode("utf-16-le"), "--encoding utf-16-le"),
        (gzip.compress(CLEAN_CSV.encode())[:-12], "cannot read .*ended before"),
        (b"PAR1 and no more", r"cannot read \S+input0"),
        (b"\x28\xb5\x2f\xfd and no more", r"cannot read \S+input0"),
        ('user,item\n1,"a\n2,b\n3,c\n', "line 2: a quote opens here"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_events(write_file(content), skip_bad_rows=True)
