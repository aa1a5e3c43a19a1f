"""Modified networks: other stems, heads, input channels and outputs."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torchvision import models

from tests.deletion.folders import compute_scores, publish_sweep, run_loader_script
from tests.support.sweeps import get_metric_mean
from unlearn_core.deletion.checking.directory_audit import AuditOptions, audit_model_directories
from unlearn_core.errors import InputError
from unlearn_core.model_directory.directory import ModelDirectory

DIGITS = load_digits()
IMAGES, Y = (DIGITS.images[:600] * 15.9).astype(np.uint8), torch.tensor(DIGITS.target[:600])
X = torch.tensor(DIGITS.data[:600] / 16).float()


def build_cifar_resnet():
    network = models.resnet18(num_classes=4)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network


def build_dropout_head_network():
    network = models.shufflenet_v2_x0_5()
    network.fc = nn.Sequential(nn.Dropout(), nn.Linear(1024, 4))
    return network


def build_linear_head_network():
    network = models.mobilenet_v2()
    network.classifier = nn.Linear(1280, 4)
    return network


@pytest.mark.parametrize(
    ("backbone", "make", "shape"),
    [
        ("resnet18", build_cifar_resnet, (3, 32, 32)),
        ("torchvision:shufflenet_v2_x0_5", build_dropout_head_network, (3, 224, 224)),
        ("torchvision:mobilenet_v2", build_linear_head_network, (3, 224, 224)),
        ("test_resnet", lambda: timm.create_model("test_resnet", in_chans=1, num_classes=1), (1, 160, 160)),
    ],
)
def test_modified_library_network_keeps_scores_and_keys(command, backbone, make, shape):
    network, x = make().eval(), torch.randn(2, *shape)
    torch.save(network.state_dict(), "own.pt")
    command("import", "own.pt", f"--backbone={backbone}", "--out=model")
    model_directory, expected = ModelDirectory.from_path(Path("model")), network(x).detach()
    assert model_directory.metadata.pixels.input_shape == shape
    torch.testing.assert_close(compute_scores("model", x), expected)
    actual = model_directory.model(x)
    torch.testing.assert_close(
        actual.diff() if model_directory.metadata.one_logit else actual, expected, atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(torch.load("model/checkpoint.pt"), dict(network.state_dict()))


def test_cifar_resnet_with_renamed_keys_and_normalisation(command):
    network, x = build_cifar_resnet().eval(), torch.randn(2, 3, 32, 32)
    state = {
        name.replace("downsample", "shortcut").replace("fc.", "linear."): values
        for name, values in network.state_dict().items()
    }
    state |= {"normalize.mean": torch.full((3,), 0.5), "normalize.std": torch.full((3,), 0.25)}
    torch.save({"net": state}, "own.pt")
    assert "CIFAR stem" in command("import", "own.pt", "--backbone=torchvision:resnet18", "--out=model").out
    torch.testing.assert_close(compute_scores("model", x), network(x))
    assert run_loader_script("model")["preprocess"](Image.new("RGB", (32, 32))).unique().tolist() == [-2]
    torch.testing.assert_close(torch.load("model/checkpoint.pt")["net"], state)


def test_head_with_unknown_activation_is_rejected(command):
    network = models.shufflenet_v2_x0_5()
    network.fc = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 4))
    torch.save(network.state_dict(), "own.pt")
    message = command("import", "own.pt", "--backbone=torchvision:shufflenet_v2_x0_5", "--out=m", code=2).err
    assert "it has the extra 'fc.0.weight'" in message


def train_and_save(network, x, target, loss=F.cross_entropy):
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(100):
        optimizer.zero_grad()
        loss(network(x), target).backward()
        optimizer.step()
    torch.save(network.state_dict(), "own.pt")
    return network


class Grey(nn.Module):
    """Takes one channel, and normalises it itself."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 6, 3), nn.Linear(216, 10)

    def forward(self, x):
        return self.fc(self.conv((x - 0.3) / 0.4).sigmoid().flatten(1))


class AnySize(Grey):
    """Runs at any size, and is the same network at 8 pixels."""

    def forward(self, x):
        return super().forward(x[..., :8, :8])


@pytest.fixture
def grey(command, tmp_path):
    torch.manual_seed(0)
    train_and_save(Grey(), torch.tensor(IMAGES[:400, None]) / 255, Y[:400])
    for row, (image, label) in enumerate(zip(IMAGES, Y.tolist(), strict=True)):
        (directory := Path("images", "train" if row < 400 else "test", str(label))).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(directory / f"{row}.png")
    return ("import", "own.pt", f"--backbone={__name__}:Grey", "--image-size=8")


def run_grey_sweep(**model):
    model = {
        "backbone": f"{__name__}:Grey",
        "weights": str(Path("own.pt").resolve()),
        "image_size": 8,
        **model,
    }
    sweep = {"name": "grey", "data": {"folder": str(Path("images").resolve())}, "forget": [{"classes": [3]}]}
    return publish_sweep({**sweep, "model": {**model, "train": "none"}, "methods": ["drop-output"]}, "store")


def test_one_channel_works_in_every_command(command, grey):
    command(*grey, "--mean=0,0,0", "--std=1", "--out=model")
    receipt = command(
        "forget", "model", "--data=images", "--classes=3", "--check=images", "--out=new", "--json"
    )
    assert receipt.json["measured"][0]["before"] > 0.9
    audit = command(
        "audit", "model", "new", "--data=images", "--classes=3", "--controls=never", "--json", code=1
    )
    assert audit.json["attacks"]
    result = run_grey_sweep(channels=1, preprocess={"mean": [0], "std": [1]})
    assert get_metric_mean(result.row("drop-output"), "test_retain_acc") > 0.8
    assert "cannot take" in command(*grey, "--channels=3", "--out=colour", code=2).err


