"""Export, restore and health check of a namespace's deployments."""

import json
from collections.abc import Iterator
from typing import Literal

from feedloom.config.bundle import ConfigBundle
from feedloom.engine import Engine
from feedloom.errors import ConfigError
from feedloom.operations.archive import Archive, ArchiveWriter
from feedloom.storage.deployments import Deployment, DeploymentHistory, DeploymentStore
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps


def export_deployments(keys: Keyspace, writer: ArchiveWriter) -> Steps[None]:
    """Write each stored deployment, oldest first. One whose bundle Redis has lost is omitted."""
    store = DeploymentStore(keys)
    history = yield from store.read_history()
    for deployment in history.deployments:
        try:
            bundle = yield from store.read_bundle(deployment)
        except ConfigError:
            continue
        row = {"version": deployment.version, "time": deployment.time, "truncated": history.is_truncated}
        writer.add_lines("deployments", [json.dumps(row | bundle.to_json_value()) + "\n"])


def restore_deployments(keys: Keyspace, archive: Archive) -> Steps[None]:
    """Restore the whole history in one commit, unless the namespace has ever had a deployment."""
    store = DeploymentStore(keys)
    if (yield from store.read_history()).tokens:
        return
    deployments = []
    is_truncated = False
    for row in archive.read_rows("deployments"):
        name = yield from store.write_bundle(ConfigBundle.from_json_value(row).pack())
        deployments.append(Deployment(version=row["version"], time=row["time"], name=name))
        is_truncated = row["truncated"]
    if deployments:
        restored = DeploymentHistory(deployments=deployments, is_truncated=is_truncated)
        yield from store.update_history(lambda history: history if history.tokens else restored)


def check_deployment(engine: Engine) -> Iterator[tuple[Literal["problem", "warning", "ok"], str, str]]:
    """Report the deployed version, and the hosts that cannot load it, including this one."""
    store = DeploymentStore(engine.service.runtime.keys)
    deployment = engine.executor.run(store.read_history()).current
    if deployment is None:
        return
    follower = engine.service.follower
    rejections = {
        f"The host {host}": reason for host, reason in engine.executor.run(store.read_rejections(deployment)).items()
    }
    if follower.rejection:
        rejections["This process"] = follower.rejection
    for subject, reason in rejections.items():
        yield (
            "problem",
            "deployment",
            f"{subject} cannot load version {deployment.version}, and uses an older one: {reason}",
        )
    if not follower.is_following:
        yield (
            "warning",
            "deployment",
            f"Version {deployment.version} is deployed, but this engine has its own configuration.",
        )
    elif not rejections:
        yield "ok", "deployment", f"Version {deployment.version} is deployed."
