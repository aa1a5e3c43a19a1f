"""The contract of every method: on cached features with each head, and on a full network."""

import copy
from dataclasses import replace

import pytest
import torch

from unlearn_core.methods import METHODS, GradientMethod, Method, SearchSpaceContext
from unlearn_core.methods.context import UndeclaredDataError, compute_uncached
from unlearn_core.pipeline.apply import MethodRun
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.training.checkpointer import TrainingCheckpointer

from .model_fixtures import (
    CLASS_3_REQUEST,
    HEAD_AGNOSTIC_METHODS,
    HEADS,
    MULTI_CLASS_REQUEST,
    SAMPLE_REQUEST,
    SUBCLASS_REQUEST,
    build_fast_method,
    copy_weights,
    find_changed_tensors,
)

READS = {
    **dict.fromkeys(["ftn", "lspn", "emmn", "mask-logits", "drop-output"], frozenset()),
    **dict.fromkeys(
        ["pulse", "pulse-last-layer", "ga", "boundary-shrink", "jit", "delete"], frozenset({"forget"})
    ),
    **dict.fromkeys(["ftr", "lspr", "salun-zg", "unsir", "fresh", "scramble"], frozenset({"retain"})),
    **dict.fromkeys(
        [
            "iu",
            "salun",
            "bad-teacher",
            "ssd",
            "potion",
            "potion-retrain",
            "neggrad-plus",
            "scrub",
            "random-labels",
        ],
        frozenset({"forget", "retain"}),
    ),
}
CLASSES_ONLY = {"ftn", "lspn", "emmn", "salun-zg", "unsir", "mask-logits", "drop-output"}
GRADIENT_METHODS = [
    name for name, method_class in METHODS.items() if issubclass(method_class, GradientMethod)
]
NETWORK = "small-cnn"

every_method = pytest.mark.parametrize("name", HEAD_AGNOSTIC_METHODS)
gradient_methods = pytest.mark.parametrize("name", GRADIENT_METHODS)
every_model = pytest.mark.parametrize("model", [*HEADS, NETWORK])
both_sizes = pytest.mark.parametrize("model", ["cos-mse", NETWORK])


@pytest.fixture
def model_fixture(name, model, features, network):
    if model != NETWORK:
        return features(model).select_first(120)
    fixture = network("orc-mse").select_first(60)
    return fixture if METHODS[name].changes_backbone else fixture.on_features()


class ReadCountingSource:
    """A source that counts how often each row is read."""

    def __init__(self, source):
        self.source, self.shape, self.device = source, source.shape, source.device
        self.counts = torch.zeros(len(source), dtype=torch.long)

    def index_select(self, dim, index):
        self.counts += index.bincount(minlength=len(self.counts))
        return self.source.index_select(dim, index)


def count_row_reads(fixture, method, request=CLASS_3_REQUEST, **options):
    """Returns how often `method` reads each forget row and each retain row."""
    rows = fixture.train.rows
    spy = ReadCountingSource(rows.source)
    replace(fixture, train=replace(fixture.train, rows=replace(rows, source=spy))).unlearn(
        method, request, **options
    )
    covered = fixture.train.get_forget_mask(request)
    return {"forget": spy.counts[rows.index[covered]], "retain": spy.counts[rows.index[~covered]]}


@every_method
@every_model
def test_run_is_deterministic_and_has_no_side_effects(name, model, model_fixture):
    before, data = copy_weights(model_fixture.model), model_fixture.train.rows.source.clone()
    state = torch.get_rng_state()
    first = model_fixture.unlearn(build_fast_method(name))
    assert torch.get_rng_state().equal(state)
    torch.rand(1)  # the caller's random state must not matter
    assert not find_changed_tensors(copy_weights(first), model_fixture.unlearn(build_fast_method(name)))
    assert find_changed_tensors(before, first) and first.is_finite()
    assert not find_changed_tensors(before, model_fixture.model)
    assert all(weight.grad is None and weight.requires_grad for weight in model_fixture.model.parameters())
    assert model_fixture.train.rows.source.equal(data)


@gradient_methods
@pytest.mark.parametrize("model", ["sfx-ce"])
def test_different_seed_gives_different_model(name, model, model_fixture):
    method = build_fast_method(name, batch_size=4)
    assert find_changed_tensors(
        copy_weights(model_fixture.unlearn(method, seed=0)), model_fixture.unlearn(method, seed=1)
    )


@every_method
@every_model
def test_only_declared_data_is_read(name, model, model_fixture):
    # Once whole classes are forgotten, no retained row has a listed label, so there are no suspects to find.
    request = SAMPLE_REQUEST if name == "potion-retrain" else MULTI_CLASS_REQUEST
    reads = count_row_reads(model_fixture, build_fast_method(name), request)
    assert {part for part, counts in reads.items() if counts.any()} == READS[name]
    assert "forget" not in READS[name] or reads["forget"].all()


