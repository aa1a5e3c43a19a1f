"""A replayed step gives the eager loop's weights and cost, and an unsafe step runs eagerly."""

import copy
import itertools
import random
import re
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.core.model_fixtures import build_fast_method, copy_weights, find_changed_tensors
from tests.gpu.placing import move_fixture, move_rows
from tests.gpu.recording import OperatorLog
from unlearn_core import pass_counter
from unlearn_core.data.dataset_view import ConcatDatasetView, DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.methods import METHODS, GradientMethod
from unlearn_core.methods.common.fast_training import FastTrainingMethod
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.training import cuda_graph
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.recipes import Recipe, train_model
from unlearn_core.training.steps import GRAPHS_VARIABLE, StepRunner
from unlearn_core.training.trainer import Trainer, build_optimizer

TRAINING_METHODS = [
    name
    for name, method_class in METHODS.items()
    if issubclass(method_class, GradientMethod | FastTrainingMethod)
]


def run_eagerly(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(GRAPHS_VARIABLE, "0")
        return function()


@pytest.fixture
def model_fixture(model_fixtures, graphs):
    """A network with batch norm and dropout, whose class 3 has enough rows to be captured on its own."""
    fixture = move_fixture(graphs.device, model_fixtures["network"].select_first(40))
    fixture.model.neck = nn.Dropout(0.2)
    rows = fixture.train.rows
    labels = rows.y.masked_fill(torch.arange(len(rows), device=rows.device) % 2 == 0, 3)
    return replace(fixture, train=replace(fixture.train, rows=rows.relabel(labels)))


def create_saving_checkpointer(checkpoints):
    return TrainingCheckpointer(save=lambda checkpoint: checkpoints.append(copy.deepcopy(checkpoint)))


@pytest.mark.parametrize("name", TRAINING_METHODS)
def test_method_matches_eager_weights_and_cost_also_after_resume(model_fixture, graphs, caplog, name):
    options = {"noise_copies": 5 if name != "emmn" else 1, "augment": "flip-crop", "batch_size": 2}
    method = build_fast_method(
        name, **{key: value for key, value in options.items() if key in METHODS[name].model_fields}
    )
    model_fixture = model_fixture if method.changes_backbone else model_fixture.on_features()
    expected = run_eagerly(lambda: model_fixture.run(method).run_to_completion())
    assert graphs.capture_count == 0 and expected.model.is_finite()
    checkpoints = []
    uninterrupted = model_fixture.run(
        method, checkpointer=create_saving_checkpointer(checkpoints)
    ).run_to_completion()
    assert graphs.replay_count >= 7 * graphs.capture_count > 0 and not caplog.records
    resumed = model_fixture.run(method, checkpointer=TrainingCheckpointer(checkpoints[0])).run_to_completion()
    for result in (uninterrupted, resumed):
        assert not find_changed_tensors(copy_weights(expected.model), result.model)
        assert result.notes["network_rows"] == expected.notes["network_rows"] > 0


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("schedule", ["constant", "one-cycle"])
def test_recipe_matches_eager_weights_and_cost(model_fixture, graphs, optimizer, schedule):
    recipe = Recipe(optimizer=optimizer, schedule=schedule, epochs=2, batch_size=4, weight_decay=0.01)

    def train_copy():
        model = model_fixture.model.clone()
        with pass_counter.count_forward_passes(pass_counter.ForwardPassCounter()) as meter:
            train_model(model, model_fixture.train.rows.select(slice(37)), recipe, seed=0)
        return model, meter.rows

    (expected, expected_cost), (model, cost) = run_eagerly(train_copy), train_copy()
    assert (graphs.capture_count, graphs.replay_count) == (2, 14)
    assert (
        not find_changed_tensors(copy_weights(expected), model)
        and cost == expected_cost == 2 * 37 * pass_counter.FORWARD_PASSES_PER_TRAINING_ROW
    )


def train_two_passes(fixture, create_loss):
    """Returns the model after 2 × 20 steps on the loss that `create_loss(model)` returns, and the cost."""
    model = fixture.model.clone()
    optimizer, loss = build_optimizer("sgd", model.get_trainable_parameters(), 0.01, 0.9), create_loss(model)
    loop = Trainer(model, optimizer, batch_size=2, seed=0, checkpointer=TrainingCheckpointer())
    with pass_counter.count_forward_passes(pass_counter.ForwardPassCounter()) as meter:
        for _ in range(2):
            loop.run(fixture.train.rows, loss)
    return model, meter.rows


def assert_matches_eager(fixture, create_loss):
    expected, expected_cost = run_eagerly(partial(train_two_passes, fixture, create_loss))
    model, cost = train_two_passes(fixture, create_loss)
    assert not find_changed_tensors(copy_weights(expected), model) and cost == expected_cost


def create_plain_loss(model):
    return lambda batch: 0.5 * model.loss(batch.x, batch.y)


def create_moving_average_loss(model):
    """Its state is a tensor on the device, which a replay updates and the verification must restore."""
    average = torch.ones((), device=model.masked.device)

    def loss(batch):
        value = model.loss(batch.x, batch.y)
        average.data.lerp_(value.detach(), 0.1)
        return value / average

    return loss


def create_adversarial_loss(model):
    def loss(batch):
        (gradient,) = torch.autograd.grad(model.loss(batch.x.requires_grad_(), batch.y), batch.x)
        return model.loss(batch.x.detach() + 0.1 * gradient.sign(), batch.y)

    return loss


@pytest.mark.parametrize(
    "create_loss", [create_plain_loss, create_moving_average_loss, create_adversarial_loss]
)
def test_stateless_user_loss_is_verified_and_replayed(model_fixture, graphs, caplog, create_loss):
    assert_matches_eager(model_fixture, create_loss)
    assert (graphs.capture_count, graphs.replay_count) == (2, 34) and not caplog.records


def scale_loss(get_factor):
    return lambda model: lambda batch: get_factor() * model.loss(batch.x, batch.y)


def create_closure_counter_loss(model, threshold=None):
    step_count = 0

    def loss(batch):
        nonlocal step_count
        step_count += 1
        return (1 / step_count if threshold is None else step_count < threshold) * model.loss(
            batch.x, batch.y
        )

    return loss


class CountingLayer(nn.Module):
    call_count = 0

    def forward(self, x):
        self.call_count += 1
        return x * (1 + self.call_count // 15)


class ClassCountingLayer(nn.Module):
    call_count = 0

    def forward(self, x):
        type(self).call_count += 1
        return x * (1 + self.call_count // 15)


def insert_layer(layer_type):
    def create_loss(model):
        ClassCountingLayer.call_count, model.neck = 0, layer_type()

    return create_loss


global_step_count = 0


def get_global_factor():
    global global_step_count
    global_step_count += 1
    return 1 + global_step_count // 15


def create_global_counter_loss(model):
    global global_step_count
    global_step_count = 0
    return lambda batch: get_global_factor() * model.loss(batch.x, batch.y)


def create_list_loss(model):
    history = []
    return lambda batch: history.append(1) or (1 + len(history) // 15) * model.loss(batch.x, batch.y)


def create_array_counter_loss(model):
    counts = np.zeros(1)
    return lambda batch: (1 + int(np.add(counts, 1, out=counts)[0]) // 15) * model.loss(batch.x, batch.y)


def create_iterator_loss(model):
    return scale_loss(partial(next, itertools.cycle([1] * 14 + [3])))(model)


def create_python_random_loss(model):
    random.seed(0)
    return lambda batch: (1 + (random.random() < 0.1)) * model.loss(batch.x, batch.y)


def create_numpy_random_loss(model):
    np.random.seed(0)
    return lambda batch: (1 + (np.random.rand() < 0.1)) * model.loss(batch.x, batch.y)


def create_rebinding_loss(model):
    average = torch.ones((), device=model.masked.device)

    def loss(batch):
        value = model.loss(batch.x, batch.y)
        average.data = 0.9999999 * average.data + 1e-7 * value.detach()
        return value / average

    return loss


def create_item_loss(model):
    return lambda batch: model.loss(batch.x, batch.y) / (1 + batch.y.max().item())


def create_boolean_mask_loss(model):
    return lambda batch: model(batch.x)[batch.y >= 0].square().mean()


UNSAFE_LOSSES = {
    "closure counter": (create_closure_counter_loss, "changes Python state"),
    "counter with a late effect": (
        partial(create_closure_counter_loss, threshold=15),
        "changes Python state",
    ),
    "counter in the network": (insert_layer(CountingLayer), "changes Python state"),
    "class attribute": (insert_layer(ClassCountingLayer), "changes Python state"),
    "global counter": (create_global_counter_loss, "changes Python state"),
    "list": (create_list_loss, "changes Python state"),
    "array": (create_array_counter_loss, "changes Python state"),
    "rebound tensor": (create_rebinding_loss, "changes Python state"),
    "iterator": (create_iterator_loss, "uses a cycle"),
    "random": (create_python_random_loss, "uses a Random"),
    "numpy.random": (create_numpy_random_loss, "uses a Random"),
    "item": (create_item_loss, "capture failed|host wait"),
    "boolean mask": (create_boolean_mask_loss, "capture failed|host wait"),
}


@pytest.mark.parametrize("name", UNSAFE_LOSSES)
def test_unsafe_step_is_logged_once_and_runs_eagerly(model_fixture, graphs, caplog, name):
    create_loss, cause = UNSAFE_LOSSES[name]
    assert_matches_eager(model_fixture, create_loss)
    (message,) = caplog.messages
    assert graphs.replay_count == 0 and re.search(cause, message)
    assert_matches_eager(model_fixture, create_plain_loss)
    assert graphs.replay_count > 0, "a failure must not affect the next loop"


def test_capture_that_fails_after_the_optimizer_step_runs_eagerly(model_fixture, graphs, caplog, monkeypatch):
    create_backend = cuda_graph.create_backend

    def raise_after(function):
        function()
        raise torch.OutOfMemoryError("out of memory")

    def create_failing_backend(device):
        capture = (backend := create_backend(device)).capture
        backend.capture = lambda function: capture(partial(raise_after, function))
        return backend

    monkeypatch.setattr(cuda_graph, "create_backend", create_failing_backend)
    assert_matches_eager(model_fixture, lambda model: None)
    assert graphs.replay_count == 0 and ["out of memory" in message for message in caplog.messages] == [True]


def test_control_unchecked_replay_freezes_a_counter(model_fixture, graphs, monkeypatch):
    monkeypatch.setattr("unlearn_core.training.python_state.CodeTracer.user_code", {})
    with pytest.raises(AssertionError):
        assert_matches_eager(model_fixture, create_closure_counter_loss)
    assert graphs.replay_count > 0


@pytest.mark.parametrize(("is_in_loss", "cause"), [(True, "gave the loss"), (False, "update is over 1%")])
def test_state_outside_python_is_detected_by_the_replay(
    model_fixture, graphs, caplog, tmp_path, is_in_loss, cause
):
    def create_loss(model):
        (path := tmp_path / str(time.monotonic_ns())).touch()
        name = str(path)

        def loss(batch):
            with open(name, "ab") as file:  # noqa: PTH123
                factor = 1 / (file.tell() + file.write(b"1"))
            value = model.loss(batch.x, batch.y)
            return factor * value if is_in_loss else value.detach() + factor * (value - value.detach())

        return loss

    assert_matches_eager(model_fixture, create_loss)
    assert graphs.replay_count == 2 and [cause in message for message in caplog.messages] == [True]


def test_host_random_number_is_not_frozen(model_fixture, graphs, caplog):
    assert_matches_eager(model_fixture, scale_loss(lambda: torch.rand(())))
    assert ("random numbers on the CPU" in caplog.text) == (graphs.device.type == "cuda")


def test_invalidated_capture_leaves_the_gpu_usable(model_fixtures, real_gpu, caplog):
    fixture = move_fixture(real_gpu, model_fixtures["network"].select_first(40))
    fixture.model.neck = nn.Dropout(0.2)
    model, _ = train_two_passes(fixture, scale_loss(lambda: torch.cuda.synchronize() or 1))
    assert model.is_finite() and len(caplog.messages) == 1
    torch.cuda.empty_cache()
    model, _ = train_two_passes(fixture, create_plain_loss)
    assert model.is_finite() and len(caplog.messages) == 1


def test_unfused_optimizer_runs_eagerly(model_fixture, graphs):
    optimizer = torch.optim.SGD(model_fixture.model.get_trainable_parameters(), 0.1)
    Trainer(model_fixture.model, optimizer, batch_size=2, seed=0, checkpointer=TrainingCheckpointer()).run(
        model_fixture.train.rows, rate=float
    )
    assert graphs.capture_count == 0


@pytest.mark.parametrize("source_count", [1, 2])
def test_resnet18_step_dispatches_few_operators_and_no_host_read(graphs, monkeypatch, source_count):
    backbone = Backbone(
        name="resnet18", pretrained=False, pixels=ImagePreprocessing(size=32), precision="float32"
    )
    model = Architecture(backbone=backbone, width=512, classes=10).build(0).to(graphs.device)
    step_count, images = 10, torch.zeros(20, 32, 32, 3, dtype=torch.uint8).random_()
    rows = move_rows(graphs.device, DatasetView.from_array(images, torch.arange(20) % 10, backbone.pixels))
    rows = (
        rows if source_count == 1 else ConcatDatasetView(rows.select(slice(7)), rows.select(slice(7, None)))
    )
    optimizer = build_optimizer("sgd", model.get_trainable_parameters(), 0.01, 0.9)
    loop = Trainer(
        model, optimizer, batch_size=2, seed=0, checkpointer=TrainingCheckpointer(), augment="flip-crop"
    )
    log, step_operator_counts, run_pass = OperatorLog(), [], StepRunner.run_pass

    def count_operators(batches):
        for batch in batches:
            yield batch
            if not step_operator_counts:
                log.host_reads.clear()  # the pass's order is worked out once, in tensors on the host
            step_operator_counts.append(len(log.operators) - sum(step_operator_counts))

    monkeypatch.setattr(
        StepRunner,
        "run_pass",
        lambda self, step, batches, *args: run_pass(self, step, count_operators(batches), *args),
    )
    monkeypatch.setattr("unlearn_core.training.python_state.CodeTracer.user_code", {})  # the log is user code
    with log:
        loop.run(rows, rate=lambda progress: 0.01 * progress)
    assert graphs.replay_count == step_count - 1 and not log.host_reads
    assert step_operator_counts[0] > 300, "control: the first step is eager"
    assert max(step_operator_counts[2:]) <= 40
