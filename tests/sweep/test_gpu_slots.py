"""GPU allocation for each job, and complete sweeps on a simulated GPU."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from orchestration.config.loader import load_sweep
from orchestration.config.schema import JobResourcesConfig
from orchestration.execution.worker import Worker, WorkerConfig, device_for
from orchestration.planning.plan import build_plan
from orchestration.planning.resources.costs import WorkSize, estimate_job_cost
from orchestration.planning.resources.machine import Machine, NodeGroup
from orchestration.results.ranking import RankedTable
from orchestration.search.workflows import replay_sweep
from orchestration.store.records import Store
from tests.core.model_fixtures import HEAD_AGNOSTIC_METHODS, build_fast_method
from tests.gpu.simulation import simulate_gpu
from unlearn_core.audits import AUDITS
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.models.architecture import Architecture, Backbone

WORKSTATION = Machine((NodeGroup(32, 1),), "bfloat16")


def build_resnet_architecture(size):
    backbone = Backbone(
        name="resnet18", pretrained=False, pixels=ImagePreprocessing(size=size), precision="bfloat16"
    )
    return Architecture(backbone=backbone, width=512, classes=10)


@pytest.mark.parametrize(
    ("architecture", "work", "share", "machine", "gpus"),
    [
        (
            build_resnet_architecture(32).without_backbone(),
            WorkSize(15_000, 30_000),
            JobResourcesConfig(),
            WORKSTATION,
            0,
        ),
        (
            Architecture(backbone=None, width=2048, classes=1000),
            WorkSize(12_800_000),
            JobResourcesConfig(),
            WORKSTATION,
            0.25,
        ),
        (build_resnet_architecture(32), WorkSize(seconds=3), JobResourcesConfig(), WORKSTATION, 0),
        (build_resnet_architecture(32), WorkSize(30_000, 30_000), JobResourcesConfig(), WORKSTATION, 0.25),
        (
            build_resnet_architecture(32),
            WorkSize(30_000, 30_000),
            JobResourcesConfig(),
            Machine((NodeGroup(4, 1),), "bfloat16"),
            0.5,
        ),
        (
            build_resnet_architecture(32),
            WorkSize(30_000, 30_000),
            JobResourcesConfig(cpus=32),
            WORKSTATION,
            1,
        ),
        (build_resnet_architecture(32), WorkSize(9_000_000), JobResourcesConfig(), WORKSTATION, 1),
        (build_resnet_architecture(224), WorkSize(30_000, 30_000), JobResourcesConfig(), WORKSTATION, 1),
        (
            build_resnet_architecture(32).without_backbone(),
            WorkSize(100),
            JobResourcesConfig(workers=1),
            WORKSTATION,
            1,
        ),
        (
            build_resnet_architecture(32).without_backbone(),
            WorkSize(100),
            JobResourcesConfig(gpus=1),
            WORKSTATION,
            1,
        ),
        (
            build_resnet_architecture(32),
            WorkSize(30_000),
            JobResourcesConfig(),
            Machine((NodeGroup(32, 1),), "float32", gpus_work=False),
            0,
        ),
    ],
)
def test_gpu_fraction_for_job(architecture, work, share, machine, gpus):
    assert estimate_job_cost("search", "", [(architecture, work)], share, machine).slot.gpus == gpus


def run_on_simulated_gpu(sweep, store):
    """Runs each job in this thread, which is the one that the simulation sees.

    Returns the rows, the devices of each kind of job, and those on which a convolution of the job's ran.
    """
    (opened_store := Store(store)).create()
    plan = build_plan(load_sweep(sweep), opened_store, Machine((NodeGroup(8, 1),), "float32"))
    state, devices, backbone_devices = replay_sweep(plan, opened_store), {}, {}

    def record_convolution(module, inputs):
        if isinstance(module, nn.Conv2d):
            backbone_devices.setdefault(job.stage.kind, set()).add(inputs[0].device.type)

    with simulate_gpu() as gpu, register_module_forward_pre_hook(record_convolution):
        workers = {}
        while batch := state.scheduler.take_jobs():
            device = device_for(batch[0].cost.slot)
            worker = workers.setdefault(device, Worker(WorkerConfig(str(store)), device))
            for job in batch:
                calls_before = gpu.calls
                state.scheduler.finish_job(job, worker.compute(job.stage))
                devices.setdefault(job.stage.kind, set()).add("gpu" if gpu.calls > calls_before else "cpu")
    return [row for table in state.tables for row in RankedTable(table).rows], devices, backbone_devices


@pytest.fixture
def image_sweep(tmp_path):
    generator = np.random.default_rng(0)
    for split, image_count in (("train", 30), ("test", 6)):
        for label, index in itertools.product(range(3), range(image_count)):
            (directory := tmp_path / "images" / split / f"c{label}").mkdir(parents=True, exist_ok=True)
            image = generator.integers(100, size=(8, 8, 3), dtype=np.uint8)
            image[..., label] += 150
            Image.fromarray(image).save(directory / f"{index}.png")
    return {
        "name": "placed",
        "data": {"folder": str(tmp_path / "images")},
        "model": {"backbone": "small-cnn", "train": {"epochs": 6, "batch_size": 16}},
        "forget": [{"classes": ["c1"]}],
        "budgets": {"quick": 1},
        "methods": ["pulse", "salun"],
        "search": {"trials": 2},
    }


def test_backbone_runs_on_gpu_and_head_on_cpu(image_sweep, tmp_path):
    rows, devices, _ = run_on_simulated_gpu(image_sweep, tmp_path / "store")
    assert [row["status"] for row in rows] == ["ok"] * 4
    assert devices["pack"] == {"cpu"} and devices["model"] == devices["features"] == {"gpu"}
    assert devices["trial"] == devices["baseline"] == {"cpu", "gpu"}
    assert devices["final"] == devices["audit"] == {"gpu"}, "an audit of a head runs the backbone too"


def test_no_method_or_audit_runs_backbone_on_cpu(image_sweep, tmp_path):
    methods = {name: build_fast_method(name).model_dump(exclude_unset=True) for name in HEAD_AGNOSTIC_METHODS}
    image_sweep.update(methods=methods, budgets={"quick": 2}, search="none")
    rows, _, backbone_devices = run_on_simulated_gpu(image_sweep, tmp_path / "store")
    assert len(rows) == len(HEAD_AGNOSTIC_METHODS) + 2 and {row["status"] for row in rows} <= {
        "ok",
        "collapsed",
    }
    assert backbone_devices.keys() >= {"model", "features", "control", "baseline", "audit", "final"}
    assert set.union(*backbone_devices.values()) == {"cuda"}

    image_sweep.update(
        forget=[{"random": 10}],
        methods=["pulse", "ga"],
        audits={name: {"shadows": 8, "fast_epochs": 1} if name == "ulira" else {} for name in AUDITS},
        search={"trials": 2, "objective": "residual"},
    )
    _, _, backbone_devices = run_on_simulated_gpu(image_sweep, tmp_path / "store")
    assert backbone_devices.keys() >= {"shadow", "trial"} and set.union(*backbone_devices.values()) == {
        "cuda"
    }


def test_cpu_backbone_call_is_recorded(image_sweep, tmp_path):
    image_sweep.update(methods=["pulse"], search="none", resources={"trial": {"gpus": 0}})
    assert run_on_simulated_gpu(image_sweep, tmp_path / "store")[2]["audit"] == {"cpu"}


def test_searches_do_not_wait_for_audits(image_sweep, tmp_path):
    image_sweep["audits"] = {"recovery": {}, "ulira": {"shadows": 8, "fast_epochs": 1}}
    image_sweep["forget"] = [{"random": 10}]
    (store := Store(tmp_path / "store")).create()
    scheduler = replay_sweep(build_plan(load_sweep(image_sweep), store, WORKSTATION), store).scheduler
    worker, finished_kinds = Worker(WorkerConfig(store.location), torch.device("cpu")), set()
    while "trial" not in finished_kinds:
        (job,) = scheduler.take_jobs(max_seconds=0)
        if (
            job.cost.phase != "audits" and not job.stage.side_output_keys
        ):  # no job with an audit ever finishes
            scheduler.finish_job(job, worker.compute(job.stage))
            finished_kinds.add(job.stage.kind)
    assert not list(store.blobs.list_sizes("records/audit"))


def test_all_request_kinds_run_on_gpu(sweep, tmp_path):
    sweep.update(
        forget=[{"memorised": 20}, {"sequence": ["bee", "dog"]}],
        audits={"recovery": {}, "ulira": {"shadows": 8}},
        search={"trials": 2, "objective": "residual"},
        resources={"train": {"gpus": 1}, "trial": {"gpus": 1}},
    )
    _, first_devices, _ = run_on_simulated_gpu(sweep, tmp_path)  # the first run chooses the memorised rows
    rows, devices, _ = run_on_simulated_gpu(sweep, tmp_path)
    assert {row["status"] for row in rows} - {"collapsed"} == {"ok"}
    assert devices["trial"] == first_devices["memorised"] == devices["shadow"] == {"gpu"}
