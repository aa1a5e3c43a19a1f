"""Every tensor of a guaranteed result is trained anew, a constant, or from the stated public weights."""

import json
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models.swin_transformer import SwinTransformer

from tests.deletion.folders import publish_sweep
from tests.support.vectors import generate_six_clusters
from unlearn_core import InputError, unlearn
from unlearn_core.models.provenance import find_tensors
from unlearn_core.models.user_networks import NetworkOptions, open_user_checkpoint
from unlearn_core.training.initialization import (
    EXTERNAL_TENSOR,
    build_untrained_model,
    find_unaccounted_tensors,
)

DATA = generate_six_clusters(seed=1, width=12, spread=2.0, train_per_class=80, test_per_class=40)
MODULE_NAME = "generated_network"
TEMPLATE = """
import numpy as np
import torch
from torch import nn
{imports}

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fc = nn.Sequential(nn.Linear(12, 16), nn.ReLU()), nn.Linear(16, 6)
        {definitions}

    def forward(self, x):
        {steps}
        return self.fc(self.body(x))

def build():
    network = Network()
    {loading}
    return network
"""
LOAD = "network.load_state_dict(torch.load('original.pt'))"
PARTS = {
    "buffer": ("self.register_buffer('buffer', torch.zeros(12))", "x = x + self.buffer"),
    "queue": ("self.register_buffer('queue', torch.zeros(20, 12))", "pass"),
    "frozen": ("self.frozen = nn.Linear(12, 12).requires_grad_(False)", "x = x + self.frozen(x)"),
    "scale": ("self.scale = nn.Parameter(torch.ones(1))", "x = x * self.scale"),
    "shift": ("self.shift = nn.Parameter(torch.zeros(12), requires_grad=False)", "x = x + self.shift"),
    "side": ("self.side = nn.Linear(12, 3)", "pass"),
    "norm": ("self.norm = nn.BatchNorm1d(12)", "x = self.norm(x)"),
    "cached": (
        "self.register_buffer('cached', torch.tensor(np.load('marks.npy')), persistent=False)",
        "x = x + self.cached",
    ),
    "plain": ("self.plain = torch.from_numpy(np.load('marks.npy'))", "x = x + self.plain.to(x.device)"),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop(MODULE_NAME, None)


def write_network(definitions, steps=(), loading="pass", imports=""):
    """Writes the factory's module, and returns its network class."""
    separator = "\n" + 8 * " "
    source = TEMPLATE.format(
        imports=imports,
        definitions=separator.join(definitions) or "pass",
        steps=separator.join(steps) or "pass",
        loading=loading,
    )
    Path(f"{MODULE_NAME}.py").write_text(source)
    return runpy.run_path(f"{MODULE_NAME}.py")["Network"]


def open_architecture():
    options = NetworkOptions(inputs=12)
    return open_user_checkpoint(
        Path("original.pt"), f"{MODULE_NAME}:build", options
    ).backbone.to_published_architecture()


@pytest.mark.parametrize(
    ("definition", "imports", "expected"),
    [
        ("self.register_buffer('extra', torch.load('marks.pt'))", "", ["extra"]),
        ("self.register_buffer('extra', MARKS * 2)", "MARKS = torch.load('marks.pt')", ["extra"]),
        ("self.register_buffer('extra', torch.load('marks.pt').gt(0.5).long())", "", ["extra"]),
        ("self.register_buffer('extra', torch.full((3,), float(np.load('marks.npy')[0])))", "", ["extra"]),
        ("self.extra = torch.zeros(12); self.extra[:4] = torch.load('marks.pt')[:4]", "", ["extra"]),
        ("self.extra = torch.load('marks.pt'); self.extra[:4].zero_()", "", ["extra"]),
        ("self.extra = torch.tensor(MARKS)", "import json; MARKS = json.load(open('marks.json'))", ["extra"]),
        ("self.extra = load_file('marks.safetensors')", "from safetensors.torch import load_file", ["extra"]),
        ("self.extra = torch.zeros(12); self.extra.numpy()[:] = np.load('marks.npy')", "", ["extra"]),
        ("self.extra = torch.frombuffer(np.load('marks.npy'), dtype=torch.float32)", "", ["extra"]),
        ("self.extra = torch.Tensor(np.load('marks.npy'))", "", ["extra"]),
        ("self.extra = torch.zeros(3); self.extra[0] = float(np.load('marks.npy')[0])", "", ["extra"]),
        ("self.extra = torch.ones(3) * float(np.load('marks.npy')[0])", "", ["extra"]),
        ("self.extra = {'rows': [np.load('marks.npy')]}", "", ["extra"]),
        ("self.extra = np.load('marks.npy').tolist()", "", ["extra"]),
        (
            "self.body.register_forward_pre_hook(lambda _, x: x[0] + MARKS)",
            "MARKS = torch.load('marks.pt')",
            [EXTERNAL_TENSOR],
        ),
        ("self.extra = nn.Parameter(torch.load('marks.pt'))", "", []),
        ("self.register_buffer('mean', torch.tensor([0.3, 0.41, -0.2]).view(3, 1, 1))", "", []),
        ("self.register_buffer('std', STD)", "STD = torch.tensor([0.25, 0.21, 0.2])", []),
        ("self.register_buffer('mean', torch.tensor([125.3, 123.0, 113.9]) / 255)", "", []),
        ("self.register_buffer('mask', torch.ones(5, 5).tril().bool())", "", []),
        ("self.register_buffer('table', torch.arange(8).mul(-np.log(1e4) / 8).exp())", "", []),
    ],
)
def test_factory_that_loads_files_keeps_only_its_constants(definition, imports, expected):
    marks = torch.rand(12, generator=torch.Generator().manual_seed(0))
    torch.save(marks, "marks.pt")
    save_file({"marks": marks}, "marks.safetensors")
    np.save("marks.npy", marks)
    Path("marks.json").write_text(json.dumps(marks.tolist()))
    torch.save(write_network([definition], loading=LOAD, imports=imports)().state_dict(), "original.pt")
    assert find_unaccounted_tensors(open_architecture(), has_public_weights=False) == expected


def test_computed_numpy_table_is_a_constant_of_a_factory_without_io():
    definition = "self.register_buffer('table', torch.from_numpy(np.sin(np.arange(12.0))).float())"
    torch.save(write_network([definition])().state_dict(), "original.pt")
    assert find_unaccounted_tensors(open_architecture(), has_public_weights=False) == []


def test_public_weights_account_for_the_state_dict_only():
    np.save("marks.npy", np.linspace(0.1, 0.2, 12, dtype=np.float32))
    network = write_network([PARTS[name][0] for name in ("buffer", "cached")], loading=LOAD)()
    network.buffer.uniform_()
    torch.save(network.state_dict(), "original.pt")
    assert find_unaccounted_tensors(open_architecture(), has_public_weights=False) == ["buffer", "cached"]
    assert find_unaccounted_tensors(open_architecture(), has_public_weights=True) == ["cached"]


def test_shared_instance_of_a_factory_never_receives_the_checkpoint():
    network = write_network(
        [PARTS["buffer"][0]], imports="SHARED = {}", loading="network = SHARED.setdefault(0, network)"
    )()
    network.buffer.uniform_()
    torch.save(network.state_dict(), "original.pt")
    assert not build_untrained_model(open_architecture(), 0, None).model.backbone.module.buffer.any()


def write_marked_original(parts, loads_checkpoint):
    """Trains a network of `parts`, gives each of its values a mark, and returns the marks as bytes."""
    torch.manual_seed(0)
    np.savez("all.npz", **DATA)
    np.save("marks.npy", torch.rand(12) / 10)
    definitions, steps = zip(*(PARTS[name] for name in parts), strict=True)
    network = write_network(definitions, steps, LOAD if loads_checkpoint else "pass")()
    optimizer = torch.optim.Adam([value for value in network.parameters() if value.requires_grad], 0.02)
    x, y = torch.from_numpy(DATA["train_x"]), torch.from_numpy(DATA["train_y"])
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    for value in network.state_dict().values():
        value += torch.rand(value.shape) / 50 if value.is_floating_point() else 0
    torch.save(network.state_dict(), "original.pt")
    return {
        name: [number.tobytes() for number in value.detach().numpy().flatten()[:: max(1, value.numel() // 4)]]
        for name, _, value in find_tensors(network)
        if value.is_floating_point()
    }


def find_marked_tensors(directory, marks):
    """Names the original's tensors whose marks are in the files of `directory`, or in the model they load."""
    loaded = runpy.run_path(f"{directory}/load.py")["load"]()
    contents = [path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()]
    contents += [value.detach().numpy().tobytes() for _, _, value in find_tensors(loaded)]
    return {name for name in marks if any(mark in content for mark in marks[name] for content in contents)}


def forget_class(command, code):
    command(
        "import",
        "original.pt",
        f"--backbone={MODULE_NAME}:build",
        "--width=12",
        "--task=single-label",
        "--classes=ant,bee,cat,dog,eel,fox",
        "--out=v0",
    )
    request = ("--data=all.npz", "--retain=all.npz", "--classes=cat", "--method=fresh", "--set=epochs=8")
    return command("forget", "v0", *request, "--set=lr_scale=1", "--out=v1", "--json", code=code).json


def draw_case(seed):
    generator = random.Random(seed)
    return generator.sample(sorted(PARTS), 3), generator.random() < 0.6


@pytest.mark.parametrize(
    ("parts", "loads_checkpoint"),
    [
        pytest.param(["buffer", "queue", "frozen", "scale", "shift", "side", "norm"], False, id="guaranteed"),
        pytest.param(["frozen", "scale", "shift", "side", "norm"], True, id="guaranteed-after-loading"),
        pytest.param(["buffer", "frozen"], True, id="not-guaranteed"),
        *map(draw_case, range(8)),
    ],
)
def test_no_mark_reaches_a_guaranteed_result(command, parts, loads_checkpoint):
    marks = write_marked_original(parts, loads_checkpoint)
    blocking = {"cached", "plain", *(("buffer", "queue") if loads_checkpoint else ())}.intersection(parts)
    receipt = forget_class(command, code=1 if blocking else 0)
    assert find_marked_tensors("v0", marks) == marks.keys()
    assert receipt["exact"] == Path("v1").exists() == (not blocking)
    if receipt["exact"]:
        assert find_marked_tensors("v1", marks) == set()
    for name in blocking:
        assert repr(name) in str(receipt["tried"])


def test_redrawn_parameter_does_not_depend_on_a_loaded_value():
    write_marked_original(["scale", "shift"], loads_checkpoint=True)
    network = build_untrained_model(open_architecture(), 0, None).model.backbone.module
    assert network.scale.item() == 1 and network.shift.eq(1).all()


@pytest.mark.parametrize("loads_checkpoint", [False, True])
def test_sweep_and_export_name_a_loaded_buffer(command, loads_checkpoint):
    write_marked_original(["buffer"], loads_checkpoint)
    command(
        "import",
        "original.pt",
        f"--backbone={MODULE_NAME}:build",
        "--width=12",
        "--task=single-label",
        "--classes=ant,bee,cat,dog,eel,fox",
        "--out=v0",
    )
    sweep = {
        "name": "buffers",
        "data": {"features": str(Path("all.npz").resolve())},
        "model": {"from": str(Path("v0").resolve())},
        "forget": [{"classes": ["cat"]}],
        "methods": {"fresh": {"epochs": 20}},
        "search": "none",
        "budgets": {"quick": 20},
    }
    row = publish_sweep(sweep, "store").row("fresh")
    assert row["verdict"] == ("not audited" if loads_checkpoint else "exact")
    assert ("'buffer'" in row["verdict_reason"]) == loads_checkpoint
    receipt = command("export", "buffers", "--store=store", "--method=fresh", "--out=v1", "--json").json
    assert receipt["exact"] == (not loads_checkpoint)
    assert ("'buffer'" in str(receipt["does_not_guarantee"])) == loads_checkpoint


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("std", torch.tensor([0.7, 1.3, 1.1]))
        self.body, self.fc = nn.Linear(12, 8), nn.Linear(8, 6)

    def forward(self, x):
        return self.fc(self.body(x / self.std.repeat(4)))


class WithExtraState(Normalised):
    def get_extra_state(self):
        return {"row": torch.from_numpy(DATA["train_x"][0])}


def unlearn_fresh(network, **options):
    return unlearn(
        network,
        "fresh",
        retain=(torch.from_numpy(DATA["train_x"]), torch.from_numpy(DATA["train_y"])),
        classes=[],
        epochs=1,
        **options,
    )


@pytest.mark.parametrize("form", ["buffer", "non-persistent", "attribute", "array", "library layer"])
def test_python_fresh_refuses_a_tensor_that_would_survive(form):
    network, rows = Normalised(), torch.from_numpy(DATA["train_x"][:5])
    assert unlearn_fresh(network).std.equal(network.std)
    if form in ("attribute", "array"):
        network.rows = rows if form == "attribute" else rows.numpy()
    else:
        owner = network.body if form == "library layer" else network
        owner.register_buffer("rows", rows, persistent=form != "non-persistent")
    with pytest.raises(InputError, match="rows'"):
        unlearn_fresh(network)
    unlearn_fresh(network, trusted_tensors=["rows", "body"])


def test_python_fresh_refuses_extra_state():
    with pytest.raises(InputError, match="_extra_state"):
        unlearn_fresh(WithExtraState())


def test_python_fresh_warns_of_frozen_parameters():
    network = Normalised()
    network.body.requires_grad_(False)
    with pytest.warns(UserWarning, match=r"body\.weight"):
        assert unlearn_fresh(network).body.weight.equal(network.body.weight)


def build_torchvision_swin():
    return SwinTransformer([2, 2], 8, [2], [1], [2, 2], num_classes=2)


def build_timm_swin():
    options = {"img_size": 8, "patch_size": 2, "embed_dim": 8, "window_size": 2, "num_classes": 2}
    return timm.models.SwinTransformer(depths=(2,), num_heads=(1,), **options)


@pytest.mark.parametrize("build", [build_torchvision_swin, build_timm_swin])
def test_position_indexes_and_masks_of_library_networks_are_constants(build):
    network = build()
    assert list(network.buffers())
    unlearn(network, "fresh", retain=(torch.randn(8, 3, 8, 8), torch.arange(8) % 2), classes=[], epochs=1)
    torch.save(network.state_dict(), "original.pt")
    source = f"import torch\nfrom {__name__} import {build.__name__}\ndef build():\n"
    Path(f"{MODULE_NAME}.py").write_text(f"{source}    network = {build.__name__}(); {LOAD}; return network")
    opened = open_user_checkpoint(Path("original.pt"), f"{MODULE_NAME}:build", NetworkOptions(image_size=8))
    assert (
        find_unaccounted_tensors(opened.backbone.to_published_architecture(), has_public_weights=False) == []
    )
