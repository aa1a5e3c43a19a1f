"""Torch's private interfaces still do what the product relies on."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

import orchestration
import unlearn_core
from unlearn_core import torch_private


def test_batch_norm_lookup_excludes_other_norms():
    expected = [nn.BatchNorm1d(2), nn.BatchNorm2d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2)]
    others = [nn.InstanceNorm2d(2), nn.GroupNorm(1, 2), nn.LayerNorm(2)]
    assert torch_private.get_batch_norm_layers(nn.Sequential(*others, nn.Sequential(*expected))) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads the CPU's flags as Linux lists them")
def test_bfloat16_support_matches_cpuinfo():
    assert torch_private.cpu_has_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())


def test_preload_covers_optimizer_imports():
    script = """
import sys, torch
from unlearn_core.torch_private import preload_optimizer_imports
preload_optimizer_imports()
before = len(sys.modules)
torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
print(len(sys.modules) - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 20  # without it, hundreds


def test_private_torch_api_is_used_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*(\.| import (\w+, )*)_[A-Za-z]")
    files = [
        path for package in (unlearn_core, orchestration) for path in Path(*package.__path__).rglob("*.py")
    ]
    assert [path.name for path in files if private.search(path.read_text("utf-8"))] == ["torch_private.py"]