@gradient_methods
@every_model
def test_passes_stay_within_budget(name, model, model_fixture):
    short, long = TrainingCheckpointer(), TrainingCheckpointer()
    two_epoch_reads, three_epoch_reads = (
        count_row_reads(model_fixture, build_fast_method(name, epochs=epochs), checkpointer=checkpointer)
        for epochs, checkpointer in ((2, short), (3, long))
    )
    forget_passes = 2 if name == "scrub" else 0
    assert (short.passes, long.passes) == (2 + forget_passes, 3 + forget_passes)
    assert (three_epoch_reads["retain"] - two_epoch_reads["retain"]).max() == ("retain" in READS[name])
    if name != "neggrad-plus":  # which pairs every retain row with a forget row
        assert (three_epoch_reads["forget"] - two_epoch_reads["forget"]).max() <= 1


@every_method
@pytest.mark.parametrize("model", ["orc-ce", "orc-mse", NETWORK])
def test_orthonormal_prototypes_are_unchanged(name, model, model_fixture):
    method = build_fast_method(name, **({"weight_decay": 0.1} if name in GRADIENT_METHODS else {}))
    assert model_fixture.unlearn(method).head.weight.equal(model_fixture.model.head.weight)


@pytest.mark.parametrize("name", ["salun", "salun-zg"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@every_model
def test_masked_weights_are_bit_identical_under_decay_and_momentum(name, model, model_fixture, optimizer):
    method = build_fast_method(
        name, sparsity=0.3, lr=0.01, weight_decay=0.1, momentum=0.9, optimizer=optimizer
    )
    result, parts = model_fixture.unlearn(method), model_fixture.train.divide(CLASS_3_REQUEST)
    batch = next((parts.forget if name == "salun" else parts.retain).batches(1000))
    loss = model_fixture.model.eval().loss(batch.x, batch.y)
    saliency = torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, model_fixture.model.get_trainable_parameters())]
    ).abs()
    pairs = zip(
        model_fixture.model.get_trainable_parameters(), result.get_trainable_parameters(), strict=True
    )
    is_unchanged = torch.cat([(before == after).flatten() for before, after in pairs])
    threshold = saliency.quantile(0.3 if name == "salun" else 0.7)
    frozen = saliency < threshold * 0.99 if name == "salun" else saliency > threshold * 1.01
    assert is_unchanged[frozen].all()
    # Decay moves every other weight, unless it is zero.
    decays = torch.cat([weight.flatten() != 0 for weight in model_fixture.model.get_trainable_parameters()])
    assert (is_unchanged & decays).sum() <= round(0.3 * len(is_unchanged)) <= is_unchanged.sum()


@gradient_methods
@pytest.mark.parametrize("model", [NETWORK])
def test_batch_norm_statistics_update_only_in_train_mode(name, model, model_fixture):
    def has_updated_statistics(**options):
        changed_names = find_changed_tensors(
            copy_weights(model_fixture.model), model_fixture.unlearn(build_fast_method(name, **options))
        )
        return any("running_" in tensor for tensor in changed_names)

    assert not has_updated_statistics(bn="frozen")
    assert has_updated_statistics(bn="train") == (name != "pulse")
    trains_by_default = "retain" in READS[name] and name not in ("neggrad-plus", "scrub")
    assert build_fast_method(name).model_dump()["bn"] == ("train" if trains_by_default else "frozen")


@gradient_methods
@both_sizes
def test_intermediate_epoch_equals_shorter_run(name, model, model_fixture):
    method = build_fast_method(name, augment="flip-crop")
    run = model_fixture.run(method, requested_values={"epochs": [2, 3]})
    weights_by_epoch = {
        options["epochs"]: copy_weights(candidates.get_model(0)) for options, candidates in run
    }
    assert not find_changed_tensors(weights_by_epoch[2], model_fixture.unlearn(method))
    assert any(not weights_by_epoch[2][key].equal(weights_by_epoch[3][key]) for key in weights_by_epoch[2])


@pytest.mark.parametrize("name", [*GRADIENT_METHODS, "fresh", "scramble", "potion-retrain"])
@both_sizes
def test_resumed_run_equals_uninterrupted_run(name, model, model_fixture):
    method, saved = build_fast_method(name, epochs=3, augment="flip-crop"), []
    uninterrupted = copy_weights(
        model_fixture.unlearn(
            method, checkpointer=TrainingCheckpointer(save=lambda state: saved.append(copy.deepcopy(state)))
        )
    )
    assert len(saved) >= 3
    for checkpoint in saved:
        # As a file holds them: the layout of channels-last weights is lost.
        stored = replace(checkpoint, tensors={k: v.contiguous() for k, v in checkpoint.tensors.items()})
        assert not find_changed_tensors(
            uninterrupted, model_fixture.unlearn(method, checkpointer=TrainingCheckpointer(resume=stored))
        ), checkpoint.passes


