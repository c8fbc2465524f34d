"""Read users' files and data frames as validated, typed records.

    with read(events="clicks.csv.gz", items=frame, reading=Reading(date_order="dmy")) as log:
        load(log, engine)

`read` validates every row before it returns, so invalid input never causes a partial import.
"""

from feedloom.ingest.dataset import Basket, EventColumns, Follow, Log
from feedloom.ingest.loader import load
from feedloom.ingest.options import KINDS, Progress, Reading
from feedloom.ingest.reader import parse_timestamp, read

__all__ = ["KINDS", "Basket", "EventColumns", "Follow", "Log", "Progress", "Reading", "load", "parse_timestamp", "read"]
