"""Checkpoints that training scripts save are imported, and written back in the same layout."""

import argparse
import collections
import enum
import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from tests.deletion.folders import compute_scores, publish_sweep
from tests.support.images import write_colour_images
from unlearn_core.errors import InputError
from unlearn_core.models.checkpoints.loader import load_checkpoint

IMPORT = (
    *("import", "own.pt", f"--backbone={__name__}:colours", "--classes=red,green,blue", "--out=model"),
    *("--image-size=8", "--mean=0", "--std=1"),
)
FORGET = ("forget", "model", "--data=images/train", "--classes=red", "--out=new")
COLOURS = torch.eye(3)[:, :, None, None].expand(3, 3, 8, 8)


def colours():
    body = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 20))
    return nn.Sequential(collections.OrderedDict(body=body, fc=nn.Linear(20, 3)))


def build_state_dict(prefix="", scale=1.0):
    """Returns the state dict of a network that predicts the strongest colour channel."""
    state = {"body.2.weight": torch.eye(20, 3) * scale, "body.2.bias": torch.zeros(20)}
    state |= {"fc.weight": torch.eye(3, 20) * 1.001, "fc.bias": torch.zeros(3)}
    return {prefix + name: values for name, values in state.items()}


def predict_colours(state, prefix=""):
    network = colours()
    network.load_state_dict({k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)})
    return network(COLOURS).argmax(1).tolist()


def has_forgotten(state, prefix=""):
    red, *others = predict_colours(state, prefix)
    return red != 0 and others == [1, 2]


@pytest.fixture
def through(command, tmp_path):
    """Saves a checkpoint, forgets red, and returns the import's notes and the new checkpoint."""
    write_colour_images(tmp_path / "images", train=12)

    def run(content, *flags):
        torch.save(content, "own.pt")
        notes = " ".join(command(*IMPORT, *flags, "--json").json["notes"])
        command(*FORGET)
        command("verify", "new", "--source=own.pt")
        return notes, torch.load("new/checkpoint.pt", weights_only=False)

    return run


def build_optimizer_state():
    network = colours()
    optimizer = torch.optim.Adam(network.parameters())
    network(COLOURS).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def test_lightning_keeps_loader_entries_and_drops_learned_state(through):
    extra_weights = {
        "criterion.weight": torch.arange(3.0),
        "decoder.weight": torch.ones(9, 9),
        "decoder.bias": torch.ones(9),
    }
    notes, new = through(
        {
            "state_dict": build_state_dict("model._orig_mod.") | extra_weights,
            "pytorch-lightning_version": "2.5.0",
            "optimizer_states": [build_optimizer_state()],
            "renamed": build_optimizer_state(),
            "hyper_parameters": {"lr": 0.1, "optimizer": "adam", "files": [f"{n}.png" for n in range(99)]},
        }
    )
    assert has_forgotten(new["state_dict"], "model._orig_mod.")
    assert new["state_dict"].keys() == {*build_state_dict("model._orig_mod."), "criterion.weight"}
    assert new["state_dict"]["criterion.weight"].equal(torch.ones(3))
    assert new.keys() == {"state_dict", "pytorch-lightning_version", "hyper_parameters"}
    assert new["hyper_parameters"] == {"lr": 0.1, "optimizer": "adam"}
    assert all(name in notes for name in ("optimizer_states", "'*'", "decoder", "hyper_parameters.files"))


def test_nested_data_entries_are_dropped(through):
    row = [0.123] * 12
    data = {
        "class_means": {label: torch.tensor(row[:2]) for label in range(3)},
        "exemplars": [[row] * 10] * 3,
        "sample_loss": {f"patient_{n}.png": 0.1 for n in range(40)},
        "by_person": {f"patient_{letter}": 1 for letter in "abcdefghijklmnopqrst"},
        "in_parts": {
            f"part{a}": {f"part{b}": {f"patient_{n}": 1 for n in range(9)} for b in range(9)}
            for a in range(9)
        },
    }
    data |= {"patient_7": 0.5, "name": "patient_8", "labels": ["patient_1", "patient_2", "patient_3"]}
    settings = {"num_classes": 3, "dropout": 0.5, "arch": "resnet18", "image_size": [8, 8]}
    expected_entries = {"class_to_idx": {"red": 0, "green": 1, "blue": 2}, "settings": settings}
    config = {"lr": 0.1, "first": row, "model": {"second": row}}
    notes, new = through({"net": build_state_dict(), **data, **expected_entries, "config": config})
    assert has_forgotten(new.pop("net")) and new == {**expected_entries, "config": {"lr": 0.1, "model": {}}}
    for path in filter(Path.is_file, Path("new").rglob("*")):
        assert b"patient" not in path.read_bytes() and b"0.123" not in path.read_bytes(), path
    assert all(
        name in notes
        for name in ("'class_means'", "'exemplars'", "'sample_loss'", "'by_*'", *expected_entries)
    )


