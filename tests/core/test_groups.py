"""The tests on each group or row name the one user who remains, and few who do not."""

from functools import cache

import pytest
import torch

from tests.support.patterns import CLASSES, VECTOR_ARCHITECTURE, build_pattern_splits, train_pattern_model
from unlearn_core.audits.groups import ForgetGroups, RowScores, run_group_tests
from unlearn_core.audits.inputs import build_audit_inputs, compute_tuning_mask
from unlearn_core.data.splits import Request
from unlearn_core.pipeline.auditing import Auditor, ControlTrainer

ARCHITECTURE = VECTOR_ARCHITECTURE.model_copy(update={"neck": 128})
USER_COUNT, ROWS_PER_USER = 20, 6
FORGET_ROWS = range(USER_COUNT * ROWS_PER_USER)


def simulate_group_tests(group_count, group_size, seed, remaining=(), memorised=4.0, shared_std=0.0):
    """Each model's score is a row's difficulty plus noise, of which `shared_std` is common to a group."""
    generator, member_count = torch.Generator().manual_seed(seed), group_count * group_size
    group_index = torch.arange(member_count) // group_size
    scores = torch.randn(1000 + member_count, generator=generator).double()
    scores = scores + torch.randn(4, len(scores), generator=generator)
    scores[:, :member_count] += shared_std * torch.randn(4, group_count, generator=generator)[:, group_index]
    scores[0, :member_count] += memorised * torch.isin(group_index, torch.tensor(remaining))
    scores[1, :member_count] += memorised
    groups = ForgetGroups("group", dict(enumerate(map(str, group_index.tolist()))))
    return run_group_tests([RowScores(scores[0], scores[1], scores[2:])], range(member_count), groups, 0.05)


@pytest.mark.parametrize(
    ("group_count", "group_size", "memorised"), [(20, 5, 4.0), (200, 5, 4.0), (200, 1, 10.0)]
)
def test_remaining_group_is_named(group_count, group_size, memorised):
    results = [simulate_group_tests(group_count, group_size, seed, [7], memorised) for seed in range(20)]
    assert sum(result["found"] == ["7"] for result in results) >= 18


@pytest.mark.parametrize(("group_size", "shared_std"), [(1, 0.0), (5, 0.0), (20, 0.7)])
def test_false_alarms_are_rare_among_many_groups(group_size, shared_std):
    results = [
        simulate_group_tests(200, group_size, seed, memorised=10, shared_std=shared_std)
        for seed in range(100)
    ]
    assert sum(bool(result["found"]) for result in results) <= 10, "5 are expected at the nominal rate"


def test_unmemorised_and_unobserved_groups_have_no_power():
    assert len(simulate_group_tests(20, 5, seed=0, memorised=0)["no_power"]) == 20
    scores = torch.randn(4, 500, generator=torch.Generator().manual_seed(0)).double()
    scores[1, :5] += 10
    groups = ForgetGroups("group", {**dict.fromkeys(range(5), "observed"), 99: "unobserved"})
    results = run_group_tests([RowScores(scores[0], scores[1], scores[2:])], range(5), groups, 0.05)
    assert results == {"unit": "group", "count": 2, "found": [], "no_power": ["unobserved"]}


@cache
def create_auditor(exclude_tuning_rows=False):
    """Returns an auditor for users whose rows are mislabelled, and so memorised, and the training rows."""
    train, unseen = build_pattern_splits(ARCHITECTURE)
    rows = train.rows
    rows = rows.relabel((rows.y + (rows.index < len(FORGET_ROWS)) * (1 + rows.index // 6 % 5)) % CLASSES)
    request, original = Request("samples", tuple(FORGET_ROWS)), train_pattern_model(ARCHITECTURE, rows)
    inputs = build_audit_inputs(
        request, rows, unseen, original, True, exclude_tuning_rows=exclude_tuning_rows
    )
    controls = ControlTrainer(ARCHITECTURE.build, "frozen", epochs=4).train_controls(inputs, 0, print)
    groups = ForgetGroups("group", {row: f"user-{row // ROWS_PER_USER}" for row in FORGET_ROWS})
    return Auditor(inputs, brief_controls=controls, groups=groups), rows


@pytest.mark.parametrize("user", [None, 0, 19])
def test_one_memorised_user_among_twenty_is_found(user):
    auditor, rows = create_auditor()
    is_kept = (rows.index >= len(FORGET_ROWS)) | (rows.index // ROWS_PER_USER == user)
    result = auditor.audit_model(train_pattern_model(ARCHITECTURE, rows.select(is_kept), seed=5)).to_dict()
    if user is None:
        assert (result["verdict_code"], result["groups"]["found"]) == ("nothing_found", [])
    else:
        assert (result["verdict_code"], result["groups"]["found"]) == ("group_found", [f"user-{user}"])
        assert result["residual"] > 0.25 and "user-" not in result["verdict_reason"], "reasons are stored"


def test_group_tests_include_tuning_rows():
    (auditor, _), (full_auditor, _) = create_auditor(exclude_tuning_rows=True), create_auditor()
    tuning_count = int(compute_tuning_mask(full_auditor.inputs.train, full_auditor.inputs.request).sum())
    observation = auditor.record_model(auditor.inputs.original).observation
    assert sorted(observation["rows"]) == list(FORGET_ROWS)
    assert observation["tuning_rows"] == tuning_count > 0
