import json
import shutil

import numpy as np
import pytest
import timm
import torch
from mlflow import MlflowClient
from safetensors.torch import save_file

import orchestration
from orchestration.stages.workspace import Workspace
from orchestration.store.backends import s3
from orchestration.store.records import Store
from tests.support.images import write_colour_images
from tests.support.sweeps import build_sweep_plan, get_metric_mean, run_sweep_in_process, strip_timings
from unlearn_core import InputError
from unlearn_core.data.io.filesystem import LocalFileSystem
from unlearn_core.data.splits import Request
from unlearn_core.methods import METHODS
from unlearn_core.pipeline.apply import MethodRun
from unlearn_core.pipeline.request import UnlearningRequest


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    for module in ("catalog", "sources.tabular.vector_reader"):
        monkeypatch.setattr(f"unlearn_core.data.{module}.SHARD_ROWS", 10)


@pytest.fixture
def frozen(tmp_path):
    return {
        "name": "frozen",
        "data": {"folder": str(write_colour_images(tmp_path / "data"))},
        "model": {"backbone": "small-cnn", "frozen": True, "train": {"epochs": 30, "lr": 0.1}},
        "forget": [{"classes": ["green"]}],
        "budgets": {"quick": 1},
        "methods": {"pulse": {"lr": 0.05}},
        "search": "none",
        "retrain": False,
        "precision": "float32",
    }


def list_tensor_files(store, kind):
    return sorted(name for name, _ in Store(store).blobs.list_sizes(f"tensors/{kind}"))


def test_extraction_resumes_by_shard_with_same_cache(frozen, tmp_path):
    uninterrupted = run_sweep_in_process(frozen, tmp_path / "whole")
    run_sweep_in_process(frozen, tmp_path / "cut", stop_after=1 + 4)
    assert (
        uninterrupted.count("features"),
        run_sweep_in_process(frozen, tmp_path / "cut").count("features"),
    ) == (6 + 2, 4)
    assert list_tensor_files(tmp_path / "cut", "features") == list_tensor_files(
        tmp_path / "whole", "features"
    )  # names end in checksums
    assert not list_tensor_files(tmp_path / "whole", "pack"), "a frozen backbone stores no images"
    extraction = orchestration.features(frozen, store=tmp_path / "whole")
    assert (extraction["complete"], extraction["work"]["computed"]) == (True, 0)
    assert [(cache["rows"], cache["width"], cache["shards"]) for cache in extraction["caches"]] == [
        (60, 128, 6),
        (18, 128, 2),
    ]
    document = orchestration.run(frozen, store=tmp_path / "whole")
    for run in MlflowClient(document["tracking"]["uri"]).search_runs(["1"]):
        logged = {
            (json.loads(dataset_input.dataset.source)["uri"], dataset_input.dataset.digest)
            for dataset_input in run.inputs.dataset_inputs
        }
        assert logged == {(cache["uri"], cache["digest"]) for cache in extraction["caches"]}
    with pytest.raises(InputError, match="needs_frozen_backbone"):
        orchestration.features(frozen, ["model.frozen=false"], store=tmp_path / "whole")


def test_only_changed_image_shard_is_reextracted(frozen, tmp_path, monkeypatch):
    run_sweep_in_process(frozen, tmp_path / "store")
    hashed_names, digest = [], LocalFileSystem.compute_digest
    monkeypatch.setattr(
        LocalFileSystem, "compute_digest", lambda tree, name: hashed_names.append(name) or digest(tree, name)
    )
    assert not run_sweep_in_process(frozen, tmp_path / "store").computed and not hashed_names
    shutil.copy2(tmp_path / "data/train/red/001.png", tmp_path / "data/train/red/000.png")
    assert (run_sweep_in_process(frozen, tmp_path / "store").count("features"), len(hashed_names)) == (1, 10)


