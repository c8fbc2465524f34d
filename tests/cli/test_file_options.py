from argparse import ArgumentParser

from feedloom import Event, ingest
from feedloom.cli import engine_setup, options


def test_header_delimiter_and_quoting_flags_reach_the_reader(tmp_path):
    path = tmp_path / "events"
    path.write_text('"ann" book 1600000000\n')
    parser = ArgumentParser()
    options.add_file_options(parser)
    flags = ["--header", "events=user,item,time", "--delimiter", " ", "--quoting", "none"]
    args = parser.parse_args(flags)
    with ingest.read(events=path, reading=engine_setup.get_read_options(args)) as log:
        assert list(log.events()) == [Event('"ann"', "book", "view", 1600000000)]
    assert options.format_file_options(args) == flags
