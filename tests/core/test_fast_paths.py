"""Performance optimisations must not change results."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from unlearn_core import InputError, evaluate, unlearn
from unlearn_core.data.dataset_view import ConcatDatasetView, DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.recipes import Recipe, train_model
from unlearn_core.training.trainer import Trainer

from .model_fixtures import copy_weights, find_changed_tensors, measure_model_accuracy


@pytest.fixture(autouse=True)
def bfloat16_even_if_emulated(monkeypatch):
    monkeypatch.setattr("unlearn_core.models.classifier.has_bfloat16", lambda device: True)


def build_small_cnn(precision):
    backbone = Backbone(
        name="small-cnn", pretrained=False, pixels=ImagePreprocessing(size=8), precision=precision
    )
    return Architecture(backbone=backbone, width=128, classes=10).build(0)


def test_bfloat16_is_within_half_a_point_of_float32(digit_images):
    x, y = digit_images
    rows = DatasetView.from_array(
        (x * 255).round().byte()[..., None].repeat(1, 1, 1, 3), y, ImagePreprocessing(size=8)
    )
    seen, unseen = rows.select(slice(700)), rows.select(slice(700, None))
    gaps = []
    for seed in range(3):  # any change of rounding moves one training by about a quarter of a point
        float32_model, bfloat16_model = build_small_cnn("float32"), build_small_cnn("bfloat16")
        for model in (float32_model, bfloat16_model):
            train_model(model, seen, Recipe(epochs=6, lr=3e-3, batch_size=64, schedule="one-cycle"), seed)
        assert (
            find_changed_tensors(copy_weights(float32_model), bfloat16_model)
            and measure_model_accuracy(float32_model, unseen) > 0.95
        )
        gaps.append(
            measure_model_accuracy(bfloat16_model, unseen) - measure_model_accuracy(float32_model, unseen)
        )
    assert abs(sum(gaps) / len(gaps)) <= 0.005
    bfloat16_model.load_state_dict(float32_model.state_dict())
    assert not bfloat16_model.over(unseen).equal(float32_model.over(unseen))
    assert measure_model_accuracy(bfloat16_model, unseen) == pytest.approx(
        measure_model_accuracy(float32_model, unseen), abs=0.005
    )


def test_training_pass_has_no_host_read():
    """The meta device holds no values, so it refuses whatever would make the host wait for a GPU."""
    model = build_small_cnn("float32").to("meta")
    model.embed = model.backbone.forward  # meta has no autocast
    parts = [
        DatasetView.from_array(
            torch.empty(n, 8, 8, 3, device="meta").byte(),
            torch.empty(n, device="meta").long(),
            ImagePreprocessing(size=8),
        )
        for n in (3, 20)
    ]
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.1), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    Trainer(
        model, optimizer, batch_size=4, seed=0, checkpointer=TrainingCheckpointer(), augment="flip-crop"
    ).run(ConcatDatasetView(*parts))
    assert len(steps) == 6


@given(st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(sum), st.integers(1, 7), st.randoms())
def test_concat_view_batches_match_indices(lengths, size, random):
    parts = [
        DatasetView.from_array(labels[:, None].float(), labels)
        for labels in torch.arange(sum(lengths)).split(lengths)
    ]
    index_batches = torch.tensor(random.sample(range(sum(lengths)), sum(lengths))).split(size)
    for batch, indices in zip(
        ConcatDatasetView(*parts).iter_batches_at(index_batches), index_batches, strict=True
    ):
        assert batch.x[:, 0].tolist() == batch.y.tolist() == batch.positions.tolist()
        assert batch.y.tolist() == indices.tolist()


class LayoutRecordingNetwork(nn.Module):
    """Records the dtype and memory layout of its second layer's activations in training."""

    seen = None

    def __init__(self, flatten):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU())
        self.flatten, self.out = flatten, nn.Linear(64, 10)

    def forward(self, x):
        hidden = self.layers(x)
        if self.training:
            LayoutRecordingNetwork.seen = hidden.dtype, not hidden.is_contiguous()
        return self.out(self.flatten(hidden, self.training))


