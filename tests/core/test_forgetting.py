"""Forgetting without collapse, by a coarse search of each method's own default space on handwritten digits.

FTN, LSPN and EMMN are left out: they fail in the papers too.
"""

import pytest

from unlearn_core.methods import METHODS, SearchSpaceContext

from .model_fixtures import CLASS_3_REQUEST, HEADS, MULTI_CLASS_REQUEST

# The option that is searched, and values from the default space for the others.
SEARCH_OPTIONS = {
    "ftr": ("lr", {"weight_decay": 3e-3}),
    "lspr": ("lr", {"gamma": 3e-3}),
    "unsir": ("impair_lr", {"noise_size": 16, "noise_steps": 3}),
    "salun-zg": ("lr", {"noise_size": 16, "noise_steps": 3, "sparsity": 0.1}),
    "boundary-shrink": ("lr", {"epsilon": 0.3}),
    "neggrad-plus": ("lr", {"beta": 0.9}),
    "jit": ("lr", {"draws": 3}),
    "ssd": ("alpha", {"dampening": 0.1}),
    "iu": ("alpha", {"fisher_samples": 50}),
}
METHOD_HEADS = {
    **dict.fromkeys(["pulse", "salun", "bad-teacher", "neggrad-plus", "scrub", "random-labels"], HEADS),
    **dict.fromkeys(["ga", "ftr", "iu", "ssd", "boundary-shrink"], HEADS),
    "lspr": ("sfx-ce", "cos-ce", "orc-ce", "msl-mse"),
    "unsir": ("sfx-ce", "msl-mse"),
    "salun-zg": ("sfx-ce", "cos-ce", "orc-mse"),
    "jit": ("cos-ce", "orc-mse", "msl-mse"),
}


def can_forget(fixture, name, head, request, on_features):
    """Whether some setting leaves at most 5% on the forget set, and costs at most 10 points on the rest."""
    method_class, (option, fixed) = METHODS[name], SEARCH_OPTIONS.get(name, ("lr", {}))
    if not on_features:  # at the default batch size, an epoch on so few images is only two steps
        fixed = {**fixed, "batch_size": 32}
    forget_fraction = len(fixture.train.divide(request).forget) / len(fixture.train.rows)
    domain = method_class.space(
        SearchSpaceContext(head, on_features=on_features, budget=5, forget_share=forget_fraction)
    )[option]
    requested_values = {"epochs": [1, 2, 3, 4, 5]} if "epochs" in method_class.read_off else {}
    min_retain_accuracy = fixture.build_trial_context(request).build_scorer(0).original_retain - 0.1
    assert min_retain_accuracy > 0.75
    if option in method_class.read_off:
        trials = [(method_class(**fixed), {option: domain.build_grid(0)})]
    else:
        trials = [
            (method_class(**fixed, **{option: value}), requested_values)
            for value in reversed(domain.build_grid(25))
        ]
    return any(
        point["forget_acc"] <= 0.05 and point["val_retain_acc"] >= min_retain_accuracy
        for method, values in trials
        for point in fixture.build_trial_context(request).run_trial(method, values)["points"]
    )


@pytest.mark.parametrize(
    ("name", "head"), [(name, head) for name, heads in METHOD_HEADS.items() for head in heads]
)
def test_one_class_on_features(features, name, head):
    assert can_forget(features(head), name, head, CLASS_3_REQUEST, on_features=True)


@pytest.mark.parametrize("name", ["pulse", "random-labels", "salun", "neggrad-plus", "scrub", "unsir"])
def test_several_classes_on_features(features, name):
    assert can_forget(features("sfx-ce"), name, "sfx-ce", MULTI_CLASS_REQUEST, on_features=True)


@pytest.mark.parametrize("name", ["random-labels", "bad-teacher", "neggrad-plus", "scrub"])
def test_one_class_on_a_full_network(network, name):
    assert can_forget(network("orc-mse"), name, "orc-mse", CLASS_3_REQUEST, on_features=False)


def test_ssd_alpha_range_exceeds_size_ratio_for_classes():
    """The best α for one class of ten lies near 30 with a linear head."""
    upper_bounds = [
        METHODS["ssd"].space(SearchSpaceContext(kind=kind))["alpha"].max for kind in ("classes", "samples")
    ]
    assert upper_bounds == [round(1 / (0.1**2 + 0.1 * 0.9 / 64)), 10]
