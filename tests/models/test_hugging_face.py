"""Tiny random models of transformers, as classifiers and as backbones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.data import ImageNetInfo

from orchestration.tracking.model_files import add_mlflow_files
from tests.deletion.folders import compute_scores, publish_sweep, run_loader_script
from tests.support.images import write_colour_images
from tests.support.sweeps import get_metric_mean
from unlearn_core.errors import InputError
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import read_metadata
from unlearn_core.model_directory.weight_files import drop_unread_config_fields
from unlearn_core.models.hugging_face.importer import infer_class_names, open_hugging_face
from unlearn_core.models.hugging_face.processors import build_processor_config, read_processor
from unlearn_core.models.hugging_face.repositories import ModelRepository, is_published
from unlearn_core.models.user_networks import NetworkOptions

NAMES = ["red", "green", "blue"]
SMALL_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
CONFIGS = {
    "vit": lambda **options: hf.ViTConfig(intermediate_size=16, **SMALL_CONFIG, **options),
    "resnet": lambda **options: hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], **options),
}
Classifier = hf.AutoModelForImageClassification


def build_processor():
    return hf.ViTImageProcessor(size={"height": 16, "width": 16})


def load_inputs(directory, split="test"):
    files = sorted(Path("images", split).glob("*/*"))
    x = hf.AutoImageProcessor.from_pretrained(directory)(
        [Image.open(path) for path in files], return_tensors="pt"
    )
    return x["pixel_values"], torch.tensor([NAMES.index(file.parent.name) for file in files])


def measure_class_accuracies(directory):
    """Returns the accuracy on each colour of the model in `directory`, using only transformers."""
    model, report = Classifier.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    x, y = load_inputs(directory)
    predictions = np.array(
        [model.config.id2label[int(label_index)] for label_index in model(x.to(model.dtype)).logits.argmax(1)]
    )
    return [float((predictions[y.numpy() == label] == name).mean()) for label, name in enumerate(NAMES)]


@pytest.fixture
def own(command, tmp_path):
    """Trains a colour classifier, and saves it in the directory `own`."""
    write_colour_images(tmp_path / "images", side=16)

    def train_classifier(kind="vit", dtype=torch.float32):
        torch.manual_seed(0)
        model = Classifier.from_config(CONFIGS[kind](id2label=dict(enumerate(NAMES))))
        build_processor().save_pretrained("own")
        optimizer, (x, y) = torch.optim.Adam(model.parameters(), 0.02), load_inputs("own", "train")
        for _ in range(30):
            optimizer.zero_grad()
            model(x, labels=y).loss.backward()
            optimizer.step()
        model.eval().to(dtype).save_pretrained("own")
        return model

    return train_classifier


@pytest.mark.parametrize(("kind", "dtype"), [("vit", torch.float16), ("resnet", torch.float32)])
def test_forget_output_loads_with_from_pretrained(command, own, kind, dtype):
    model = own(kind, dtype).float()
    command("import", "own", "--out=model")
    x, _ = load_inputs("own")
    torch.testing.assert_close(
        ModelDirectory.from_path(Path("model")).model(x), model(x).logits, atol=1e-4, rtol=1e-4
    )
    shutil.move("own", "moved")
    command("forget", "model", "--data=images", "--classes=red", "--out=new")
    command("verify", "new", "--source=moved/model.safetensors")
    assert (measure_class_accuracies("moved"), measure_class_accuracies("new")) == ([1, 1, 1], [0, 1, 1])
    before, after = (load_file(f"{directory}/model.safetensors") for directory in ("moved", "new"))
    assert {k: v.dtype for k, v in before.items()} == {k: v.dtype for k, v in after.items()}
    assert Classifier.from_pretrained("new").dtype == dtype
    assert compute_scores("new", x).argmax(1).equal(ModelDirectory.from_path(Path("new")).model(x).argmax(1))
    audit = command(
        "audit", "model", "new", "--data=images", "--classes=red", "--controls=never", "--json", code=1
    )
    assert audit.json["attacks"]


def test_class_is_removed_with_retain_data(command, own):
    own("resnet")
    shutil.rmtree("images")
    write_colour_images(Path("images"), train=60, test=40, side=16)
    hf.AutoModel.from_config(CONFIGS["resnet"]()).save_pretrained("start")
    command("import", "own", "--out=model")
    request = (
        "forget",
        "model",
        "--data=images",
        "--retain=images",
        "--classes=red",
        "--method=fresh",
        "--out=new",
    )
    assert "may be the model itself" in command(*request, "--began-from=hf:own", code=2).err
    assert command(*request, "--began-from=hf:start", "--json").json["exact"]
    assert measure_class_accuracies("new") == [0, 1, 1]


def run_hf_sweep(methods, **model):
    config = {
        "name": "hf",
        "data": {"folder": str(Path("images").resolve())},
        "forget": [{"classes": ["red"]}],
    }
    model["backbone"] = f"hf:{Path(model['backbone']).resolve()}"
    return publish_sweep({**config, "model": model, "methods": methods}, "unlearn-store")


def test_sweep_key_depends_on_weights_not_path(command, own):
    model = own()
    assert (
        get_metric_mean(
            run_hf_sweep(["drop-output"], backbone="own", train="none").row("original"), "test_acc"
        )
        == 1
    )
    command("export", "hf", "--method=drop-output", "--out=new")
    assert measure_class_accuracies("new") == [0, 1, 1]
    shutil.move("own", "moved")
    assert not run_hf_sweep(["drop-output"], backbone="moved", train="none").computed
    model.classifier.bias.data += 0.01
    model.save_pretrained("moved")
    assert run_hf_sweep(["drop-output"], backbone="moved", train="none").count("features")


@pytest.mark.parametrize(
    "model",
    [
        {"frozen": True, "public_weights": True},
        {"frozen": True, "neck": 8},
        {"train": {"epochs": 15, "lr": 0.01}},
        {"train": {"epochs": 15, "lr": 0.01, "optimizer": "adam"}, "weights": "none"},
    ],
    ids=["frozen", "with a neck", "fine-tuned", "from scratch"],
)
def test_dinov2_as_a_backbone(command, own, model):
    torch.manual_seed(0)
    hf.Dinov2Model(hf.Dinov2Config(**SMALL_CONFIG)).save_pretrained("dino")
    build_processor().save_pretrained("dino")
    assert "needs_classifier" in command("import", "dino", "--out=no", code=2).err
    assert (
        get_metric_mean(
            run_hf_sweep(["drop-output"], backbone="dino", **model).row("retrain"), "test_retain_acc"
        )
        == 1
    )
    receipt = command("export", "hf", "--method=retrain", "--out=new", "--json").json
    assert receipt["exact"] == ("public_weights" in model or "weights" in model), "a folder may know the data"
    if "neck" not in model:
        assert measure_class_accuracies("new") == [0, 1, 1]
    x, y = load_inputs("dino")
    names = np.array(run_loader_script("new")["classes"]())[compute_scores("new", x).argmax(1)]
    assert ((names == np.array(NAMES)[y]) == (y != 0).numpy()).all()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: hf.ViTImageProcessor(), (224, 224, "squash", "bilinear")),
        (lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 224}), (224, 256, "center", "bicubic")),
        (lambda: hf.ConvNextImageProcessor(), (384, 384, "squash", "bicubic")),
        (lambda: hf.DeiTImageProcessor(), (224, 256, "squash", "bicubic")),
        (lambda: hf.CLIPImageProcessor(), (224, 224, "center", "bicubic")),
        (lambda: hf.MobileNetV2ImageProcessor(do_normalize=False), (224, 256, "center", "bilinear")),
    ],
)
def test_preprocessing_matches_processor(tmp_path, make, expected):
    make().save_pretrained(tmp_path)
    pixels, _ = read_processor(ModelRepository(tmp_path), None)
    assert (pixels.size, int(pixels.size / pixels.crop), pixels.crop_mode, pixels.interpolation) == expected
    black = make()(Image.new("RGB", (9, 9)), return_tensors="pt")["pixel_values"][0, :, :1, :1]
    torch.testing.assert_close(pixels.compute_bounds(torch.device("cpu"))[0], black, atol=1e-4, rtol=0)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(build_processor_config(pixels)))
    assert read_processor(ModelRepository(tmp_path), None)[0] == pixels


def test_unsupported_processor_is_rejected(tmp_path):
    hf.MobileViTImageProcessor().save_pretrained(tmp_path)  # pads, since its crop exceeds its resize
    with pytest.raises(InputError, match="does more than resize"):
        read_processor(ModelRepository(tmp_path), None)


def test_bgr_processor_is_read_with_its_channel_order(tmp_path):
    bgr_processor = hf.MobileViTImageProcessor(size={"shortest_edge": 288})
    bgr_processor.save_pretrained(tmp_path)
    pixels, _ = read_processor(ModelRepository(tmp_path), None)
    image = Image.new("RGB", (300, 400), (255, 128, 0))
    actual = pixels.to_inputs(torch.tensor(np.asarray(image.resize((pixels.size,) * 2)))[None])
    torch.testing.assert_close(actual, bgr_processor(image, return_tensors="pt").pixel_values)
    assert pixels.channel_order == "bgr" and build_processor_config(pixels) is None


def test_import_rejects_unsupported_channel_order(command, own):
    own()
    assert (
        "preprocessor_config.json" in command("import", "own", "--channel-order=bgr", "--out=m", code=2).err
    )
    command("import", "own", "--exif=ignore", "--out=m")
    assert Path("m/preprocessor_config.json").is_file()


def test_remote_code_is_not_executed_and_mismatch_is_reported(command, own):
    own()
    config = json.loads(Path("own/config.json").read_text())
    Path("own/custom.py").write_text("open('it ran', 'w')")
    for change, message in (
        ({"auto_map": {"AutoConfig": "custom.Config"}}, "remote_code"),
        ({"model_type": "bert"}, "unknown_model_type"),
        ({"intermediate_size": 5}, "is [16], not [5]"),
    ):
        Path("own/config.json").write_text(json.dumps(config | change))
        assert message in command("import", "own", "--out=model", code=2).err
    Path("own/config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    command("import", "own", "--out=model")
    assert "kernel" not in Path("model/config.json").read_text() and not Path("it ran").exists()
    weights = load_file("own/model.safetensors")
    del weights["vit.layernorm.bias"]
    save_file(weights, "own/model.safetensors")
    assert "lacks 'vit.layernorm.bias'" in command("import", "own", "--out=other", code=2).err
    assert "missing_path" in command("import", "images/typo", "--out=other", code=2).err


@pytest.mark.parametrize(
    ("settings", "task", "classes"),
    [
        ({"id2label": {0: "cat"}}, None, ["0", "1"]),
        ({"num_labels": 4, "problem_type": "multi_label_classification"}, "multi-label", list("0123")),
    ],
)
def test_outputs_and_channels_come_from_config(command, settings, task, classes):
    model, x = (
        Classifier.from_config(CONFIGS["vit"](num_channels=1, **settings)).eval(),
        torch.randn(2, 1, 16, 16),
    )
    model.save_pretrained("own")
    hf.ViTImageProcessor(
        size={"height": 16, "width": 16}, image_mean=[0.5], image_std=[0.25]
    ).save_pretrained("own")
    command("import", "own", "--out=model")
    metadata, reloaded = ModelDirectory.from_path(Path("model")).metadata, Classifier.from_pretrained("model")
    assert (metadata.task, metadata.classes, metadata.pixels.std) == (task, classes, (0.25,))
    assert (reloaded.config.id2label, reloaded.config.problem_type) == (
        model.config.id2label,
        model.config.problem_type,
    )
    torch.testing.assert_close(reloaded(x).logits, model(x).logits)


def test_training_checkpoint_round_trips(command, own):
    torch.save({"state_dict": own().state_dict(prefix="model.")}, "own.ckpt")
    command("import", "own.ckpt", "--backbone=hf:own", "--out=model")
    command("forget", "model", "--data=images", "--classes=red", "--out=new")
    assert measure_class_accuracies("new") == [0, 1, 1]
    assert torch.load("new/checkpoint.pt")["state_dict"].keys() == torch.load("own.ckpt")["state_dict"].keys()


def test_hub_model_is_pinned_to_commit(own, tmp_path, monkeypatch):
    from huggingface_hub import constants

    own()
    cached, commit = tmp_path / "cache/models--google--tiny", "a" * 40
    shutil.copytree("own", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    name = open_hugging_face("google/tiny", tmp_path, NetworkOptions()).backbone.name
    assert name == f"hf:google/tiny@{commit}" and is_published(name)
    assert not is_published(f"hf:someone/tiny@{commit}")
    with pytest.raises(InputError, match="download_failed"):
        open_hugging_face("google/tiny@other", tmp_path, NetworkOptions())


def test_imagenet_labels_map_to_wordnet_ids():
    labels = ImageNetInfo().label_descriptions()
    assert infer_class_names(labels)[:2] == ["n01440764", "n01443537"]
    assert infer_class_names(labels[::-1]) == labels[::-1]


@pytest.mark.parametrize("label_names", [NAMES, dict(enumerate(NAMES))])
def test_timm_directory_is_imported_with_classes_and_preprocessing(command, label_names):
    network, x = timm.create_model("test_resnet", num_classes=3).eval(), torch.randn(2, 3, 32, 32)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 1.0, "mean": (0.25,) * 3}
    timm.models._hub.save_for_hf(network, "saved", {"label_names": label_names}, safe_serialization=True)
    config = json.loads(Path("saved/config.json").read_text())
    Path("saved/config.json").write_text(json.dumps({**config, "model_args": {"num_classes": 3}}))
    command("import", "saved", "--out=model")
    metadata = read_metadata(Path("model"))
    assert (metadata.classes, metadata.pixels.mean) == (NAMES, (0.25,) * 3)
    torch.testing.assert_close(compute_scores("model", x), network(x))
    add_mlflow_files(Path("model"), metadata)
    assert "timm==" in Path("model/requirements.txt").read_text()


def test_timm_wrapper_is_verified_and_adapter_rejected(command):
    pretrained_config = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 1.0}
    settings = {"architecture": "test_resnet", "num_classes": 3, "label_names": NAMES}
    config = hf.TimmWrapperConfig.from_dict({**settings, "pretrained_cfg": pretrained_config})
    model, x = Classifier.from_config(config).eval(), torch.randn(2, 3, 32, 32)
    model.save_pretrained("own")
    command("import", "own", "--out=model")
    torch.testing.assert_close(compute_scores("model", x), model(x).logits)
    assert Classifier.from_pretrained("model").config.id2label == dict(enumerate(NAMES))
    command("verify", "model", "--source=own")
    Classifier.from_config(config).save_pretrained("other")
    assert "does not descend" in command("verify", "model", "--source=other", code=1).out
    Path("own/adapter_config.json").write_text("{}")
    assert "unmerged_adapter" in command("import", "own", "--out=adapted", code=2).err


def test_unread_config_fields_are_dropped(command, own):
    own()
    for name in ("config.json", "preprocessor_config.json"):
        path = Path("own", name)
        fields = {"hardest_samples": ["alice"], "alice": 0.5, "note": "bob"}
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    assert "config.json: hardest_samples" in " ".join(
        command("import", "own", "--out=new", "--json").json["notes"]
    )
    assert not [path for path in Path("new").iterdir() if b"alice" in path.read_bytes()]
    assert measure_class_accuracies("new") == [1, 1, 1]

    metadata = ModelDirectory.from_path(Path("new")).metadata
    stored_config = json.dumps(json.loads(metadata.network.config) | {"alice": 0.5})
    stored_metadata = metadata.model_copy(
        update={"network": metadata.network.model_copy(update={"config": stored_config})}
    )
    assert drop_unread_config_fields(stored_metadata).network == metadata.network

    opened = open_hugging_face("own", Path(), NetworkOptions(keep_entries=("note",)))
    assert json.loads(opened.backbone.own.config)["note"] == "bob" and opened.form.keep_entries == ["note"]