def test_preprocessing_mismatch_fails_every_command(command, grey):
    command(*grey, "--mean=2", "--std=0.2", "--out=wrong")
    request = ("--data=images", "--classes=3")
    for arguments in (("forget", "wrong", *request, "--out=new"), ("audit", "wrong", "wrong", *request)):
        assert "import it again with --mean 0 --std 1" in command(*arguments, code=2).err
    with pytest.raises(InputError, match=r"another preprocessing.*model.preprocess.mean: \[0.0\]"):
        run_grey_sweep(preprocess={"mean": [2], "std": [0.2]})
    command("import", "own.pt", f"--backbone={__name__}:AnySize", "--mean=0", "--std=1", "--out=enlarged")
    assert "with --image-size 8" in command("forget", "enlarged", *request, "--out=new", code=2).err


def test_weak_model_passes_preprocessing_check(command, grey):
    state = torch.load("own.pt")
    state["fc.bias"][5:] = -100
    torch.save(state, "own.pt")
    command(*grey, "--mean=0", "--std=1", "--out=weak")
    command("forget", "weak", "--data=images", "--classes=3", "--out=new")
    assert run_grey_sweep(preprocess={"mean": [0], "std": [1]}).count("preprocessing") == 1


def test_sample_deletion_on_single_logit_model(command):
    torch.manual_seed(0)
    layer = train_and_save(nn.Linear(64, 1), X[:400], Y[:400, None] % 2.0, F.binary_cross_entropy_with_logits)
    np.savez(
        "all.npz",
        train_x=X[:400],
        train_y=Y[:400] % 2,
        test_x=X[400:],
        test_y=Y[400:] % 2,
        train_ids=np.arange(400),
    )
    Path("ids.csv").write_text("id\n3\n4\n5\n")
    assert (
        "two classes"
        in command("import", "own.pt", "--backbone=linear", "--classes=a,b,c", "--out=m", code=2).err
    )
    command("import", "own.pt", "--backbone=linear", "--classes=even,odd", "--out=model")
    assert compute_scores("model", X).equal(layer(X))
    command("forget", "model", "--data=all.npz", "--ids=ids.csv", "--retain=all.npz", "--out=new")
    new = nn.Linear(64, 1)
    new.load_state_dict(torch.load("new/checkpoint.pt"))
    assert ((new(X[400:])[:, 0] > 0) == Y[400:] % 2).float().mean() > 0.8 and not new.weight.equal(
        layer.weight
    )
    assert compute_scores("new", X).equal(new(X))


TAGS = {
    "overlapping": torch.stack([Y == 3, Y % 2 == 0, Y > 4, Y == 8], 1),
    "two groups": torch.cat([F.one_hot((Y > 4).long()), F.one_hot(Y % 2)], 1),
}


def train_multi_label_layer(tags, bias=True):
    torch.manual_seed(0)
    layer = train_and_save(nn.Linear(64, 4, bias), X, TAGS[tags].float(), F.binary_cross_entropy_with_logits)
    y = layer(X).argmax(1)
    np.savez("all.npz", train_x=X[:400], train_y=y[:400], test_x=X[400:], test_y=y[400:])
    return layer(X).detach()


@pytest.mark.parametrize("tags", TAGS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("flags", [[], ["--task=multi-label"]], ids=["unsaid", "said"])
def test_other_multi_label_outputs_are_unchanged(command, tags, bias, flags):
    before = train_multi_label_layer(tags, bias)
    if flags:
        np.savez("all.npz", x=X, y=TAGS[tags])
    command("import", "own.pt", "--backbone=linear", *flags, "--out=model")
    command("forget", "model", "--data=all.npz", "--classes=0", "--out=new")
    after = compute_scores("new", X)
    assert after[:, 1:].equal(before[:, 1:]) and (before[:, 0] > 0).any()
    assert (after[:, 0] < 0).all() if bias or flags else (after.argmax(1) != 0).all()


def test_multi_label_damage_is_rejected_or_detected(command, tmp_path):
    before = train_multi_label_layer("overlapping")
    command("import", "own.pt", "--backbone=linear", "--task=multi-label", "--out=model")
    request = ("--data=all.npz", "--classes=0")
    for flag in ("--method=pulse", "--retain=all.npz", "--set=centre=true"):
        assert "multi-label" in command("forget", "model", *request, flag, "--out=new", code=2).err
    command("forget", "model", *request, "--out=spared")
    command("import", "own.pt", "--backbone=linear", "--out=unsaid")
    assert (
        "If it is multi-label"
        in command("forget", "unsaid", *request, "--set=centre=true", "--out=shifted").out
    )
    for name, is_damaged in (("shifted", True), ("spared", False)):
        report = audit_model_directories(
            Path("model"), Path(name), AuditOptions(Path("all.npz"), ["0"]), print
        )
        assert ("answers of" in report["verdict_reason"]) == is_damaged
    sweep = {"name": "tags", "data": {"features": str(tmp_path / "all.npz")}, "forget": [{"classes": [0]}]}
    for name in ("model", "unsaid"):
        result = publish_sweep(
            {**sweep, "model": {"from": str(tmp_path / name)}, "methods": ["drop-output", "ga"]}, "store"
        )
        assert (result.row("ga")["status"] == "not_applicable") == (name == "model")
        command("export", "tags", "--method=drop-output", "--store=store", f"--out=from-{name}")
        assert compute_scores(f"from-{name}", X)[:, 1:].equal(before[:, 1:])
