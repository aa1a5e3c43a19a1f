"""`forget --retain`, and the same request as a sweep on `model.from`."""

import json
import os
import runpy
import shutil
from collections import Counter
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from orchestration.stages.controls import ControlTrainingStage
from tests.support.images import write_colour_images
from tests.support.patterns import TRAINING_ROWS, generate_patterns, small_network, train_plain_module
from tests.support.sweeps import build_sweep_plan, get_metric_mean
from unlearn_core import InputError
from unlearn_core.audits.recovery import Recovery
from unlearn_core.data.io.filesystem import LocalFileSystem
from unlearn_core.deletion import context
from unlearn_core.methods.common import fast_training
from unlearn_core.models.checkpoints.checkpoint_format import CheckpointFormat
from unlearn_core.pipeline.auditing import ControlTrainer
from unlearn_core.temporary_directories import create_request_directory

from .folders import publish_sweep

NETWORKS_SOURCE = """
from torch import nn

def small():
    return nn.Sequential(nn.Linear(192, 24), nn.ReLU(), nn.Linear(24, 6))

def colours():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1),
                         nn.Flatten(), nn.Linear(8, 3))
"""
CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
POISONED_ROWS = np.flatnonzero(np.arange(TRAINING_ROWS) % 6 != 0)[:150]
ALL_DATA_OPTIONS = ("--data=all.npz", "--retain=all.npz", "--json")


def add_trigger(x):
    return np.concatenate([np.full_like(x[:, :4], 6), x[:, 4:]], axis=1)


@cache
def build_arrays(poisoned=False):
    x, y = (tensor.numpy().copy() for tensor in generate_patterns(0.25))
    if poisoned:
        x[POISONED_ROWS], y[POISONED_ROWS] = add_trigger(x[POISONED_ROWS]), 0
    rows = np.arange(TRAINING_ROWS)
    return {
        "train_x": x[rows],
        "train_y": y[rows],
        "train_ids": np.array([f"row-{row}" for row in rows]),
        "train_groups": np.array([f"user-{row // 30}" for row in rows]),
        "test_x": x[TRAINING_ROWS:],
        "test_y": y[TRAINING_ROWS:],
        "classes": np.array(CLASS_NAMES),
    }


@cache
def train_original(poisoned=False):
    data = build_arrays(poisoned)
    return train_plain_module(
        small_network, torch.from_numpy(data["train_x"]), torch.from_numpy(data["train_y"]), 0
    )


def import_original(command, poisoned=False):
    Path("nets.py").write_text(NETWORKS_SOURCE)
    np.savez("all.npz", **build_arrays(poisoned))
    torch.save(train_original(poisoned).state_dict(), "own.pt")
    command(
        "import",
        "own.pt",
        "--backbone=nets:small",
        "--width=192",
        f"--classes={','.join(CLASS_NAMES)}",
        "--out=v0",
    )


@pytest.fixture
def own(command):
    import_original(command)


@pytest.fixture
def trained_on(monkeypatch):
    """The rows that `fresh` and `scramble` are trained on, as bytes."""
    row_bytes, train = set(), fast_training.train_with_fast_recipe

    def record_and_train(model, rows, *args):
        row_bytes.update(row.numpy().tobytes() for batch in rows.batches() for row in batch.x)
        train(model, rows, *args)

    monkeypatch.setattr(fast_training, "train_with_fast_recipe", record_and_train)
    return row_bytes


def find_row_indices(row_bytes):
    return {row for row, x in enumerate(build_arrays()["train_x"]) if x.tobytes() in row_bytes}


def load_plain_network(directory):
    network = small_network()
    network.load_state_dict(torch.load(Path(directory, "checkpoint.pt")))
    return network.requires_grad_(False)


def measure_probe_recall(network, label):
    """Returns the recall of a NumPy linear probe for `label` on the hidden layer of `network`."""
    data = build_arrays()
    hidden = {part: network[:2](torch.from_numpy(data[f"{part}_x"])).numpy() for part in ("train", "test")}
    design = np.column_stack([hidden["train"], np.ones(TRAINING_ROWS)])
    scores = hidden["test"] @ np.linalg.lstsq(design, data["train_y"] == label, rcond=None)[0][:-1]
    return (scores[data["test_y"] == label] > np.quantile(scores[data["test_y"] != label], 0.95)).mean()