@pytest.mark.parametrize("name", ["pulse", "ga", "scrub", "unsir"])
@pytest.mark.parametrize("model", ["sfx-ce"])
def test_resumed_trial_reports_each_epoch_once(name, model, model_fixture):
    method, requested_values, saved = build_fast_method(name), {"epochs": [1, 2, 3]}, []
    checkpointer = TrainingCheckpointer(save=lambda state: saved.append(copy.deepcopy(state)))
    uninterrupted = model_fixture.build_trial_context(checkpointer=checkpointer).run_trial(
        method, requested_values
    )
    assert [point["options"]["epochs"] for point in uninterrupted["points"]] == [1, 2, 3][name == "unsir" :]
    for checkpoint in saved:
        assert (
            model_fixture.build_trial_context(checkpointer=TrainingCheckpointer(resume=checkpoint)).run_trial(
                method, requested_values
            )
            == uninterrupted
        )


@every_method
@pytest.mark.parametrize("model", ["sfx-ce"])
def test_cache_key_includes_every_relevant_option(name, model, model_fixture):
    """Whatever ran before, a run with a warm cache equals an uncached run."""
    variants = {
        **{"retain": 5, "noise_size": 3, "noise_steps": 2, "noise_penalty": 50.0, "noise_copies": 3},
        **{"fisher_samples": 9, "epsilon": 0.6, "sparsity": 0.2, "batch_size": 8, "temperature": 2.0},
    }
    runs = [
        ({}, CLASS_3_REQUEST),
        ({}, MULTI_CLASS_REQUEST),
        ({}, replace(MULTI_CLASS_REQUEST, items=(3, 7))),
    ]
    runs += [
        ({key: value}, CLASS_3_REQUEST)
        for key, value in variants.items()
        if key in METHODS[name].model_fields
    ]
    cache = {}
    for options, request in runs:

        def compute_cached(name_key, key_fields, per_request, compute, request=request):
            key = (name_key, repr(key_fields), request if per_request else None)
            if key not in cache:
                cache[key] = compute_uncached(name_key, key_fields, per_request, compute)
            return cache[key]

        method = build_fast_method(name, **options)
        assert not find_changed_tensors(
            copy_weights(model_fixture.unlearn(method, request)),
            model_fixture.unlearn(method, request, tensor_cache=compute_cached),
        )


@pytest.mark.parametrize("name", sorted(set(HEAD_AGNOSTIC_METHODS) - CLASSES_ONLY))
@pytest.mark.parametrize(
    "deletion_request", [SAMPLE_REQUEST, SUBCLASS_REQUEST], ids=["samples", "subclasses"]
)
@both_sizes
def test_sample_and_subclass_requests(name, model, model_fixture, deletion_request):
    assert deletion_request.kind in METHODS[name].serves
    result = model_fixture.unlearn(build_fast_method(name), deletion_request)
    assert result.is_finite() and find_changed_tensors(copy_weights(model_fixture.model), result)
    reads = count_row_reads(model_fixture, build_fast_method(name), deletion_request)
    assert {part for part, counts in reads.items() if counts.any()} == READS[name]


def test_classes_only_methods_match_registry():
    assert {
        name for name, method_class in METHODS.items() if method_class.serves == ("classes",)
    } == CLASSES_ONLY


@every_method
def test_default_space_bounds_are_valid_options(name):
    extra_options = {"damage": "noise"} if name == "scramble" else {}  # its default takes no share
    for head in HEADS:
        for kind in METHODS[name].serves:
            for on_features, budget, forget_fraction in [(True, 1, 0.9), (False, 20, 1e-4)]:
                for option, domain in (
                    METHODS[name]
                    .space(SearchSpaceContext(head, kind, on_features, budget, forget_fraction))
                    .items()
                ):
                    for value in domain.build_grid(2):
                        assert getattr(METHODS[name](**{**extra_options, option: value}), option) == value


def test_retain_option_limits_rows_read(features):
    fixture = features("sfx-ce")
    labels = fixture.train.divide(CLASS_3_REQUEST).retain.y
    is_read = count_row_reads(fixture, build_fast_method("ftr", retain=5))["retain"] > 0
    assert labels[is_read].bincount().tolist() == [5, 5, 5, 0, 5, 5, 5, 5, 5, 5]
    assert (count_row_reads(fixture, build_fast_method("ftr", retain=0.5))["retain"] > 0).sum() == (
        len(labels) + 1
    ) // 2
    assert not count_row_reads(fixture, build_fast_method("bad-teacher", retain=0))["retain"].any()


def test_undeclared_data_access_raises(features):
    class UndeclaredReader(Method):
        reads = ("forget",)

        def run(self, task):
            yield task.retain

    with pytest.raises(UndeclaredDataError, match="retain"):
        features("sfx-ce").unlearn(UndeclaredReader())


def test_retain_set_excludes_earlier_requests(features):
    fixture = features("sfx-ce")
    task = MethodRun(
        build_fast_method("ftr"),
        fixture.model,
        UnlearningRequest.from_split(fixture.train, MULTI_CLASS_REQUEST, [CLASS_3_REQUEST]),
        0,
    ).task
    assert task.retain.y.unique().tolist() == list(task.kept_classes) == [0, 1, 4, 5, 6, 8]
