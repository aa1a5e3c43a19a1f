"""`unlearn audit` on imported checkpoints and exported folders."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from orchestration.commands.export.query import RunQuery, export_matching_run
from tests.support.patterns import (
    IMAGE_ARCHITECTURE,
    small_network,
    split_pattern_tensors,
    train_pattern_model,
    train_plain_module,
)
from unlearn_core.audits import controls
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.deletion.checking import alignment, directory_audit
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.importer import ImportOptions, import_checkpoint
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.models.architecture import Architecture
from unlearn_core.models.user_networks import NetworkOptions

from .folders import publish_sweep

CLASS_NAMES = ["ant", "bee", "[red]cat", "dog", "eel", "fox"]
CAT_OPTIONS = ["--data=all.npz", "--classes=[red]cat"]
NETWORK = "tests.support.patterns:small_network"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("audit")
    (x, y), (test_x, test_y) = split_pattern_tensors()
    arrays = {
        "train_x": x,
        "train_y": y,
        "classes": CLASS_NAMES,
        "train_ids": [f"r{row}" for row in range(len(y))],
    }
    test_ids = [f"t{row}" for row in range(len(test_y))]
    np.savez(
        root / "all.npz", **arrays, test_x=torch.cat([x[:6], test_x[6:]]), test_y=test_y, test_ids=test_ids
    )
    np.savez(root / "train.npz", x=x, y=y, classes=CLASS_NAMES)
    (root / "ids.csv").write_text("id\n" + "".join(f"r{row}\n" for row in range(40)))

    def save(name, module, outputs=range(6)):
        weights = {
            key: tensor[list(outputs)] if key[0] == "2" else tensor
            for key, tensor in module.state_dict().items()
        }
        torch.save(weights, root / f"{name}.pt")
        options = ImportOptions(
            NETWORK, ",".join(CLASS_NAMES[output] for output in outputs), NetworkOptions(inputs=192)
        )
        import_checkpoint(root / f"{name}.pt", options, root / name)

    original, retrained = (
        train_plain_module(small_network, x, y, 0),
        train_plain_module(small_network, x[y != 2], y[y != 2], 1),
    )
    suppressed = copy.deepcopy(original)
    suppressed[2].bias.data[2] = -1e4
    for name, module in {"before": original, "buried": suppressed, "honest": retrained}.items():
        save(name, module)
    save("cut", original, [5, 4, 3, 1, 0])
    save("honest-cut", retrained, [5, 4, 3, 1, 0])
    sweep = {
        "name": "ridge",
        "data": {"features": str(root / "all.npz")},
        "model": {"head": "ridge", "neck": 256},
        "forget": [{"classes": ["dog"]}],
        "methods": ["exact"],
        "seeds": [3],
    }
    publish_sweep(sweep, root / "store")
    export_matching_run(str(root / "store"), "ridge", RunQuery("original"), root / "ridge")
    return root


@pytest.fixture(autouse=True)
def in_a_copy(made, tmp_path):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("store"))


def test_suppressed_bias_fails_with_text_report(command):
    result = command("audit", "before", "buried", *CAT_OPTIONS, code=1)
    assert result.out.startswith("FAIL: the class '[red]cat' is hidden, but still in the model.")
    for part in ("What to do: Do not", "never saw", "6 test rows are copies", "Not tested"):
        assert part in result.out
    assert "training control 1 of 2" in result.err


def test_pulse_fails_and_other_deleted_classes_are_excluded(command):
    command(
        "forget",
        "before",
        "--data=all.npz",
        "--classes=[red]cat,dog",
        "--method=pulse",
        "--target=0.05",
        "--out=new",
    )
    report = command("audit", "before", "new", *CAT_OPTIONS, "--json", code=1).json
    assert report["verdict"] == "recoverable" and report["accuracy"]["retained"]["rows"] == 4 * 149
    assert "already_deleted" in command("audit", "new", "before", *CAT_OPTIONS, code=2).err


@pytest.mark.parametrize(
    ("after", "options", "verdict"),
    [
        ("honest", [], "no recovery found"),
        ("honest-cut", ["--retrained=honest"], "no recovery found"),
        ("honest", ["--controls=never"], "inconclusive"),
        ("cut", ["--retrained=honest"], "recoverable"),
    ],
)
def test_only_retrained_model_passes(command, after, options, verdict):
    result = command(
        "audit", "before", after, *CAT_OPTIONS, *options, "--json", code=int(verdict != "no recovery found")
    )
    assert result.json["verdict"] == verdict


def test_trained_epochs_size_controls(command):
    options = ImportOptions(NETWORK, ",".join(CLASS_NAMES), NetworkOptions(inputs=192), trained_epochs=30)
    import_checkpoint(Path("before.pt"), options, Path("stated"))
    assert "for 3 epochs" in command("audit", "stated", "buried", *CAT_OPTIONS, code=1).err
    assert (
        "for 2 epochs"
        in command("audit", "stated", "buried", *CAT_OPTIONS, "--trained-epochs=20", code=1).err
    )


def test_remaining_user_is_named(command):
    (x, y), (test_x, test_y) = split_pattern_tensors()
    rows = torch.arange(len(y))
    y = (y + (rows < 100) * (1 + rows // 6 % 5)) % 6
    groups = {
        "train_groups": [f"user-{row // 20}" for row in range(len(y))],
        "test_groups": ["t"] * len(test_y),
    }
    np.savez("users.npz", train_x=x, train_y=y, test_x=test_x, test_y=test_y, classes=CLASS_NAMES, **groups)
    Path("users.csv").write_text("group\n" + "".join(f"user-{user}\n" for user in range(5)))
    for seed, (name, is_kept) in enumerate({"all": rows >= 0, "one-left": rows >= 80}.items()):
        torch.save(train_plain_module(small_network, x[is_kept], y[is_kept], seed).state_dict(), f"{name}.pt")
        options = ImportOptions(NETWORK, ",".join(CLASS_NAMES), NetworkOptions(inputs=192))
        import_checkpoint(Path(f"{name}.pt"), options, Path(name))
    result = command("audit", "all", "one-left", "--data=users.npz", "--ids=users.csv", code=1)
    assert "Still found (1 of 5 groups): 'user-4'" in result.out


def test_controls_on_large_data_require_option(command, monkeypatch):
    monkeypatch.setattr(controls, "MAX_CONTROL_ROWS", 100)
    assert "--controls always trains them" in command("audit", "before", "honest", *CAT_OPTIONS, code=1).out
    command("audit", "before", "honest", *CAT_OPTIONS, "--controls=always")


@pytest.mark.parametrize("retrained_name", ["before", "buried"])
def test_retrained_model_that_encodes_class_is_rejected(command, retrained_name):
    assert (
        "contaminated_control"
        in command("audit", "before", "buried", *CAT_OPTIONS, "--retrained", retrained_name, code=2).err
    )


@pytest.mark.parametrize("request_option", ["--classes=dog", "--ids=ids.csv"])
def test_exact_verdict_requires_refit(command, request_option):
    request = ["--data=all.npz", request_option, "--json"]
    command("forget", "ridge", *request, "--out=exact")
    assert command("audit", "ridge", "exact", *request).json["verdict"] == "exact"
    original = ModelDirectory.from_path(Path("ridge")).model

    def restore_weights(model):
        model.head.weight, model.head.bias = original.head.weight, original.head.bias

    def restore_sums(model):
        model.head.gram = original.head.gram

    def perturb_neck(model):
        model.neck[0].bias.data[0] += 1e-7

    for tamper, reason in (
        (restore_weights, "its weights"),
        (restore_sums, "the sums"),
        (perturb_neck, "the layers before"),
    ):
        directory = ModelDirectory.from_path(Path("exact"))
        tamper(directory.model)
        directory.write(
            Path(tamper.__name__),
            Receipt("forget", model_before=directory.metadata.sha256["model.safetensors"]),
        )
        options = directory_audit.AuditOptions(
            Path("all.npz"),
            *((["dog"], []) if "dog" in request_option else ([], [Path("ids.csv")])),
            controls="never",
        )
        report = directory_audit.audit_model_directories(Path("ridge"), Path(tamper.__name__), options, print)
        assert report["verdict"] != "exact" and f"to be exact: {reason}" in report["notes"][-1]


@pytest.mark.parametrize(
    ("arguments", "list_content", "message"),
    [
        (["buried", "before", *CAT_OPTIONS], "", "does not know the class '[red]cat'"),
        (["before", "nowhere", *CAT_OPTIONS], "", "not_a_model_directory"),
        (["before", "cut", "--data=all.npz", "--classes=dog"], "", "no output for '[red]cat'"),
        (["before", "buried", "--data=train.npz", "--classes=dog"], "", "missing_split"),
        (["before", "buried", "--data=all.npz"], "", "either --classes or --ids"),
        (["before", "buried", "--data=all.npz", "--classes=cow"], "", "unknown class"),
        (["before", "buried", "--data=all.npz", "--ids=list.csv"], "id\n", "empty_forget_set"),
        (["before", "buried", "--data=all.npz", "--ids=list.csv"], "id\nr1\nz9\n", "list.csv:3: unknown id"),
        (["before", "buried", "--data=all.npz", "--ids=list.csv"], "id\nt7\n", "empty_forget_set"),
        (["before", "buried", "--data=all.npz", "--ids=list.csv"], "id,user_id\nr1,r2\n", "ambiguous"),
    ],
)
def test_invalid_input_is_rejected(command, arguments, list_content, message):
    Path("list.csv").write_text(list_content)
    result = command("audit", *arguments, "--json", code=2)
    assert message in result.err and not result.out


def test_renormalised_model_uses_its_preprocessing():
    model, preprocessing = (
        IMAGE_ARCHITECTURE.build(0).eval(),
        ImagePreprocessing(size=8, mean=(0.1, 0.2, 0.3), std=(0.5, 0.4, 0.9)),
    )
    reference_card = ModelMetadata.from_architecture(IMAGE_ARCHITECTURE, CLASS_NAMES)
    card = reference_card.model_copy(
        update={"network": reference_card.network.model_copy(update={"pixels": preprocessing})}
    )
    images = torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8)
    scores = alignment.renormalize_model(model, card, reference_card)(reference_card.pixels.to_inputs(images))
    assert scores.allclose(model(preprocessing.to_inputs(images)), atol=1e-6)
    assert not scores.allclose(model(reference_card.pixels.to_inputs(images)), atol=1e-6)


def test_backbone_is_exempt_only_if_equal_to_published_weights(command, monkeypatch):
    backbone = IMAGE_ARCHITECTURE.backbone.model_copy(update={"pretrained": True})
    architecture = IMAGE_ARCHITECTURE.model_copy(update={"backbone": backbone})
    (x, y), (test_x, test_y) = split_pattern_tensors()
    images = (128 + 40 * torch.cat([x[:600], test_x[:300]])).clamp(0, 255).byte().view(-1, 8, 8, 3)
    for row, label in enumerate([*y[:600], *test_y[:300]]):
        directory = Path("images", "train" if row < 600 else "test", CLASS_NAMES[label])
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[row].numpy()).save(directory / f"{row}.png")
    rows = DatasetView.from_array(images[:600], y[:600], backbone.pixels)
    model = train_pattern_model(architecture, rows)
    ModelDirectory(ModelMetadata.from_architecture(architecture, CLASS_NAMES), model).write(
        Path("net"), Receipt("export")
    )
    arguments = ["audit", "net", "net", "--data=images", "--classes=dog", "--control-epochs=1", "--json"]
    assert "few-shot" in command(*arguments, code=1).json["attacks"]
    monkeypatch.setattr(Architecture, "build_initial_model", lambda self, checkpoint: model)
    assert list(command(*arguments, code=1).json["attacks"]) == [
        "output",
        "few-shot on scores",
        "fine-tuning",
    ]
