"""The contract of every source of networks, and a toy source that one registration adds."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.images import write_colour_images
from tests.support.sweeps import get_metric_mean
from unlearn_core.data.images.preprocessing import ImagePreprocessing, IntensityRange
from unlearn_core.errors import InputError
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.backbones import build_network, get_default_preprocessing
from unlearn_core.models.sources import SOURCES, NetworkSource, get_network_source, resolve_network_name
from unlearn_core.models.user_networks import NetworkOptions, open_user_checkpoint

from .folders import compute_scores, publish_sweep

IMAGE_SIZE = 32
CLASSES = ["a", "b", "c"]
EXAMPLE_NAMES = {
    "small-cnn": "small-cnn",
    "*": "test_resnet",
    "torchvision:*": "torchvision:shufflenet_v2_x0_5",
    "*:*": f"{__name__}:Squeezing",
    "toy:*": "toy:6",
}
"""The name of a small network of each source. A new source needs one here."""


class Squeezing(nn.Module):
    """A user's network that cannot take a batch of one, and calls `view` on an image."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 8, stride=8), nn.Linear(64, 5)

    def forward(self, x):
        return self.fc(self.conv(x).view(len(x), -1).squeeze()).log_softmax(1)


class ToyNetworkSource(NetworkSource):
    """`toy:WIDTH` takes an image's mean colour. Its published weights pass that on unchanged."""

    form = "toy:WIDTH"
    gives_backbones = True

    @staticmethod
    def build(name, size, download=False):
        width = int(name.removeprefix("toy:"))
        network = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, width), nn.Linear(width, 3)
        )
        for layer in network[2:] if download else ():
            nn.init.eye_(layer.weight)
            nn.init.zeros_(layer.bias)
        return network

    @staticmethod
    def split(network, size, pretrained):
        return network[:-1], network[-1]

    def get_published_preprocessing(self, name):
        return ImagePreprocessing(size=8, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))


@pytest.fixture(autouse=True)
def toy_is_registered(monkeypatch):
    monkeypatch.setitem(SOURCES, "toy:*", ToyNetworkSource())


def parametrize_sources(capability=None):
    """Parametrizes over sources, or those with the attribute `capability`. `hf:` is tested separately."""
    all_sources = {
        key: source
        for key, source in {**SOURCES, "toy:*": ToyNetworkSource()}.items()
        if not source.needs_config
    }
    return pytest.mark.parametrize(
        "key", [key for key in all_sources if not capability or getattr(all_sources[key], capability)]
    )


def generate_images():
    return torch.randn(3, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(0))


def build_example_backbone(key, pretrained=False):
    name = resolve_network_name(EXAMPLE_NAMES[key])
    return Backbone(
        name=name, pretrained=pretrained, pixels=ImagePreprocessing(size=IMAGE_SIZE), precision="float32"
    )


def save_example_checkpoint(key, directory):
    """Returns a network of the source, and its checkpoint as `open_user_checkpoint` finds it."""
    network = build_network(resolve_network_name(EXAMPLE_NAMES[key]), IMAGE_SIZE).eval()
    torch.save(network.state_dict(prefix="module."), directory / "own.pt")
    return network, open_user_checkpoint(
        directory / "own.pt", EXAMPLE_NAMES[key], NetworkOptions(image_size=IMAGE_SIZE)
    )


def assert_directory_round_trip(architecture, model, output_directory):
    card = ModelMetadata.from_architecture(
        architecture, [str(label) for label in range(architecture.classes)]
    )
    ModelDirectory(card, model).write(output_directory, Receipt("export"))
    expected = model.eval()(generate_images())
    assert not expected[0].equal(expected[1])
    torch.testing.assert_close(ModelDirectory.from_path(output_directory).model(generate_images()), expected)
    torch.testing.assert_close(
        compute_scores(output_directory, generate_images()).log_softmax(1), expected.log_softmax(1)
    )

    nodes = list(ast.walk(ast.parse((output_directory / "load.py").read_text(encoding="utf-8"))))
    imported_modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported_modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert not [name for name in imported_modules if name.startswith(("unlearn_core", "orchestration"))]


@parametrize_sources()
def test_short_and_full_names_resolve_to_source(key):
    source, name = SOURCES[key], resolve_network_name(EXAMPLE_NAMES[key])
    assert get_network_source(EXAMPLE_NAMES[key]) is source and get_network_source(name) is source
    assert resolve_network_name(name) == name
    assert source.form and (source.gives_backbones or source.takes_checkpoints)


@parametrize_sources()
def test_random_weights_depend_only_on_seed(key):
    def build_weights(seed):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return nn.utils.parameters_to_vector(
                build_network(resolve_network_name(EXAMPLE_NAMES[key]), IMAGE_SIZE).parameters()
            )

    assert build_weights(1).equal(build_weights(1)) and not build_weights(1).equal(build_weights(2))


@parametrize_sources("gives_backbones")
@pytest.mark.parametrize("pretrained", [False, True])
def test_backbone_has_measured_width_and_round_trips(key, pretrained, tmp_path):
    backbone = build_example_backbone(key, pretrained)
    architecture = Architecture(backbone=backbone, width=backbone.shape.width, classes=len(CLASSES))
    model = architecture.build(seed=1)
    assert model.embed(generate_images()).shape == (3, backbone.shape.width) and backbone.shape.flops > 0
    assert_directory_round_trip(architecture, model, tmp_path / "model")


