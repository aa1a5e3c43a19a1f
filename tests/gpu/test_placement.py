"""Every method, metric and audit obeys device placement rules and matches the CPU's result."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from tests.core.model_fixtures import (
    CLASS_3_REQUEST,
    HEAD_AGNOSTIC_METHODS,
    SAMPLE_REQUEST,
    SUBCLASS_REQUEST,
    build_fast_method,
    load_digit_tensors,
)
from tests.gpu.placing import move_fixture
from tests.gpu.simulation import DevicePlacementError, simulate_gpu
from unlearn_core import audit, evaluate, unlearn
from unlearn_core.audits import AUDITS, ModelAudit
from unlearn_core.audits.base import AuditInputs
from unlearn_core.methods import METHODS
from unlearn_core.methods.ga import GradientAscent

FAULTS = {
    "arithmetic": lambda gpu_tensor, cpu_tensor: gpu_tensor + cpu_tensor,
    "a layer": lambda gpu_tensor, cpu_tensor: nn.Linear(3, 2)(gpu_tensor),
    "a join": lambda gpu_tensor, cpu_tensor: torch.cat([gpu_tensor, cpu_tensor]),
    "indices": lambda gpu_tensor, cpu_tensor: cpu_tensor[gpu_tensor.long()],
    "index_select": lambda gpu_tensor, cpu_tensor: gpu_tensor.index_select(0, cpu_tensor.long()),
    "assignment": lambda gpu_tensor, cpu_tensor: gpu_tensor.__setitem__(cpu_tensor.long(), cpu_tensor),
    "NumPy": lambda gpu_tensor, cpu_tensor: np.asarray(gpu_tensor),
    "a generator": lambda gpu_tensor, cpu_tensor: torch.rand(
        3, device=gpu_tensor.device, generator=torch.Generator()
    ),
    "a gradient": lambda gpu_tensor, cpu_tensor: (
        torch.autograd.grad(gpu_tensor.requires_grad_().sum(), gpu_tensor)[0] + cpu_tensor
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_control_mixed_devices_raise(gpu, fault):
    """On a real GPU, this shows that the simulation's rules are CUDA's."""
    FAULTS[fault](torch.ones(3), torch.ones(3))
    with pytest.raises((DevicePlacementError, RuntimeError, TypeError, IndexError)):
        FAULTS[fault](torch.ones(3, device=gpu), torch.ones(3))


def test_control_valid_cross_device_operations_pass(gpu):
    gpu_tensor, cpu_tensor = torch.arange(3).to(gpu), torch.arange(3)
    assert (gpu_tensor[cpu_tensor] + torch.tensor(1)).device == gpu
    assert cpu_tensor.clone().copy_(gpu_tensor).device.type == gpu_tensor.cpu().device.type == "cpu"


def test_control_method_with_cpu_labels_fails(model_fixtures, gpu):
    class CpuLabelsMethod(GradientAscent):
        def run(self, task):
            self.loop(task).run(task.forget, lambda batch: task.model.loss(batch.x, batch.y.cpu()))
            yield task.model

    model_fixtures["sfx-ce"].unlearn(CpuLabelsMethod(epochs=1))
    with pytest.raises((DevicePlacementError, RuntimeError), match="device"):
        move_fixture(gpu, model_fixtures["sfx-ce"]).unlearn(CpuLabelsMethod(epochs=1))


def iter_method_cases():
    for name, method_class in METHODS.items():
        default_name = "network" if method_class.changes_backbone else "sfx-ce"
        for fixture_name in [method_class.only_head] if method_class.only_head else [default_name, "cos-mse"]:
            yield name, fixture_name


@pytest.mark.parametrize(("name", "model_fixture"), list(iter_method_cases()))
def test_method_predictions_match_cpu(model_fixtures, gpu, name, model_fixture):
    cpu_fixture, gpu_fixture = (
        model_fixtures[model_fixture],
        move_fixture(gpu, model_fixtures[model_fixture], resident=model_fixture != "network"),
    )
    method = build_fast_method(name)
    result = gpu_fixture.unlearn(method)
    assert {tensor.device for tensor in result.state_dict().values()} == {gpu} and result.is_finite()
    # `jit` draws on the device, and a model that was trained anew for a few steps still guesses.
    if name != "jit" and not method.rebuilds:
        predictions = (
            result.predict(gpu_fixture.train.rows).cpu(),
            cpu_fixture.unlearn(method).predict(cpu_fixture.train.rows),
        )
        assert torch.eq(*predictions).float().mean() >= 0.9


@pytest.mark.parametrize(
    "request_", [CLASS_3_REQUEST, SUBCLASS_REQUEST, SAMPLE_REQUEST], ids=lambda request: request.kind
)
def test_metrics_match_cpu(model_fixtures, gpu, request_):
    cpu_metrics, gpu_metrics = (
        fixture.build_trial_context(request_).measure_all_metrics(
            fixture.model, 0, fixture.validation, attacks=True
        )["metrics"]
        for fixture in (model_fixtures["orc-ce"], move_fixture(gpu, model_fixtures["orc-ce"]))
    )
    assert gpu_metrics.keys() == cpu_metrics.keys()
    for name in ("forget_acc", "retain_acc", "test_acc", "retain_entropy", "val_score"):
        assert gpu_metrics[name] == pytest.approx(cpu_metrics[name], abs=0.01)


@pytest.mark.parametrize(
    ("model_fixture", "request_"),
    [
        ("network", CLASS_3_REQUEST),
        ("sfx-ce", SUBCLASS_REQUEST),
        ("sfx-ce", SAMPLE_REQUEST),
        ("ridge", replace(SAMPLE_REQUEST, harmful=True)),
    ],
)
@pytest.mark.parametrize("name", AUDITS)
def test_audit_runs_on_gpu(model_fixtures, gpu, name, model_fixture, request_):
    gpu_fixture, audit_instance = move_fixture(gpu, model_fixtures[model_fixture]), AUDITS[name]()
    if isinstance(audit_instance, ModelAudit):
        harmful_rows = gpu_fixture.validation.rows if request_.harmful else None
        case = AuditInputs(
            request_, gpu_fixture.train, gpu_fixture.validation, gpu_fixture.model.clone(), True, harmful_rows
        )
        assert audit_instance.observe(gpu_fixture.model, case, False)["metrics"]
    else:
        shadow_split = gpu_fixture.train.select(
            ~gpu_fixture.train.get_forget_mask(
                audit_instance.left_out(model_fixtures[model_fixture].train, 0)
            )
        )
        assert audit_instance.observe(gpu_fixture.model, request_, gpu_fixture.train, shadow_split)


@pytest.fixture(scope="module")
def own():
    """A user's trained module and data, all on the CPU."""
    x, y = load_digit_tensors()
    x, y, unseen = x[:300, None], y[:300], (x[300:500, None], y[300:500])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    retain = Subset(TensorDataset(x, y), (y != 3).nonzero()[:, 0].tolist())
    return model, {"forget": (x[y == 3], y[y == 3]), "retain": retain}, unseen