def test_s3_data_gives_same_rows_as_local(frozen, bucket, tmp_path):
    def put_object(name, content):
        s3.get_client().put_object(**s3.to_object_arguments(f"{bucket}/{name}"), Body=content)

    for path in (tmp_path / "data").rglob("*.png"):
        put_object(f"data/{path.relative_to(tmp_path / 'data')}", path.read_bytes())
    put_object("data/train/red/.DS_Store", b"junk")
    put_object("ids.csv", ids := b"id\nred/001.png\nred/002.png\nblue/003.png\n")
    (tmp_path / "ids.csv").write_bytes(ids)
    s3_overrides = (f"data.folder={bucket}/data/", f"forget=[{{samples: {bucket}/ids.csv}}]")
    local = run_sweep_in_process(frozen, tmp_path / "a", f"forget=[{{samples: {tmp_path}/ids.csv}}]")
    assert strip_timings(run_sweep_in_process(frozen, tmp_path / "b", *s3_overrides).rows) == strip_timings(
        local.rows
    )
    put_object("data/test/red/000.png", (tmp_path / "data/test/red/001.png").read_bytes())
    assert run_sweep_in_process(frozen, tmp_path / "b", *s3_overrides).count("features") == 1
    for override, cause in (
        (f"data.folder={bucket}/date", "missing_path"),
        (f"data.features={bucket}/x.npz", "does not exist"),
    ):
        with pytest.raises(InputError, match=cause):
            build_sweep_plan(frozen, tmp_path / "b", override)


def test_class_unlearning_reads_only_its_shards(sweep, tmp_path, monkeypatch):
    result = run_sweep_in_process(sweep, tmp_path, "search=none", "retrain=false")
    model_ref, _ = result.plan.tables[0].models.plan_original(0, top_only=True)
    monkeypatch.setattr("unlearn_core.data.sharded_array.MAX_RESIDENT_BYTES", 0)
    store, opened_keys = Store(tmp_path), []
    monkeypatch.setattr(
        store, "load_tensors", lambda key: opened_keys.append(key) or Store.load_tensors(store, key)
    )
    workspace = Workspace(store, torch.device("cpu"))
    request = UnlearningRequest.from_split(workspace.get_splits(model_ref.data)[0], Request("classes", (2,)))
    MethodRun(
        METHODS["pulse"](), workspace.get_model(model_ref.architecture, model_ref.weights), request, seed=0
    ).run_to_completion()
    assert [key for key in opened_keys if key.startswith("pack")] == store.get(model_ref.data.train)[
        "shards"
    ][20:30]


def test_streaming_matches_resident_result(frozen, tmp_path, monkeypatch):
    overrides = (
        "model={backbone: small-cnn, train: {epochs: 2, batch_size: 16}}",
        "methods=[ssd, bad-teacher, pulse]",
    )
    resident = run_sweep_in_process(frozen, tmp_path / "a", *overrides)
    monkeypatch.setattr("unlearn_core.data.sharded_array.MAX_RESIDENT_BYTES", 0)
    assert strip_timings(run_sweep_in_process(frozen, tmp_path / "b", *overrides).rows) == strip_timings(
        resident.rows
    )
    assert list_tensor_files(tmp_path / "a", "final") == list_tensor_files(tmp_path / "b", "final")


def test_whole_groups_are_forgotten_and_excluded_groups_not_stored(sweep, arrays, tmp_path):
    groups = np.array([f"user-{row % 40}" for row in range(600)])
    np.savez(
        tmp_path / "users.npz",
        **{name: arrays[name] for name in ("train_x", "train_y", "classes")},
        train_groups=groups,
    )
    (tmp_path / "users.csv").write_text("group\n" + "\n".join(f"user-{index}" for index in range(10)))
    sweep.update(data={"features": str(tmp_path / "users.npz")}, search="none", retrain=False)
    table = run_sweep_in_process(
        sweep, tmp_path / "a", f"forget=[{{samples: {tmp_path / 'users.csv'}}}]"
    ).plan.tables[0]
    train, (validation, test) = (
        table.models.dataset.catalog.train,
        (table.models.dataset.splits[1], table.models.dataset.catalog.test),
    )
    assert set(train.groups[list(table.scenario.requests[0][0].items)]) == {
        f"user-{n}" for n in range(10)
    } - set(test.groups)
    assert len(validation.rows) == 15 * len(set(train.groups[validation.rows.index]))
    result = run_sweep_in_process(sweep, tmp_path / "b", f"data.exclude={tmp_path / 'users.csv'}")
    stored = torch.cat(
        [
            Store(tmp_path / "b").load_tensors(job.key)["x"]
            for job in result.computed
            if job.stage.kind == "pack"
        ]
    )
    assert sorted(stored[:, 0].tolist()) == sorted(arrays["train_x"][np.arange(600) % 40 >= 10, 0].tolist())


