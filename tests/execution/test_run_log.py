"""The run log's content, redaction and retention."""

import json
import logging
import os
import re
import warnings
from pathlib import Path

import pytest
from rich.console import Console
from typer.testing import CliRunner

import orchestration
from orchestration.cli import app
from orchestration.commands.run import run_log
from orchestration.commands.run.run_log import BoundedLogBuffer, RunLogHandler
from orchestration.execution.in_process import InProcessExecutor
from orchestration.execution.ray.local import start_private_ray
from orchestration.planning.resources.machine import Machine, NodeGroup
from orchestration.store.records import Store
from orchestration.store.sweeps import MAX_LOG_COUNT, LogFile, SweepDirectory
from tests.store.traces import (
    build_ridge_sweep,
    generate_grouped_table,
    populate_store,
    run_store_command,
    write_list,
    write_table,
)
from tests.support.processes import read_run_log, wait_until

pytestmark = pytest.mark.usefixtures("quick_database")

LEAKING_METHOD_SOURCE = """
import os, warnings
from unlearn_core.methods import Method

class Careless(Method):
    reads = ()

    def run(self, task):
        warnings.warn("mind the gap")
        key = os.environ["AWS_SECRET_ACCESS_KEY"]
        raise OSError(f"no answer from postgresql://ada:hunter2@db/x with {key}")
"""


def read_logs(store, sweep):
    directory = SweepDirectory(Store(store), sweep)
    return {
        name: directory.store.blobs.read(directory.get_blob_name(name)).decode()
        for name in directory.list_files("logs")
    }


@pytest.mark.parametrize("backend", ["folder", "s3"])
def test_failed_run_log_has_events_and_no_credentials(backend, bucket, file, tmp_path):
    store = bucket if backend == "s3" else str(tmp_path / "store")
    (tmp_path / "careless.py").write_text(LEAKING_METHOD_SOURCE)
    arguments = ["run", str(file), "methods.bad.use=careless:Careless", "seeds=2", "--store", store]
    options = ["--tracking", "http://bob:opensesame@127.0.0.1:9", "--executor", "in-process"]
    result = CliRunner().invoke(app, [*arguments, *options, "--verbose", "--json"], catch_exceptions=False)

    assert (result.exit_code, json.loads(result.stdout)["complete"]) == (1, False)
    ((name, log),) = read_logs(store, "small").items()
    assert result.stderr.endswith(f"The log of this run is {store}/sweeps/small/{name}\n")
    for fragment in (
        f"unlearn-sweep {orchestration.__version__}",
        "torch 2",
        "CPUs",
        "Planned 3 cells",
        "was read as one seed",
        "UserWarning: mind the gap",
        'careless.py", line',
        "MLflow could not be brought up to date",
        "The sweep is incomplete: some work failed",
    ):
        assert fragment in log
    started = set(re.findall(r"(\S+) started", log))
    assert started == set(re.findall(r"(\w+/\w+) (?:is done|failed: OSError)", log)) != set()
    for secret in ("hunter2", "opensesame", os.environ["AWS_SECRET_ACCESS_KEY"]):
        assert secret not in log
    assert all(line in result.stderr for line in log.splitlines()[1:])


def test_unexpected_error_is_logged_and_log_is_quiet_by_default(file, tmp_path, monkeypatch, capsys):
    def execute(*_):
        warnings.warn("in the driver", stacklevel=1)
        raise RuntimeError("a fault of ours")

    monkeypatch.setattr(InProcessExecutor, "execute", execute)
    with pytest.raises(RuntimeError), pytest.warns(match="in the driver"):
        orchestration.run(file, store=tmp_path / "store", executor="in-process")
    stderr = capsys.readouterr().err
    log = read_run_log(stderr)
    assert (
        "RuntimeError: a fault of ours" in log and "Traceback" in log and "UserWarning: in the driver" in log
    )
    assert "Planned" in log and "Planned" not in stderr


def test_log_is_saved_periodically(tmp_path, monkeypatch):
    monkeypatch.setattr(run_log, "_SAVE_INTERVAL_SECONDS", 0.01)
    with RunLogHandler(Console(stderr=True), verbose=False) as log:
        log.start_saving(LogFile(SweepDirectory(Store(tmp_path), "a"), []))
        logging.getLogger("orchestration.any").info("still here")
        wait_until(lambda: "still here" in "".join(read_logs(tmp_path, "a").values()), 10)


def test_truncated_log_keeps_start_first_failures_and_end():
    excerpt = BoundedLogBuffer()
    for index in range(200_000):
        failed = index == 50_000 or 100_000 < index < 190_000
        excerpt.add(f"job {index} {'failed' if failed else 'is done'}{'.' * 60}", is_warning=failed)
    excerpt.add("first words" + "x" * 10**7 + "last words", is_warning=True)
    text = excerpt.to_text()
    assert len(text) < 1_100_000
    for fragment in ("job 0 is", "job 50000 failed", "job 199999 is", "first words", "last words"):
        assert fragment in text
    omitted_counts = [
        int(count.replace(",", "")) for count in re.findall(r"\[(\S+) entries are left out]", text)
    ]
    assert sum(omitted_counts) + text.count("job ") == 200_000


def test_only_latest_logs_are_retained(tmp_path):
    for index in range(MAX_LOG_COUNT + 3):
        LogFile(SweepDirectory(Store(tmp_path), "a"), []).write(str(index))
    assert [int(text.split()[-1]) for text in read_logs(tmp_path, "a").values()] == list(
        range(3, MAX_LOG_COUNT + 3)
    )


def test_ray_logs_are_captured_on_startup_failure(monkeypatch, caplog):
    def init(**_):
        (directory := Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs")).mkdir(parents=True)
        (directory / "raylet.err").write_text("long ago\n" + "filler\n" * 100 + "no space left on /dev/shm\n")
        raise RuntimeError("timed out")

    monkeypatch.setattr("ray.init", init)
    with (
        pytest.raises(RuntimeError, match="timed out"),
        start_private_ray(Machine((NodeGroup(1, 0),), "float32")),
    ):
        pass
    assert "Ray failed to start" in caplog.text and "no space left" in caplog.text
    assert "long ago" not in caplog.text


@pytest.mark.parametrize("removal", ["rm", "erase"])
def test_logs_are_deleted_with_their_data(removal, tmp_path):
    store, table = tmp_path / "store", generate_grouped_table(1)
    populate_store(
        build_ridge_sweep("other", write_table(tmp_path / "other.parquet", generate_grouped_table(2))), store
    )
    source = tmp_path / "mine.parquet"
    for removed_rows in ((), (0,)):
        populate_store(build_ridge_sweep("mine", write_table(source, table, removed_rows)), store)
    other_logs, ((_, first_log), (second_name, _)) = (
        read_logs(store, "other"),
        read_logs(store, "mine").items(),
    )
    if removal == "rm":
        arguments, expected_logs = ["rm", first_log.splitlines()[0].split()[-1]], [second_name]
    else:
        arguments, expected_logs = (
            ["erase", source, "--ids", write_list(tmp_path / "a.csv", "id", table["id"][0])],
            [],
        )

    run_store_command(store, *arguments, "--dry-run")
    assert len(read_logs(store, "mine")) == 2
    code, receipt = run_store_command(store, *arguments)

    assert (code, receipt["sweeps"]) == (0, [])
    assert list(read_logs(store, "mine")) == expected_logs
    assert read_logs(store, "other") == other_logs != {}
    run_store_command(store, "rm", "other")
    assert not read_logs(store, "other")
