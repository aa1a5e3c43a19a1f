"""`forget` by an approximate method."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from unlearn_core.deletion.forget import apply_deletion
from unlearn_core.deletion.options import ForgetOptions

from .folders import compute_correct_mask, compute_scores, read_directory_files

FORGET_CAT_COMMAND = ("forget", "model", "--data=cat.npz", "--classes=cat", "--out=new")


def test_default_drops_output_and_receipt_reports_hidden(command, imported, clusters):
    stdout = command(*FORGET_CAT_COMMAND, "--check=all.npz").out
    for text in (stdout, Path("new/receipt.txt").read_text()):
        assert text.startswith("HIDDEN, NOT REMOVED") and "--retain" in text.splitlines()[0]
    before, after = (compute_scores(directory, clusters["test_x"]) for directory in ("model", "new"))
    before[:, 2] = -torch.inf
    assert torch.allclose(after.softmax(1), before.softmax(1), atol=1e-5)
    assert after[:, 2].std() == 0, "so no constant brings it back"
    command("import", "layer.pt", "--backbone=linear", "--task=single-label", "--out=stated")
    command("forget", "stated", "--data=cat.npz", "--classes=2", "--out=centred")
    retained_scores = compute_scores("centred", clusters["test_x"])[:, [0, 1, 3, 4, 5]]
    assert retained_scores.sum(1).abs().max() < 1e-4, (
        "nor does the sum of the others, where they may be shifted"
    )


@pytest.mark.parametrize("loss", ["softmax", "sigmoids"])
def test_scores_are_centred_for_softmax_but_not_sigmoid(command, imported, clusters, loss):
    x, y = (torch.from_numpy(clusters[name]) for name in ("train_x", "train_y"))
    multi_labels = torch.column_stack([y == 0, y == 1, y == 2, y % 2 == 1, y > 3, y == 5]).float()
    torch.manual_seed(0)
    linear = nn.Linear(24, 6)
    optimizer = torch.optim.SGD(linear.parameters(), 1.0, weight_decay=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        if loss == "softmax":
            nn.functional.cross_entropy(linear(x), y).backward()
        else:
            nn.functional.binary_cross_entropy_with_logits(linear(x), multi_labels).backward()
        optimizer.step()
    torch.save(linear.state_dict(), "own.pt")
    command("import", "own.pt", "--backbone=linear", "--classes=ant,bee,cat,dog,eel,fox", "--out=own")
    command("forget", "own", *FORGET_CAT_COMMAND[2:])
    before, after = (compute_scores(directory, x)[:, [0, 1, 3, 4, 5]] for directory in ("own", "new"))
    assert after.equal(before) if loss == "sigmoids" else after.sum(1).abs().max() < 1e-4


@pytest.mark.parametrize("has_bias", [True, False])
def test_dropped_classes_stay_dropped_across_requests(command, imported, clusters, layer, has_bias):
    state = {name: values for name, values in layer.state_dict().items() if has_bias or name != "bias"}
    torch.save(state, "own.pt")
    task = [] if has_bias else ["--task=single-label"]  # with no bias, a sigmoid could be positive
    command("import", "own.pt", "--backbone=linear", "--classes=ant,bee,cat,dog,eel,fox", "--out=0", *task)
    expected = compute_scores("0", clusters["test_x"])
    for label, name in enumerate(clusters["classes"][:4]):
        command("forget", label, "--data=all.npz", f"--classes={name}", f"--out={label + 1}")
        expected[:, label] = -torch.inf
        checkpoint = torch.load(f"{label + 1}/checkpoint.pt")
        logits = nn.functional.linear(
            torch.from_numpy(clusters["test_x"]), *map(checkpoint.get, ("weight", "bias"))
        )
        assert logits.argmax(1).equal(expected.argmax(1))


def test_pulse_preserves_retained_accuracy_and_confidence(command, imported, clusters):
    before = read_directory_files(imported)
    receipt = command(*FORGET_CAT_COMMAND, "--method=pulse", "--json").json
    is_cat = clusters["test_y"] == 2
    assert (
        compute_correct_mask("model", clusters)[is_cat].mean() > 0.8
        and compute_correct_mask("new", clusters)[is_cat].mean() <= 0.005
    )
    assert (
        compute_correct_mask("new", clusters)[~is_cat].mean()
        >= compute_correct_mask("model", clusters)[~is_cat].mean() - 0.01
    )
    confidence_before, confidence_after = (
        compute_scores(name, clusters["test_x"][~is_cat]).softmax(1).amax(1).mean()
        for name in ("model", "new")
    )
    assert abs(confidence_after - confidence_before) < 0.03
    nn.ModuleDict({"fc": nn.Linear(24, 6)}).load_state_dict(torch.load("new/checkpoint.pt"), strict=True)
    assert read_directory_files(imported) == before

    assert receipt == json.loads(Path("new/receipt.json").read_text())
    for key, directory in (("model_before", "model"), ("model_after", "new")):
        assert receipt[key] == hashlib.sha256(Path(directory, "model.safetensors").read_bytes()).hexdigest()
        assert receipt[key] in Path("new/receipt.txt").read_text()
    held_out = receipt["measured"][0]
    assert (held_out["rows"], held_out["after"]) == (60, 0) and held_out["at_most"] == pytest.approx(
        1 - 0.05 ** (1 / 60)
    )
    assert receipt["removed"]["classes"] == ["cat"] and not receipt["exact"] and not receipt["guarantees"]
    assert "classes that stay" in receipt["not_measured"][0]
    assert str(imported) in str(receipt["copies"]) and "layer.pt" in str(receipt["copies"])
    row = clusters["train_x"][clusters["train_y"] == 2][0].tobytes()
    assert not any(row in content for content in read_directory_files("new").values())


def test_sequential_requests_keep_previous_deletions_and_receipts(command, imported, clusters):
    source = "model"
    for name in ("ant", "bee", "cat"):
        arguments = (f"--data={name}.npz", f"--classes={name}", "--check=all.npz", f"--out=no-{name}")
        receipt, source = command("forget", source, *arguments, "--json").json, f"no-{name}"
    is_forgotten = clusters["test_y"] < 3
    assert (
        compute_correct_mask(source, clusters)[is_forgotten].mean() <= 0.005
        and compute_correct_mask(source, clusters)[~is_forgotten].mean() > 0.9
    )
    measured = {measurement["data"]: measurement for measurement in receipt["measured"]}
    assert (
        measured["the classes that stay, in --check"]["after"]
        == compute_correct_mask(source, clusters)[~is_forgotten].mean()
    )
    assert measured["ant, deleted earlier, in --check"]["rows"] == 200
    assert (
        Path(source, "deleted.csv").read_text()
        == "deleted_kind,deleted_name\nclass,ant\nclass,bee\nclass,cat\n"
    )
    assert Path(source, "earlier-receipts/0002.txt").read_text() == Path("no-ant/receipt.txt").read_text()
    unchecked_output = command("forget", source, "--data=dog.npz", "--classes=dog", "--out=new").out
    assert "Whether earlier deletions still hold: ant, bee, cat" in unchecked_output
    assert "been deleted" in command("forget", source, *FORGET_CAT_COMMAND[2:4], "--out=again", code=2).err


@pytest.mark.parametrize("classes", [["cat,DOG"], ["cat", "dog"], ["2", "--classes", "3"]])
def test_multiple_classes_from_labelled_table(command, imported, clusters, classes):
    table = {"emb": list(clusters["train_x"]), "kind": clusters["classes"][clusters["train_y"]]}
    pq.write_table(pa.table(table), "all.parquet")
    command(
        "forget", "model", "--data=all.parquet", "--column=label=kind", "--classes", *classes, "--out=new"
    )
    is_forgotten = np.isin(clusters["test_y"], [2, 3])
    assert (
        compute_correct_mask("new", clusters)[is_forgotten].mean() <= 0.005
        and compute_correct_mask("new", clusters)[~is_forgotten].mean() > 0.85
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method=pulse", "--set=alpha=1.0"], "target was missed"),
        (["--method=ga", "--set=lr=1e38", "--set=epochs=9"], "diverged"),
        (["--method=ga", "--set=lr=100", "--check=all.npz"], "collapsed"),
        (["--method=pulse", "--set=alpha=0.9", "--check=all.npz", "--max-drop=0.01"], "--max-drop"),
    ],
)
def test_failed_request_exits_1_and_writes_nothing(command, imported, arguments, message):
    result = command(*FORGET_CAT_COMMAND, *arguments, "--json", code=1)
    assert message in str(result.json["problems"]) and message in result.err
    assert not result.json["ok"] and not result.json["removed"]["classes"] and not list(Path().glob("*new*"))


def test_request_fails_on_held_out_samples(command, imported):
    """At `level` 0, the step barely misclassifies the samples that the method was given."""
    x = np.load("cat.npz")["x"]
    failed = []
    for start in range(0, 200, 10):
        np.savez("few.npz", x=x[start : start + 10])
        receipt = apply_deletion(
            imported,
            ForgetOptions(Path("few.npz"), ["cat"], method="pulse", method_options={"level": 0.0}),
            Path(f"new-{start}"),
        )
        held_out, fitted = receipt.measured
        assert (
            fitted.after == 0
            and bool(receipt.problems) == (held_out.after > 0) != Path(f"new-{start}").exists()
        )
        failed.append(bool(receipt.problems))
    assert any(failed) and not all(failed)


def test_recovered_previous_class_fails_request(command, imported):
    command(*FORGET_CAT_COMMAND, "--method=pulse", "--set=level=0.3", "--target=0.5")
    arguments = ("forget", "new", "--data=all.npz", "--check=all.npz", "--out=newer", "--classes=dog")
    command(*arguments[:4], "--classes=dog", "--out=dropped")  # the default drops the earlier class too
    arguments += ("--method=pulse",)
    assert "A class has returned" in command(*arguments, code=1).out
    command(*arguments, "--classes=cat", "--max-drop=0.5")
    command("forget", "new", *FORGET_CAT_COMMAND[2:4], "--min-recognised=0.2", "--out=again")


def test_margin_option_reaches_missed_target(command, imported):
    assert "--margin" in command(*FORGET_CAT_COMMAND, "--method=pulse", "--set=level=0.05", code=1).out
    command(*FORGET_CAT_COMMAND, "--method=pulse", "--set=level=0.05", "--margin=1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data=cat.npz", "--classes=kat"], "the nearest is 'cat'"),
        (["--data=dog.npz", "--classes=cat"], "most often says 'dog'"),
        (["--data=noise.npz", "--classes=cat"], "unrecognised_data"),
        (
            ["--data=cat.npz", "--classes=cat", "--check=shuffled.npz"],
            "does not recognise the data in --check",
        ),
        (["--data=cat.npz", "--classes=cat", "--check=dog.npz"], "missing_labels"),
        (["--data=cat.npz", "--classes=cat,dog"], "missing_labels"),
        (["--data=copies.npz", "--classes=cat"], "at least 10 different"),
        (["--data=narrow.npz", "--classes=cat"], "5 values, and the model takes 24"),
        (["--data=nan.npz", "--classes=cat"], "NaN"),
        (["--data=absent.npz", "--classes=cat"], "missing_path"),
        (["--data=layer.pt", "--classes=cat"], "layer.pt"),
        (["--data=.", "--classes=cat"], "needs_vectors"),
        (["--data=all.npz", "--classes=ant,bee,cat,dog,eel,fox"], "every class"),
        (["--data=cat.npz"], "--approximate"),
        (["--data=all.npz", "--approximate"], "needs --check"),
        (["--data=cat.npz", "--classes=cat", "--method=exact"], "ridge head"),
        (["--data=cat.npz", "--classes=cat", "--method=ftr"], "needs_retain_data"),
        (["--data=cat.npz", "--classes=cat", "--set=rl=1"], "unknown key 'rl'"),
        (["--data=cat.npz", "--classes=cat", "--target=5"], "--target"),
    ],
)
def test_invalid_input_exits_2_and_writes_nothing(command, imported, clusters, arguments, message):
    x = np.load("cat.npz")["x"]
    np.savez("noise.npz", x=np.random.default_rng(0).normal(size=(200, 24)))
    np.savez("shuffled.npz", x=clusters["test_x"], y=clusters["test_y"][::-1])
    np.savez("copies.npz", x=np.tile(x[:5], (20, 1)))
    np.savez("narrow.npz", x=x[:, :5])
    np.savez("nan.npz", x=x * np.nan)
    before = read_directory_files(".")
    result = command("forget", "model", *arguments, "--out=new", "--json", code=2)
    assert message in result.err and not result.out and read_directory_files(".") == before


def test_sample_request_requires_approximate_and_reports_suppressed(command, imported, clusters):
    is_correct = compute_scores("model", clusters["train_x"]).argmax(1).numpy() == clusters["train_y"]
    rows = np.flatnonzero(is_correct & (clusters["train_y"] == 2))[:4]
    Path("ids.csv").write_text("id\n" + "".join(f"row-{row}\n" for row in rows))
    arguments = ("forget", "model", "--data=all.npz", "--ids=ids.csv", "--check=all.npz", "--json")
    command(*arguments, "--out=new", code=2)
    assert "was missed" in command(*arguments, "--approximate", "--set=alpha=1.0", "--out=new", code=1).err
    assert "cat, the class that fell most" in command(*arguments, "--approximate", "--out=new", code=1).err
    receipt = command(*arguments, "--approximate", "--max-drop=0.3", "--out=new").json
    assert [entry["status"] for entry in receipt["ids"]] == ["suppressed"] * 4
    assert 0 < (compute_scores("new", clusters["train_x"][rows]).argmax(1) == 2).sum() < 4
    Path("ids.csv").write_text("id\nrow-1\nnobody\n")
    assert "'nobody'" in command(*arguments, "--approximate", "--out=newer", code=1).err
