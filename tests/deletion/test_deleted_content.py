"""No guaranteed model is trained on deleted content, whatever names and bytes that content has."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from safetensors.torch import load_file
from torch import nn

from tests.support.sweeps import build_sweep_plan
from unlearn_core import InputError
from unlearn_core.model_directory.content_ledger import DIGESTS_FILE, ContentLedger

from .deleted_content import (
    FRESH,
    TRAIN_COUNT,
    VectorTable,
    create_sweep,
    draw_photo,
    fit,
    forget,
    get_statuses,
    read_pixels,
)
from .folders import publish_sweep
from .tables import write_list


@pytest.mark.parametrize("first_request", ["exact", "approximate", "class"])
def test_deleted_rows_stay_out_after_renaming_relabelling_and_recoding(
    command, photos, trained_rows, first_request
):
    deleted = read_pixels(*(f"images/train/{name}" for name in photos))
    if first_request == "exact":
        forget(command, "v0", "images", "--ids=ids.csv", out="v1")
    else:
        command("forget", "v0", "--data=images", "--classes=red", "--out=v1")
    if first_request == "class":
        forget(command, "v1", "images", "--classes=red", out="v1b")
        shutil.rmtree("v1"), Path("v1b").rename("v1")
    for index, name in enumerate(photos):
        Image.open(f"images/train/{name}").save(f"images/train/green/back_{index}.bmp")
        Path("images/train", name).unlink()
    trained_rows.clear()
    write_list("next.csv", "id", "blue/0.png")
    receipt = forget(command, "v1", "images", "--ids=next.csv", out="v2")
    # Without --retain, the rows of --data may have been only a sample of the class.
    assert receipt["exact"] and len(receipt["guarantees"]) == (1 if first_request == "approximate" else 2)
    assert not trained_rows & deleted and read_pixels("images/train/green/0.png") <= trained_rows
    assert receipt["manifest"]["rows"] == len(trained_rows)


def test_copies_in_other_bytes_and_near_duplicates_are_named_and_left_out(command, photos, trained_rows):
    first, second, third, _ = (Image.open(f"images/train/{name}") for name in photos)
    first.save("images/train/blue/same.bmp")
    second.save("images/train/red/recoded.jpg", quality=90)
    ImageEnhance.Brightness(third.transpose(Image.Transpose.FLIP_LEFT_RIGHT)).enhance(0.9).save(
        "images/train/red/flipped.png"
    )
    copies = ["blue/same.bmp", "red/flipped.png", "red/recoded.jpg"]
    receipt = forget(command, "v0", "images", "--ids=ids.csv", out="v1")
    assert receipt["exact"] and sorted(receipt["duplicates"]) == copies
    assert not trained_rows & read_pixels(*(f"images/train/{name}" for name in (*photos, *copies)))
    assert len(trained_rows) == 3 * TRAIN_COUNT - len(photos)
    assert all(name in Path("v1/deleted.csv").read_text() for name in copies)


@pytest.mark.parametrize("separate_data", [False, True])
def test_the_training_copy_of_a_listed_test_image_is_left_out(command, photos, trained_rows, separate_data):
    Image.open("images/test/red/0.png").save("images/train/red/copy.png", compress_level=0)
    write_list("ids.csv", "id", "test/red/0.png", "test/red/1.png")
    data = shutil.copytree("images", "request") if separate_data else "images"
    receipt = command(
        "forget", "v0", f"--data={data}", "--retain=images", "--ids=ids.csv", *FRESH, "--out=v1"
    ).json
    assert get_statuses(receipt) == {"test/red/0.png": "removed", "test/red/1.png": "held_out"}
    assert len(trained_rows) == 3 * TRAIN_COUNT and not trained_rows & read_pixels("images/test/red/0.png")


def test_rows_erased_before_the_request_are_retrained_away_and_reported_as_unmatched(
    command, photos, trained_rows
):
    erased = read_pixels(*(f"images/train/{name}" for name in photos))
    kept = shutil.copytree("images", "before-erasure")
    for name in photos:
        Path("images/train", name).unlink()
    receipt = forget(command, "v0", "images", "--ids=ids.csv", out="v1")
    assert set(get_statuses(receipt).values()) == {"absent"} and len(trained_rows) == 3 * TRAIN_COUNT - len(
        photos
    )
    assert (receipt["exact"], receipt["doubts"], receipt["guarantees"]) == (False, ["content_unknown"], [])
    assert receipt["audit"]["attacks"] == {} and "name only" in receipt["headline"]

    trained_rows.clear()
    later = forget(command, "v1", kept, "--classes=blue", out="v2")
    assert not trained_rows & erased and "matched by name only" in " ".join(later["does_not_guarantee"])
    assert len(later["guarantees"]) == 1


def test_the_manifest_identifies_rows_that_were_erased_before_the_request(command, photos, trained_rows):
    write_list("first.csv", "id", "blue/0.png")
    first = forget(command, "v0", "images", "--ids=first.csv", out="v1")["manifest"]
    erased = read_pixels(*(f"images/train/{name}" for name in photos))
    Path("images/train", photos[0]).rename("images/train/green/moved.png")
    for name in photos[1:]:
        Path("images/train", name).unlink()
    Image.fromarray(draw_photo(np.random.default_rng(1), 0)).save("images/train/blue/new.png")
    trained_rows.clear()
    receipt = forget(command, "v1", "images", "--ids=ids.csv", out="v2")
    assert receipt["exact"] and set(get_statuses(receipt).values()) == {"removed"}
    assert receipt["duplicates"] == ["green/moved.png"] and not trained_rows & erased
    manifest = receipt["manifest"]
    assert (first["rows"], first["added"], first["gone"]) == (3 * TRAIN_COUNT - 1, None, None)
    assert (manifest["rows"], manifest["added"], manifest["gone"]) == (first["rows"] - 3, 1, 4)
    assert manifest["sha256"] != first["sha256"] and manifest["sha256"] in Path("v2/receipt.txt").read_text()


def test_digests_are_salted_for_each_chain_and_covered_by_verify(command, photos):
    for out in ("a", "b"):
        forget(command, "v0", "images", "--ids=ids.csv", out=out)
    first, second = (ContentLedger.from_directory(Path(name)) for name in "ab")
    assert len(first.deleted) == len(photos) and not np.intersect1d(first.deleted, second.deleted).size
    shutil.copy(Path("b", DIGESTS_FILE), Path("a", DIGESTS_FILE))
    assert DIGESTS_FILE in command("forget", "a", "--data=images", "--classes=red", "--out=c", code=2).err


def test_deletions_of_the_second_release_are_reported_as_matched_by_name(command, second_release):
    data = second_release / "images"
    receipt = forget(command, second_release / "models/retrained", data, "--classes=red", out="v2")
    assert receipt["exact"] and not any("earlier" in statement for statement in receipt["guarantees"])
    assert any("matched by name only" in statement for statement in receipt["does_not_guarantee"])


def run_request_chain(command, trained_rows, seed):
    """Returns, for each guaranteed receipt, how many rows with deleted content reached the trainer."""
    table, deleted_rows, leak_counts = VectorTable(seed), [], []
    arrays = table.save()
    torch.manual_seed(seed)
    layer = fit(nn.Linear(24, 4), torch.from_numpy(arrays["train_x"]), torch.from_numpy(arrays["train_y"]))
    torch.save(layer.state_dict(), "layer.pt")
    command("import", "layer.pt", "--backbone=linear", "--task=single-label", "--out=v0")
    manifest_rows = []
    for version in range(4):
        column = int(table.random.integers(2))
        erased = [
            row for row in manifest_rows if not any(other[column] == row[column] for other in table.rows)
        ]
        deleted = {row[3].tobytes() for row in deleted_rows}
        present = [row for row in table.rows if row[3].tobytes() not in deleted]
        names = {row[column] for row in [*table.sample_rows(present, 3), *table.sample_rows(erased, 2)]}
        deleted_rows += [row for row in [*table.rows, *manifest_rows] if row[column] in names]
        write_list("list.csv", ("id", "group")[column], *sorted(names))
        table.save(), trained_rows.clear()
        receipt = forget(command, f"v{version}", "table.npz", "--ids=list.csv", out=f"v{version + 1}")
        if receipt["guarantees"]:
            leak_counts.append(len(trained_rows & {row[3].tobytes() for row in deleted_rows}))
        manifest_rows = [list(row) for row in table.rows if row[3].tobytes() in trained_rows]
        assert receipt["manifest"]["rows"] == len(manifest_rows)
        table.mutate(deleted_rows)
    return leak_counts


@pytest.mark.parametrize("seed", range(4))
def test_no_guaranteed_model_in_a_chain_is_trained_on_deleted_content(command, trained_rows, seed):
    assert run_request_chain(command, trained_rows, seed) == [0, 0, 0, 0]


def test_the_chain_detects_leaks_when_digests_are_ignored(command, trained_rows, monkeypatch):
    monkeypatch.setattr(ContentLedger, "is_deleted", lambda self, digests: np.zeros(len(digests), bool))
    monkeypatch.setattr(ContentLedger, "find_deleted_in_manifest", lambda self: [])
    assert any(run_request_chain(command, trained_rows, seed=0))


@pytest.mark.parametrize("kind", ["samples", "classes"])
@pytest.mark.parametrize("method", ["fresh", "exact"])
def test_a_sweep_removes_duplicates_and_its_export_records_their_content(command, trained_rows, kind, method):
    table = VectorTable(0)
    requested = [
        *[row for row in table.rows if row[2] == 0][:12],
        next(row for row in table.test if row[2] == 0),
    ]
    table.rows += [[f"copy-{index}", f"copier-{index}", 1, row[3]] for index, row in enumerate(requested)]
    table.save()
    write_list("list.csv", "id", *(row[0] for row in requested))
    sections = {"model": {"head": "ridge"}, "methods": ["exact"]} if method == "exact" else {}
    publish_sweep(create_sweep({kind: "list.csv" if kind == "samples" else [0]}, **sections), "store")
    deleted = {row[3].tobytes() for row in requested}
    assert not trained_rows & deleted
    receipt = command("export", "s", "--store=store", f"--method={method}", "--out=v1", "--json").json
    assert receipt["exact"] and sorted(receipt["duplicates"]) == sorted(row[0] for row in table.rows[-13:])
    if method == "exact":
        command("export", "s", "--store=store", "--method=retrain", "--out=retrained")
        torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("v1", "retrained")))

    for row in table.rows:
        row[:2] = table.create_name(), table.create_name()
    table.save(), trained_rows.clear()
    assert forget(command, "v1", "table.npz", "--classes=3", out="v2")["exact"]
    assert trained_rows and not trained_rows & deleted
    for sections in (
        {"model": {"from": "v1"}},
        {"data": {"features": "table.npz", "exclude": "v1/deleted.csv"}},
    ):
        (models,) = build_sweep_plan(create_sweep({"classes": [3]}, **sections), "store").models
        remaining = {table.rows[row][3].tobytes() for row in models.dataset.catalog.train.rows}
        assert len(remaining) > 200 and not remaining & deleted


def test_a_sweep_invents_no_held_out_part_for_a_model_that_may_have_seen_it(command):
    arrays = VectorTable(0).save()
    np.savez("unsplit.npz", **{name: arrays[f"train_{name}"] for name in ("x", "y", "ids", "groups")})
    data = {"features": "unsplit.npz"}
    publish_sweep(
        create_sweep({"classes": [0]}, data=data, model={"head": "ridge"}, methods=["exact"]), "store"
    )
    command("export", "s", "--store=store", "--method=original", "--out=same-split")
    command("export", "s", "--store=store", "--method=original", "--all-rows", "--out=all-rows")
    torch.save(nn.Linear(24, 4).state_dict(), "layer.pt")
    command("import", "layer.pt", "--backbone=linear", "--out=imported")
    assert build_sweep_plan(
        create_sweep({"classes": [0]}, data=data, model={"from": "same-split"}), "store"
    ).tables
    for name in ("all-rows", "imported"):
        with pytest.raises(InputError, match="no_test_part"):
            build_sweep_plan(create_sweep({"classes": [0]}, data=data, model={"from": name}), "store")


def test_a_ridge_head_removes_erased_users_and_relabelled_copies_from_its_own_rows(command):
    table = VectorTable(0)
    table.rows += [["copy", "copier", (table.rows[0][2] + 1) % 4, table.rows[0][3]]]
    table.save()
    publish_sweep(create_sweep({"classes": [0]}, model={"head": "ridge"}, methods=["exact"]), "store")
    command("export", "s", "--store=store", "--method=original", "--out=v0")
    write_list("list.csv", "group", *(f"user-{index}" for index in range(6)))
    complete = command("forget", "v0", "--data=table.npz", "--ids=list.csv", "--out=complete", "--json").json
    table.rows = table.rows[48:-1]
    table.save()
    erased = command("forget", "v0", "--data=table.npz", "--ids=list.csv", "--out=erased", "--json").json
    assert complete["exact"] and erased["exact"] and complete["duplicates"] == ["copy"]
    assert erased["manifest"] == complete["manifest"] and erased["manifest"]["gone"] > 8
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("complete", "erased")))
