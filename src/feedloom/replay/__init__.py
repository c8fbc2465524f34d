"""Offline evaluation and tuning, through the real engine.

with feedloom.ingest.read(events="events.csv", items="items.csv") as log:
    path = fit(log).save("fitted")
    report = replay(log, [None, path])
"""

from feedloom.replay.evaluation import replay
from feedloom.replay.fit_result import Fitted
from feedloom.replay.fitter import fit
from feedloom.replay.html_report import as_html
from feedloom.replay.refit import RefitResult, refit_surface
from feedloom.replay.results import Comparison, Report, Result

__all__ = ["Comparison", "Fitted", "RefitResult", "Report", "Result", "as_html", "fit", "refit_surface", "replay"]
