"""The in-process executor. `tests/commands/test_run.py` compares its rows with Ray's."""

import logging
import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import orchestration
from orchestration.execution import in_process
from orchestration.execution.worker import device_for
from orchestration.stages.jobs import ResourceSlot
from orchestration.store import heartbeats
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from tests.support.processes import read_run_log, start_unlearn_process, wait_until
from tests.support.sweeps import find_row
from unlearn_core import InputError

pytestmark = pytest.mark.usefixtures("quick_database")
run_in_process = partial(orchestration.run, executor="in-process")


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    monkeypatch.setattr(in_process, "PROGRESS_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(heartbeats, "_HEARTBEAT_INTERVAL_SECONDS", 0.02)


def get_process_settings():
    package_logger = logging.getLogger("orchestration")
    return {
        "torch's threads": torch.get_num_threads(),
        "a new thread's": ThreadPoolExecutor(1).submit(torch.get_num_threads).result(),
        "denormals": (torch.tensor(1e-39) * 1).item(),
        "random": torch.get_rng_state().tolist(),
        "signals": [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (package_logger.level, package_logger.propagate, list(package_logger.handlers)),
        "warnings": warnings.showwarning,
        "threads": [
            thread for thread in threading.enumerate() if thread.name in ("jobs", "log", "heartbeat")
        ],
    }


def test_jobs_do_not_change_caller_settings(file, tmp_path):
    before = get_process_settings()
    with torch.no_grad():
        document = run_in_process(
            file, ["resources.train.cpus=2", "resources.trial.cpus=2"], store=tmp_path / "store"
        )
    assert document["complete"] and document["work"]["computed"] > 0
    assert get_process_settings() == before


def test_stop_checkpoints_job_and_next_run_resumes(file, tmp_path):
    overrides = [
        "methods={slow: {use: 'own:GatedTraining', epochs: 5}}",
        "budgets.quick=10",
        "forget=[{classes: [bee]}]",
        "resources.trial.workers=1",
    ]
    store = tmp_path / "store"
    directory = SweepDirectory(Store(store), "small")
    (tmp_path / "closed").touch()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_in_process, file, overrides, store=store)
        try:
            wait_until(lambda: (tmp_path / "waiting").exists() or future.done(), 60)
            assert heartbeats.request_stop(directory) == 1
            wait_until(lambda: "checkpoint" in (heartbeats.get_status(directory).get("waiting") or ""), 60)
            assert heartbeats.get_status(directory)["progress"]["models"]["done"] > 0
        finally:
            (tmp_path / "closed").unlink()
    stopped = future.result()
    assert stopped["stopped"] == "stopped on request"
    assert find_row(stopped["rows"], method="slow")["status"] == "pending"
    assert set((tmp_path / "passes").read_text().split()) == {"1", "2", "3"}
    (tmp_path / "passes").unlink()
    assert run_in_process(file, overrides, store=store)["complete"]
    assert set((tmp_path / "passes").read_text().split()) == {"4", "5"}


def test_time_limit_stops_sweep(file, tmp_path):
    document = run_in_process(file, ["limits.hours=1e-9"], store=tmp_path / "store")
    assert "limits.hours of 1e-09 is used up" in document["stopped"]
    assert document["work"]["computed"] == 0


def test_sigint_interrupts_job_without_importing_ray(file, tmp_path):
    (tmp_path / "closed").touch()
    command = ("run", file, "methods.gate.use=own:Gate", "--executor", "in-process")
    with start_unlearn_process(
        tmp_path, *command, cwd=tmp_path, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    ) as process:
        process.wait_until((tmp_path / "waiting").exists)
        assert int((tmp_path / "waiting").read_text()) == process.process.pid
        process.process.send_signal(signal.SIGINT)
        assert process.wait(seconds=60) == 130
    assert "Traceback" not in process.stderr and "left" in process.stderr
    assert " ray\n" not in process.stderr and " torch\n" in process.stderr
    assert "The run was interrupted" in read_run_log(process.stderr)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (
            ["resources.train.workers=2"],
            {},
            r"resources\.train\.workers: the in-process executor has only one",
        ),
        ([], {"address": "127.0.0.1:9"}, "joins no cluster"),
        ([], {"executor": "inprocess"}, "the nearest is 'in-process'"),
    ],
)
def test_unsupported_options_are_rejected_before_writing(file, tmp_path, overrides, options, message):
    with pytest.raises(InputError, match=message):
        run_in_process(file, overrides, store=tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


def test_job_device_follows_slot(monkeypatch):
    monkeypatch.setattr("unlearn_core.hardware.count_usable_gpus", lambda: 1)
    assert [device_for(ResourceSlot(1, gpus)).type for gpus in (0, 0.25, 1)] == ["cpu", "cuda", "cuda"]