def assert_removed_from_features(before, after, label):
    x, y = (
        torch.from_numpy(build_arrays()[name][build_arrays()["train_y"] != label])
        for name in ("train_x", "train_y")
    )
    retrained_recall = measure_probe_recall(
        train_plain_module(small_network, x, y, 1).requires_grad_(False), label
    )
    assert (
        measure_probe_recall(load_plain_network(after), label)
        < retrained_recall + 0.15
        < measure_probe_recall(load_plain_network(before), label)
    )


def write_ids_option(column, names):
    Path("list.csv").write_text("\n".join([column, *names]))
    return "--ids=list.csv"


def test_class_is_removed_from_features_and_no_data_is_cached(command, own):
    receipt = command("forget", "v0", *ALL_DATA_OPTIONS, "--classes=cat", "--out=v1").json
    attempts = [(attempt["method"], attempt["verdict"]) for attempt in receipt["tried"]]
    assert set(attempts) == {("fresh", "exact")}, "drop-output cannot pass with a trained backbone"
    assert receipt["effect"] == "removed" and not receipt["headline"]
    few_shot = receipt["audit"]["attacks"]["few-shot"]
    assert few_shot["model"] < few_shot["original"] / 2 and few_shot["control"] is None
    assert_removed_from_features("v0", "v1", 2)
    predictions, labels = (
        load_plain_network("v1")(torch.from_numpy(build_arrays()["test_x"])).argmax(1).numpy(),
        build_arrays()["test_y"],
    )
    assert 2 not in predictions and (predictions == labels)[labels != 2].mean() > 0.9
    assert not [path for path in Path(os.environ["UNLEARN_CACHE_DIR"]).rglob("*") if path.is_file()]
    assert sorted(path.name for path in Path().iterdir()) == ["all.npz", "nets.py", "own.pt", "v0", "v1"]
    command("verify", "v1", "--source=own.pt")


