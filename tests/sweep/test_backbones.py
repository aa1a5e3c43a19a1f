import pytest
import torch

from tests.support.sweeps import build_sweep_plan
from unlearn_core import InputError
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.training.recipes import Recipe, train_model

DIGITS_SWEEP = {"name": "nets", "data": {"name": "digits"}, "forget": [{"classes": [1]}], "methods": ["ga"]}


def plan_models(tmp_path, **model):
    return build_sweep_plan({**DIGITS_SWEEP, "model": model}, tmp_path).tables[0].models


@pytest.mark.parametrize(
    ("name", "width"), [("resnet18", 512), ("resnet50", 2048), ("mobilenetv2", 1280), ("vit-b16", 768)]
)
def test_paper_backbones_train_from_scratch(tmp_path, name, width):
    architecture = plan_models(tmp_path, backbone=name, image_size=32, projection="none").architecture
    model = architecture.build(seed=0)
    first_conv_weight = next(weight for weight in model.backbone.parameters() if weight.ndim == 4)
    before, images = first_conv_weight.detach().clone(), torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8)
    train_model(
        model,
        DatasetView.from_array(images, torch.arange(4), architecture.backbone.pixels),
        Recipe(epochs=1, optimizer="sgd", lr=0.1),
        0,
    )
    assert architecture.width == width
    assert model.is_finite() and not torch.equal(first_conv_weight, before)


@pytest.mark.parametrize(
    ("model", "kernel"), [({}, 3), ({"image_size": 96}, 7), ({"weights": "imagenet", "image_size": 32}, 7)]
)
def test_small_stem_only_for_small_resnet_from_scratch(tmp_path, model, kernel):
    backbone = plan_models(tmp_path, backbone="resnet18", **model).architecture.backbone.build()
    assert backbone.conv1.kernel_size == (kernel, kernel)
    assert isinstance(backbone.maxpool, torch.nn.Identity) == (kernel == 3)


def test_recipe_keeps_explicit_options_and_defaults_by_head(tmp_path):
    original, retrained = plan_models(
        tmp_path, backbone="small-cnn", head="cos-mse", train={"batch_size": 64}
    ).recipes
    assert original == retrained
    assert (original.optimizer, original.lr, original.batch_size, original.epochs) == ("sgd", 3.0, 64, 24)
    step_recipe = Recipe(epochs=60, lr=0.1, schedule="step")
    assert [step_recipe.compute_learning_rate(epoch, 0.5) for epoch in (19, 20, 40)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"backbone": "resnet-18"}, "the nearest is 'resnet18'"),
        ({"backbone": "vit-b16"}, "cannot take images of 8 pixels"),
        ({"backbone": "small-cnn", "weights": "imagenet"}, "no_pretrained_weights"),
        ({"backbone": "resnet18", "weights": "imagnet"}, "missing_path"),
    ],
)
def test_invalid_backbone_error_names_cause(tmp_path, model, cause):
    with pytest.raises(InputError, match=cause):
        plan_models(tmp_path, **model)
