"""`unlearn_core.unlearn` and `evaluate` on a user's own module and data."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from unlearn_core import InputError, evaluate, unlearn
from unlearn_core.data.user_data import concatenate_views, to_dataset_view
from unlearn_core.methods import METHODS

from .model_fixtures import (
    CLASS_3_REQUEST,
    HEAD_AGNOSTIC_METHODS,
    build_fast_method,
    copy_weights,
    find_changed_tensors,
    measure_model_accuracy,
)


class UserMlp(nn.Module):
    """The last layer is not the last attribute, and `forward` is not a plain chain."""

    def __init__(self, finish=lambda logits: logits, bias=True):
        super().__init__()
        self.out = nn.Linear(32, 10, bias=bias)
        self.hidden, self.norm, self.finish = nn.Linear(64, 32), nn.BatchNorm1d(32), finish

    def forward(self, x):
        hidden = self.norm(self.hidden(x.flatten(1))).relu()
        return self.finish(self.out(F.dropout(hidden, 0.1, self.training)))


class PairDataset(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


@pytest.fixture(scope="module")
def own(digit_images):
    (x, y), test = (part[:200] for part in digit_images), tuple(part[200:500] for part in digit_images)
    torch.manual_seed(0)
    model = UserMlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    data = {"forget": (x[y == 3], y[y == 3]), "retain": (x[y != 3], y[y != 3])}
    return SimpleNamespace(model=model, data=data, test=test, x=x, y=y, **data)


def compute_accuracy(model, x, y):
    return float((copy.deepcopy(model).eval()(x).argmax(1) == y).double().mean())


@pytest.mark.parametrize("name", HEAD_AGNOSTIC_METHODS)
def test_tensors_and_datasets_give_same_weights(own, name):
    before = copy_weights(own.model)
    result = unlearn(own.model, build_fast_method(name), **own.data)
    assert type(result) is UserMlp and not result.training and own.model.training
    assert not find_changed_tensors(before, own.model)
    assert find_changed_tensors(before, result) and result.state_dict().keys() == before.keys()
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in result.modules())
    datasets = {key: PairDataset(x, y.tolist()) for key, (x, y) in own.data.items()}
    with torch.no_grad():
        assert not find_changed_tensors(
            copy_weights(result), unlearn(own.model, build_fast_method(name), **datasets)
        )


@pytest.mark.parametrize("name", HEAD_AGNOSTIC_METHODS)
def test_method_requires_only_declared_data(own, name):
    reads = build_fast_method(name).get_required_data()
    declared_data = {key: own.data[key] for key in own.data if key in reads or "everything" in reads}
    result = unlearn(
        own.model, build_fast_method(name), **(declared_data or {"classes": [3], "input_shape": (8, 8)})
    )
    assert not find_changed_tensors(
        copy_weights(result), unlearn(own.model, build_fast_method(name), **own.data)
    )
    for missing in declared_data:
        with pytest.raises(InputError, match=f"needs .*{missing}"):
            unlearn(
                own.model,
                build_fast_method(name),
                **{key: data for key, data in own.data.items() if key != missing},
            )


@pytest.mark.parametrize("name", HEAD_AGNOSTIC_METHODS)
def test_frozen_parameters_stay_bit_identical(own, name):
    model = copy.deepcopy(own.model)
    model.hidden.requires_grad_(False)
    changed_names = find_changed_tensors(
        copy_weights(model), unlearn(model, build_fast_method(name), **own.data)
    )
    assert changed_names and not changed_names & {"hidden.weight", "hidden.bias"}


@pytest.mark.parametrize("name", ["pulse", "mask-logits"])
def test_head_only_methods_change_only_last_layer(own, name):
    result = unlearn(
        own.model, name, forget=own.forget, **({"lr": 0.02, "epochs": 5} if name == "pulse" else {})
    )
    assert find_changed_tensors(copy_weights(own.model), result) <= {"out.weight", "out.bias"}
    assert compute_accuracy(result, *own.forget) == 0 and compute_accuracy(result, *own.retain) > 0.9


def test_pulse_changes_only_projection(network):
    fixture = network("orc-mse")
    x, y, _ = next(fixture.train.divide(CLASS_3_REQUEST).forget.batches())
    assert find_changed_tensors(copy_weights(fixture.model), unlearn(fixture.model, forget=(x, y))) == {
        "projection"
    }


def test_classifier_keeps_head_and_loss(features):
    fixture = features("cos-mse")
    forget = fixture.train.divide(CLASS_3_REQUEST).forget
    result = unlearn(fixture.model, "ga", forget=next(forget.batches())[:2], lr=0.5, epochs=5)
    assert not find_changed_tensors(copy_weights(result), fixture.unlearn(METHODS["ga"](lr=0.5, epochs=5)))
    assert measure_model_accuracy(result, forget) < measure_model_accuracy(fixture.model, forget)


@pytest.mark.parametrize("finish", [lambda s: s.log_softmax(1), lambda s: SimpleNamespace(logits=s)])
def test_log_softmax_and_logits_outputs_are_supported(own, finish):
    model = UserMlp(finish)
    model.load_state_dict(own.model.state_dict())
    assert not find_changed_tensors(
        copy_weights(unlearn(model, "ga", **own.data)), unlearn(own.model, "ga", **own.data)
    )


def test_linear_layer_accepts_numpy_embeddings(own):
    model, (x, y) = nn.Linear(64, 10), own.forget
    result = unlearn(model, "ga", forget=(x.flatten(1).double().numpy(), y.numpy()), lr=1.0)
    expected = torch.autograd.grad(F.cross_entropy(model(x.flatten(1)), y), model.weight)[0] + model.weight
    torch.testing.assert_close(result.weight, expected)


def test_options_and_seed_are_forwarded(own):
    result = copy_weights(unlearn(own.model, "ftr", retain=own.retain, options={"retain": 3}, lr=0.1))
    assert not find_changed_tensors(
        result, unlearn(own.model, METHODS["ftr"](retain=3, lr=9.0), retain=own.retain, lr=0.1)
    )
    assert find_changed_tensors(result, unlearn(own.model, "ftr", retain=own.retain, lr=0.1))
    assert find_changed_tensors(
        result, unlearn(own.model, "ftr", retain=own.retain, options={"retain": 3}, lr=0.1, seed=1)
    )


def test_tensor_dataset_getitem_override_is_used(own):
    class Halved(TensorDataset):
        def __getitem__(self, row):
            return self.tensors[0][row] / 2, self.tensors[1][row]

    rows = to_dataset_view("forget", Halved(own.x * 2, own.y), torch.device("cpu"))
    assert next(rows.batches()).x.equal(own.x)


def test_concatenated_rows_keep_labels():
    first, second = (
        to_dataset_view("part", (y[:, None].float(), y), torch.device("cpu"))
        for y in torch.arange(8).split(5)
    )
    batch = concatenate_views(first, second).get_batch(torch.tensor([6, 1, 7, 1, 0, 5]))
    assert batch.x.flatten().tolist() == batch.y.tolist() == [6, 1, 7, 1, 0, 5]


def test_evaluate_class_request(own):
    result, (x, y) = unlearn(own.model, "mask-logits", forget=own.forget), own.test
    metrics = evaluate(
        own.model, **own.data, test=own.test, validation=own.test, original=own.model, retrained=result
    )
    assert metrics["forget_acc"] == compute_accuracy(own.model, *own.forget)
    assert metrics["test_forget_acc"] == compute_accuracy(own.model, x[y == 3], y[y == 3])
    assert metrics["test_retain_acc"] == compute_accuracy(own.model, x[y != 3], y[y != 3])
    gaps = [
        abs(compute_accuracy(own.model, *data) - compute_accuracy(result, *data))
        for data in (own.forget, own.retain, own.test)
    ]
    assert metrics["retrain_gap"] == pytest.approx(sum(gaps) / 3)
    assert metrics["worst_class_drop"] == 0
    assert {"idk_fpr90", "mia_svc_nonmember_rate", "similar_class_acc"} <= metrics.keys()
    assert own.model.training


def test_evaluate_sample_request(own):
    forget, retain = (own.x[:5], own.y[:5]), TensorDataset(own.x[5:], own.y[5:])
    metrics = evaluate(own.model, forget=forget, retain=retain, test=own.test)
    assert metrics["test_retain_acc"] == compute_accuracy(own.model, *own.test)
    assert not {"test_forget_acc", "idk_auc", "retrain_gap"} & metrics.keys()


X, Y = torch.ones(4, 8, 8), torch.full((4,), 3)


def build_tied_network():
    layer = nn.Linear(64, 64)
    return nn.Sequential(nn.Flatten(), layer, nn.ReLU(), layer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "pulze"}, "nearest is 'pulse'"),
        ({"method": METHODS["ga"]}, "invalid_method"),
        ({"learning_rate": 0.1}, "unknown key 'learning_rate'"),
        ({"lr": -1.0}, "lr: should be greater"),
        ({"method": "unsir", "epochs": 1}, "at least 2 epochs"),
        ({"method": "mask-logits", "classes": []}, "classes_only"),
        ({"method": "ftn", "forget": None, "classes": [3]}, "input_shape"),
        ({"method": "ftn", "forget": None, "input_shape": (8, 8)}, "the classes to forget"),
        ({"classes": [10]}, "from 0 to 9"),
        ({"classes": 3}, "a list of numbers"),
        ({"classes": [5]}, "unlisted_class"),
        ({"classes": range(10)}, "every class"),
        ({"classes": [3], "retain": (X, Y)}, "listed_rows_retained"),
        ({"forget": (X[:0], Y[:0])}, "no samples"),
        ({"forget": PairDataset([], [])}, "no samples"),
        ({"forget": (X, Y[:3])}, "invalid_label"),
        ({"forget": (X, -Y)}, "invalid_label"),
        ({"forget": PairDataset(X, Y + 0.5)}, "invalid_label"),
        ({"forget": (X, Y + 7)}, "label 10"),
        ({"forget": (X, ["cat"] * 4)}, "invalid_dataset"),
        ({"forget": PairDataset(["a.png"], [3])}, "invalid_dataset"),
        ({"forget": PairDataset([X[0], X[0, :4]], [3, 3])}, "invalid_shape"),
        ({"forget": (X * torch.nan, Y)}, "NaN"),
        ({"forget": X}, "invalid_dataset"),
        ({"forget": DataLoader(TensorDataset(X, Y))}, "invalid_dataset"),
        ({"forget": (X[:, :4], Y)}, r"cannot take .* \(4, 8\)"),
        ({"retain": (X[:, :4], Y + 1)}, "invalid_shape"),
        ({"model": {}}, "must be an nn.Module"),
        ({"model": UserMlp().double()}, "float32"),
        ({"model": UserMlp(lambda logits: logits * 2)}, "no_linear_head"),
        ({"model": nn.Flatten()}, "no_linear_head"),
        ({"model": build_tied_network()}, "shared_head"),
        ({"model": UserMlp(bias=False), "method": "mask-logits"}, "no bias"),
        ({"model": UserMlp().requires_grad_(False), "method": "ga"}, "no_trainable_parameters"),
    ],
)
def test_unlearn_rejects_invalid_input(own, arguments, message):
    with pytest.raises(InputError, match=message):
        unlearn(**{"model": own.model, "forget": (X, Y), **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"forget": (X * torch.nan, Y)}, "forget holds inputs that are NaN"),
        ({"validation": (X, Y + 7)}, "label 10"),
        ({"test": (X[:, :4], Y)}, "invalid_shape"),
        ({"test": None}, "test must be"),
        ({"retrained": "weights.pt"}, "must be an nn.Module"),
    ],
)
def test_evaluate_rejects_invalid_input(own, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(own.model, **{**own.data, "test": own.test, **arguments})


def test_divergence_raises(own):
    with pytest.raises(FloatingPointError, match="diverged"):
        unlearn(own.model, "ga", forget=own.forget, lr=1e12, epochs=8)
