"""Connects to a running cluster, and reads the maximum size to which it can scale."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from orchestration.execution.ray import ray_private
from orchestration.execution.ray.local import shutdown_ray
from orchestration.planning.resources.machine import Machine, NodeGroup
from unlearn_core.errors import InputError


def resolve_cluster_address(address: str | None) -> str | None:
    """Returns the address of the cluster to join, or None to start a private Ray.

    A RAY_ADDRESS in the user's shell is not enough to send work elsewhere.
    """
    if address and address.startswith(("http", "ray://")):
        raise InputError(
            "`run --address` takes HOST:6379 on a node of the cluster; from elsewhere, use `unlearn submit`",
            code="invalid_address",
        )
    if address:
        return None if address == "local" else address
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return "auto" if is_connected or ray_private.is_submitted_job() else None


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Machine]:
    """Stays connected to `address` inside the `with` block, and yields the cluster's maximum hardware."""
    import ray

    owns_connection, working_directory = not ray.is_initialized(), Path.cwd()
    if owns_connection:
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(
                f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}",
                code="unreachable_cluster",
            ) from error
    try:
        # A node that shares this disk unpacks the job's directory again, replacing the working directory.
        startup_tasks = [
            ray.remote(lambda: None).options(**task_options).remote()
            for task_options in build_per_node_options()
        ]
        ray.wait(startup_tasks, num_returns=len(startup_tasks), timeout=120)
        os.chdir(working_directory)
        read_config_on_head = ray.remote(num_cpus=0, resources={ray_private.HEAD_NODE_RESOURCE: 0.001})(
            _read_autoscaling_config
        )
        config = ray.get(read_config_on_head.remote(ray.get_runtime_context().gcs_address))
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield Machine(build_node_types(config, node_resources), "float32")
    finally:
        if owns_connection:
            shutdown_ray()


def build_per_node_options() -> list[dict[str, Any]]:
    """Returns the options that place a task, with no resources, on each node that can take work."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return [
        {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}
        for node in node_ids
    ]


def build_node_types(
    config: dict[str, Any] | None, node_resources: list[dict[str, float]]
) -> tuple[NodeGroup, ...]:
    """Returns the node types of the autoscaler `config` at their maximum, and any manually started nodes."""
    declared_counts: Counter[tuple[float, float]] = Counter()
    config = config or {"available_node_types": {}}
    for name, node_type in config["available_node_types"].items():
        max_count = min(
            node_type.get("max_workers", sys.maxsize), config.get("max_workers", sys.maxsize), 10_000
        )
        declared_counts[_get_node_size(node_type.get("resources", {}))] += max_count + (
            name == config.get("head_node_type")
        )
    max_counts = declared_counts | Counter(map(_get_node_size, node_resources))
    return tuple(NodeGroup(*size, count) for size, count in sorted(max_counts.items()))


def _get_node_size(resources: dict[str, float]) -> tuple[float, float]:
    return float(resources.get("CPU", 0)), float(resources.get("GPU", 0))


def _read_autoscaling_config(gcs_address: str) -> dict[str, Any] | None:
    """Returns the autoscaler's configuration. Ray has no call for this, so it must run on the head."""
    if config_path := ray_private.find_autoscaler_config_file(gcs_address):
        return YAML(typ="safe").load(config_path)
    if cluster_name := os.environ.get("RAY_CLUSTER_NAME"):
        with suppress(OSError):  # without autoscaling, KubeRay's head may not read its own resource
            namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text()
            return ray_private.get_kuberay_config(cluster_name, namespace)
    return None