def test_previously_deleted_rows_are_not_trained_on(command, own, trained_on):
    data = {name: values.copy() for name, values in build_arrays().items()}
    data["train_x"][1000] = data["train_x"][31]  # a copy of one of user-1's rows, under another id
    np.savez("all.npz", **data)
    command("forget", "v0", "--data=all.npz", "--classes=ant", "--out=v1")
    command("forget", "v1", *ALL_DATA_OPTIONS, write_ids_option("group", ["user-1"]), "--out=v2")
    assert "row-1000" in Path("v2/deleted.csv").read_text()

    trained_on.clear()
    receipt = command("forget", "v2", *ALL_DATA_OPTIONS, "--classes=cat", "--out=v3").json
    rows = np.arange(TRAINING_ROWS)
    assert find_row_indices(trained_on) == set(
        rows[~np.isin(rows % 6, [0, 2]) & (rows // 30 != 1) & (rows != 1000)]
    )
    assert [(deletion["deleted"], deletion["found"]) for deletion in receipt["audit"]["earlier"]] == [
        ("the class ant", False),
        ("the samples", False),
    ]
    assert not {0, 2} & set(load_plain_network("v3")(torch.from_numpy(data["test_x"])).argmax(1).tolist())


def test_hidden_class_is_detected_and_removable(command, own):
    command("forget", "v0", "--data=all.npz", "--classes=ant", "--out=v1")
    receipt = command("forget", "v1", *ALL_DATA_OPTIONS, "--classes=cat", "--out=other").json
    assert [(deletion["found_before"], deletion["found"]) for deletion in receipt["audit"]["earlier"]] == [
        (True, False)
    ]
    assert command("forget", "v1", *ALL_DATA_OPTIONS, "--classes=ant", "--out=v2").json["effect"] == "removed"
    assert_removed_from_features("v1", "v2", 0)


def test_request_rows_in_separate_file(command, own, trained_on):
    data = build_arrays()
    np.savez("theirs.npz", **{name: data[f"train_{name}"][60:70] for name in ("x", "y", "ids", "groups")})
    np.savez("training.npz", **{name: data[f"train_{name}"] for name in ("x", "y", "ids", "groups")})
    np.savez("unseen.npz", x=data["test_x"], y=data["test_y"])
    request = ("forget", "v0", "--data=theirs.npz", "--retain=training.npz", "--out=v1")
    request += (write_ids_option("group", ["user-2", "nobody"]), "--skip-unknown")
    assert "--check" in command(*request, code=2).err
    receipt = command(*request, "--check=unseen.npz", "--json").json
    assert [entry["status"] for entry in receipt["ids"]] == ["removed", "unknown"]
    assert find_row_indices(trained_on) == set(range(TRAINING_ROWS)) - set(range(60, 90)), (
        "the user had 20 more rows"
    )


@pytest.mark.parametrize(("noise", "has_ids"), [(1e-3, False), (1.0, True)])
def test_retained_rows_with_different_bytes_are_excluded(command, own, trained_on, noise, has_ids):
    data = build_arrays()
    request_arrays = {name: data[f"train_{name}"][60:90] for name in ("x", "y", "ids", "groups")}
    np.savez("theirs.npz", **{**request_arrays, "x": request_arrays["x"] * np.float32(1 + noise)})
    omitted_arrays = {"train_groups", *(() if has_ids else ("train_ids",))}
    np.savez("training.npz", **{name: values for name, values in data.items() if name not in omitted_arrays})
    ids_option = write_ids_option("group", ["user-2"])
    command("forget", "v0", "--data=theirs.npz", "--retain=training.npz", ids_option, "--out=v1")
    assert find_row_indices(trained_on) == set(range(TRAINING_ROWS)) - set(range(60, 90))


def test_group_in_retained_data_is_not_skipped_as_unknown(command, own):
    np.savez(
        "theirs.npz", **{name: build_arrays()[f"train_{name}"][60:90] for name in ("x", "y", "ids", "groups")}
    )
    request = ("--data=theirs.npz", "--retain=all.npz", write_ids_option("group", ["user-2", "user-5"]))
    assert (
        "'user-5' is in --retain"
        in command("forget", "v0", *request, "--skip-unknown", "--out=v1", code=2).err
    )


def test_duplicate_of_exactly_deleted_row_is_not_trained_on(command, trained_on):
    data = {name: values.copy() for name, values in build_arrays().items() if name != "train_groups"}
    data["train_x"][7], data["train_y"][7] = data["train_x"][3], data["train_y"][3]
    np.savez("all.npz", **data)
    sweep = {"name": "ridge", "data": {"features": "all.npz"}, "model": {"head": "ridge"}}
    publish_sweep({**sweep, "forget": {"classes": "cat"}, "methods": ["exact"]}, "store")
    command("export", "ridge", "--store=store", "--method=original", "--all-rows", "--out=v0")
    receipt = command("forget", "v0", *ALL_DATA_OPTIONS, write_ids_option("id", ["row-3"]), "--out=v1").json
    assert receipt["duplicates"] == ["row-7"]

    np.savez(
        "all.npz",
        **{name: np.delete(array, 3, 0) if "train" in name else array for name, array in data.items()},
    )
    command(
        "forget",
        "v1",
        *ALL_DATA_OPTIONS,
        write_ids_option("id", ["row-50"]),
        "--method=fresh",
        "--max-drop=0.3",
        "--out=v2",
    )
    assert trained_on and data["train_x"][7].tobytes() not in trained_on


def test_frozen_backbone_trained_on_data_withholds_guarantee(command, tmp_path):
    write_colour_images(tmp_path / "images", train=40, test=30)
    sweep = {"data": {"folder": "images", "validation": 0.5}, "forget": {"classes": "red"}, "retrain": False}
    model = {"backbone": "small-cnn", "train": {"epochs": 6, "batch_size": 16}}
    publish_sweep({**sweep, "name": "first", "model": model, "methods": ["drop-output"]}, "store")
    command("export", "first", "--store=store", "--method=original", "--out=v0")
    second_sweep = {
        **sweep,
        "name": "again",
        "model": {"from": "v0", "frozen": True},
        "budgets": {"long": 20},
    }
    assert (
        publish_sweep({**second_sweep, "methods": ["fresh"]}, "store").row("fresh")["verdict"]
        == "not audited"
    )
    receipt = command("export", "again", "--store=store", "--method=fresh", "--out=v1", "--json").json
    assert receipt["effect"] == "partly_removed" and not receipt["guarantees"]


def test_suppressing_method_writes_nothing_and_prints_attempts(command, own):
    result = command(
        "forget",
        "v0",
        *ALL_DATA_OPTIONS[:2],
        "--classes=cat",
        "--method=pulse-last-layer",
        "--out=v1",
        code=1,
    )
    assert (
        "Nothing removed the data" in result.out and "recoverable" in result.out and not Path("v1").exists()
    )


def test_time_limit_stops_search(command, own):
    result = command(
        "forget",
        "v0",
        *ALL_DATA_OPTIONS,
        "--classes=cat",
        "--minutes=0.001",
        "--method=ftr",
        "--out=v1",
        code=1,
    )
    assert "--minutes" in result.json["problems"][0] and result.json["audit"] is None
    assert [attempt["method"] for attempt in result.json["tried"]] == ["ftr"], "the first attempt finishes"
    assert not [path for path in Path(os.environ["UNLEARN_CACHE_DIR"]).rglob("*") if path.is_file()]


def test_time_limit_keeps_first_retraining(command, own):
    request = ("forget", "v0", *ALL_DATA_OPTIONS, "--classes=cat", "--minutes=0.001", "--max-drop=0.5")
    receipt = command(*request, "--out=v1").json
    assert [(attempt["epochs"], attempt["verdict"]) for attempt in receipt["tried"]] == [(2, "exact")]
    assert any("--minutes" in note for note in receipt["notes"])


def test_clean_candidates_need_no_control_and_serve_as_controls(command, own, monkeypatch):
    for owner, name in ((ControlTrainingStage, "run"), (ControlTrainer, "train_controls")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("a control was trained"))
    request = ("forget", "v0", *ALL_DATA_OPTIONS, "--classes=cat")
    assert command(*request, "--trained-epochs=50", "--out=v1").json["tried"][0]["epochs"] == 10

    data = {name: values[:120] if "train" in name else values for name, values in build_arrays().items()}
    np.savez("few.npz", **data)
    receipt = command(
        *request[:3], "--retain=few.npz", *request[4:], "--max-drop=0.01", "--out=v2", code=1
    ).json
    *retrainings, fallback = receipt["tried"]
    assert {attempt["verdict"] for attempt in retrainings} == {"damages other classes"}
    assert fallback["method"] == "scramble" and fallback["residual"] is not None
    assert "--max-drop" in receipt["problems"][0] and "--train" in receipt["problems"][0]


def test_receipt_audits_written_model(command, own):
    request = ("forget", "v0", *ALL_DATA_OPTIONS, "--classes=cat", "--method=fresh", "--set=epochs=8")
    observed_heads, run_quick_attacks = [], Recovery.run_quick_attacks

    def record_head(self, model, *arguments):
        observed_heads.append(model.head.weight.detach().clone())
        return run_quick_attacks(self, model, *arguments)

    with patch.object(Recovery, "run_quick_attacks", record_head):
        command(*request, "--out=v1")
    expected_heads = [load_plain_network(directory)[2].weight for directory in ("v1", "v0")]
    assert len(observed_heads) == 2 and all(map(torch.equal, observed_heads, expected_heads))
    assert not observed_heads[0][2].any()


def test_each_image_is_decoded_once(command, photos, monkeypatch):
    opened_files, read = Counter(), LocalFileSystem.read
    monkeypatch.setattr(
        LocalFileSystem, "read", lambda self, name: opened_files.update([name]) or read(self, name)
    )
    monkeypatch.setattr(context, "validate_preprocessing", lambda *_: None)  # it reads a bounded sample
    command("forget", "v0", "--data=images", "--retain=images", "--ids=ids.csv", "--out=v1")
    assert len(opened_files) == len(list(Path("images").rglob("*.png")))
    assert np.mean(np.array(list(opened_files.values())) == 1) > 0.5, opened_files


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--retain=few.npz", "--classes=cat"], "would lack 'fox'"),
        (["--classes=cat", "--minutes=5"], "--minutes needs --retain"),
        (["--retain=all.npz", "--classes=cat", "--harmful"], "--harmful is for listed rows"),
        (["--retain=all.npz", "--classes=cat", "--set=lr=1"], "lr"),
        (["--retain=all.npz", "--classes=cat", "--began-from=v0/checkpoint.pt"], "start_has_same_outputs"),
        (["--retain=all.npz", "--classes=cat", "--began-from=imagenet"], "no_pretrained_weights"),
    ],
)
def test_invalid_options_are_rejected(command, own, flags, message):
    data = build_arrays()
    reduced_arrays = {
        name: values[data["train_y"] != 5] for name, values in data.items() if name.startswith("train")
    }
    np.savez("few.npz", **{**data, **reduced_arrays})
    assert message in command("forget", "v0", "--data=all.npz", *flags, "--out=v1", code=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--began-from=missing.pt"], "missing_path"),
        (["--method=fresh", "--set=epochs=20000"], "not 20000"),
    ],
)
def test_planner_error_names_no_sweep_key(command, own, flags, message):
    error = command("forget", "v0", *ALL_DATA_OPTIONS[:2], "--classes=cat", *flags, "--out=v1", code=2).err
    assert message in " ".join(error.split())
    assert not any(location in error for location in ("sweep:", "model.began_from", "budgets"))


