"""Sweeps as Ray jobs on two nodes that share nothing but S3."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

from orchestration.store.backends import s3
from orchestration.store.records import Store
from tests.support.processes import (
    find_free_port,
    run_unlearn_json,
    run_unlearn_process,
    start_unlearn_process,
    wait_until,
)
from tests.support.servers import run_mlflow_server, run_postgresql_server
from tests.support.sweeps import find_row, run_sweep_in_process, strip_timings

pytestmark = pytest.mark.cluster
UNREACHABLE_TRACKING = ("--tracking", f"http://127.0.0.1:{find_free_port()}")
SINGLE_RUN_OVERRIDES = ("forget=[{classes: [cat]}]", "retrain=false", "search=none", "budgets={quick: 6}")
TRAINING_FUNCTION_SOURCE = """
import torch

def train(model, dataset, seed):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(10):
        for x, y in torch.utils.data.DataLoader(dataset, 32, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
"""


def compute_local_rows(file, tmp_path, *overrides):
    return strip_timings(
        json.loads(json.dumps(run_sweep_in_process(file, tmp_path / "local", *overrides).rows))
    )


def get_sweep_state(bucket):
    return json.loads(run_unlearn_process("status", "small", "--store", bucket, "--json").stdout)["state"]


def test_ray_job_matches_local_rows_and_syncs_mlflow(cluster, bucket, file, tmp_path):
    """One of its workers is killed in the middle of a trial."""
    with (
        run_postgresql_server(tmp_path) as database,
        run_mlflow_server(
            tmp_path, "--artifacts-destination", "s3://tests/mlflow", database=database
        ) as server,
    ):
        job = [
            "python",
            "-m",
            "orchestration",
            "run",
            "sweep.yaml",
            "methods.dies.use=own:Dies",
            "--store",
            bucket,
            "--tracking",
            server,
        ]
        submit = [cluster.ray, "job", "submit", "--address", cluster.url, "--working-dir", file.parent, "--"]
        process = subprocess.run(
            [*submit, *job], env=cluster.env, capture_output=True, text=True, timeout=900
        )
        assert process.returncode == 0, process.stdout + process.stderr
        assert (file.parent / "died").exists()
        document = run_unlearn_json("report", "small", "--store", bucket)
        assert strip_timings(document["rows"]) == compute_local_rows(
            file, tmp_path, "methods.dies.use=own:Dies"
        )
        assert get_sweep_state(bucket) == "complete"
        client = MlflowClient(server)
        runs = {
            run.data.tags["method"]: run
            for run in client.search_runs([client.get_experiment_by_name("small").experiment_id])
        }
        assert sorted(runs) == sorted(row["method"] for row in document["rows"])
        assert (
            len(
                json.loads(
                    Path(
                        client.download_artifacts(runs["ga"].info.run_id, "trials.json", tmp_path)
                    ).read_text()
                )["data"]
            )
            == 4
        )
        assert any(
            s3_object["Key"].endswith("trials.json") for s3_object in s3.list_objects("s3://tests/mlflow/")
        )
    assert len([path for path in cluster.folder.glob("cache-*/s3/files") if any(path.iterdir())]) == 2, (
        "both nodes worked"
    )
    blobs = Store(bucket).blobs
    texts = [
        blobs.read(name).decode() for prefix in ("records", "sweeps") for name, _ in blobs.list_sizes(prefix)
    ]
    texts += [process.stdout, json.dumps(cluster.ask("/api/jobs/")), repr(runs)]
    for secret in (os.environ["AWS_SECRET_ACCESS_KEY"], cluster.env["RAY_AUTH_TOKEN"]):
        assert not [text for text in texts if secret in text]


def test_two_train_workers_match_one_and_failure_exits_1(cluster, bucket, file, tmp_path):
    (file.parent / "ids.csv").write_text("id\n" + "\n".join(f"row-{row}" for row in range(50)))
    overrides = (
        *SINGLE_RUN_OVERRIDES,
        "forget=[{samples: project/ids.csv}]",
        "methods={salun: {lr: 0.05}, full: {use: 'own:OutOfMemory'}}",
    )
    two_workers = ("resources.train.workers=2", "resources.trial.workers=2")
    command = (
        "submit",
        file,
        *overrides,
        *two_workers,
        "--address",
        cluster.url,
        "--store",
        bucket,
        *UNREACHABLE_TRACKING,
    )
    document = run_unlearn_json(*command, code=1, env=cluster.env, cwd=tmp_path)
    assert [row["status"] for row in document["rows"]] == ["ok", "ok", "failed"]
    assert "out of memory" in find_row(document["rows"], method="full")["reason"]
    assert not document["tracking"]["synced"]
    run_sweep_in_process(
        file, tmp_path / "local", *overrides, f"forget=[{{samples: {file.parent / 'ids.csv'}}}]"
    )
    stores = Store(bucket), Store(tmp_path / "local")
    for kind in ("model", "unlearned"):
        ((name, _),), ((local_name, _),) = (store.blobs.list_sizes(f"records/{kind}") for store in stores)
        key, local_key = (
            record_name.removeprefix("records/").removesuffix(".json") for record_name in (name, local_name)
        )
        assert stores[0].get_record(key)["inputs"]["workers"] == 2
        torch.testing.assert_close(
            stores[0].load_tensors(key), stores[1].load_tensors(local_key), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("change", "store", "cause"),
    [
        ("resources.trial.gpus=1", None, "all there can be is 2 × (1 CPUs, 0 GPUs)"),
        ("resources.train.cpus=2", None, "this needs 1 × (2 CPUs, 0 GPUs)"),
        (
            "seeds=[0]",
            "/proc/self/cwd/store",
            "does not see the store",
        ),  # a path that differs between processes
    ],
)
def test_unsatisfiable_config_exits_2_before_training(cluster, bucket, file, change, store, cause):
    process = run_unlearn_process(
        "submit",
        file,
        change,
        "--address",
        cluster.url,
        "--store",
        store or bucket,
        env=cluster.env,
        cwd=file.parent,
    )
    assert process.returncode == 2, process.stderr
    assert cause in process.stderr and "Traceback" not in process.stderr
    assert not list(Store(bucket).blobs.list_sizes("records/model"))


def test_resume_after_stop_kill_and_concurrent_drivers(cluster, bucket, file, tmp_path):
    signal_directory, overrides = (
        file.parent,
        ("methods.gate.use=own:Gate", "methods.ftr={}", "search.trials=10"),
    )
    (signal_directory / "closed").touch()
    detached = run_unlearn_json(
        "submit",
        file,
        *overrides,
        "--address",
        cluster.url,
        "--store",
        bucket,
        *UNREACHABLE_TRACKING,
        "--detach",
        env=cluster.env,
    )
    wait_until((signal_directory / "waiting").exists)
    assert get_sweep_state(bucket) == "running"
    assert run_unlearn_json("stop", "small", "--store", bucket)["stopping"]
    wait_until(
        lambda: (
            "in order to stop" in (run_unlearn_json("status", "small", "--store", bucket)["waiting"] or "")
        )
    )
    (signal_directory / "closed").unlink()
    wait_until(lambda: cluster.ask(f"/api/jobs/{detached['job']}")["status"] == "FAILED")
    assert get_sweep_state(bucket) == "stopped"
    assert run_unlearn_json("report", "small", "--store", bucket, code=1)["stopped"] == "stopped on request"

    command = (
        "run",
        file,
        *overrides,
        "seeds=[0, 1]",
        "--address",
        cluster.address,
        "--store",
        bucket,
        "--json",
    )
    (signal_directory / "waiting").unlink()
    (signal_directory / "closed").touch()
    with start_unlearn_process(tmp_path, *command, env=cluster.env) as run:
        run.wait_until((signal_directory / "waiting").exists)
        run.process.send_signal(signal.SIGKILL)
    (signal_directory / "closed").unlink()

    with (
        start_unlearn_process(tmp_path, *command, env=cluster.env) as first,
        start_unlearn_process(tmp_path, *command, env=cluster.env) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0), first.stderr + second.stderr
    documents = [json.loads(run.stdout) for run in (first, second)]
    assert documents[0]["rows"] == documents[1]["rows"]
    assert strip_timings(documents[0]["rows"]) == compute_local_rows(
        file, tmp_path, *overrides, "seeds=[0, 1]"
    )
    client = MlflowClient(documents[0]["tracking"]["uri"])
    runs = client.search_runs([client.get_experiment_by_name("small").experiment_id])
    assert sorted(run.data.tags["method"] for run in runs) == sorted(
        row["method"] for row in documents[0]["rows"]
    )
    assert all(f"{bucket}/mlflow/artifacts/" in run.info.artifact_uri for run in runs)


def test_training_resumes_from_checkpoint_after_node_loss(cluster, bucket, file, tmp_path):
    signal_directory = file.parent
    overrides = (
        *SINGLE_RUN_OVERRIDES,
        "methods={slow: {use: 'own:GatedTraining', epochs: 5, batch_size: 1000, lr: 0.1}}",
    )
    (signal_directory / "closed").touch()
    command = (
        "submit",
        file,
        *overrides,
        "resources.trial.workers=1",
        "--address",
        cluster.url,
        "--store",
        bucket,
        *UNREACHABLE_TRACKING,
        "--json",
    )
    with start_unlearn_process(tmp_path, *command, env=cluster.env) as run:
        run.wait_until((signal_directory / "waiting").exists)
        cluster.kill_node_by_pid(int((signal_directory / "waiting").read_text()))
        (signal_directory / "closed").unlink()
        assert run.wait() == 0, run.stderr
    assert (signal_directory / "passes").read_text().split() == ["1", "2", "3", "3", "4", "5"]
    assert strip_timings(json.loads(run.stdout)["rows"]) == compute_local_rows(file, tmp_path, *overrides)
    assert not list(Store(bucket).blobs.list_sizes("checkpoints"))
    cluster.add_node()


def test_submitted_sweep_trains_with_user_function(cluster, bucket, file, tmp_path):
    (file.parent / "recipe.py").write_text(TRAINING_FUNCTION_SOURCE)
    overrides = ("forget=[{classes: [cat]}]", "search=none", "model={train: {use: 'recipe:train'}}")
    submission = ("submit", file, *overrides, "--address", cluster.url, "--store", bucket)
    rows = run_unlearn_json(*submission, *UNREACHABLE_TRACKING, cwd=tmp_path, env=cluster.env)["rows"]
    assert strip_timings(rows) == compute_local_rows(file, tmp_path, *overrides)
    assert "recipe:train (source SHA-256" in find_row(rows, method="retrain")["verdict_reason"]
