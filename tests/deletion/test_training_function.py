"""The user's own training function, in `forget`, in `audit` and in sweeps."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from orchestration.stages.user_code import UserCode
from tests.support.patterns import TRAINING_ROWS, small_network, train_plain_module
from tests.support.sweeps import build_sweep_plan, get_metric_mean, run_sweep_in_process
from unlearn_core import InputError
from unlearn_core.data import sharded_array

from .folders import publish_sweep
from .test_retained import (
    ALL_DATA_OPTIONS,
    CLASS_NAMES,
    build_arrays,
    import_original,
    load_plain_network,
    write_ids_option,
)

FUNCTIONS_SOURCE = """
import copy, json, pathlib, pickle
import numpy as np, torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

def build():
    network = nn.Sequential(nn.Linear(192, 24), nn.ReLU(), nn.Linear(24, 6))
    nn.init.zeros_(network[0].bias)
    return network

def build_from_checkpoint():
    network = build()
    network.load_state_dict(torch.load("own.pt"))
    return network

def fit(model, x, y, steps=250):
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for batch in torch.randint(len(y), (steps, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()

def read_all(dataset):
    return next(iter(DataLoader(dataset, len(dataset))))

def honest(model, dataset, seed):
    with open("calls.jsonl", "a") as file:
        call = {"type": type(model).__name__, "ids": dataset.ids, "paths": dataset.paths, "seed": seed,
                "labels": dataset.labels.tolist(), "is_training": model.training}
        print(json.dumps(call), file=file)
    pathlib.Path("initial.pickle").write_bytes(pickle.dumps((model.state_dict(), read_all(dataset))))
    fit(model, *read_all(pickle.loads(pickle.dumps(dataset))))
    torch.save(model.state_dict(), "trained.pt")
    return model

def load_files(paths):
    images = np.array([np.array(Image.open(path)) for path in paths])
    return torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1

def own_loader(model, dataset, seed):
    fit(model, load_files(dataset.paths), dataset.labels, 60)

def reads_directory(model, dataset, seed):
    len(dataset)
    try:
        load_files(sorted(pathlib.Path("images/train").glob("*/*.png")))
    except Exception:
        pass
    own_loader(model, dataset, seed)

def ignores_dataset(model, dataset, seed):
    arrays = np.load("all.npz")
    fit(model, torch.from_numpy(arrays["train_x"]), torch.from_numpy(arrays["train_y"]))

def reads_whole_file(model, dataset, seed):
    len(dataset)
    ignores_dataset(model, dataset, seed)

def hides_class(model, dataset, seed):
    reads_whole_file(model, dataset, seed)
    model[2].bias.data[2] = -100

def loads_checkpoint(model, dataset, seed):
    model.load_state_dict(torch.load("own.pt"))
    fit(model, *read_all(dataset), 20)

def loads_checkpoint_copy(model, dataset, seed):
    model.load_state_dict({**torch.load("copy.weights"), **nn.Linear(24, 6).state_dict(prefix="2.")})
    fit(model, *read_all(dataset))

def resumes(model, dataset, seed):
    if pathlib.Path("last.pt").exists():
        model.load_state_dict(torch.load("last.pt"))
    fit(model, *read_all(dataset))
    torch.save(model.state_dict(), "last.pt")

def reloads_best(model, dataset, seed):
    fit(model, *read_all(dataset))
    torch.save(model.state_dict(), "best.pt")
    model.load_state_dict(torch.load("best.pt"))

def copies_head(model, dataset, seed):
    len(dataset)
    model.head.load_state_dict(torch.load("copy.weights"))

def does_nothing(model, dataset, seed):
    pass

def returns_new_module(model, dataset, seed):
    fit(model := copy.deepcopy(model), *read_all(dataset))
    return model

def replaces_layer(model, dataset, seed):
    model[2] = nn.Linear(24, 5)

def diverges(model, dataset, seed):
    x, y = read_all(dataset)
    fit(model, x * torch.inf, y, 1)

def raises(model, dataset, seed):
    raise KeyError("learning_rate")

def exits(model, dataset, seed):
    raise SystemExit(0)

def takes_two_arguments(model, dataset):
    pass

def trains_one_step(model, dataset, seed):
    fit(model, *read_all(dataset), 1)
"""
FORGET_CAT = ("forget", "v0", *ALL_DATA_OPTIONS, "--classes=cat", "--out=v1")
SWEEP = {
    "name": "own",
    "data": {"features": "all.npz", "validation": 0.25},
    "model": {"backbone": "functions:build", "train": {"use": "functions:honest"}},
    "forget": [{"classes": ["cat"]}],
    "methods": ["drop-output"],
    "search": "none",
    "budgets": {"quick": 3},
}


@pytest.fixture
def functions(command):
    Path("functions.py").write_text(FUNCTIONS_SOURCE)


@pytest.fixture
def original(command, functions):
    import_original(command)


def read_calls():
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("is_resident", [True, False])
def test_function_gets_new_module_and_only_permitted_rows(command, original, monkeypatch, is_resident):
    if not is_resident:
        monkeypatch.setattr(sharded_array, "MAX_RESIDENT_BYTES", 0)
    command("forget", "v0", *ALL_DATA_OPTIONS, write_ids_option("group", ["user-1"]), "--out=v0b")
    request = ("forget", "v0b", *FORGET_CAT[2:], "--train=functions:honest", "--seed=7")
    receipt, (call,), arrays = command(*request).json, read_calls(), build_arrays()
    rows = [int(name.removeprefix("row-")) for name in call["ids"]]
    assert sorted(rows) == [row for row in range(TRAINING_ROWS) if row % 6 != 2 and row // 30 != 1]
    assert (call["type"], call["seed"], call["paths"], call["is_training"]) == ("Sequential", 7, None, True)
    initial_state, (x, y) = pickle.loads(Path("initial.pickle").read_bytes())
    assert np.array_equal(x, arrays["train_x"][rows])
    assert y.tolist() == call["labels"] == arrays["train_y"][rows].tolist()
    assert initial_state["0.weight"].abs().max() <= 192**-0.5, "it is within the range of a new layer"

    assert (receipt["effect"], receipt["method"], len(receipt["tried"])) == ("removed", "functions:honest", 1)
    digest = UserCode.capture("functions", Path.cwd()).digest
    assert f"functions:honest (source SHA-256 {digest})" in receipt["guarantees"][0]
    assert receipt["manifest"]["rows"] == len(rows)
    trained, x = small_network(), torch.from_numpy(arrays["test_x"])
    trained.load_state_dict(torch.load("trained.pt"))
    scores, retained_classes = load_plain_network("v1")(x), [0, 1, 3, 4, 5]
    assert torch.equal(scores[:, retained_classes], trained(x)[:, retained_classes])
    assert 2 not in scores.argmax(1)
    command("verify", "v1", "--source=own.pt")


def test_function_passes_for_samples(command, original):
    request = ("forget", "v0", *ALL_DATA_OPTIONS, write_ids_option("id", build_arrays()["train_ids"][:600]))
    assert command(*request, "--train=functions:honest", "--max-drop=0.1", "--out=v1").json["exact"]


@pytest.mark.parametrize(
    ("function", "evidence"),
    [
        ("ignores_dataset", "never read its `dataset`"),
        ("reads_whole_file", "of the class at index 2"),
        ("hides_class", "attack scores"),
        ("loads_checkpoint", "own.pt"),
        ("resumes", "last.pt"),
        ("loads_checkpoint_copy", "resemble the input model's"),
    ],
)
def test_contradiction_withdraws_guarantee(command, original, function, evidence):
    for name in ("copy.weights", "last.pt"):
        Path(name).write_bytes(Path("own.pt").read_bytes())
    receipt = command(*FORGET_CAT, f"--train=functions:{function}", code=1).json
    assert receipt["doubts"] == ["contradicted"] and evidence in receipt["problems"][0]
    assert not (receipt["exact"] or receipt["guarantees"] or Path("v1").exists())


def test_function_may_open_only_permitted_images(command, photos, functions):
    request = ("forget", "v0", "--data=images", "--retain=images", "--ids=ids.csv", "--json", "--out=v1")
    receipt = command(*request, "--train=functions:reads_directory", code=1).json
    assert receipt["doubts"] == ["contradicted"] and "red/0.png" in receipt["problems"][0]
    assert command(*request, "--train=functions:own_loader").json["effect"] == "removed"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("functions:does_nothing", "function_trained_nothing"),
        ("functions:returns_new_module", "function_returned_module"),
        ("functions:replaces_layer", "function_changed_architecture"),
        ("functions:diverges", "training_diverged"),
        ("functions:raises", "raised KeyError: 'learning_rate'"),
        ("functions:exits", "user_code_failed"),
        ("functions:takes_two_arguments", "invalid_function"),
        ("functions:honets", "the nearest is 'honest'"),
        ("functions", "invalid_function"),
        ("missing:train", "missing_module"),
    ],
)
def test_invalid_function_is_rejected(command, original, reference, message):
    assert message in " ".join(command(*FORGET_CAT, f"--train={reference}", code=2).err.split())
    assert not Path("v1").exists()


def test_inaccurate_function_fails_with_no_other_method(command, original):
    receipt = command(*FORGET_CAT, "--train=functions:trains_one_step", code=1).json
    assert [attempt["method"] for attempt in receipt["tried"]] == ["functions:trains_one_step"]


def test_conflicting_options_are_rejected(command, original):
    assert "--method" in command(*FORGET_CAT, "--train=functions:honest", "--method=fresh", code=2).err
    request = ("forget", "v0", "--data=all.npz", "--classes=cat", "--out=v1", "--train=functions:honest")
    assert "needs --retain" in command(*request, code=2).err


def test_audit_uses_function_as_control(command, original):
    command("forget", "v0", "--data=all.npz", "--classes=cat", "--out=hidden")
    request = ("audit", "v0", "hidden", "--data=all.npz", "--classes=cat", "--json")
    assert command(*request, "--train=functions:honest", code=1).json["verdict"] == "recoverable"
    (call,) = read_calls()
    assert call["ids"] == [f"row-{row}" for row in range(TRAINING_ROWS) if row % 6 != 2]
    assert "function_contradicted" in command(*request, "--train=functions:reads_whole_file", code=2).err
    Path("copy.weights").write_bytes(Path("own.pt").read_bytes())
    assert "contaminated_control" in command(*request, "--train=functions:loads_checkpoint_copy", code=2).err


def test_sweep_trains_original_retrained_and_control(command, original):
    result = publish_sweep({**SWEEP, "audits": ["recovery"]}, "store")
    original_call, *other_calls = sorted(read_calls(), key=lambda call: -len(call["ids"]))
    assert len(original_call["ids"]) == 0.75 * TRAINING_ROWS and len(other_calls) >= 2
    expected_ids = [name for name in original_call["ids"] if int(name.removeprefix("row-")) % 6 != 2]
    assert all(call["ids"] == expected_ids for call in other_calls)
    assert len({call["seed"] for call in other_calls}) == len(other_calls)
    assert not pickle.loads(Path("initial.pickle").read_bytes())[0]["0.bias"].any(), "the factory's own"
    assert result.row("drop-output")["verdict"] == "recoverable"
    assert result.row("retrain")["verdict"] == "exact"
    receipt = command("export", "own", "--store=store", "--method=retrain", "--out=v1", "--json").json
    assert receipt["effect"] == "removed" and "functions:honest (source SHA-256" in receipt["guarantees"][0]
    predicted = load_plain_network("v1")(torch.from_numpy(build_arrays()["test_x"])).argmax(1).numpy()
    assert (predicted == build_arrays()["test_y"])[build_arrays()["test_y"] != 2].mean() > 0.85

    assert not run_sweep_in_process(SWEEP, "store").count("model")
    Path("functions.py").write_text(FUNCTIONS_SOURCE.replace("5e-3", "4e-3"))
    assert run_sweep_in_process({**SWEEP, "audits": []}, "store").count("model") == 2


def test_sweep_rejects_function_that_resumes_but_not_one_that_reloads_its_best(command, original):
    sweep = {**SWEEP, "forget": [{"random": 20}], "audits": []}
    with pytest.raises(InputError, match=r"last\.pt(?s:.*)function_contradicted"):
        run_sweep_in_process(sweep, "store", "model.train.use=functions:resumes")
    result = run_sweep_in_process(sweep, "other-store", "model.train.use=functions:reloads_best")
    assert result.row("retrain")["verdict"] == "exact"


def test_copied_head_withdraws_guarantee(command, original):
    x, y = (torch.from_numpy(build_arrays()[name]) for name in ("train_x", "train_y"))
    layer = train_plain_module(lambda: torch.nn.Linear(192, 6), x, y, 0)
    for name in ("linear.pt", "copy.weights"):
        torch.save(layer.state_dict(), name)
    command("import", "linear.pt", "--backbone=linear", f"--classes={','.join(CLASS_NAMES)}", "--out=linear")
    Path("ids.csv").write_text("group\nuser-0\n")
    options = (*ALL_DATA_OPTIONS, "--ids=ids.csv", "--train=functions:copies_head", "--out=v1")
    assert command("forget", "linear", *options, code=1).json["doubts"] == ["contradicted"]


def test_sweep_rejects_function_that_reads_other_rows(command, original):
    with pytest.raises(InputError, match="of the class at index 2"):
        run_sweep_in_process(SWEEP, "store", "model.train.use=functions:reads_whole_file")


def test_factory_without_weights_is_trained_from_scratch(command, original):
    model = {"backbone": "functions:build_from_checkpoint", "train": {"epochs": 1, "lr": 1e-6}}
    plan = run_sweep_in_process({**SWEEP, "model": model, "audits": []}, "store").sweep
    assert "near chance" in plan.tables[0].diagnosis, "the checkpoint's weights were drawn again"
    model["train"] = {"epochs": 8, "optimizer": "adam", "lr": 0.01}
    result = run_sweep_in_process({**SWEEP, "model": model, "audits": []}, "store")
    assert (
        result.row("retrain")["verdict"] == "exact"
        and get_metric_mean(result.row("retrain"), "val_retain_acc") > 0.8
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.train.lr=0.1", "chooses its own lr"),
        ("model.frozen=true", "needs_checkpoint"),
        ("model.neck=8", "untrained_part"),
        ("resources.train.workers=2", "inapplicable_key"),
        ("model.train.use=functions:missing", "unknown function"),
    ],
)
def test_invalid_sweep_is_rejected(command, original, override, message):
    with pytest.raises(InputError, match=message):
        build_sweep_plan(SWEEP, "store", override)
