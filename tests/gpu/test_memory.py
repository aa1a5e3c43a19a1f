"""Batches fit in memory, and neither chunking nor prefetching changes a result."""

import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.core.model_fixtures import CLASS_3_REQUEST, build_fast_method, copy_weights
from tests.gpu.placing import move_fixture, move_rows
from tests.gpu.simulation import simulate_gpu
from unlearn_core import pass_counter
from unlearn_core.audits.attacks.layers import capture_activations
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.prefetch import PIN_MEMORY_VARIABLE, prefetch_batches
from unlearn_core.data.sharded_array import ShardedArray
from unlearn_core.methods.common.gradients import compute_mean_gradient
from unlearn_core.metrics.outputs import ModelOutputs
from unlearn_core.models import inference
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import LinearHead


def limit_batch_size(model, max_rows, error=torch.OutOfMemoryError):
    """Returns a copy of `model` that raises `error` above `max_rows` rows, and the accepted sizes."""
    model, sizes = model.clone(), []

    def check_batch_size(layer, inputs, output):
        if len(output) > max_rows:
            raise error
        sizes.append(len(output))

    model.backbone.register_forward_hook(check_batch_size)
    return model, sizes


def build_model(width):
    backbone = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
    return Classifier(backbone, nn.Identity(), LinearHead("sfx-ce", nn.Linear(width, 2)))


def test_activations_are_measured():
    model, x = build_model(100).eval(), torch.zeros(2, 4)
    assert inference.measure_row_bytes(model.embed, x, gradients=False) == 2 * 400, (
        "a layer's input and output"
    )
    assert inference.measure_row_bytes(model.embed, x, gradients=True) == 3 * 400, (
        "and the first tanh's output"
    )


def test_chunk_size_scales_with_width_and_free_memory():
    def measure_max_chunk(width, free_bytes):
        model, sizes = limit_batch_size(build_model(width).to(gpu.device), 10**9)
        gpu.free_bytes = free_bytes
        model.over(DatasetView.from_array(torch.zeros(600, 4), torch.zeros(600, device=gpu.device)))
        return max(sizes)

    with simulate_gpu() as gpu:
        assert [
            measure_max_chunk(128, 2**30),
            measure_max_chunk(128, 2**19),
            measure_max_chunk(256, 2**19),
        ] == [600, 256, 128]


PASSES = {
    "scores": lambda model, rows: model.over(rows),
    "metrics": lambda model, rows: vars(ModelOutputs.from_model(model, rows)),
    "layers": lambda model, rows: vars(capture_activations(model, [rows])),
    "gradient": compute_mean_gradient,
}


@pytest.mark.parametrize("name", PASSES)
def test_out_of_memory_retry_preserves_result_and_cost(model_fixtures, gpu, name):
    fixture = move_fixture(gpu, model_fixtures["network"])
    limited_model, sizes = limit_batch_size(fixture.model, 7)
    results = []
    for model in (fixture.model, limited_model):
        with pass_counter.count_forward_passes(pass_counter.ForwardPassCounter()) as meter:
            results.append((PASSES[name](model, fixture.train.rows), meter.rows))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert max(sizes) == 5, "80 rows, halved four times"


@pytest.mark.parametrize("name", ["salun", "iu", "boundary-shrink", "ssd"])
def test_gradients_are_chunked_on_cpu(model_fixtures, monkeypatch, name):
    fixture = model_fixtures["network"]
    method = build_fast_method(
        name, **({"batch_size": 2, "bn": "frozen"} if name not in ("iu", "ssd") else {})
    )
    expected = fixture.unlearn(method)
    limited_model, _ = limit_batch_size(
        fixture.model, 4, AssertionError
    )  # a CPU that runs out of memory is killed
    assert len(fixture.train.divide(CLASS_3_REQUEST).forget) > 4
    with pytest.raises(AssertionError):
        replace(fixture, model=limited_model).unlearn(method)
    row_bytes = inference.measure_row_bytes(
        fixture.model.embed, next(fixture.train.rows.batches(2)).x, gradients=True
    )
    monkeypatch.setattr(inference, "get_max_chunk_bytes", lambda device: 6 * row_bytes)
    result = replace(fixture, model=limited_model).unlearn(method)
    torch.testing.assert_close(copy_weights(result), copy_weights(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("max_rows", "error"), [(0, torch.OutOfMemoryError), (7, RuntimeError)])
def test_other_errors_and_single_row_oom_propagate(model_fixtures, max_rows, error):
    with pytest.raises(error):
        limit_batch_size(model_fixtures["network"].model, max_rows, error)[0].over(
            model_fixtures["network"].train.rows
        )


@pytest.mark.parametrize("pinned", "01")
def test_prefetched_batches_equal_resident_batches(model_fixtures, gpu, monkeypatch, pinned):
    monkeypatch.setenv(PIN_MEMORY_VARIABLE, pinned)
    rows = model_fixtures["network"].train.rows
    shards = rows.source.split(150)
    source = ShardedArray(shards.__getitem__, [len(shard) for shard in shards], rows.source.shape[1:])
    sharded = move_rows(gpu, DatasetView(source, rows.index, rows.y, rows.pixels), resident=False)
    generator = torch.Generator().manual_seed(0)
    order, augmentation_params = (
        torch.randperm(len(rows), generator=generator),
        torch.rand(len(rows), 3, generator=generator),
    )
    prefetched, resident = (
        list(view.iter_batches_at(order.split(9), augmentation_params))
        for view in (sharded, move_rows(gpu, rows))
    )
    assert len(prefetched) == 9
    torch.testing.assert_close(prefetched, resident, atol=0, rtol=0)


def test_prefetch_overlaps_and_propagates_errors():
    second_is_read = threading.Event()

    def gather(index):
        if index == 1:
            second_is_read.set()
        if index == 5:
            raise OSError("a damaged shard")
        return index

    batches = prefetch_batches(gather, torch.arange(100), torch.device("cpu"))
    assert next(batches) == 0 and second_is_read.wait(30)
    with pytest.raises(OSError, match="damaged"):
        list(batches)


@pytest.mark.parametrize(
    ("name", "size", "count"), [("resnet50", 32, 8192), ("vit_base_patch16_224", 224, 256)]
)
def test_large_networks_fit_memory_limit(real_gpu, name, size, count):
    backbone = Backbone(
        name=name, pretrained=False, pixels=ImagePreprocessing(size=size), precision="float32"
    )
    model = Architecture(backbone=backbone, width=backbone.shape.width, classes=10).build(0).to(real_gpu)
    images, labels = torch.zeros(count, 32, 32, 3, dtype=torch.uint8), torch.zeros(count, dtype=torch.long)
    rows = DatasetView.from_array(images, labels.to(real_gpu), backbone.pixels)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    scores, gradient = model.over(rows), compute_mean_gradient(model, rows)
    assert torch.cuda.max_memory_allocated() < 6 * 2**30
    # This limit is invisible to the sizing, so the memory really runs out.
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 2**29 + 5 * gradient.nbytes
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    oom_count = torch.cuda.memory_stats()["num_ooms"]
    try:
        retried = model.over(rows), compute_mean_gradient(model, rows)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert name != "resnet50" or torch.cuda.memory_stats()["num_ooms"] > oom_count
    for first, second in zip((scores, gradient), retried, strict=True):
        assert (first - second).norm() <= 0.02 * first.norm()
