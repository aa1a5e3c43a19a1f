"""Runs the CLI as a child process, and monitors child processes."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND = (sys.executable, "-m", "orchestration")


def write_sweep_file(path, sweep):
    path.write_text(json.dumps(sweep, indent=1))
    return path


def run_unlearn_process(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options
    )


def run_unlearn_json(*arguments, code=0, **options):
    process = run_unlearn_process(*arguments, "--json", **options)
    assert process.returncode == code, process.stderr
    return json.loads(process.stdout)


def read_run_log(stderr):
    """Returns the content of the log file that `stderr` names."""
    (location,) = re.findall(r"^The log of this run is (.*)$", stderr, re.MULTILINE)
    return Path(location).read_text()


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def filter_running(processes):
    def is_running(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_running(process)]


class MonitoredProcess:
    """A process in a new session, with a record of its observed descendants and sockets."""

    def __init__(self, command, directory, **options):
        self._out, self._err = (directory / f"{name}-{time.monotonic_ns()}" for name in ("stdout", "stderr"))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(
                [*map(str, command)], stdout=out, stderr=err, start_new_session=True, **options
            )
        self.family, self.sockets = {self.process}, set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scan_process_tree()
        for process in filter_running(self.family):
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def scan_process_tree(self, sockets=False):
        with suppress(psutil.Error):
            self.family.update(self.process.children(recursive=True))
        for process in filter_running(self.family) if sockets else ():
            with suppress(psutil.Error):
                for connection in process.net_connections():
                    if connection.status == psutil.CONN_LISTEN or connection.raddr:
                        self.sockets.add(
                            (connection.status, (connection.raddr or connection.laddr).ip, process.name())
                        )

    def wait_until(self, condition, timeout_seconds=300):
        def check():
            self.scan_process_tree()
            assert self.process.poll() is None, self.stderr
            return condition()

        return wait_until(check, timeout_seconds)

    def wait(self, sockets=False, seconds=600):
        wait_until(lambda: self.scan_process_tree(sockets) or self.process.poll() is not None, seconds)
        return self.process.returncode


def start_unlearn_process(directory, *arguments, **options):
    # A background shell ignores Ctrl-C, and its children inherit that.
    return MonitoredProcess(
        [*COMMAND, *arguments],
        directory,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_responding(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2):
        return True