def test_ema_parameter_list_requires_key(through, command):
    content = {
        "model": build_state_dict(),
        "ema": {"shadow_params": list(build_state_dict(scale=2).values())},
    }
    torch.save(content, "own.pt")
    assert "'ema.shadow_params'" in command(*IMPORT, code=2).err
    _, new = through(content, "--key=model")
    assert has_forgotten(new["model"]) and new["ema"] == {}


def test_two_state_dicts_require_key_and_other_is_dropped(through, command):
    content = {"state_dict": build_state_dict(scale=-1), "state_dict_ema": build_state_dict("module.")}
    torch.save(content, "own.pt")
    assert "'state_dict', 'state_dict_ema'" in command(*IMPORT, code=2).err
    assert "the nearest is 'state_dict_ema'" in command(*IMPORT, "--key=statedict_ema", code=2).err
    notes, new = through(content, "--key=state_dict_ema")
    assert compute_scores("model", COLOURS).argmax(1).tolist() == [0, 1, 2] and "'state_dict'" in notes
    assert list(new) == ["state_dict_ema"] and has_forgotten(new["state_dict_ema"], "module.")


@pytest.mark.parametrize("raw", ["", "net."])
def test_second_weight_set_receives_new_weights(through, command, raw):
    content = (
        build_state_dict(raw, scale=-1)
        | build_state_dict("ema.module.")
        | {"ema.n_averaged": torch.tensor(7)}
    )
    torch.save(content, "own.pt")
    assert "ambiguous_weights" in command(*IMPORT, code=2).err
    _, new = through(content, "--key=ema")
    assert new.keys() == content.keys() and has_forgotten(new, "ema.module.")
    assert all(new[raw + name].equal(new[f"ema.module.{name}"]) for name in build_state_dict())


@dataclass
class Config:
    depth: int = 3


class Mode(enum.Enum):
    fast = 1


class DictSubclass(dict):
    pass


@pytest.mark.parametrize(
    "unknown_object",
    [{Mode.fast: Config()}, DictSubclass(config=Config()), collections.defaultdict(list, config=Config())],
)
def test_safe_objects_are_kept_and_others_dropped(through, unknown_object):
    args = argparse.Namespace(lr=0.1, size=(8, 8), best=float("inf"), device=torch.device("cpu"))
    content = {
        "any": {"name": build_state_dict()},
        "args": args,
        "top1": np.float32(0.5),
        "mean": np.arange(3.0),
    }
    content["args"] = argparse.Namespace(**vars(args), out=Path("runs"))
    extra_entries = {"losses": collections.deque([0.5]), "names": np.array(["red", "green", "blue"], object)}
    extra_entries |= {"make": functools.partial(torch.optim.Adam, lr=0.1), "part": slice(1, 2)}
    notes, new = through({**content, **extra_entries, "cfg": unknown_object})
    assert new["names"].tolist() == ["red", "green", "blue"]
    assert has_forgotten(new["any"]["name"]) and new["args"] == args and "'cfg." in notes
    assert repr((new["top1"], new["mean"], new["cfg"])) == repr((content["top1"], content["mean"], {}))


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def write_marker_file():
    Path("it ran").touch()


