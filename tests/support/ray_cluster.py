"""A Ray cluster of several nodes on loopback. Each node has its own cache, as if on its own machine."""

import json
import os
import secrets
import sys
import tempfile
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.processes import MonitoredProcess, filter_running, find_free_port

# `ray start --address` refuses to run when Ray is held to loopback, so this does what it would do.
NODE_SCRIPT = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

parameters = RayParams(
    gcs_address=sys.argv[1], num_cpus=1, num_gpus=0, object_store_memory=2**27, node_manager_port=0,
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0, include_log_monitor=False,
)
node = Node(parameters, head=False)
signal.pause()
"""


class LocalRayCluster(ExitStack):
    def __init__(self, *head_options, **settings):
        super().__init__()
        self._options, self._settings, self.nodes = head_options, settings, []
        self.port, dashboard = find_free_port(), find_free_port()
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{dashboard}"
        self.folder = Path(
            self.enter_context(
                tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
            )
        )
        # Without this file in HOME, the head asks cloud metadata addresses which cloud it is on.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            **os.environ,
            "HOME": str(self.folder),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "UNLEARN_CACHE_DIR": str(self.folder / "cache"),
            "RAY_TMPDIR": str(self.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_worker_niceness": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.ray = str(Path(sys.executable).with_name("ray"))

    def start(self):
        command = [
            self.ray,
            "start",
            "--head",
            "--block",
            "--num-cpus=0",
            "--num-gpus=0",
            f"--port={self.port}",
        ]
        command += [
            f"--dashboard-port={self.url.rpartition(':')[2]}",
            f"--dashboard-agent-listen-port={find_free_port()}",
        ]
        command += [
            f"--ray-client-server-port={find_free_port()}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        command += [f"--object-store-memory={2**27}", *self._options]
        self.head = self.enter_context(
            MonitoredProcess(command, self.folder, env={**self.env, **self._settings}, cwd=self.folder)
        )
        self.head.wait_until(lambda: self.count_alive_nodes() == 1)
        return self

    def add_node(self):
        env, previous_node_ids = (
            {**self.env, "UNLEARN_CACHE_DIR": str(self.folder / f"cache-{secrets.token_hex(4)}")},
            self.get_node_ids(),
        )
        node = self.enter_context(
            MonitoredProcess(
                [sys.executable, "-c", NODE_SCRIPT, self.address], self.folder, env=env, cwd=self.folder
            )
        )
        node.wait_until(lambda: self.get_node_ids() - previous_node_ids)
        self.nodes.append(node)

    def kill_node_by_pid(self, pid):
        """Kills all processes of the node that runs `pid`, as a spot interruption does."""
        for node in self.nodes:
            node.scan_process_tree()
        (node,) = [
            node for node in self.nodes if pid in [process.pid for process in filter_running(node.family)]
        ]
        self.nodes.remove(node)
        node.__exit__()

    def ask(self, path):
        request = urllib.request.Request(
            self.url + path, headers={"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=30
        ) as response:
            return json.load(response)

    def get_node_ids(self):
        with suppress(OSError, KeyError, TypeError):
            return {
                node["node_id"]
                for node in self.ask("/api/v0/nodes")["data"]["result"]["result"]
                if node["state"] == "ALIVE"
            }
        return set()

    def count_alive_nodes(self):
        return len(self.get_node_ids())
