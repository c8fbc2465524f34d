"""Deployments in exports and health checks."""

import socket

from feedloom import Engine
from feedloom.operations import examine, export, restore


def list_findings(engine):
    return [(finding.level, finding.message) for finding in examine(engine).findings if finding.check == "deployment"]


def test_restore_adds_the_history_only_to_a_namespace_without_one(make_engine, tmp_path):
    source = make_engine()
    versions = [source.deploy({"events": {"upvote": weight}}) for weight in (1, 2)]
    export(source, tmp_path / "export")
    target = make_engine(namespace="restored")
    restore(target, tmp_path / "export")
    assert target.config.events["upvote"] == 2
    assert target.rollback() == versions[0]
    restore(target, tmp_path / "export")
    assert [deployment.version for deployment in target.list_deployments()] == versions[:1]


def test_doctor_names_the_host_that_cannot_load_the_version(server):
    with Engine(server.url) as doctor, Engine(server.url) as application:
        assert list_findings(doctor) == []
        version = doctor.deploy({"events": {"upvote": 1}})
        assert list_findings(doctor) == [("ok", f"Version {version} is deployed.")]
        server.client.delete(*server.client.scan_iter("*:bundle:*"))
        application.warm()
        ((level, message),) = list_findings(doctor)
        assert level == "problem"
        assert message.startswith(f"The host {socket.gethostname()} cannot load version {version}")
        doctor.deploy({"events": {"upvote": 1}})  # replaces the lost bundle
        application.reload()
        assert application.feed("bob").config_version == version
        assert list_findings(doctor) == [("ok", f"Version {version} is deployed.")]
