"""Show a surface's CTR and event rates by variant, source or position.

Intervals are 95% confidence intervals, with the user as the unit.
"""

import json
from argparse import ArgumentParser, Namespace

from feedloom.cli import options
lazy from feedloom import ingest
lazy from feedloom.cli import engine_setup, terminal
lazy from feedloom.engine.reports import Comparison, Report


def add_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("--surface", default="home", help="(default: home)")
    add_option("--by", choices=("variant", "source", "position"), default="variant", help="(default: variant)")
    add_option("--start", metavar="TIME", help="the first time of serving to include, in UTC unless it has an offset")
    add_option("--end", metavar="TIME", help="the first time of serving to exclude")
    add_option("--experiment", metavar="NAME", help="only its pages (default: by variant, the latest page's)")
    add_option("--json", action="store_true", help="print JSON")
    options.add_redis_option(parser)


def run_command(args: Namespace) -> None:
    start, end = (
        None if text is None else ingest.parse_timestamp(text, ingest.Reading(), flag)
        for flag, text in (("--start", args.start), ("--end", args.end))
    )
    with engine_setup.open_engine(args, options.get_redis_url(args)) as engine:
        report = engine.get_report(args.surface, args.by, start, end, experiment=args.experiment)
    if args.json:
        print(json.dumps(report.to_dict()))
        return
    if report.rows:
        _print_report(report)
    else:
        terminal.print_note(f"The surface {report.surface!r} has no stored pages in this period.")
    for warning in report.warnings:
        terminal.print_note(warning)


def _print_report(report: Report) -> None:
    rows = report.rows.values()
    group_heading = report.by.capitalize()
    groups = ["(none)" if group is None else str(group) for group in report.rows]
    if report.experiment is not None:
        terminal.print_result(f"Experiment {report.experiment}")
    columns = {
        "Users": [f"{row.user_count:,}" for row in rows],
        "Served": [f"{row.served_count:,}" for row in rows],
        "Impressions": [f"{row.impression_count:,}" if report.denominator == "impressions" else "" for row in rows],
        "CTR": [f"{row.ctr:.2%}" for row in rows],
        "95% interval": ["{:.2%} to {:.2%}".format(*row.ctr_interval) for row in rows],
    }
    terminal.print_table({group_heading: groups, **columns}, numeric=columns)
    if event_types := next(iter(rows)).event_rates:
        terminal.print_result()
        columns = {
            f"{name} rate": [f"{row.event_rates[name]:.2%} ({row.event_counts.get(name, 0):,})" for row in rows]
            for name in event_types
        }
        terminal.print_table({group_heading: groups, **columns}, numeric=columns)
    for group, row in report.rows.items():
        if row.ctr_comparison is not None:
            terminal.print_result()
            terminal.print_result(f"CTR of {group} against {report.control}: {_format_comparison(row.ctr_comparison)}")


def _format_comparison(comparison: Comparison) -> str:
    low, high = (100 * bound for bound in comparison.difference_interval)
    lift = "" if comparison.lift is None else f", a lift of {comparison.lift:+.1%}"
    significance = "significant" if comparison.is_significant else "not significant"
    return (
        f"{100 * comparison.difference:+.2f} percentage points ({low:+.2f} to {high:+.2f}){lift}; "
        f"{significance} (p = {comparison.p_value:.2g})."
    )
