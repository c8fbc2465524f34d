"""A report's metrics as tables of text, shared by the terminal and the HTML report."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from feedloom.replay.protocol import format_time
from feedloom.replay.results import Comparison, Report, Result

TextTable = dict[str, list[str]]  # cells by column heading; the first column names the rows

STAGE_LABELS = {
    "eligibility": "Ineligible on this surface",
    "exposure": "Filtered as already seen",
    "nomination": "Never nominated",
    "merge": "Truncated by the merger",
    "ranking": "Ranked below the page",
    "rerank": "Displaced by re-ranking",
    "served": "On the page",
}
_UNIT_SECONDS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def format_heading(report: Report) -> str:
    """Return a sentence that describes the test set."""
    unit = {"basket": "baskets", "session": "sessions", "ranking": "requests"}[report.mode]
    text = f"{report.requests:,} {unit}"
    if report.mode != "basket":
        text += f" by {report.users:,} users"
    text += f" on the surface {report.surface}, {report.limit} items a page"
    if report.start and report.end:
        text += f", {format_time(report.start)} to {format_time(report.end)}"
    return text + "."


def format_comparison(comparison: Comparison, report: Report) -> str:
    """Return a sentence that says which variant has the higher NDCG, and by how much."""
    if not comparison.real:
        return f"This log shows no significant difference between {comparison.name} and {comparison.against}."
    ndcg = {result.name: result.ndcg for result in report.results}
    better, worse = sorted((comparison.name, comparison.against), key=lambda name: -ndcg[name])
    margin = ""
    if ndcg[worse]:
        ratio = ndcg[better] / ndcg[worse]
        margin = f" by a factor of {ratio:.1f}" if ratio >= 2 else f" by {ratio - 1:.1%}"
    return f"{better} beats {worse}{margin}, which is statistically significant."


def build_accuracy_table(report: Report) -> TextTable:
    columns = {
        "NDCG": lambda row: f"{row.ndcg:.4f}",
        "95% interval": lambda row: "{:.3f} to {:.3f}".format(*row.ndcg_interval),
        "Hit rate": lambda row: f"{row.hit_rate:.1%}",
        "MRR": lambda row: f"{row.mrr:.4f}",
        "NDCG, new users": lambda row: _format_optional(row.new_users and row.new_users.ndcg, ".4f"),
        "NDCG, returning": lambda row: _format_optional(row.returning_users and row.returning_users.ndcg, ".4f"),
    }
    return _build_table("Configuration", report.results, columns)


def build_diversity_table(report: Report) -> TextTable:
    columns = {
        "Coverage": lambda row: _format_optional(row.coverage, ".1%"),
        "Diversity": lambda row: _format_optional(row.diversity, ".2f"),
        "Novelty": lambda row: _format_optional(row.novelty, ".1f"),
        "Median age": lambda row: "" if row.freshness is None else _format_age(row.freshness),
        "Top 10 authors": lambda row: _format_optional(row.author_concentration, ".1%"),
        "Short pages": lambda row: f"{row.short_pages:.1%}",
        "p50 ms": lambda row: f"{row.latency_p50_ms:.2f}",
        "p99 ms": lambda row: f"{row.latency_p99_ms:.2f}",
    }
    return _build_table("Configuration", report.results, columns)


def build_session_table(report: Report) -> TextTable:
    columns = {
        "Repeat rate": lambda row: f"{row.session.repeat_rate:.2%}",
        "False-positive losses": lambda row: f"{row.session.false_positive_losses:,}",
        "From the cache": lambda row: f"{row.session.cache_share:.1%}",
        "Cache hits": lambda row: f"{row.session.cache_hits:,}",
    }
    return _build_table("Configuration", [result for result in report.results if result.session], columns)


def build_comparison_table(report: Report) -> TextTable:
    columns = {
        "Against": lambda row: row.against,
        "NDCG difference": lambda row: f"{row.difference:+.4f}",
        "95% interval": lambda row: "{:+.4f} to {:+.4f}".format(*row.interval),
        "Significant?": lambda row: "yes" if row.real else "no",
    }
    return _build_table("Configuration", report.comparisons, columns)


def build_nominator_table(result: Result) -> TextTable:
    """Omit the nominators whose input the log lacks; the report's notes name them."""
    columns = {
        "Recall": lambda row: f"{row.recall:.1%}",
        "Unique hits": lambda row: f"{row.unique_hits:,}",
        "Overlap": lambda row: _format_optional(row.overlap, ".0%"),
        "Share of page": lambda row: f"{row.share:.1%}",
        "NDCG lost without it": lambda row: f"{row.loss:+z.4f}",
    }
    evaluated = [nominator for nominator in result.nominators if not nominator.missing_input]
    return _build_table("Nominator", evaluated, columns)


def build_funnel_table(result: Result) -> TextTable:
    counts = {STAGE_LABELS[stage]: count for stage, count in result.funnel.items() if count}
    return {
        "Relevant items": list(counts),
        "Count": [f"{count:,}" for count in counts.values()],
        "Fraction": [f"{count / sum(counts.values()):.1%}" for count in counts.values()],
    }


def _build_table(name_heading: str, rows: Iterable[Any], columns: Mapping[str, Callable[[Any], str]]) -> TextTable:
    """Format `rows` with one function for each column. Columns whose cells are all empty are omitted."""
    table = {name_heading: [row.name for row in rows]} | {
        name: list(map(format_cell, rows)) for name, format_cell in columns.items()
    }
    return {name: cells for name, cells in table.items() if any(cells)}


def _format_optional(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def _format_age(seconds: float) -> str:
    unit = next((unit for unit, size in _UNIT_SECONDS.items() if seconds >= 2 * size), "seconds")
    return f"{seconds / _UNIT_SECONDS[unit]:.0f} {unit}"
