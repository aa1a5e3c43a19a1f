"""Seeds, precision, and a GPU that torch cannot use."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.core.model_fixtures import build_fast_method, copy_weights, find_changed_tensors
from tests.gpu.placing import move_fixture
from tests.gpu.simulation import simulate_gpu
from unlearn_core import hardware, seeds


def test_every_gpu_is_seeded_and_restored(monkeypatch):
    generators = tuple(torch.Generator().manual_seed(seed) for seed in (1, 2))
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    with seeds.seed_global_rng("dropout"):
        assert {generator.initial_seed() for generator in generators} == {seeds.derive_seed("dropout")}
    assert [generator.initial_seed() for generator in generators] == [1, 2]


def test_random_draws_are_reproducible_on_each_gpu(real_gpu):
    for device_index in range(torch.cuda.device_count()):
        before, draws = torch.cuda.get_rng_state(device_index), []
        for name in "aab":
            with seeds.seed_global_rng(name):
                draws.append(torch.rand(8, device=f"cuda:{device_index}").tolist())
        assert draws[0] == draws[1] != draws[2] and torch.cuda.get_rng_state(device_index).equal(before)


def test_deterministic_algorithms_make_runs_reproducible(model_fixtures, gpu):
    fixture = move_fixture(gpu, model_fixtures["network"])
    fixture.model.neck = nn.Dropout(0.2)
    torch.use_deterministic_algorithms(True)
    try:
        first, same, other = (fixture.unlearn(build_fast_method("salun"), seed=seed) for seed in (0, 0, 1))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not find_changed_tensors(copy_weights(first), same) and find_changed_tensors(
        copy_weights(first), other
    )


def test_unusable_gpu_warns_and_is_not_counted(monkeypatch):
    with simulate_gpu():
        assert hardware.count_usable_gpus() == 1 and hardware.select_device().type == "cuda"

    def raise_kernel_error(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nSearch for it")

    with simulate_gpu():
        monkeypatch.setattr(torch, "ones", raise_kernel_error)
        with pytest.warns(UserWarning, match="CPUs do the work: CUDA error: no kernel image is available$"):
            assert hardware.count_usable_gpus() == 0 and hardware.select_device().type == "cpu"


class DtypeRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.add(getattr(result, "dtype", None))
        return result


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("is_requested", [True, False])
@pytest.mark.parametrize("method", ["ga", "scramble"])
def test_bfloat16_is_used_only_if_requested_and_native(
    model_fixtures, monkeypatch, method, is_requested, is_native
):
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: is_native)
    fixture = move_fixture("cpu", model_fixtures["network"].select_first(40))
    fixture.model.autocast = is_requested
    hardware.has_bfloat16.cache_clear()
    try:
        with DtypeRecorder() as recorder:
            fixture.unlearn(build_fast_method(method))
    finally:
        hardware.has_bfloat16.cache_clear()
    assert (torch.bfloat16 in recorder.seen) == (is_requested and is_native)


def test_bfloat16_predictions_match_float32(model_fixtures, real_gpu):
    fixture = move_fixture(real_gpu, model_fixtures["network"])
    rows, bfloat16_model = fixture.validation.rows, fixture.model.clone()
    bfloat16_model.autocast = True
    assert bfloat16_model.over(rows).equal(fixture.model.over(rows)) != hardware.has_bfloat16(real_gpu)
    assert (bfloat16_model.predict(rows) == fixture.model.predict(rows)).float().mean() > 0.98