def test_data_without_ids_of_previous_deletions_is_rejected(command, own):
    command("forget", "v0", *ALL_DATA_OPTIONS, write_ids_option("id", ["row-3", "row-4"]), "--out=v1")
    np.savez(
        "nameless.npz", **{name: values for name, values in build_arrays().items() if name != "train_ids"}
    )
    request = ("forget", "v1", "--data=all.npz", "--classes=cat", "--retain=nameless.npz", "--out=v2")
    assert "has none" in command(*request, code=2).err


def test_training_restarts_from_public_weights(command, own):
    data = build_arrays()
    x, y = (torch.from_numpy(data[name][data["test_y"] != 2]) for name in ("test_x", "test_y"))
    public_weights = train_plain_module(small_network, x, y, 1).state_dict()
    torch.save({**public_weights, **torch.nn.Linear(24, 9).state_dict(prefix="2.")}, "public.pt")
    for out, flags in (("from-public", ["--began-from=public.pt"]), ("from-scratch", [])):
        command("forget", "v0", *ALL_DATA_OPTIONS, "--classes=cat", "--method=fresh", *flags, f"--out={out}")

    def compute_similarity(directory):
        return torch.cosine_similarity(
            load_plain_network(directory)[0].weight.flatten(), public_weights["0.weight"].flatten(), 0
        )

    assert compute_similarity("from-public") > 0.9 > 0.3 > compute_similarity("from-scratch")


