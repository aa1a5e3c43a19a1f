"""Real servers on loopback, started and stopped by the tests."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.processes import MonitoredProcess, find_free_port, is_responding


class TcpProxy:
    """Forwards a port and records its traffic. Setting `open` to False simulates an outage."""

    def __init__(self, target):
        self._target, self._listener = target, socket.create_server(("127.0.0.1", 0))
        self.url, self.open = f"http://127.0.0.1:{self._listener.getsockname()[1]}", True
        self.requests = []
        """The HTTP method and path of each request."""
        self.sent = Counter()
        """Response byte counts, keyed by `name_client(port)` of the receiving client."""
        self.name_client, self._lock = lambda port: "", threading.Lock()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client_socket, (_, port) = self._listener.accept()
                server_socket = socket.create_connection(("127.0.0.1", self._target))
                for endpoints in (
                    (client_socket, server_socket, None),
                    (server_socket, client_socket, self.name_client(port)),
                ):
                    endpoints[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward_bytes, args=endpoints, daemon=True).start()

    def _forward_bytes(self, source, sink, client):
        with suppress(OSError):
            while (data := source.recv(1 << 20)) and self.open:
                with self._lock:
                    if client is not None:
                        self.sent[client] += len(data)
                    elif request := re.match(rb"([A-Z]+) (/\S*) HTTP/", data):
                        self.requests.append((request[1].decode(), request[2].decode()))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


@contextmanager
def run_s3_server(directory):
    """MinIO if it is installed, else moto, which accepts any credentials."""
    port = find_free_port()
    if minio := shutil.which("minio"):
        command, health_path = (
            [minio, "server", directory / "data", "--address", f"127.0.0.1:{port}"],
            "minio/health/cluster",
        )
    else:
        command, health_path = (
            [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port],
            "moto-api/",
        )
    settings = {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    with MonitoredProcess(
        command, directory, env={**os.environ, **settings, "HOME": str(directory)}
    ) as server:
        server.wait_until(lambda: is_responding(f"http://127.0.0.1:{port}/{health_path}"))
        yield TcpProxy(port)


@contextmanager
def run_mlflow_server(directory, *options, database=None, port=None):
    port = port or find_free_port()
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--workers",
        "1",
    ]
    command += ["--backend-store-uri", database or f"sqlite:///{directory}/server.db", *options]
    with MonitoredProcess(
        command, directory, cwd=directory, env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    ) as server:
        server.wait_until(lambda: is_responding(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"


@contextmanager
def run_postgresql_server(log_directory):
    """Yields the server's URI, or None if Debian's PostgreSQL is not installed."""
    bin_directory = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if bin_directory is None or not (bin_directory / "initdb").exists():
        yield None
        return
    user, port = "postgres" if os.geteuid() == 0 else None, find_free_port()  # it refuses to run as root
    with tempfile.TemporaryDirectory() as data_directory:
        if user:
            shutil.chown(data_directory, user)
        initdb = [
            bin_directory / "initdb",
            "-D",
            data_directory,
            "-U",
            "mlflow",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run(initdb, user=user, cwd=data_directory, check=True, capture_output=True)
        command = [
            bin_directory / "postgres",
            "-D",
            data_directory,
            "-h",
            "127.0.0.1",
            "-p",
            port,
            "-k",
            data_directory,
            "-F",
        ]
        ready_command = [bin_directory / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
        with MonitoredProcess(command, log_directory, user=user, cwd=data_directory) as server:
            server.wait_until(lambda: subprocess.run(ready_command).returncode == 0)
            yield f"postgresql+psycopg://mlflow@127.0.0.1:{port}/postgres"