def check_python_interface(user_inputs, device, methods):
    model, data, unseen = user_inputs
    model = copy.deepcopy(model).to(device)
    results = {name: unlearn(model, build_fast_method(name), **data) for name in methods}
    assert {tensor.device for result in results.values() for tensor in result.parameters()} == {device}
    assert evaluate(model, **data, test=unseen, validation=unseen)["forget_acc"] > 0.9
    assert evaluate(results["pulse"], **data, test=unseen, original=model)["forget_acc"] < 0.1
    all_unseen, is_retained = unseen, unseen[1] != 3
    unseen = unseen[0][is_retained], unseen[1][is_retained]
    masked = unlearn(model, "mask-logits", **data)
    assert audit(model, masked, **data, unseen=unseen, control_epochs=12)["verdict"] == "recoverable"
    x, y = data["retain"].dataset.tensors
    sample_request = {"forget": (x[:60], y[:60]), "retain": (x[60:], y[60:])}
    assert audit(model, model, **sample_request, unseen=all_unseen, control_epochs=2)["attacks"]


def test_python_interface_accepts_host_data(own, gpu):
    check_python_interface(own, gpu, ["pulse", "ssd", "salun"])


def test_python_interface_avoids_float64_on_mps(own):
    with simulate_gpu("mps") as mps:
        with pytest.raises(DevicePlacementError, match="float64"):
            torch.ones(1, device="mps").double()
        check_python_interface(own, mps.device, HEAD_AGNOSTIC_METHODS)
