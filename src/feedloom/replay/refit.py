"""Fits a deployed surface to its namespace's log, and deploys the result as a variant if it wins."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from hashlib import blake2b
from typing import Any, NamedTuple

from feedloom.config.bundle import ConfigBundle
from feedloom.config.schema import Table
from feedloom.engine import Engine
from feedloom.engine.deployment import NO_DEPLOYMENT
from feedloom.errors import InputError
from feedloom.ingest import Log
from feedloom.replay.fit_job import InsufficientDataError
from feedloom.replay.fitter import fit

REFIT_VARIANT = "refit"


class RefitResult(NamedTuple):
    version: str | None  # the deployed version, or None if nothing was deployed
    message: str


def refit_surface(
    engine: Engine, open_log: Callable[[], AbstractContextManager[Log]], surface: str = "home", **options: Any
) -> RefitResult:
    """Fit `surface` to the whole log, and deploy it as the variant "refit" if it is a significant improvement.

    `engine` must follow deployments, and `options` are those of `fit`. A surface with any variants but an unedited
    earlier refit is left unchanged.
    """
    follower = engine.service.follower
    if not follower.is_following:
        raise InputError("a refit changes the deployed configuration, so it takes no --config or $FEEDLOOM_CONFIG")
    deployments = engine.list_deployments()  # before the bundle, so that any later deployment is a conflict
    expected_version = deployments[0].version if deployments else NO_DEPLOYMENT
    config = engine.get_deployed_config() or ConfigBundle({}, {})
    surface_table = config.get("surfaces", {}).get(surface, {})
    if surface_table.get("variants") and surface_table.get("experiment") != _compute_experiment_name(surface_table):
        return RefitResult(None, f"Skipped: the surface {surface!r} has an experiment of yours.")
    try:
        with open_log() as log:
            if not log.counts.get("events") and not log.counts.get("baskets"):
                return RefitResult(None, "Skipped: the namespace has no events.")
            until = engine.service.runtime.now()
            fitted = fit(log, config, surface=surface, until=until, as_variant=REFIT_VARIANT, **options)
    except InsufficientDataError as error:
        return RefitResult(None, f"Skipped: {error}.")
    scores = ", ".join(f"{result.name} {result.ndcg:.4f}" for result in fitted.report.results)
    if not fitted.is_improvement:
        return RefitResult(None, f"Not deployed: no significant improvement in NDCG ({scores}).")

    bundle = fitted.create_bundle()
    new_table = bundle["surfaces"][surface]
    new_table["experiment"] = _compute_experiment_name(new_table)
    version = engine.deploy(bundle, expected_version=expected_version)
    return RefitResult(version, f"Deployed version {version} with the variant {REFIT_VARIANT!r} (NDCG: {scores}).")


def _compute_experiment_name(surface_table: Table) -> str:
    """Return a name that holds a checksum of the variants, so that any edit of them is detected."""
    checksum = blake2b(json.dumps(surface_table["variants"], sort_keys=True).encode(), digest_size=4).hexdigest()
    return f"{REFIT_VARIANT}-{checksum}"
