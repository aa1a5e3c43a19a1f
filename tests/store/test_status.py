import json
import time

import pytest
from typer.testing import CliRunner

import orchestration
from orchestration.cli import app
from orchestration.execution.ray.remote import build_node_types
from orchestration.planning.resources.machine import Machine, NodeGroup
from orchestration.store import heartbeats
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from tests.support.processes import wait_until
from tests.support.sweeps import run_sweep_in_process
from unlearn_core import InputError


def run_json_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def test_driver_state_follows_heartbeat_and_stop_request(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeats, "_HEARTBEAT_INTERVAL_SECONDS", 0.01)
    directory = SweepDirectory(Store(tmp_path), "a/b")
    with heartbeats.Heartbeat(directory) as first:
        assert run_json_command("status", "a/b", "--store", tmp_path)[1]["state"] == "running"
        with monkeypatch.context() as patcher:
            patcher.setattr(heartbeats, "_HEARTBEAT_TIMEOUT_SECONDS", -1)
            assert heartbeats.get_status(directory)["state"] == "dead"
        assert run_json_command("stop", "a/b", "--store", tmp_path)[1]["stopping"]
        assert wait_until(lambda: first.stop_reason, 10) == "stopped on request"
    assert not run_json_command("stop", "a/b", "--store", tmp_path)[1]["stopping"]
    assert [
        (entry["sweep"], entry["state"])
        for entry in run_json_command("status", "--store", tmp_path)[1]["sweeps"]
    ] == [("a/b", "stopped")]
    with heartbeats.Heartbeat(directory) as second:
        time.sleep(0.1)
    assert second.stop_reason is None, "an old request does not stop a new run"
    with pytest.raises(InputError, match="the nearest is 'a/b'"):
        run_json_command("status", "a/c", "--store", tmp_path)


def test_limits_include_previous_runs_and_partial_sweep_reports_finished_cells(sweep, tmp_path):
    run_sweep_in_process(sweep, tmp_path, "methods=[pulse]")
    for _ in range(2):
        with heartbeats.Heartbeat(SweepDirectory(Store(tmp_path), "small")) as heartbeat:
            heartbeat.fields["gpu_hours"] = 3
    document = orchestration.run(sweep, ["limits.gpu_hours=5"], store=tmp_path)
    assert (document["complete"], document["work"]["computed"]) == (False, 0)
    assert "limits.gpu_hours of 5 is used up" in document["stopped"]
    assert [row["status"] for row in document["rows"]] == ["ok", "ok", "ok", "pending"]
    code, report = run_json_command("report", "small", "--store", tmp_path, "--out", tmp_path / "copy.html")
    assert (code, report["rows"]) == (1, json.loads(json.dumps(document["rows"])))
    assert "it has not been run yet" in (tmp_path / "copy.html").read_text()


def test_plan_prices_unavailable_gpus_and_run_rejects_them(sweep, tmp_path):
    sweep["resources"] = {"train": {"workers": 64, "gpus": 1}}
    plan = orchestration.plan(sweep, store=tmp_path, price=2.5)
    assert plan["gpu_hours"] > 3 * 64 * 12 / 3600, "three launches on 64 GPUs"
    assert plan["cost"] == pytest.approx(2.5 * plan["gpu_hours"])
    with pytest.raises(InputError, match=r"resources.train: this needs 64 × \(1 CPUs, 1 GPUs\)"):
        orchestration.run(sweep, store=tmp_path)


def test_worker_must_fit_one_node():
    machine = Machine((NodeGroup(0, 0), NodeGroup(4, 1, 3), NodeGroup(16, 0, 2)), "float32")
    assert [machine.count_worker_slots(*size) for size in ((1, 1), (1, 0.1), (8, 0), (8, 1))] == [3, 12, 4, 0]


@pytest.mark.parametrize("file", ["raycluster.yaml", "rayjob.yaml"])
def test_kuberay_node_types_are_parsed(file):
    from pathlib import Path

    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr as derive,
    )
    from ruamel.yaml import YAML

    (path,) = Path(__file__).parents[2].glob(f"clusters/**/{file}")
    (resource,) = [
        document for document in YAML(typ="safe").load_all(path) if document["kind"].startswith("Ray")
    ]
    config = derive(
        {
            "metadata": {"name": "a", "namespace": "b"},
            "spec": resource["spec"].get("rayClusterSpec", resource["spec"]),
        }
    )
    assert (
        Machine(build_node_types(config, node_resources=[{"memory": 1}]), "float32").count_worker_slots(1, 1)
        > 1
    )
