"""Chains of requests, sweeps and exports in which a weaker claim could turn into a guarantee."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from unlearn_core.model_directory.content_ledger import ContentLedger
from unlearn_core.model_directory.directory import ModelDirectory

from .deleted_content import VectorTable, create_sweep, fit, forget, get_statuses, read_pixels
from .folders import publish_sweep
from .tables import write_list


def get_contents(rows):
    return {row[3].tobytes() for row in rows}


def is_name_only(receipt):
    has_limit = any("matched by name only" in statement for statement in receipt["does_not_guarantee"])
    return has_limit and not any("earlier requests" in statement for statement in receipt["guarantees"])


def save_rows(path, rows):
    np.savez(
        path,
        **{
            name: np.array([row[index] for row in rows])
            for index, name in enumerate(("ids", "groups", "y", "x"))
        },
    )


def add_near_copies(table, count):
    scale = np.float32(1.001)
    table.rows += [
        [f"copy{index}", f"copier{index}", row[2], row[3] * scale]
        for index, row in enumerate(table.rows[:count])
    ]


def rename_rows(table, rows):
    for row in rows:
        row[:2] = table.create_name(), table.create_name()


def export_ridge_original(command, *options, **data):
    sweep = create_sweep({"classes": [0]}, model={"head": "ridge"}, methods=["exact"])
    publish_sweep({**sweep, "data": {**sweep["data"], **data}}, "store")
    return command("export", "s", "--store=store", "--method=original", *options, "--out=v0", "--json").json


@pytest.fixture
def imported_table(command):
    """A table, and the imported model `v0` that was trained on it."""
    table = VectorTable(0)
    arrays = table.save()
    torch.manual_seed(0)
    layer = fit(nn.Linear(24, 4), torch.from_numpy(arrays["train_x"]), torch.from_numpy(arrays["train_y"]))
    torch.save(layer.state_dict(), "layer.pt")
    command("import", "layer.pt", "--backbone=linear", "--task=single-label", "--out=v0")
    return table


@pytest.fixture
def table(command, imported_table):
    """The same table, and the model `v1` that was retrained without user-0, so that it has a manifest."""
    forget(command, "v0", "table.npz", f"--ids={write_list('first.csv', 'group', 'user-0')}", out="v1")
    return imported_table


def test_listing_a_name_only_deletion_again_keeps_it_name_only(command, second_release):
    data, ids = second_release / "images", (second_release / "image-ids.csv").read_text().split()[1:]
    for name in ids:
        (data / "train" / name).unlink()
    first, second, *_ = sorted(str(path.relative_to(data / "train")) for path in data.glob("train/*/*"))
    write_list("cumulative.csv", "id", *ids, first)
    forget(command, second_release / "models/retrained", data, "--ids=cumulative.csv", out="v2")
    assert is_name_only(
        forget(command, "v2", data, f"--ids={write_list('next.csv', 'id', second)}", out="v3")
    )


def test_a_class_that_was_hidden_with_a_sample_stays_name_only(command, imported_table):
    save_rows("sample.npz", [row for row in imported_table.rows if row[2] == 0][:20])
    command("forget", "v0", "--data=sample.npz", "--classes=0", "--out=v1")
    assert is_name_only(forget(command, "v1", "table.npz", "--classes=1", out="v2"))


def test_an_excluding_sweep_inherits_the_digests_of_erased_rows(command, table, trained_rows):
    erased, table.rows = table.rows[:7], table.rows[7:]
    table.save()
    data = {"features": "table.npz", "exclude": "v1/deleted.csv"}
    publish_sweep(create_sweep({"classes": [3]}, data=data), "store")
    command("export", "s", "--store=store", "--method=original", "--out=v2")
    rename_rows(table, erased)
    table.rows += erased
    table.save(), trained_rows.clear()
    receipt = forget(command, "v2", "table.npz", "--classes=2", out="v3")
    assert len(receipt["guarantees"]) == 2 and trained_rows and not trained_rows & get_contents(erased)


@pytest.mark.parametrize("kind", ["samples", "classes"])
def test_a_sweep_finds_renamed_and_relabelled_rows_in_the_manifest(command, table, trained_rows, kind):
    moved = table.rows[8:14] if kind == "samples" else [row for row in table.rows[8:] if row[2] == 3][:6]
    rename_rows(table, moved)
    for row in moved:
        row[2] = 1
    table.save(), trained_rows.clear(), write_list("list.csv", "group", "user-1")
    publish_sweep(
        create_sweep({kind: "list.csv" if kind == "samples" else [3]}, model={"from": "v1"}), "store"
    )
    assert trained_rows and not trained_rows & get_contents(moved)
    assert command("export", "s", "--store=store", "--method=fresh", "--out=v2", "--json").json["exact"]


def test_an_exported_original_keeps_the_class_that_its_sweep_was_to_forget(command, table):
    publish_sweep(create_sweep({"classes": [3]}, model={"from": "v1"}), "store")
    command("export", "s", "--store=store", "--method=original", "--out=v2")
    receipt = forget(
        command, "v2", "table.npz", f"--ids={write_list('list.csv', 'group', 'user-5')}", out="v3"
    )
    assert receipt["manifest"]["rows"] == len(table.rows) - 16


def test_a_user_who_moved_to_the_test_part_is_not_held_out(command, table):
    table.test += table.rows[8:16]
    table.rows = table.rows[:8] + table.rows[16:]
    table.save(), write_list("list.csv", "group", "user-1", table.test[0][1])
    expected = {"user-1": "removed", table.test[0][1]: "held_out"}
    assert get_statuses(forget(command, "v1", "table.npz", "--ids=list.csv", out="v2")) == expected

    write_list("list.csv", "group", "user-1", "user-2", "user-3", "user-4")
    publish_sweep(create_sweep({"samples": "list.csv"}, model={"from": "v1"}, methods=["ftr"]), "store")
    receipt = command("export", "s", "--store=store", "--method=ftr", "--out=tuned", "--json").json
    assert get_statuses(receipt)["user-1"] == "partly_removed"


def test_a_withheld_guarantee_is_not_already_removed_in_the_next_request(command, photos):
    data, recipe = {"folder": "images"}, {"epochs": 6, "lr": 0.01, "batch_size": 16}
    model = {"backbone": "small-cnn", "image_size": 16, "train": recipe}
    publish_sweep(
        create_sweep({"classes": ["red"]}, data=data, model=model, methods=["drop-output"]), "first"
    )
    command("export", "s", "--store=first", "--method=original", "--out=trained")
    publish_sweep(
        create_sweep({"samples": "ids.csv"}, data=data, model={"from": "trained", "frozen": True}), "second"
    )
    receipt = command(
        "export", "s", "--store=second", "--method=fresh", "--max-drop=1", "--out=v1", "--json"
    ).json
    assert receipt["doubts"] == ["frozen_backbone"]
    assert set(ModelDirectory.from_path(Path("v1")).metadata.get_previous_statuses("id").values()) == {
        "partly_removed"
    }


def test_near_duplicates_of_a_renamed_listed_image_are_left_out(command, photos, trained_rows):
    Image.open("images/train/red/0.png").save("images/train/red/copy.jpg", quality=95)
    forget(command, "v0", "images", f"--ids={write_list('first.csv', 'id', 'blue/0.png')}", out="v1")
    Path("images/train/red/0.png").rename("images/train/red/moved.png")
    trained_rows.clear()
    receipt = forget(command, "v1", "images", "--ids=ids.csv", out="v2")
    assert sorted(receipt["duplicates"]) == ["red/copy.jpg", "red/moved.png"]
    assert not trained_rows & read_pixels("images/train/red/copy.jpg")


def test_a_class_request_states_that_altered_copies_can_be_missed(command, imported_table):
    receipt = forget(command, "v0", "table.npz", "--classes=0", out="v1")
    assert any(statement.startswith("An altered copy") for statement in receipt["does_not_guarantee"])


def test_a_ridge_head_removes_the_near_duplicates_in_retain(command):
    table = VectorTable(0)
    add_near_copies(table, 48)
    table.save(), save_rows("extract.npz", table.rows[:48]), export_ridge_original(command)
    write_list("list.csv", "group", *(f"user-{index}" for index in range(6)))
    request = ("forget", "v0", "--ids=list.csv", "--json")
    whole = command(*request, "--data=table.npz", "--out=whole").json
    extract = command(*request, "--data=extract.npz", "--retain=table.npz", "--out=extract").json
    assert len(whole["duplicates"]) == 48 and sorted(extract["duplicates"]) == sorted(whole["duplicates"])
    assert extract["manifest"] == whole["manifest"] and get_statuses(extract) == get_statuses(whole)


def test_all_rows_fits_no_near_duplicate_of_an_excluded_row(command):
    table = VectorTable(0)
    add_near_copies(table, 40)
    (
        save_rows("unsplit.npz", table.rows),
        write_list("excluded.csv", "group", *(f"user-{index}" for index in range(5))),
    )
    receipt = export_ridge_original(command, "--all-rows", features="unsplit.npz", exclude="excluded.csv")
    assert receipt["manifest"]["rows"] == 280


@pytest.mark.parametrize("request_kind", ["erased", "class"])
def test_a_ridge_head_without_a_manifest_reports_the_copies_that_it_keeps(command, monkeypatch, request_kind):
    table = VectorTable(0)
    listed = [row for row in table.rows if row[2] == 0][:10]
    table.rows += [[f"copy{index}", f"copier{index}", 1, row[3]] for index, row in enumerate(listed)]
    table.save()
    with monkeypatch.context() as patch:  # as the earlier releases wrote it
        patch.setattr(ContentLedger, "with_manifest", lambda ledger, manifest: ledger)
        export_ridge_original(command, "--all-rows")
    write_list("list.csv", "id", *(row[0] for row in listed))
    save_rows(
        "extract.npz",
        table.rows[-30:-10] if request_kind == "erased" else [row for row in table.rows if row[2] == 0],
    )
    option = "--ids=list.csv" if request_kind == "erased" else "--classes=0"
    receipt = command("forget", "v0", "--data=extract.npz", option, "--out=v1", "--json").json
    assert (receipt["exact"], receipt["doubts"]) == (False, ["duplicates_trained"])