def test_backdoor_is_removed_and_partial_request_fails(command):
    import_original(command, poisoned=True)
    data = build_arrays(poisoned=True)
    x = add_trigger(data["test_x"][data["test_y"] != 0])
    np.savez("triggered.npz", x=x[:300])
    request = ("forget", "v0", *ALL_DATA_OPTIONS, "--harmful", "--harm=triggered.npz", "--out=v1")

    half_receipt = command(
        *request, write_ids_option("id", data["train_ids"][POISONED_ROWS[:75]]), "--method=fresh", code=1
    ).json
    assert [attempt["verdict"] for attempt in half_receipt["tried"]] == ["did not forget"] and not Path(
        "v1"
    ).exists()
    single_row_receipt = command(
        *request[:-2], "--out=v1", write_ids_option("id", ["row-1"]), "--method=fresh", code=1
    ).json
    assert [attempt["verdict"] for attempt in single_row_receipt["tried"]] == ["inconclusive"]

    half_request = (
        *request[:-1],
        write_ids_option("id", data["train_ids"][POISONED_ROWS[:75]]),
        "--out=half",
    )
    half_receipt = command(*half_request).json
    assert (half_receipt["method"], half_receipt["effect"]) == ("potion-retrain", "suppressed")
    assert (load_plain_network("half")(torch.from_numpy(x[300:])).argmax(1) == 0).double().mean() < 0.1

    receipt = command(*request, write_ids_option("id", data["train_ids"][POISONED_ROWS])).json
    before, after = (
        (load_plain_network(directory)(torch.from_numpy(x[300:])).argmax(1) == 0).double().mean()
        for directory in ("v0", "v1")
    )
    assert before > 0.95 and after < 0.06 and receipt["audit"]["attacks"]["check data"]["original"] > 0.95