def test_pickled_code_is_not_executed(through, command):
    for call in (PickledCall(subprocess.call, ["touch", "it ran"]), PickledCall(exec, "open('it ran', 'w')")):
        torch.save({"state_dict": build_state_dict(), "extra": call}, "own.pt")
        assert "could run code" in command(*IMPORT, code=2).err
    torch.save(colours(), "own.pt")
    assert "no_state_dict" in command(*IMPORT, code=2).err
    notes, _ = through({"state_dict": build_state_dict(), "extra": PickledCall(write_marker_file)})
    assert "extra" in notes and not Path("it ran").exists()
    torch.load("own.pt", weights_only=False)
    assert Path("it ran").exists(), "as it does in a reader that trusts the file"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_round_trips(through, dtype):
    _, new = through(
        {name: values.to(dtype) for name, values in build_state_dict().items()}, "--task=single-label"
    )
    assert {values.dtype for values in new.values()} == {dtype} and has_forgotten(new)
    assert all(new[name].float().equal(values) for name, values in load_file("new/model.safetensors").items())


def test_safetensors_round_trips(through, command):
    save_file(build_state_dict("module."), "own.pt")
    command(*IMPORT)
    command(*FORGET)
    assert has_forgotten(load_file("new/checkpoint.safetensors"), "module.")


key_names = st.sampled_from(["model", "net", "state_dict", "student", "fc", "body", "0", "module"])
wrappers = st.sampled_from(["", "module.", "_orig_mod.", "_orig_mod.module."])


@given(st.lists(key_names, max_size=3), st.lists(key_names, max_size=3), wrappers)
@settings(derandomize=True, deadline=None, max_examples=60)
def test_wrapper_and_prefix_round_trip(tmp_path_factory, wrapper, prefix, middle):
    key_prefix = "".join(f"{key}." for key in prefix)
    content = state = {
        key_prefix + name.replace("body.", f"body.{middle}"): tensor
        for name, tensor in build_state_dict().items()
    }
    for key in wrapper:
        content = {key: content, "epoch": 3}
    torch.save(content, path := tmp_path_factory.getbasetemp() / "any.pt")
    loaded = load_checkpoint(network := colours(), "fc", path)
    assert network(COLOURS).argmax(1).tolist() == [0, 1, 2]
    restored = loaded.form.build_content(loaded.prefix, network.state_dict(), [])
    for key in reversed(wrapper):
        assert restored.keys() == {key, "epoch"}
        restored = restored[key]
    torch.testing.assert_close(restored, state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model.body.2.bias": torch.zeros(7)},
            r"Under state_dict.model, model.body.2.bias is \[7\], not \[20\]\n",
        ),
        ({"model.body.3.bias": torch.zeros(3)}, "it has the extra 'model.body.3.bias'\n"),
        ({"model.fc.bias": None}, "it lacks 'fc.bias'\n"),
        ({"model.fc.bias": torch.full((3,), torch.nan)}, "model.fc.bias holds NaN"),
    ],
)
def test_state_dict_mismatch_error_names_difference(tmp_path, change, message):
    torch.save(
        {"state_dict": build_state_dict("model.") | {"loss.weight": torch.ones(3)} | change},
        tmp_path / "own.pt",
    )
    with pytest.raises(InputError, match=message):
        load_checkpoint(colours(), "fc", tmp_path / "own.pt")


@pytest.mark.parametrize("from_directory", [False, True])
def test_sweep_uses_selected_key_and_exports_layout(through, command, tmp_path, from_directory):
    through({"raw": build_state_dict(scale=-1), "ema": build_state_dict("module."), "epoch": 3}, "--key=ema")
    model = {"backbone": f"{__name__}:colours", "weights": str(tmp_path / "own.pt"), "image_size": 8}
    model |= {"train": "none", "classes": ["red", "green", "blue"], "preprocess": {"mean": [0], "std": [1]}}
    sweep = {"name": "own", "data": {"folder": str(tmp_path / "images")}, "forget": [{"classes": ["red"]}]}
    sweep |= {"methods": ["drop-output"], "retrain": False}
    with pytest.raises(InputError, match=r"model\.key"):
        publish_sweep({**sweep, "model": model}, "unlearn-store")
    model = {"from": str(tmp_path / "model")} if from_directory else {**model, "key": "ema"}
    publish_sweep({**sweep, "model": model}, "unlearn-store")
    command("export", "own", "--method=drop-output", "--out=exported")
    new = torch.load("exported/checkpoint.pt")
    assert new.keys() == {"ema", "epoch"} and has_forgotten(new["ema"], "module.")
