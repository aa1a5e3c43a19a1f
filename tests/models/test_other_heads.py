"""Networks whose scores come from no single last linear layer are imported, retrained and audited."""

import json
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from tests.deletion.folders import compute_scores
from tests.support.serving import SIDE, ServingPipeline, build_network, write_photos

PREPROCESSING_OPTIONS = (f"--image-size={SIDE}", "--mean=0.5", "--std=0.5", "--crop=1")
REQUEST = ("--data=photos", "--classes=3")


class CosineNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.centers = build_network()[:-1], nn.Parameter(torch.randn(10, 48))

    def forward(self, x):
        return 16 * F.linear(F.normalize(self.body(x)), F.normalize(self.centers))


def build_convolutional_network():
    return nn.Sequential(*build_network()[:3], nn.Conv2d(16, 10, SIDE // 2), nn.Flatten())


def build_probability_network():
    return nn.Sequential(CosineNetwork(), nn.Softmax(1))


def build_segmentation_network():
    return nn.Conv2d(3, 10, 1)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


def import_trained_network(command, photos, build):
    Path("photos").symlink_to(photos)
    x, y = ServingPipeline().load_split(photos / "train")
    torch.manual_seed(0)
    network = build()
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for batch in torch.randint(len(y), (150, 32)):
        optimizer.zero_grad()
        F.cross_entropy(network(x[batch]), y[batch]).backward()
        optimizer.step()
    torch.save(network.state_dict(), "model.pt")
    command(
        "import", "model.pt", f"--backbone={__name__}:{build.__name__}", *PREPROCESSING_OPTIONS, "--out=v0"
    )
    return network.eval()


@pytest.mark.parametrize("build", [CosineNetwork, build_convolutional_network])
def test_retrained_checkpoint_loads_into_users_network(command, photos, build):
    original = import_trained_network(command, photos, build)
    receipt = command("forget", "v0", *REQUEST, "--retain=photos", "--out=v1", "--json").json

    network, (x, y) = build().eval(), ServingPipeline().load_split(photos / "test")
    network.load_state_dict(torch.load("v1/checkpoint.pt"))
    predicted = network(x).argmax(1)
    assert receipt["audit"]["verdict"] == "exact" and 3 not in predicted
    assert (predicted == y)[y != 3].float().mean() > (original(x).argmax(1) == y)[
        y != 3
    ].float().mean() - 0.05
    torch.testing.assert_close(compute_scores("v1", x), network(x))
    for name, parameter in network.named_parameters():
        assert not parameter.equal(original.get_parameter(name))
    command("verify", "v1", "--source=model.pt")


def test_audit_finds_class_behind_hidden_center(command, photos):
    network = import_trained_network(command, photos, CosineNetwork)
    network.centers.detach()[3] = 0
    torch.save(network.state_dict(), "hidden.pt")
    command(
        "import", "hidden.pt", f"--backbone={__name__}:CosineNetwork", *PREPROCESSING_OPTIONS, "--out=hidden"
    )
    assert command("audit", "v0", "hidden", *REQUEST, "--json", code=1).json["verdict"] == "recoverable"


@pytest.mark.parametrize("method", ["drop-output", "mask-logits", "pulse"])
def test_method_that_edits_last_layer_is_refused(command, photos, method):
    import_trained_network(command, photos, CosineNetwork)
    result = command("forget", "v0", *REQUEST, f"--method={method}", "--out=v1", code=2)
    assert "needs_linear_head" in result.err and not Path("v1").exists()


@pytest.mark.parametrize(
    ("backbone", "build"),
    [
        ("torchvision:squeezenet1_1", lambda: torchvision.models.squeezenet1_1(num_classes=7)),
        (
            "deit_tiny_distilled_patch16_224",
            lambda: timm.create_model("deit_tiny_distilled_patch16_224", num_classes=7, img_size=32),
        ),
    ],
)
def test_library_network_takes_checkpoints_class_count(command, backbone, build):
    network, x = build().eval(), torch.randn(2, 3, 32, 32)
    torch.save(network.state_dict(), "model.pt")
    command("import", "model.pt", f"--backbone={backbone}", "--image-size=32", "--out=v0")
    assert len(json.loads(Path("v0/model.json").read_text())["classes"]) == 7
    torch.testing.assert_close(compute_scores("v0", x), network(x))


@pytest.mark.parametrize("build", [build_probability_network, build_segmentation_network])
def test_network_without_logits_is_refused(command, build):
    torch.save(build().state_dict(), "model.pt")
    backbone = f"--backbone={__name__}:{build.__name__}"
    assert (
        "no_logits" in command("import", "model.pt", backbone, *PREPROCESSING_OPTIONS, "--out=v0", code=2).err
    )


def test_two_layer_head_error_shows_factory_that_imports(command):
    network, x = torchvision.models.shufflenet_v2_x0_5(), torch.randn(2, 3, 32, 32)
    network.fc = nn.Sequential(nn.Linear(1024, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 5))
    torch.save(network.state_dict(), "model.pt")
    options = ("model.pt", "--image-size=32", "--out=v0")
    message = command("import", *options, "--backbone=torchvision:shufflenet_v2_x0_5", code=2).err
    assert "needs_factory" in message
    Path("my_network.py").write_text("".join(f"{line[2:]}\n" for line in message.splitlines()[1:]))
    command("import", *options, "--backbone=my_network:build")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        torch.testing.assert_close(compute_scores("v0", x), network.eval()(x))
