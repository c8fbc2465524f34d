"""Reports and item statistics, from served pages and the events that are attributed to them."""

from feedloom.engine.reports.item_stats import ItemStats, get_item_stats
from feedloom.engine.reports.report import get_report
from feedloom.engine.reports.results import Comparison, GroupBy, Report, ReportRow

__all__ = ["Comparison", "GroupBy", "ItemStats", "Report", "ReportRow", "get_item_stats", "get_report"]
