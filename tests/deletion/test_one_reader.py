"""`forget` reads data as a sweep does, and counts only held-out rows as unseen."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from .folders import compute_correct_mask, run_loader_script
from .test_checkpoints import IMPORT_COMMAND, compute_class_accuracies, own  # noqa: F401

FORGET_CAT_COMMAND = ("forget", "model", "--classes=cat", "--out=new", "--json")


def get_measurements(receipt):
    return {
        measurement["data"]: (measurement["rows"], measurement["before"], measurement["after"])
        for measurement in receipt["measured"]
    }


def concatenate_splits(clusters, name):
    return np.concatenate([clusters[f"{split}_{name}"] for split in ("train", "test")])


def test_receipt_is_independent_of_data_format(command, imported, clusters):
    splits = ["train"] * 1800 + ["test"] * 1200
    table = {
        "vector": list(concatenate_splits(clusters, "x")),
        "label": concatenate_splits(clusters, "y"),
        "split": splits,
    }
    pq.write_table(pa.table(table), "all.parquet")
    measurements = []
    for file in ("all.npz", "all.parquet"):
        measurements.append(
            get_measurements(command(*FORGET_CAT_COMMAND, f"--data={file}", f"--check={file}").json)
        )
        is_cat = clusters["test_y"] == 2
        assert measurements[-1]["cat, in --check"] == (
            200,
            compute_correct_mask("model", clusters)[is_cat].mean(),
            compute_correct_mask("new", clusters)[is_cat].mean(),
        )
        shutil.rmtree("new")
    assert measurements[0] == measurements[1] and measurements[0]["cat, given to the method"][0] == 240


def test_request_rows_are_not_counted_as_unseen(command, imported, clusters):
    np.savez("train.npz", train_x=clusters["train_x"], train_y=clusters["train_y"])
    np.savez("bare.npz", x=clusters["train_x"], y=clusters["train_y"])
    np.savez(
        "mixed.npz",
        x=concatenate_splits(clusters, "x").astype(np.float64),
        y=concatenate_splits(clusters, "y"),
    )
    assert "no_unseen_rows" in command(*FORGET_CAT_COMMAND, "--data=cat.npz", "--check=train.npz", code=2).err
    assert "no_unseen_rows" in command(*FORGET_CAT_COMMAND, "--data=bare.npz", "--check=bare.npz", code=2).err
    receipt = command(*FORGET_CAT_COMMAND, "--data=cat.npz", "--check=mixed.npz").json
    assert get_measurements(receipt)["cat, in --check"][0] == 200 and "300 rows of --check" in str(
        receipt["notes"]
    )


@pytest.mark.parametrize("data_format", ["parquet", "text", "one-hot", "npz"])
def test_unconfigured_label_column_is_rejected(command, imported, clusters, data_format):
    rows = (
        np.flatnonzero(clusters["train_y"] == 2).tolist()
        + np.flatnonzero(clusters["train_y"] == 3)[:90].tolist()
    )
    x, y = clusters["train_x"][rows], clusters["train_y"][rows]
    file, flags = "two.npz" if data_format == "npz" else "two.parquet", ["--column=vector=x"]
    if data_format == "npz":
        np.savez(file, x=x, target=y)
    else:
        target = {"parquet": y, "text": clusters["classes"][y], "one-hot": list(np.eye(6)[y])}[data_format]
        pq.write_table(pa.table({"x": list(x), "target": target}), file)
    assert "its column 'target'" in command(*FORGET_CAT_COMMAND, f"--data={file}", *flags, code=2).err
    if data_format != "one-hot":
        command(*FORGET_CAT_COMMAND, f"--data={file}", "--column=label=target")
        assert compute_correct_mask("new", clusters)[clusters["test_y"] == 3].mean() > 0.8


def test_unlabelled_data_must_have_one_class(command, imported, clusters):
    cat, dog = (np.load(f"{name}.npz")["x"] for name in ("cat", "dog"))
    np.savez("two.npz", x=np.concatenate([cat, dog[:200]]))
    assert "for 'dog', which would be damaged" in command(*FORGET_CAT_COMMAND, "--data=two.npz", code=2).err
    np.savez("dated.npz", x=cat, year=2020 + np.arange(300) % 2)
    command(*FORGET_CAT_COMMAND, "--data=dated.npz", code=2)
    command(*FORGET_CAT_COMMAND, "--data=dated.npz", "--unlabelled")


def test_directory_with_train_and_test_is_read_as_splits(command, own):  # noqa: F811
    command(*IMPORT_COMMAND)
    receipt = command(
        "forget", "model", "--data=images", "--check=images", "--classes=red", "--out=new", "--json"
    ).json
    assert compute_class_accuracies(own, "new") == [0, 1, 1]
    assert (
        get_measurements(receipt)["red, given to the method"][0],
        get_measurements(receipt)["red, in --check"][0],
    ) == (
        32,
        6,
    )
    for name in ("red", "green", "blue"):
        Path("images/train", name).rename(f"images/train/kind-{name}")
    result = command("forget", "model", "--data=images/train", "--classes=red", "--out=newer", code=2)
    assert "unmatched_directories" in result.err


@pytest.mark.parametrize("flags", [[], ["--levels=0,1"]])
def test_imported_model_forgets_from_float_images(command, own, flags, monkeypatch):  # noqa: F811
    monkeypatch.setitem(sys.modules, "nets", SimpleNamespace(colours=own))
    command(*IMPORT_COMMAND, *flags)
    Path("floats").mkdir()
    for index in range(20):
        Image.fromarray(np.full((8, 8), 0.5 + index / 40, np.float32)).save(f"floats/{index}.tiff")
    grey = run_loader_script("model")["preprocess"](Image.new("L", (8, 8), 191))
    label = run_loader_script("model")["classes"]()[run_loader_script("model")["load"]()(grey[None]).argmax()]
    command(
        "forget",
        "model",
        "--data=floats",
        f"--classes={label}",
        "--method=mask-logits",
        "--unlabelled",
        "--out=new",
    )
    assert run_loader_script("new")["preprocess"](Image.open("floats/10.tiff")).equal(grey)
