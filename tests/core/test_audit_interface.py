"""`unlearn_core.audit` on a caller's own modules."""

import copy
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

from tests.support.patterns import small_network, split_pattern_tensors, train_plain_module
from unlearn_core import InputError, audit
from unlearn_core.audits import findings
from unlearn_core.pipeline import pair_audit
from unlearn_core.pipeline.auditing import ControlTrainer

(X, Y), UNSEEN = split_pattern_tensors()
DATA = {"forget": (X[Y == 2], Y[Y == 2]), "retain": (X[Y != 2], Y[Y != 2]), "unseen": UNSEEN}


def wide_network():
    return nn.Sequential(nn.Linear(192, 128), nn.ReLU(), nn.Linear(128, 6))


@cache
def train_models():
    before = train_plain_module(small_network, X, Y, seed=0)
    hidden = copy.deepcopy(before)
    hidden[-1].bias.data[2] = -1e4
    return before, hidden, train_plain_module(small_network, *DATA["retain"], seed=1)


def test_masked_class_is_recoverable_without_side_effects():
    before, hidden, _ = train_models()
    hidden = copy.deepcopy(hidden).train().requires_grad_(False)
    weights, state = copy.deepcopy(hidden.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        result = audit(before, hidden, **DATA)
    assert result["verdict"] == "recoverable" and result["attacks"]["few-shot"]["residual"] > 0.7
    assert state.equal(torch.get_rng_state()) and hidden.training and not hidden[0].weight.requires_grad
    assert all(tensor.equal(weights[name]) for name, tensor in hidden.state_dict().items())


def test_retrained_model_passes_only_with_controls():
    before, _, retrained = train_models()
    assert audit(before, retrained, **DATA, retrained=retrained)["verdict"] == "no recovery found"
    assert audit(before, retrained, **DATA, controls=False)["verdict"] == "inconclusive"


def test_pretrained_backbone_is_exempt_only_if_declared():
    public = train_models()[0][:-1]

    def train_head(x, y):
        with torch.no_grad():
            features = public(x)
        return nn.Sequential(public, train_plain_module(lambda: nn.Linear(24, 6), features, y, seed=0))

    before, after = train_head(X, Y), train_head(*DATA["retain"])
    assert audit(before, after, **DATA)["verdict"] == "recoverable"
    result = audit(before, after, **DATA, pretrained=public)
    assert "output" in result["attacks"] and "few-shot" not in result["attacks"]


def test_sample_request_runs_membership_attack():
    before = train_models()[0]
    result = audit(before, before, forget=(X[:200], Y[:200]), retain=(X[200:], Y[200:]), unseen=UNSEEN)
    assert "membership" in result["attacks"] and result["verdict"] != "no recovery found"


def test_remaining_group_is_named():
    y = torch.cat([(Y[:120] + 1 + torch.arange(120) // 6 % 5) % 6, Y[120:]])
    is_kept = torch.arange(len(y)) >= 108
    before, after = (
        train_plain_module(wide_network, X[rows], y[rows], seed)
        for seed, rows in enumerate((y >= 0, is_kept))
    )
    data = {"forget": (X[:120], y[:120]), "retain": (X[120:], y[120:]), "unseen": UNSEEN}
    result = audit(before, after, **data, groups=torch.arange(120) // 12)
    assert (result["verdict"], result["groups"]["found"]) == ("recoverable", ["9"])


@pytest.mark.parametrize(
    ("model_index", "max_residual", "expected_epochs", "code"),
    [
        pytest.param(1, 0.25, [3], "attack_found", id="hidden"),
        pytest.param(2, 1.0, [3, 12], "nothing_found", id="retrained"),
        pytest.param(2, -9.0, [3, 12, 60], "within_noise", id="in doubt"),
    ],
)
def test_controls_lengthen_only_while_in_doubt(monkeypatch, model_index, max_residual, expected_epochs, code):
    epochs, train_controls = [], ControlTrainer.train_controls

    def record_and_train(trainer, *args):
        epochs.append(trainer.epochs)
        return train_controls(replace(trainer, epochs=4), *args)

    monkeypatch.setattr(ControlTrainer, "train_controls", record_and_train)
    monkeypatch.setattr(pair_audit, "MIN_SCREENING_ROWS", 0)
    monkeypatch.setattr(findings, "MAX_RESIDUAL", max_residual)
    result = audit(train_models()[0], train_models()[model_index], **DATA, trained_epochs=60)
    assert (result["verdict_code"], epochs) == (code, pytest.approx(expected_epochs))


def test_misleading_input_is_rejected():
    before, hidden, retrained = train_models()
    for pair, options, message in (
        ((hidden, before), {}, "does not know the class 2"),
        ((before, hidden), {"retrained": [hidden]}, "contaminated_control"),
        ((before, hidden), {"retrained": hidden, "controls": False}, "cannot be left out"),
        ((before, retrained), {"pretrained": before}, "start_is_model"),
        ((before, retrained), {"pretrained": {"other": torch.ones(1)}}, "start_of_other_network"),
        ((before, retrained), {"control_epochs": 0}, "above 0"),
        ((before, retrained), {"trained_epochs": -1}, "above 0"),
        ((before, retrained), {"groups": ["one"]}, "invalid_value"),
        ((before, nn.Linear(192, 5)), {}, "5 outputs"),
    ):
        with pytest.raises(InputError, match=message):
            audit(*pair, **DATA, **options)
