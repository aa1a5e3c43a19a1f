"""The second release's store and model directories stay usable. README.md describes them."""

import json
import runpy

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.released.test_format_1 import invoke_cli, read_stored_rows
from tests.support.sweeps import find_row, get_metric_mean
from unlearn_core.model_directory.directory import ModelDirectory


def run_json_command(*arguments):
    return json.loads(invoke_cli(*arguments, "--json"))


def read_table_rows(root, split):
    table = pq.read_table(root / "users.parquet", filters=[("split", "=", split)]).to_pydict()
    return torch.tensor(table["vector"]), np.array(table["label"]), np.array(table["group"])


def get_statuses(receipt):
    return {entry["name"]: entry["status"] for entry in receipt["ids"]}


def find_files_containing(directory, content):
    paths = filter(lambda path: path.is_file() and content in path.read_bytes(), directory.rglob("*"))
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_store_verifies(second_release):
    result = run_json_command("store", "verify", "--store", second_release / "store")
    record_count = len(list(second_release.glob("store/records/*/*")))
    assert record_count and (result["records"], result["damaged"]) == (record_count, [])


@pytest.mark.parametrize("sweep", ["ridge", "network"])
def test_report_has_the_stored_metrics(second_release, sweep):
    rows, command = (
        read_stored_rows(second_release, sweep),
        ("report", sweep, "--store", second_release / "store"),
    )
    assert [row["metrics"] for row in run_json_command(*command)["rows"]] == [row["metrics"] for row in rows]
    for flags in ([], ["--format=html"], ["--format=latex"]):
        text = invoke_cli(*command, *flags)
        assert all(row["method"] in text for row in rows)


def test_verdicts_of_older_rules_are_marked(second_release):
    rows = run_json_command("report", "network", "--store", second_release / "store")["rows"]
    audited_rows = [row for row in rows if row["verdict"] not in (None, "exact", "collapsed")]
    assert audited_rows and all("an earlier release" in row["verdict_reason"] for row in audited_rows)


@pytest.mark.parametrize(
    ("sweep", "method", "scenario"),
    [
        ("ridge", "exact", "class"),
        ("ridge", "exact", "groups"),
        ("network", "fresh", "class"),
        ("network", "retrain", "samples"),
        ("network", "ftr", "groups"),
    ],
)
def test_export_has_the_stored_accuracy(second_release, tmp_path, sweep, method, scenario):
    flags = (f"--method={method}", f"--scenario={scenario}", "--out", tmp_path / "model")
    invoke_cli("export", sweep, "--store", second_release / "store", *flags)
    loader = runpy.run_path(str(tmp_path / "model/load.py"))
    vectors, labels, _ = read_table_rows(second_release, "test")
    predictions = np.array(loader["classes"]())[loader["load"]()(vectors).argmax(1)]
    row = find_row(read_stored_rows(second_release, sweep), method=method, scenario=scenario)
    assert np.mean(predictions == labels) == pytest.approx(get_metric_mean(row, "test_acc"))


def test_erasure_removes_a_group_from_the_store(second_release):
    store, request = second_release / "store", second_release / "later-groups.csv"
    vectors, _, groups = read_table_rows(second_release, "train")
    vector_bytes = vectors[groups == "user-05"][0].numpy().tobytes()
    assert find_files_containing(store, vector_bytes)
    receipt = run_json_command(
        "store", "erase", "/tmp/second/users.parquet", "--ids", request, "--store", store
    )
    assert [entry["status"] for entry in receipt["entries"]] == ["erased", "erased"]
    assert not find_files_containing(store, vector_bytes)


@pytest.mark.parametrize("name", ["imported", "retrained", "ridge", "ridge-without-users"])
@torch.no_grad()
def test_model_verifies_and_gives_the_recorded_scores(second_release, name):
    directory = second_release / "models" / name
    assert run_json_command("verify", directory)["ok"]
    if name.startswith("ridge"):
        inputs, _, _ = read_table_rows(second_release, "test")
    else:
        preprocess = runpy.run_path(str(directory / "load.py"))["preprocess"]
        paths = sorted(second_release.glob("images/test/*/*.png"))
        inputs = torch.stack([preprocess(Image.open(path)) for path in paths])
    expected = torch.tensor(np.load(second_release / "scores.npz")[name])
    torch.testing.assert_close(
        ModelDirectory.from_path(directory).model(inputs), expected, atol=1e-4, rtol=1e-4
    )


def test_retrained_model_accepts_request_and_drops_stored_ids(second_release, tmp_path):
    model, images = second_release / "models/retrained", second_release / "images"
    (tmp_path / "request.csv").write_text("id\nred/000.png\ngreen/003.png\n")
    request = ("--data", images, "--ids", tmp_path / "request.csv", "--retain", images)
    receipt = run_json_command("forget", model, *request, "--out", tmp_path / "next")
    assert get_statuses(receipt) == {"red/000.png": "already_removed", "green/003.png": "removed"}

    assert "red/001.png" in torch.load(model / "checkpoint.pt")["hardest_samples"]
    checkpoint = torch.load(tmp_path / "next/checkpoint.pt")
    del checkpoint["state_dict"]
    assert checkpoint == {"epoch": 100, "class_names": ["blue", "green", "red", "yellow"]}
    form = json.loads((tmp_path / "next/model.json").read_text())["form"]
    assert ".png" not in json.dumps(form) and form["dropped_entries"] == ["hardest_samples"]


def test_ridge_model_accepts_request(second_release, tmp_path):
    model = second_release / "models/ridge-without-users"
    (tmp_path / "request.csv").write_text("group\nuser-05\nuser-10\n")
    request = ("--data", second_release / "users.parquet", "--ids", tmp_path / "request.csv")
    receipt = run_json_command("forget", model, *request, "--out", tmp_path / "next")
    assert get_statuses(receipt) == {"user-05": "already_removed", "user-10": "removed"}
    assert receipt["model_before"] == json.loads((model / "receipt.json").read_text())["model_after"]
