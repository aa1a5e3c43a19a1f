"""The Python interface does not use its caller's process group. Each test has two gloo processes."""

import multiprocessing
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from unlearn_core import InputError, unlearn
from unlearn_core.training import distributed


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def compute_unlearned_state(model, data_seed):
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(data_seed))
    return unlearn(model, "ga", forget=(x, torch.zeros(32, dtype=torch.long)), lr=0.01).state_dict()


def get_error_message(model):
    try:
        compute_unlearned_state(model, 0)
    except InputError as error:
        return str(error)
    return ""


def run_rank(rank, directory):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", (directory / "rendezvous").as_uri(), timedelta(seconds=60), world_size=2, rank=rank
    )
    results = {"own data": compute_unlearned_state(build_network(), rank)}
    wrapped = DistributedDataParallel(build_network())
    if rank == 0:
        results["one rank"] = compute_unlearned_state(build_network(), 7)
        results["wrapped"] = get_error_message(wrapped)
        results["synchronised"] = get_error_message(nn.SyncBatchNorm.convert_sync_batchnorm(build_network()))
    with distributed.enable_data_parallel():
        results["shared"] = (
            distributed.get_world_size(),
            distributed.get_rank(),
            distributed.broadcast_from_rank_zero(f"from {rank}"),
        )
    results["afterwards"] = distributed.get_world_size(), distributed.get_rank()
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The results of each of the two processes."""
    directory, context = tmp_path_factory.mktemp("group"), multiprocessing.get_context("spawn")
    processes = [context.Process(target=run_rank, args=(rank, directory), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0]
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


def test_each_rank_matches_single_process(ranks):
    for rank, results in enumerate(ranks):
        torch.testing.assert_close(results["own data"], compute_unlearned_state(build_network(), rank))
    assert not torch.equal(ranks[0]["own data"]["0.weight"], ranks[1]["own data"]["0.weight"])


def test_single_rank_call_does_not_block(ranks):
    torch.testing.assert_close(ranks[0]["one rank"], compute_unlearned_state(build_network(), 7))


def test_distributed_modules_are_rejected(ranks):
    assert "pass its `.module`" in ranks[0]["wrapped"]
    assert "plain batch norm" in ranks[0]["synchronised"]


def test_data_parallelism_is_opt_in(ranks):
    assert [results["shared"] for results in ranks] == [(2, 0, "from 0"), (2, 1, "from 0")]
    assert [results["afterwards"] for results in ranks] == [(1, 0), (1, 0)]
