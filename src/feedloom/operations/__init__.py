"""Administration of a namespace: health check (`examine`), `export` of its source data, `restore` and `read_log`."""

from feedloom.operations.archive import Archive
from feedloom.operations.exporter import export
from feedloom.operations.health_check import Finding, Report, examine
from feedloom.operations.log_reader import read_log
from feedloom.operations.restorer import restore

__all__ = ["Archive", "Finding", "Report", "examine", "export", "read_log", "restore"]
