import tempfile

import pytest

from feedloom import InputError
from feedloom.ingest import Reading, read


def get_error_lines(**inputs):
    with pytest.raises(InputError) as exception_info:
        read(**inputs)
    return [line.strip() for line in str(exception_info.value).splitlines()]


def test_every_bad_item_is_reported_with_its_line_and_column(write_file):
    rows = [
        "Catalogue\n\nitem,lat,lon,quality,title,tags",
        'ok,1,2,1,"two\nlines",',
        ",1,2,,,",
        "a,91,0,,,",
        "b,1,,,,",
        "c,1,east,,,",
        "d,,,4.5,,",
        f"e,,,,{'t' * 4097},",
        f"{'f' * 1025},,,,,",
        f"g,,,,,{'|'.join(map(str, range(257)))}",
        "h,,,,a title, with a comma,x",
        'i,,,,"Weird" name,',
    ]
    path = write_file("\n".join(rows))
    assert get_error_lines(items=path) == [
        "10 bad rows; nothing was written. Pass --skip-bad-rows to go on.",
        f"{path}, line 6, column 'item': the value is empty",
        f"{path}, line 7, column 'lat': '91' is not between -90 and 90",
        f"{path}, line 8, column 'lat': '1' has no longitude in its row",
        f"{path}, line 9, column 'lon': 'east' is not a number",
        f"{path}, line 10, column 'quality': '4.5' is not between 0 and 1",
        f"{path}, line 11, column 'title': '{'t' * 60}…' is longer than 4096 characters",
        f"{path}, line 12, column 'item': '{'f' * 60}…' is longer than 1024 characters",
        f"{path}, line 13, column 'tags': '{rows[9][6:66]}…' gives the item more than 256 tags and attribute values",
        f"{path}, line 14: the row has 7 values, but the header has 6",
        f'{path}, line 15: the row has a stray quote; quote the value and write each quote in it as "", or pass '
        r"--quoting backslash if quotes are escaped as \", or --quoting none if values are not quoted",
    ]


def test_an_item_cannot_repost_itself():
    assert (
        "row 1, column 'original': 'a' is the item itself" in get_error_lines(items=[{"item": "a", "original": "a"}])[1]
    )


def test_errors_of_all_inputs_are_in_one_report(write_file):
    follows = write_file("user,author\n1,2\n1.2E+18,2\nNULL,2\n")
    events = write_file("user,item,type\n" + "a,b,lik\n" * 19 + "a,b,fav\n")
    lines = get_error_lines(follows=follows, events=events)
    assert lines[0].startswith("22 bad rows")
    assert lines[1].startswith(f"{follows}, line 3, column 'user': '1.2E+18' is an id that was reformatted")
    assert lines[2].startswith(f"{follows}, line 4, column 'user': 'NULL' marks a missing id")
    assert lines[3].startswith(f"{events}, line 2, column 'type': 'lik' is not an event type")
    assert "did you mean 'like'?" in lines[3]
    assert lines[4].startswith(f"{events}, line 21, column 'type': 'fav'")
    assert lines[5:] == ["and 18 more"]


def test_bad_json_lines_are_reported_by_line(write_file):
    path = write_file('{"user": "a", "item": "b"}\n\n{"user": \n[1]\n{"user": "\\ud800", "item": "b"}\n{"user": "a"}\n')
    assert [line.removeprefix(f"{path}, ")[:34] for line in get_error_lines(events=path)[1:]] == [
        "line 3: the row is not JSON (Expec",
        "line 4: the row is not an object w",
        "line 5: the row contains a lone su",
        "line 6, column 'item': the value i",
    ]


def test_skipped_rows_are_counted(write_file):
    path = write_file("user,item,time\na,x,1\nb,,2\nc,y\nd,z,soon\ne,x,3\n")
    with read(events=path, reading=Reading(skip_bad_rows=True)) as log:
        assert [event.user for event in log.events()] == ["a", "e"]
        assert (log.skipped, log.counts) == (3, {"events": 2})
        assert log.notes[0].startswith("Skipped 3 bad rows:\n")


def test_temporary_files_are_deleted_after_success_and_failure(write_file, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    with read(events=write_file("user,item\na,b\n")):
        assert len(list(temporary_directory.iterdir())) == 1
    get_error_lines(events=write_file("user,item\na,\n"))
    assert list(temporary_directory.iterdir()) == []