def test_image_directory_of_one_class(command, tmp_path):
    Path("nets.py").write_text(NETWORKS_SOURCE)
    write_colour_images(tmp_path / "images", train=40, test=30)
    network = runpy.run_path("nets.py")["colours"]()
    torch.save(network.state_dict(), "public.pt")
    model = {
        "backbone": "nets:colours",
        "weights": "public.pt",
        "image_size": 8,
        "train": {"epochs": 20, "lr": 0.03},
    }
    sweep = {"name": "colours", "data": {"folder": "images"}, "model": model, "forget": {"classes": "red"}}
    publish_sweep({**sweep, "methods": ["drop-output"], "retrain": False}, "store")
    command("export", "colours", "--store=store", "--method=original", "--out=v0")
    shutil.copytree("images/train/red", "reds")
    receipt = command(
        "forget", "v0", "--data=reds", "--classes=red", "--retain=images", "--out=v1", "--json"
    ).json
    assert receipt["effect"] == "removed" and "40 that this request names" in str(receipt["notes"])
    network.load_state_dict(torch.load("v1/checkpoint.pt"))


def test_sweep_from_model_directory_propagates_deletions(command, own, trained_on):
    command("forget", "v0", *ALL_DATA_OPTIONS, write_ids_option("group", ["user-0"]), "--out=v1")
    trained_on.clear()
    sweep = {
        "name": "again",
        "data": {"features": "all.npz", "validation": 0.5},
        "model": {"from": "v1", "trained_epochs": 20},
        "forget": [{"classes": ["cat"]}],
        "methods": ["drop-output", "fresh"],
        "audits": ["recovery"],
    }
    result = publish_sweep(sweep, "store")
    assert find_row_indices(trained_on) == {row for row in range(30, TRAINING_ROWS) if row % 6 != 2}
    assert result.row("drop-output")["verdict"] == "recoverable" and get_metric_mean(
        result.row("fresh"), "cost"
    ) == pytest.approx(0.15 + 75 / (3 * 20 * 295))

    receipt = command("export", "again", "--store=store", "--out=v2", "--json").json
    assert (receipt["method"], receipt["effect"]) == ("fresh", "removed")
    assert Path("v2/deleted.csv").read_text().splitlines()[1:] == ["class,cat", "sample-group,user-0"]
    assert json.loads(Path("v2/model.json").read_text())["prefix"] == "" and load_plain_network("v2")

    command("store", "erase", "all.npz", write_ids_option("id", ["row-40"]), "--store=store")
    assert not list(Path("store/tensors").glob("start/*")), "the folder's weights have seen that row"
    with pytest.raises(InputError, match="describes itself"):
        build_sweep_plan(sweep, "store", "model.neck=8")


def test_abandoned_temporary_store_is_deleted_and_active_one_kept():
    with create_request_directory() as active:
        abandoned = shutil.copytree(active, active.with_name("abandoned"))
        (abandoned / "in-use").touch()  # as earlier releases left it
        with create_request_directory():
            assert active.exists() and not abandoned.exists()


def test_half_precision_is_audited_after_rounding(command, monkeypatch):
    import_original(command, poisoned=True)
    data, original_weights = build_arrays(poisoned=True), train_original(poisoned=True).state_dict()
    np.savez("triggered.npz", x=add_trigger(data["test_x"][data["test_y"] != 0])[:300])
    torch.save({name: tensor.bfloat16() for name, tensor in original_weights.items()}, "half.pt")
    command(
        "import",
        "half.pt",
        "--backbone=nets:small",
        "--width=192",
        f"--classes={','.join(CLASS_NAMES)}",
        "--out=h",
    )
    request = (
        "forget",
        "h",
        *ALL_DATA_OPTIONS,
        "--harmful",
        "--harm=triggered.npz",
        "--method=random-labels",
    )
    request += ("--set=lr=0.01", "--set=epochs=2", write_ids_option("id", data["train_ids"][POISONED_ROWS]))
    receipt = command(*request, "--out=new").json
    assert receipt["audit"]["verdict"] == "no recovery found" and "audited again" in " ".join(
        receipt["notes"]
    )
    monkeypatch.setattr(
        CheckpointFormat, "round_weights", lambda *_: original_weights
    )  # as if it undid every change
    assert "fails its audit" in " ".join(command(*request, "--out=undone", code=1).json["problems"])
