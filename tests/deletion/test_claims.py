"""A verdict or a receipt claims only what was matched, done or tested."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestration
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from tests.support.images import write_colour_images
from tests.support.sweeps import build_sweep_plan
from unlearn_core import InputError
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.deletion.checks import AcceptanceThresholds, PredictionComparison, RequestChecks
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.forget import apply_deletion
from unlearn_core.deletion.options import ForgetOptions
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import read_metadata
from unlearn_core.model_directory.receipt import Receipt

from .folders import publish_sweep
from .tables import (
    ROW_COUNT,
    VECTORS,
    build_ridge_sweep,
    exclude_rows,
    export_ridge_model,
    is_refit,
    write_list,
    write_table,
)

IDS = [f"{row:04}" for row in range(ROW_COUNT)]
COLOUR_NETWORK_SOURCE = """
from torch import nn

def make():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
"""


def request_id_status(model, data, name):
    """Requests deletion of the id `name`. Returns its status, and whether there is a guarantee."""
    options = ForgetOptions(Path(data), ids=[write_list("ask.csv", "id", name)])
    receipt = apply_deletion(Path(model), options, Path(tempfile.mkdtemp(dir="."))).to_dict()
    return receipt["ids"][0]["status"], bool(receipt["guarantees"])


@pytest.mark.parametrize(
    ("known_id", "entry"),
    [
        ("007", "7"),
        ("7", "7.0"),
        ("1234567", '"1,234,567"'),
        ("Ann-B", "ann-b"),
        ("123456789012345678", "1.23457E+17"),
        ("123456789012345678", "123456789012345000"),
        ("12e3", "12000"),
        ("cat/1.jpg", "/home/me/pets/train/cat/1.jpg"),
        ("cat/1.jpg", r"C:\pets\train\Cat\1.JPG"),
        ("cat/1.jpg", "1.jpg"),
        ("0a1b2c3d-0000-4000-8000-00000000000f", "0A1B2C3D00004000800000000000000F"),
    ],
)
def test_near_miss_in_data_exclude_is_rejected(command, known_id, entry):
    write_table("t.parquet", id=[known_id, *(f"other-{row}" for row in range(1, ROW_COUNT))])
    with pytest.raises(InputError, match=rf"list.csv:3: unknown id .*the nearest is '{known_id}'"):
        build_sweep_plan(
            build_ridge_sweep("t.parquet", exclude=str(write_list("list.csv", "id", "other-5", entry))),
            "store",
        )


def test_groups_listed_as_ids_are_rejected(command):
    write_table("t.parquet", id=IDS, group=[f"u{row // 4}" for row in range(ROW_COUNT)])
    with pytest.raises(InputError, match="its entries are groups"):
        build_sweep_plan(
            build_ridge_sweep("t.parquet", exclude=str(write_list("list.csv", "id", "u1"))), "store"
        )


def test_numeric_groups_are_not_matched_to_numeric_ids(command):
    write_table("t.parquet", id=np.arange(ROW_COUNT), group=[f"{row // 4:03}" for row in range(ROW_COUNT)])
    with pytest.raises(InputError, match="the nearest is '007'"):
        build_sweep_plan(
            build_ridge_sweep("t.parquet", exclude=str(write_list("list.csv", "group", 7))), "store"
        )
    plan = build_sweep_plan(
        build_ridge_sweep("t.parquet", exclude=str(write_list("list.csv", "group", 77))), "store"
    )
    assert plan.models[0].dataset.exclusion.unmatched.groups == ["77"]


def test_unmatched_entry_is_counted_without_guarantee(command):
    write_table("t.parquet", id=IDS)
    exclude = str(write_list("list.csv", "id", "0003", "nobody", "dog/0003.jpg/x"))
    notes = orchestration.plan(build_ridge_sweep("t.parquet", exclude=exclude), store="store")["notes"]
    assert any(note.startswith("2 of the entries of data.exclude matched nothing") for note in notes)
    assert 3 not in export_ridge_model("t.parquet", exclude=exclude)
    assert Path("model/deleted.csv").read_text().splitlines()[1:] == ["sample-id,0003"]
    assert "2 entries of data.exclude" in Path("model/receipt.txt").read_text()
    assert request_id_status("model", "t.parquet", "0003") == ("already_removed", True)
    assert request_id_status("model", "t.parquet", "nobody") == ("unknown", False)

    # After the row is deleted from the source, deleted.csv still lists it, with no guarantee.
    write_table("t.parquet", id=["gone" if name == "0003" else name for name in IDS])
    export_ridge_model("t.parquet", "next", exclude=str(Path("model/deleted.csv").absolute()))
    assert Path("next/deleted.csv").read_text() == Path("model/deleted.csv").read_text()
    assert request_id_status("next", "t.parquet", "0003") == ("not_found", False)


def test_exclusion_applies_to_test_rows(command, tmp_path):
    directory = write_colour_images(tmp_path / "images")
    exclude = str(write_list("list.csv", "id", "test/red/001.png", "train/red/002.png", "red/999.png"))
    sweep = {**build_ridge_sweep("."), "data": {"folder": str(directory), "exclude": exclude}}
    catalog = (
        build_sweep_plan({**sweep, "model": {"backbone": "small-cnn"}}, "store").models[0].dataset.catalog
    )
    assert (len(catalog.train), len(catalog.test)) == (59, 17)
    assert "red/001.png" in catalog.train.ids and "red/001.png" not in catalog.test.ids


@pytest.mark.parametrize("copied", [True, False])
def test_a_sweep_removes_a_copy_with_its_listed_or_excluded_row(command, copied):
    row, *others = export_ridge_model(write_table("plain.parquet", id=IDS), "plain")
    listed = str(write_list("list.csv", "id", IDS[row]))
    copy = min(set(others) & set(export_ridge_model("plain.parquet", "excluding", exclude=listed)))
    vectors = VECTORS.copy()
    vectors[copy] = vectors[row] + (not copied)
    write_table("t.parquet", vectors, id=IDS)
    ran = publish_sweep(
        {**build_ridge_sweep("t.parquet"), "forget": [{"samples": listed}], "retrain": True}, "store"
    )
    assert {ran.row(name)["verdict"] for name in ("exact", "retrain")} == {"exact"}
    receipt = command("export", "rows", "--store=store", "--method=exact", "--out=a", "--json").json
    assert receipt["guarantees"] and receipt["duplicates"] == [IDS[copy]] * copied
    assert is_refit("a", exclude_rows(others, *[copy] * copied), vectors)

    assert (copy in export_ridge_model("t.parquet", "b", exclude=listed)) != copied
    assert request_id_status("b", "t.parquet", IDS[row]) == ("already_removed", True)


def test_approximate_sample_export_is_suppressed(command):
    training_rows = export_ridge_model(write_table("t.parquet", id=IDS), "plain")
    list_path = str(write_list("list.csv", "id", IDS[training_rows[0]], IDS[-1]))
    sweep = {
        **build_ridge_sweep("t.parquet"),
        "forget": [{"samples": list_path}],
        "methods": {"pulse": {"alpha": 0.99}},
    }
    publish_sweep(sweep, "store")
    receipt = command("export", "rows", "--store=store", "--method=pulse", "--out=a", "--json").json
    assert [entry["status"] for entry in receipt["ids"]] == ["suppressed", "held_out"]
    assert "Removed" not in Path("a/receipt.txt").read_text()


@pytest.fixture
def checkpoint_sweep(command, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("colours.py").write_text(COLOUR_NETWORK_SOURCE)
    torch.save({"2.weight": torch.eye(3).flip(0), "2.bias": torch.zeros(3)}, "own.pt")
    exclude = str(write_list("list.csv", "id", "blue/001.png"))
    yield {
        "name": "own",
        "data": {"folder": str(write_colour_images(tmp_path / "images")), "exclude": exclude},
        "model": {"backbone": "colours:make", "weights": str(tmp_path / "own.pt"), "image_size": 8},
        "forget": [{"classes": ["red"]}],
        "methods": ["exact"],
    }
    sys.modules.pop("colours", None)


def test_exclusion_records_no_deletion_for_pretrained_model(command, checkpoint_sweep):
    checkpoint_sweep["model"]["train"] = "none"
    assert "no export records it as deleted" in str(publish_sweep(checkpoint_sweep, "store").plan.warnings)
    receipt = command("export", "own", "--store=store", "--method=original", "--out=a", "--json").json
    assert "blue/001" not in Path("a/deleted.csv").read_text() + Path("a/model.json").read_text()
    assert "was not deleted" in str(receipt["does_not_guarantee"])
    assert "own.pt" in str(receipt["copies"]) and "images" in str(receipt["copies"])
    command("verify", "a", "--source=own.pt")


@pytest.mark.parametrize(
    "model", [{"train": "none"}, {"frozen": True, "head": "ridge"}], ids=["untrained", "checkpoint"]
)
def test_previous_deleted_csv_propagates_without_guarantee(command, checkpoint_sweep, model):
    previous_deletions = DeletionList(ids=["blue/001.png", "gone-from-the-source.png"])
    Path("deleted.csv").write_text(previous_deletions.to_csv())
    checkpoint_sweep["data"]["exclude"] = str(Path("deleted.csv").absolute())
    checkpoint_sweep["model"].update(model)
    publish_sweep(checkpoint_sweep, "store")
    receipt = command("export", "own", "--store=store", "--method=original", "--out=a", "--json").json
    assert Path("a/deleted.csv").read_text() == previous_deletions.to_csv()
    assert "was not deleted" in str(receipt["does_not_guarantee"]) and not receipt["guarantees"]
    assert read_metadata(Path("a")).get_previous_statuses("id") == dict.fromkeys(
        previous_deletions.ids, "not_found"
    )
    command("verify", "a")

    checkpoint_sweep["data"]["exclude"] = str(Path("a/deleted.csv").absolute())
    training_ids = build_sweep_plan(checkpoint_sweep, "later").models[0].dataset.catalog.train.ids
    assert "blue/001.png" not in training_ids and "blue/002.png" in training_ids


def test_propagated_class_is_not_treated_as_forgotten(command, checkpoint_sweep):
    Path("deleted.csv").write_text(DeletionList(classes=["blue"]).to_csv())
    checkpoint_sweep["data"]["exclude"] = str(Path("deleted.csv").absolute())
    checkpoint_sweep["model"]["train"] = "none"
    publish_sweep(checkpoint_sweep, "store")
    command("export", "own", "--store=store", "--method=original", "--out=a")
    assert "class,blue" in Path("a/deleted.csv").read_text()
    shutil.copytree("images/train/red", "theirs/red")
    options = ForgetOptions(Path("theirs"), classes=["red"])
    assert DeletionContext(ModelDirectory.from_path(Path("a")), options).earlier_classes == []


@pytest.mark.parametrize("is_public", [False, True])
@pytest.mark.parametrize("method", ["retrain", "exact"])
def test_training_from_user_checkpoint_is_exact_only_if_public(command, checkpoint_sweep, method, is_public):
    checkpoint_sweep["model"].update(frozen=True, head="ridge", public_weights=is_public)
    assert (publish_sweep(checkpoint_sweep, "store").row(method)["verdict"] == "exact") == is_public
    receipt = command("export", "own", "--store=store", f"--method={method}", "--out=a", "--json").json
    assert receipt["exact"] == bool(receipt["guarantees"]) == receipt["source"]["verdict"].startswith("exact")
    assert receipt["exact"] == is_public == ("blue/001" in Path("a/deleted.csv").read_text())
    expected = ("removed", True) if is_public else ("partly_removed", False)
    assert request_id_status("a", "images", "blue/003.png") == expected


def test_held_out_image_is_partly_removed_with_user_checkpoint(command, checkpoint_sweep):
    list_path = str(write_list("gone.csv", "id", "blue/003.png", "green/003.png", "test/red/001.png"))
    checkpoint_sweep["model"].update(frozen=True, head="ridge")
    publish_sweep({**checkpoint_sweep, "forget": [{"samples": list_path}]}, "store")
    receipt = command("export", "own", "--store=store", "--method=exact", "--out=a", "--json").json
    assert {entry["status"] for entry in receipt["ids"]} == {"partly_removed"}
    assert request_id_status("a", "images", "test/red/002.png") == ("partly_removed", False)


def test_images_in_ledger_are_not_counted_as_unseen(command, checkpoint_sweep):
    checkpoint_sweep["model"].update(frozen=True, head="ridge", public_weights=True)
    dataset = publish_sweep(checkpoint_sweep, "store").plan.models[0].dataset
    names = dataset.catalog.train.ids[dataset.splits[0].rows.index.numpy()].tolist()
    command("export", "own", "--store=store", "--method=original", "--out=a")
    for directory, directory_names in (("theirs", names[:1]), ("seen", names[1:])):
        for name in directory_names:
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(Path("images/train", name).read_bytes())
    assert "no_unseen_rows" in command("forget", "a", "--data=theirs", "--check=seen", "--out=b", code=2).err


def test_sequence_receipt_reports_worst_step(command):
    sweep = {
        **build_ridge_sweep(write_table("t.parquet")),
        "forget": [{"sequence": [{"random": 3}, {"random": 3}]}],
    }
    publish_sweep({**sweep, "methods": {"pulse": {"alpha": 0.99}}}, "store")
    directory = SweepDirectory(Store("store"), "rows")
    results = directory.read("results.json")
    for row in results["rows"]:
        row["verdict"] = ("recoverable", "no recovery found")[row["axes"]["step"] - 1]
    directory.write("results.json", results)
    verdict = command("export", "rows", "--store=store", "--method=pulse", "--out=a", "--json").json[
        "source"
    ]["verdict"]
    assert verdict.startswith("recoverable") and verdict.endswith("at step 1")
    assert json.loads(Path("a/receipt.json").read_text())["source"]["verdict"] == verdict


@pytest.mark.parametrize(
    ("rows_per_class", "before", "after", "should_fail"),
    [
        (100, 85, 53, True),
        (36, 31, 19, True),
        (100, 85, 78, False),
        (8, 7, 5, False),
        (2000, 1700, 1440, True),
    ],
)
def test_class_accuracy_drop_fails_only_if_significant(rows_per_class, before, after, should_fail):
    labels = torch.arange(9).repeat_interleave(rows_per_class)
    predictions = [labels.clone(), labels.clone()]
    for predicted, correct_count in zip(predictions, (before, after), strict=True):
        predicted[correct_count:rows_per_class] = 1
    receipt = Receipt("forget")
    RequestChecks(list("abcdefghi"), AcceptanceThresholds(), receipt).check_accuracy_drop(
        PredictionComparison(labels, *predictions), "--check"
    )
    assert bool(receipt.problems) == should_fail and np.isclose(
        receipt.measured[1].after, after / rows_per_class
    )