@parametrize_sources("gives_backbones")
def test_published_weights_set_preprocessing_or_are_rejected(key):
    name = resolve_network_name(EXAMPLE_NAMES[key])
    assert (
        get_default_preprocessing(name, None, False, data_side=4000).size == SOURCES[key].largest_default_size
    )
    if pixels := SOURCES[key].get_published_preprocessing(name):
        assert get_default_preprocessing(name, None, True, data_side=20) == pixels
        assert get_default_preprocessing(name, 40, True, data_side=20) == pixels.model_copy(
            update={"size": 40}
        )
    else:
        with pytest.raises(InputError, match="no_pretrained_weights"):
            get_default_preprocessing(name, None, True, data_side=20)


@parametrize_sources("takes_checkpoints")
def test_checkpoint_preserves_scores_and_keys(key, tmp_path):
    network, checkpoint = save_example_checkpoint(key, tmp_path)
    architecture = checkpoint.backbone.to_published_architecture()
    model = architecture.build_initial_model(checkpoint.weights).eval()
    torch.testing.assert_close(
        model(generate_images()).log_softmax(1), network(generate_images()).log_softmax(1)
    )
    assert_directory_round_trip(architecture, model, tmp_path / "model")
    assert torch.load(tmp_path / "model/checkpoint.pt").keys() == torch.load(tmp_path / "own.pt").keys()


@parametrize_sources("takes_checkpoints")
def test_checkpoint_with_new_head_round_trips(key, tmp_path):
    backbone = save_example_checkpoint(key, tmp_path)[1].backbone
    architecture = Architecture(backbone=backbone, width=backbone.shape.width, classes=3, neck=7)
    assert_directory_round_trip(architecture, architecture.build(seed=1), tmp_path / "model")


@pytest.mark.parametrize(
    "head_options",
    [{"neck": 7, "head": "cos-ce", "log_score": True}, {"head": "ridge", "ridge": 2.0}, {"bias": False}],
)
@pytest.mark.parametrize("has_backbone", [False, True])
def test_metadata_round_trips_architecture(head_options, has_backbone):
    pixels = ImagePreprocessing(size=9, crop=0.5, levels=IntensityRange(black=0, white=4095))
    backbone = Backbone(name="small-cnn", pretrained=False, pixels=pixels, precision="bfloat16")
    architecture = Architecture(
        backbone=backbone if has_backbone else None, width=128, classes=3, **head_options
    )
    serialized = ModelMetadata.from_architecture(architecture, CLASSES).model_dump_json().encode()
    assert ModelMetadata.from_json(serialized, "model.json").to_architecture() == architecture


def test_user_network_metadata_omits_only_flops(tmp_path):
    backbone = save_example_checkpoint("*:*", tmp_path)[1].backbone
    restored = (
        ModelMetadata.from_architecture(backbone.to_published_architecture(), list("abcde"))
        .to_architecture()
        .backbone
    )
    assert restored == backbone.model_copy(update={"own": backbone.own.model_copy(update={"flops": None})})
    assert restored.shape == backbone.shape


def test_flops_are_measured_without_batch_size_one(tmp_path):
    assert save_example_checkpoint("*:*", tmp_path)[1].backbone.shape.flops == 2 * (64 * 3 * 8 * 8 + 64 * 5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("small-cnn", "takes_no_checkpoint"),
        ("torchvision:resnet-18", "the nearest is 'resnet18'"),
        ("builtins:dict", "not_a_module"),
        ("builtins:len", r"calling builtins:len\(\) raised TypeError"),
    ],
)
def test_name_of_non_classifier_is_rejected(name, message, tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "own.pt")
    with pytest.raises(InputError, match=message):
        open_user_checkpoint(tmp_path / "own.pt", name)


@pytest.mark.parametrize(
    "model",
    [
        {"train": {"epochs": 20, "optimizer": "adam", "lr": 0.1}},
        {"weights": "imagenet", "frozen": True, "train": {"epochs": 20, "lr": 0.1}},
        {"weights": "own.pt", "train": "none", "classes": ["red", "green", "blue"]},
    ],
    ids=["from scratch", "published weights", "checkpoint"],
)
def test_toy_source_in_sweep(command, tmp_path, model):
    torch.save(ToyNetworkSource.build("toy:6", 8, download=True).state_dict(), "own.pt")
    sweep = {
        "name": "toy",
        "data": {"folder": str(write_colour_images(tmp_path / "images"))},
        "model": {"backbone": "toy:6", **model},
        "forget": [{"classes": ["red"]}],
        "methods": ["mask-logits"],
        "retrain": False,
    }
    row = publish_sweep(sweep, "unlearn-store").row("mask-logits")
    assert (get_metric_mean(row, "test_forget_acc"), get_metric_mean(row, "test_retain_acc")) == (0, 1)
    command("export", "toy", "--method=mask-logits", "--out=model")
    green_and_blue = torch.eye(3)[1:, :, None, None].expand(2, 3, 8, 8) * 2.4 - 1.2
    classes = ModelDirectory.from_path(Path("model")).metadata.classes
    assert [classes[label] for label in compute_scores("model", green_and_blue).argmax(1)] == [
        "green",
        "blue",
    ]


def test_toy_source_in_import_and_forget(command, tmp_path):
    write_colour_images(tmp_path / "images")
    torch.save(ToyNetworkSource.build("toy:6", 8, download=True).state_dict(), "own.pt")
    command("import", "own.pt", "--backbone=toy:6", "--classes=red,green,blue", "--out=model")
    assert ModelDirectory.from_path(
        Path("model")
    ).metadata.pixels == ToyNetworkSource().get_published_preprocessing("toy:6")
    command("forget", "model", "--data=images/train", "--classes=red", "--method=mask-logits", "--out=new")
    colours = torch.eye(3)[:, :, None, None].expand(3, 3, 8, 8)
    assert compute_scores("model", colours).argmax(1).tolist() == [0, 1, 2]
    red, green, blue = compute_scores("new", colours).argmax(1).tolist()
    assert red != 0 and (green, blue) == (1, 2)