FLATTENS = {
    "flatten": lambda x, training: x.flatten(1),
    "view": lambda x, training: x.view(len(x), -1),
    "view in training": lambda x, training: x.view(len(x), -1) if training else x.flatten(1),
}


@pytest.fixture
def job(digit_images):
    torch.manual_seed(0)
    x, y = digit_images[0][:200, None], digit_images[1][:200]
    return {"forget": (x[y == 3], y[y == 3]), "retain": (x[y != 3], y[y != 3])}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_user_network_trains_channels_last_and_keeps_layout(job, layout):
    model = LayoutRecordingNetwork(FLATTENS["flatten"]).to(memory_format=layout)
    result = unlearn(model, "salun", **job, precision="float32")
    assert LayoutRecordingNetwork.seen == (torch.float32, True)
    assert [parameter.stride() for parameter in result.parameters()] == [
        parameter.stride() for parameter in model.parameters()
    ]


@pytest.mark.parametrize("flatten", ["view", "view in training"])
def test_contiguous_fallback_matches_channels_last(job, flatten):
    fast = LayoutRecordingNetwork(FLATTENS["flatten"])
    slow = copy.deepcopy(fast)
    slow.flatten = FLATTENS[flatten]
    results = [unlearn(model, "ftr", **job, precision="float32") for model in (fast, slow)]
    assert LayoutRecordingNetwork.seen == (torch.float32, False) and find_changed_tensors(
        copy_weights(fast), results[0]
    )
    torch.testing.assert_close(*map(copy_weights, results))
    metrics = [evaluate(model, **job, test=job["retain"]) for model in results]
    for name in ("forget_acc", "retain_acc", "forget_entropy", "retain_entropy"):
        assert metrics[0][name] == pytest.approx(metrics[1][name], abs=1e-4)


def test_precision_is_independent_of_layout(job, monkeypatch):
    model = LayoutRecordingNetwork(FLATTENS["view"])
    unlearn(model, "ftr", **job, precision="bfloat16")
    assert LayoutRecordingNetwork.seen == (torch.bfloat16, False)
    monkeypatch.setattr("unlearn_core.pipeline.user_input.select_precision", lambda device: "bfloat16")
    for precision, dtype in (("float32", torch.float32), ("auto", torch.bfloat16)):
        unlearn(model, "ftr", **job, precision=precision)
        assert LayoutRecordingNetwork.seen == (dtype, False)


def test_training_mode_is_used_only_by_training_methods(job):
    model, LayoutRecordingNetwork.seen = LayoutRecordingNetwork(FLATTENS["flatten"]), None
    model.unused = nn.Conv3d(1, 1, 3)
    evaluate(unlearn(model, "pulse", **job), **job, test=job["retain"])
    assert LayoutRecordingNetwork.seen is None
    unlearn(model, "ftr", **job)
    assert LayoutRecordingNetwork.seen[1], "a 3-D convolution does not keep the others from channels-last"


def test_native_bfloat16_is_default_except_for_pulse(job, monkeypatch):
    model = LayoutRecordingNetwork(FLATTENS["flatten"])
    monkeypatch.setattr("unlearn_core.pipeline.user_input.select_precision", lambda device: "bfloat16")
    result = unlearn(model, "ftr", **job)
    assert LayoutRecordingNetwork.seen == (torch.bfloat16, True)
    assert {parameter.dtype for parameter in result.parameters()} == {torch.float32}
    assert not find_changed_tensors(
        copy_weights(unlearn(model, **job, precision="float32")), unlearn(model, **job)
    )
    with pytest.raises(InputError, match="bfloat16"):
        unlearn(model, "ftr", **job, precision="bf16")
