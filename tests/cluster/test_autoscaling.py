import json

import pytest

from tests.support.processes import run_unlearn_process, start_unlearn_process, wait_until
from tests.support.ray_cluster import LocalRayCluster
from tests.support.sweeps import run_sweep_in_process, strip_timings

pytestmark = pytest.mark.cluster
COMMAND_LISTS = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)
HEAD_ID = "f" * 51 + "0" * 5


def build_autoscaling_config(address):
    return {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.25,
        "upscaling_speed": 10,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": address,
            "head_node_id": HEAD_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {
                "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 2**27},
                "node_config": {},
                "min_workers": 0,
                "max_workers": 2,
            },
        },
        "auth": {},
        "docker": {},
        "file_mounts": {},
        **{f"{phase}_commands": [] for phase in COMMAND_LISTS},
        "cluster_synced_files": [],
    }


def test_autoscaler_scales_gpu_nodes_from_and_to_zero(bucket, file, tmp_path):
    settings = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    with LocalRayCluster(f"--autoscaling-config={tmp_path / 'cluster.json'}", **settings) as cluster:
        (tmp_path / "cluster.json").write_text(json.dumps(build_autoscaling_config(cluster.address)))
        cluster.start()
        command = (
            "run",
            file,
            "methods.gate.use=own:Gate",
            "methods.ftr={}",
            "resources={train: {gpus: 1}, trial: {gpus: 1}}",  # left out, jobs this small would take CPUs
            "--address",
            cluster.address,
            "--store",
            bucket,
            "--json",
        )
        (file.parent / "closed").touch()
        with start_unlearn_process(tmp_path, *command, env=cluster.env) as run:
            run.wait_until(
                lambda: (
                    cluster.head.scan_process_tree()
                    or (cluster.count_alive_nodes() == 3 and (file.parent / "waiting").exists())
                )
            )
            (file.parent / "closed").unlink()
            assert run.wait() == 0, run.stderr
        assert "waiting for a worker with 1 CPUs and 1 GPUs" in run.stderr
        wait_until(lambda: cluster.count_alive_nodes() == 1)
    local = run_sweep_in_process(file, tmp_path / "local", "methods.gate.use=own:Gate", "methods.ftr={}")
    assert strip_timings(json.loads(run.stdout)["rows"]) == strip_timings(json.loads(json.dumps(local.rows)))
    assert (
        json.loads(run_unlearn_process("status", "small", "--store", bucket, "--json").stdout)["gpu_hours"]
        > 0
    )
