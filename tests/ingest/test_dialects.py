"""Quoting styles, delimiters, headerless files and the schemas of well-known exports."""

import csv
import io
import json

import duckdb
import pytest

from feedloom import Event, InputError, Item
from feedloom.ingest import Reading, read, text_parser

RATING_HEADERS = {"events": ["user", "item", "stars", "time"]}
RATING_EVENTS = [Event("31", "880", "rating", 1600000000, 4), Event("32", "881", "rating", 1600000500, 2)]
VIEW_EVENTS = [Event("31", "880", "view", 1600000000), Event("32", "881", "view", 1600000500)]


def read_items(source, **options):
    with read(items=source, reading=Reading(**options)) as log:
        return sorted(log.items(), key=lambda item: item.id)


def read_titles(source, **options):
    return [item.title for item in read_items(source, **options)]


def read_events(source, **options):
    with read(events=source, reading=Reading(**options)) as log:
        return list(log.events())


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_backslash_escapes_are_detected(write_file, delimiter, line_ending):
    lines = ["id,title", r'a,"12\" vinyl"', r'b,"\"Go\" \\ stop"', r"c,\N", r"d,C:\temp", 'e,""', ""]
    path = write_file(line_ending.join(lines).replace(",", delimiter))
    assert read_titles(path) == ['12" vinyl', '"Go" \\ stop', None, r"C:\temp", None]


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("title", ["a, b\\", 'a \\"b\\" c', '"Up"', 'say "hi"', "tab\there", "two\nlines", "'tis 'x'"])
def test_standard_quoting_round_trips(write_file, delimiter, quoting, title):
    output = io.StringIO()
    rows = [("id", "title", "tags"), ("a", title, "x"), ("b", "Plain", "y")]
    csv.writer(output, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert read_titles(write_file(output.getvalue())) == [title, "Plain"]


@pytest.mark.parametrize("delimiter", ["\t", "::"])
@pytest.mark.parametrize("titles", [['"Open ended', "B", "C"], ['"Quoted"', '"Big" Night', "C"], ["A", "B", '"Last']])
def test_unquoted_files_keep_literal_quotes(write_file, delimiter, titles):
    rows = [("id", "title", "tags"), *((str(index), title, "x") for index, title in enumerate(titles))]
    assert read_titles(write_file("".join(delimiter.join(row) + "\n" for row in rows))) == titles


def test_ambiguous_quotes_follow_the_quoting_option(write_file):
    path = write_file('id\ttitle\na\t"Up"\n')
    assert read_titles(path) == ["Up"]
    assert read_titles(path, quoting="none") == ['"Up"']


def test_a_row_of_the_wrong_width_does_not_change_the_quoting_style(write_file):
    path = write_file('id\ttitle\na\t"x\ty"\nb\tz\textra\n')
    assert read_titles(path, skip_bad_rows=True) == ["x\ty"]


def test_a_truncated_quoted_tsv_file_is_not_read_as_unquoted(write_file):
    with pytest.raises(InputError, match=r"line 3.*stray quote"):
        read_titles(write_file('id\ttitle\na\t"say ""hi"""\nb\t"cut of'))


@pytest.mark.parametrize(
    ("delimiter", "cell", "quoting", "expected"),
    [
        (",", r'"12\" vinyl"', "backslash", '12" vinyl'),
        (",", r'"a \", b"', "backslash", 'a ", b'),
        ("\t", '"Open', "none", '"Open'),
    ],
)
def test_a_quoting_style_that_appears_after_the_sample_names_the_option(
    write_file, monkeypatch, delimiter, cell, quoting, expected
):
    monkeypatch.setattr(text_parser, "QUOTING_SAMPLE_CHARACTERS", 1)
    path = write_file(f"id{delimiter}title\na{delimiter}A\nb{delimiter}{cell}\nc{delimiter}C\n")
    with pytest.raises(InputError, match=f"line 3.*--quoting {quoting}"):
        read_titles(path)
    assert read_titles(path, quoting=quoting) == ["A", expected, "C"]


@pytest.mark.parametrize("delimiter", ["\t", "::", ",", " "])
def test_a_headerless_file_keeps_its_first_row(write_file, delimiter):
    path = write_file("# a comment\n" + "31,880,4,1600000000\n32,881,2,1600000500\n".replace(",", delimiter))
    options = {"delimiter": " "} if delimiter == " " else {}
    with pytest.raises(InputError, match="--header events=NAME"):
        read_events(path, **options)
    assert read_events(path, headers=RATING_HEADERS, **options) == RATING_EVENTS


@pytest.mark.parametrize("first_row", ["31,880", "ann,book,1600000000", "ann,book,2024-01-31 18:05"])
def test_mapping_columns_to_the_values_of_the_first_row_is_rejected(write_file, first_row):
    user, item, *_ = first_row.split(",")
    with pytest.raises(InputError, match="looks like a data row; name every column with --header"):
        read_events(write_file(first_row), columns={"user": user, "item": item})


def test_numbered_columns_are_a_header(write_file):
    events = read_events(write_file(",0,1\n0,ann,book\n"), columns={"user": "0", "item": "1"})
    assert events == [Event("ann", "book", "view", 0)]


def test_a_header_option_of_the_wrong_width_reports_the_first_line(write_file):
    with pytest.raises(InputError, match="line 1: the row has 3 values, but the header has 4"):
        read_events(write_file("31\t880\t4\n"), headers=RATING_HEADERS)


@pytest.mark.parametrize(
    "content",
    [
        "user_id:token\titem_id:token\ttimestamp:float\n31\t880\t1600000000\n32\t881\t1600000500\n",
        '{"reviewerID": "31", "asin": "880", "reviewTime": "09 13, 2020", "unixReviewTime": 1600000000}\n'
        '{"reviewerID": "32", "asin": "881", "reviewTime": "09 13, 2020", "unixReviewTime": 1600000500}\n',
        '{"user": {"$oid": "31"}, "item": {"$numberLong": "880"}, "ts": {"$date": "2020-09-13T12:26:40Z"}}\n'
        '{"user": {"$oid": "32"}, "item": {"$numberInt": "881"}, "ts": {"$date": {"$numberLong": "1600000500000"}}}\n',
    ],
    ids=["recbole", "amazon", "mongodb"],
)
def test_known_event_schemas_need_no_options(write_file, content):
    assert read_events(write_file(content)) == VIEW_EVENTS


def test_a_numeric_mongodb_date_is_always_in_milliseconds(write_file):
    assert read_items(write_file('{"_id": "a", "createdAt": {"$date": -86400000}}'))[0].created == -86400


def test_a_feedback_type_column_is_the_event_type(write_file):
    assert read_events(write_file("UserId,ItemId,FeedbackType\nu,i,share\n")) == [Event("u", "i", "share", 0)]


def test_recbole_token_sequences_are_split_at_spaces(write_file):
    path = write_file("item_id:token\tmovie_title:token_seq\tgenre:token_seq\n5\tBig Night\tDrama Food\n")
    assert read_items(path) == [Item("5", title="Big Night", tags=["Drama", "Food"])]


def test_shopify_variant_rows_add_attributes_and_erase_nothing(write_file):
    path = write_file(
        "Handle,Title,Vendor,Tags,Published,Option1 Value\n"
        'mug,Tall Mug,Kiln,"kitchen, clay",true,Red\nmug,,,,,Green\nmug,,,,,Red\nmug,,,,,\npot,Pot,Kiln,,false,\n'
    )
    mug, pot = read_items(path, attributes=["Option1 Value"])
    assert (mug.title, mug.author, mug.tags, mug.created) == ("Tall Mug", "Kiln", ["kitchen", "clay"], None)
    assert (mug.attributes, pot.attributes) == ({"Option1 Value": ["Red", "Green"]}, {})


def test_a_later_row_with_any_field_replaces_the_whole_item(write_file):
    assert read_items(write_file("id,title,tags\na,Old,x\na,New,\n")) == [Item("a", title="New", tags=[])]
    assert read_items(write_file("id,title,text\na,Old,\na,,Body\n")) == [Item("a", text="Body", tags=[])]


def test_variant_rows_cannot_exceed_the_label_limit():
    records = [{"id": "a", "title": "A"}, *({"id": "a", "size": size} for size in range(257))]
    with pytest.raises(InputError, match="the rows of item 'a' have more than 256"):
        read_items(records, attributes=["size"])


@pytest.mark.parametrize("flag", ["TRUE", "no", "1"])
def test_a_boolean_column_is_not_a_time_or_an_id(write_file, flag):
    (item,) = read_items(write_file(f"id,published,published_at,original\na,{flag},1600000000,false\n"))
    assert (item.created, item.original) == (1600000000, None)


@pytest.mark.parametrize("serialise", [json.dumps, repr, lambda tags: tags], ids=["json", "python", "object"])
def test_nested_tags_are_flattened(serialise):
    values = [
        [{"id": 4, "name": "Jazz"}, {"id": 9, "Name": "Children's"}],
        [["Music", "Jazz"], ["Music", ["Live"]]],
        {"label": "Solo"},
        ["[draft]", "{x}"],
    ]
    items = read_items([{"id": index, "tags": serialise(tags)} for index, tags in enumerate(values)])
    expected = [["Jazz", "Children's"], ["Music", "Jazz", "Live"], ["Solo"], ["[draft]", "{x}"]]
    assert [item.tags for item in items] == expected


def test_parquet_structs_are_read_as_tags(tmp_path):
    query = "SELECT 'a' AS id, [{'id': 4, 'name': 'Jazz'}] AS tags, {'name': 'Kiln'} AS brand"
    duckdb.sql(query).write_parquet(str(tmp_path / "items"))
    (item,) = read_items(tmp_path / "items", attributes=["brand"])
    assert (item.tags, item.attributes) == (["Jazz"], {"brand": "Kiln"})


@pytest.mark.parametrize(
    "tags", [[{"id": 4}], {"a": 1}, [["x"], {"id": 4}], "[{'id': 4}]", "{'a': 1}", '[{"name": "Ja']
)
def test_a_serialised_object_is_never_a_tag(tags):
    with pytest.raises(InputError, match=r"row 1, column 'tags'.*an object with no name"):
        read_items([{"id": "a", "tags": tags}])


@pytest.mark.parametrize("timezone", ["UTC+05:30", "GMT+2", "BST", "IST", "", "Europe", "../UTC"])
def test_a_time_zone_outside_the_iana_database_is_rejected(timezone):
    with pytest.raises(InputError, match="unknown time zone"):
        Reading(timezone=timezone)


@pytest.mark.parametrize("timezone", ["Asia/Kolkata", "asia/kolkata"])
def test_an_iana_time_zone_keeps_its_minutes(timezone):
    (event,) = read_events([{"user": "u", "item": "i", "time": "1970-01-02 05:30"}], timezone=timezone)
    assert event.time == 86400


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quoting": "backslah"}, "did you mean 'backslash'"),
        ({"delimiter": '"'}, "contains a quote"),
        ({"headers": {"event": ["user"]}}, "did you mean 'events'"),
        ({"headers": {"events": "user,item"}}, "must be a list of column names"),
    ],
)
def test_invalid_dialect_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Reading(**options)
