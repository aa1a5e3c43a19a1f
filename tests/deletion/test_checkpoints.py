"""A user's checkpoint, through `import`, `forget` and a sweep."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.images import write_colour_images
from unlearn_core.data.images.decoding import resize_and_crop, stack_images
from unlearn_core.model_directory.directory import ModelDirectory

from .folders import compute_scores, publish_sweep, read_directory_files, run_loader_script

NETWORKS_SOURCE = """
from torch import nn

def colours():
    print("building")
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1),
                         nn.Flatten(), nn.Linear(8, 3))

def vectors():
    return nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 6))
"""
IMPORT_COMMAND = (
    "import",
    "own.pt",
    "--backbone=nets:colours",
    "--classes=names.txt",
    "--image-size=8",
    "--out=model",
)
CLASS_NAMES = ["red", "green", "blue"]


def load_images(split):
    files = sorted(Path("images", split).glob("*/*"))
    x = torch.stack([torchvision.transforms.functional.to_tensor(Image.open(file)) for file in files])
    x = torchvision.transforms.functional.normalize(x, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return x, torch.tensor([CLASS_NAMES.index(file.parent.name) for file in files])


@pytest.fixture
def own(command, tmp_path, monkeypatch):
    """The factory of a network that was trained under DataParallel, and saved in a wrapper."""
    Path("nets.py").write_text(NETWORKS_SOURCE)
    Path("names.txt").write_text("\n".join(CLASS_NAMES))
    write_colour_images(tmp_path / "images", train=40)
    factory = runpy.run_path("nets.py")["colours"]
    torch.manual_seed(0)
    network, (x, y) = factory(), load_images("train")
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    torch.save({"epoch": 3, "state_dict": network.state_dict(prefix="module.")}, "own.pt")
    return factory


def compute_class_accuracies(factory, directory):
    """Returns per-class test accuracy, and asserts that both weight files in `directory` agree."""
    plain, wrapped = factory().eval(), nn.ModuleDict({"module": factory()}).eval()
    plain.load_state_dict(load_file(f"{directory}/model.safetensors"), strict=True)
    wrapped.load_state_dict(torch.load(f"{directory}/checkpoint.pt")["state_dict"], strict=True)
    x, y = load_images("test")
    assert plain(x).equal(wrapped["module"](x))
    return [float((plain(x).argmax(1) == y)[y == label].float().mean()) for label in range(3)]


def find_changed_tensors(directory):
    before, after = torch.load("own.pt")["state_dict"], torch.load(f"{directory}/checkpoint.pt")["state_dict"]
    return {name for name in before if not before[name].equal(after[name])}


def test_import_and_forget_preserve_checkpoint_keys(command, own):
    assert command(*IMPORT_COMMAND, "--json").json["ok"]
    command("forget", "model", "--data=images/train/red", "--classes=red", "--check=images/test", "--out=new")
    assert (compute_class_accuracies(own, "model"), compute_class_accuracies(own, "new")) == (
        [1, 1, 1],
        [0, 1, 1],
    )
    assert find_changed_tensors("new") == {"module.5.weight", "module.5.bias"}


def test_gradient_ascent_updates_all_layers(command, own):
    command(*IMPORT_COMMAND)
    options = ("--method=ga", "--set=optimizer=adam", "--set=lr=0.1", "--set=epochs=8")
    command("forget", "model", "--data=images/train", "--classes=red", *options, "--out=new")
    assert compute_class_accuracies(own, "new")[0] == 0 and {
        "module.0.weight",
        "module.5.weight",
    } <= find_changed_tensors("new")


def test_wrong_preprocessing_or_class_order_is_rejected(command, own):
    Path("names.txt").write_text("\n".join(sorted(CLASS_NAMES)))
    command(*IMPORT_COMMAND)
    arguments = ("--data=images/train/red", "--classes=red", "--out=new")
    assert "most often says 'blue'" in command("forget", "model", *arguments, code=2).err
    command(*IMPORT_COMMAND, "--classes=red,green,blue", "--mean=9,0,0", "--out=dark")
    assert "unrecognised_data" in command("forget", "dark", *arguments, code=2).err


def test_error_names_unreadable_image_or_unknown_directory(command, own):
    command(*IMPORT_COMMAND)
    Path("images/train/red/cut.png").write_bytes(b"no image")
    arguments = ("forget", "model", "--data=images/train", "--classes=red", "--out=new")
    assert "cut.png is not a readable image" in command(*arguments, code=2).err
    Path("images/train/blue/empty.png").touch()
    message = command(*arguments, code=2).err
    assert all(fragment in message for fragment in ("cut.png", "empty.png", "--skip-unreadable"))
    assert "cut.png" in command(*arguments, "--skip-unreadable", "--out=skipped").out
    audit = ("audit", "model", "skipped", "--data=images", "--classes=red", "--controls=never", "--json")
    assert "empty.png" in command(*audit, code=2).err
    assert "empty.png" in str(command(*audit, "--skip-unreadable", code=1).json["notes"])
    Path("images/train/blue").rename("images/train/bleu")
    assert "unknown class 'bleu'" in command(*arguments, code=2).err


@pytest.mark.parametrize("neck", [None, 8])
def test_sweep_exports_user_checkpoint(command, own, tmp_path, monkeypatch, neck):
    model = {"backbone": "nets:colours", "weights": str(tmp_path / "own.pt"), "image_size": 8}
    model.update({"neck": neck, "frozen": True} if neck else {"train": "none", "classes": CLASS_NAMES})
    sweep = {"name": "own", "data": {"folder": str(tmp_path / "images")}, "model": model, "retrain": False}
    publish_sweep({**sweep, "forget": [{"classes": ["red"]}], "methods": ["mask-logits"]}, "unlearn-store")
    Path("elsewhere").mkdir()
    Path("nets.py").rename("elsewhere/nets.py")
    command("export", "own", "--method=mask-logits", "--out=new")
    if not neck:
        assert compute_class_accuracies(own, "new") == [0, 1, 1] and find_changed_tensors("new") == {
            "module.5.weight",
            "module.5.bias",
        }
        return
    assert not load_file("new/model.safetensors")["backbone.module.5.weight"].any()
    monkeypatch.syspath_prepend("elsewhere")
    x, y = load_images("test")
    assert (
        (compute_scores("new", x).argmax(1) == 2 - y) == (y != 0)
    ).all()  # the data's classes are in sorted order
    sys.modules.pop("nets")


def test_factory_with_vector_input(command, own, clusters, layer):
    weights = {"0.weight": torch.eye(24).flip(0), "0.bias": torch.zeros(24), "1.bias": layer.bias.data}
    save_file({**weights, "1.weight": layer.weight.data.flip(1)}, "own.safetensors")
    np.savez("all.npz", x=clusters["train_x"], y=clusters["train_y"])
    command("import", "own.safetensors", "--backbone=nets:vectors", "--width=24", "--out=model")
    receipt = command("forget", "model", "--data=all.npz", "--classes=4", "--out=new", "--json").json
    assert receipt["measured"][0]["before"] > 0.8 and receipt["measured"][0]["after"] == 0


@pytest.mark.parametrize("backbone", ["resnet18", "torchvision:resnet18"])
def test_loader_script_matches_evaluated_model(command, backbone):
    network = torchvision.models.resnet18(num_classes=4).eval()
    torch.save(network.state_dict(), "own.pt")
    command("import", "own.pt", f"--backbone={backbone}", "--image-size=32", "--out=model")
    directory, loader_namespace = ModelDirectory.from_path(Path("model")), run_loader_script("model")
    pixels, model = directory.metadata.pixels, loader_namespace["load"]()
    for shape in ((50, 71, 3), (16, 16, 3)):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 255, shape, dtype=np.uint8))
        x = loader_namespace["preprocess"](image)[None]
        torch.testing.assert_close(
            x, pixels.to_inputs(torch.tensor(stack_images([resize_and_crop(image, pixels)], pixels)))
        )
        torch.testing.assert_close(model(x), network(x))
        torch.testing.assert_close(directory.model(x), network(x), atol=1e-4, rtol=1e-4)


class _MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


@pytest.mark.parametrize(
    ("checkpoint", "flags", "message"),
    [
        ("pickle.pt", [], "could run code"),
        ("cut.pt", [], "cannot read cut.pt"),
        ("absent.pt", [], "cannot read absent.pt"),
        ("own.pt", ["--backbone=nets:vectors", "--width=24", "--image-size=8"], "needs_images"),
        ("own.pt", ["--backbone=torchvision:resnet18"], "does not fit this architecture"),
        ("own.pt", ["--backbone=linear"], "not one linear layer"),
        ("own.pt", ["--backbone=absent:make"], "no module 'absent'"),
        ("own.pt", ["--classes=red,green"], "3 outputs, and --classes has 2"),
        ("own.pt", ["--classes=red,red,blue"], "repeated_value"),
        ("own.pt", ["--classes=absent.txt"], "cannot read absent.txt"),
        ("own.pt", ["--std=1,1,0"], "--std"),
        ("own.pt", ["--mean=grey"], "--mean"),
    ],
)
def test_invalid_checkpoint_is_rejected(command, own, checkpoint, flags, message):
    torch.save({"weight": _MkdirOnUnpickle()}, "pickle.pt")
    Path("cut.pt").write_bytes(Path("own.pt").read_bytes()[:900])
    before = read_directory_files(".")
    assert (
        message in command("import", checkpoint, "--backbone=nets:colours", *flags, "--out=model", code=2).err
    )
    assert read_directory_files(".") == before and not Path("it ran").exists() and not Path("model").exists()