def test_pretrained_classifier_on_class_subset(tmp_path, monkeypatch):
    """Uses stub weights that always predict `tabby`."""
    create = timm.create_model

    def create_constant_model(name, pretrained=False, **options):
        model = create(name, **options)
        if pretrained:
            model.get_classifier().bias.data[281] = 100
        return model

    monkeypatch.setattr(timm, "create_model", create_constant_model)
    directory = write_colour_images(
        tmp_path / "data", train=4, test=10, names=["n01440764", "n02123045", "n09256479"]
    )
    sweep = {
        "name": "as it is",
        "data": {"folder": str(directory)},
        "model": {
            "backbone": "mobilenetv2",
            "weights": "imagenet",
            "image_size": 32,
            "train": "none",
            "frozen": True,
        },
        "forget": [
            {"classes": ["tabby cat"], "name": "label"},
            {"classes": [281], "name": "index"},
            {"classes": ["n01440764"]},
        ],
        "methods": ["mask-logits"],
        "budgets": {"quick": 1},
    }
    result = run_sweep_in_process(sweep, tmp_path / "store")
    originals = [row for row in result.rows if row["method"] == "original"]
    assert [
        (get_metric_mean(row, "test_forget_acc"), get_metric_mean(row, "test_retain_acc"))
        for row in originals
    ] == [
        (1, 0),
        (1, 0),
        (0, 0.5),
    ]
    assert {row["status"] for row in result.rows if row["method"] == "retrain"} == {"not_applicable"}
    assert [len(split.rows) for split in result.plan.tables[0].models.dataset.splits] == [12, 3]
    assert sum(count for _, _, count in originals[0]["idk_confusion"]["cells"]) == 27, (
        "lent rows are not tested on"
    )
    with pytest.raises(InputError, match="empty_forget_set"):
        build_sweep_plan(sweep, tmp_path / "store", "forget=[{classes: [goldfish]}]")


FACTORY_SOURCE = """
from torch import nn

def make():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3), nn.LogSoftmax(1))
"""


def test_user_checkpoint_keeps_class_order_and_changes_are_detected(frozen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "colour_net.py").write_text(FACTORY_SOURCE)
    torch.save(
        {"epoch": 3, "state_dict": {"module.2.weight": torch.eye(3), "module.2.bias": torch.zeros(3)}},
        "net.pt",
    )
    frozen["model"] = {"backbone": "colour_net:make", "weights": "net.pt", "image_size": 8, "train": "none"}
    frozen["model"].update(classes=["red", "green", "blue"], projection={"post_hoc": 0.5})
    result = run_sweep_in_process(frozen, tmp_path / "store", "methods.ga={lr: 1}")
    assert (
        get_metric_mean(result.row("original"), "test_acc"),
        get_metric_mean(result.row("pulse"), "forget_acc"),
    ) == (1, 0)
    assert not result.scheduler.failures
    save_file({"2.weight": torch.zeros(3, 3), "2.bias": torch.zeros(3)}, "net.pt")
    changed = run_sweep_in_process(frozen, tmp_path / "store")
    assert (changed.count("features"), get_metric_mean(changed.row("original"), "test_acc") < 0.5) == (
        8,
        True,
    )
    save_file({"2.weight": torch.eye(4), "2.bias": torch.zeros(4), "extra": torch.ones(1)}, "net.pt")
    with pytest.raises(InputError, match=r"2.weight is \[4, 4\], not \[4, 3\]; it has the extra 'extra'"):
        build_sweep_plan(frozen, tmp_path / "store")
