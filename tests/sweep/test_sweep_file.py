import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestration
from orchestration.config import document
from tests.support.sweeps import build_sweep_plan
from unlearn_core import InputError

SWEEP_YAML = """\
name: mistakes
data: {features: FEATURES}
model:
  neck: 24
  head: sfx-ce
forget:
  - classes: [cat]
methods:
  ga:
    lr: {min: 1e-5, max: 1e-1, log: true}
  pulse: {}
search: {trials: 4}
"""


@pytest.fixture
def plan_of(tmp_path, features):
    def build_plan(*overrides, old="", new="", more="", encoding="utf-8"):
        text = (SWEEP_YAML.replace(old, new) + more).replace("FEATURES", str(features))
        (tmp_path / "sweep.yaml").write_bytes(text.encode(encoding))
        return build_sweep_plan(tmp_path / "sweep.yaml", tmp_path / "store", *overrides)

    return build_plan


def get_search_space(plan, method, budget="quick", table=0):
    return next(
        cell.space for cell in plan.tables[table].cells if (cell.method, cell.budget) == (method, budget)
    )


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("search:", "serach:", 12, "unknown key 'serach'; the nearest is 'search'"),
        ("  neck", "  nek", 4, "the nearest is 'neck'"),
        ("trials", "trails", 12, "the nearest is 'trials'"),
        ("sfx-ce", "sfx_ce", 5, "the nearest is 'sfx-ce'"),
        ("pulse", "plse", 11, "unknown method 'plse'; the nearest is 'pulse'"),
        ("    lr:", "    lrr:", 10, "the nearest is 'lr'"),
        ("[cat]", "[catt]", 7, "unknown class 'catt'; the nearest is 'cat'"),
        ("[cat]", "[6]", 7, "numbered 0 to 5"),
        ("min: 1e-5", "min: 1", 10, "the range is empty"),
        ("min: 1e-5", "min: 0", 10, "needs min above 0"),
        ("min: 1e-5", "mn: 1e-5", 10, "the nearest is 'min'"),
        ("min: 1e-5, max: 1e-1, log: true", "min: -1, max: 1", 10, "greater than or equal to 0"),
        ("min: 1e-5, max: 1e-1, log: true", "values: []", 10, "must not be empty"),
        ("{min: 1e-5, max: 1e-1, log: true}", "[0.1, 0.2]", 10, "{values: ["),
        ("{min: 1e-5, max: 1e-1, log: true}", ".nan", 10, "finite"),
        ("pulse: {}", "pulse: {epochs: {min: 1, max: 2.5}}", 11, "valid integer"),
        ("pulse: {}", "pulse: {alpha: atuo}", 11, "'auto'"),
        ("pulse: {}", "ga: {}", 11, "'ga' is repeated; it is also at"),
        ("pulse: {}", "original: {use: ga}", 11, "is taken"),
        ("pulse: {}", "mine: {use: 'absent:Mine'}", 11, "there is no module 'absent'"),
        ("FEATURES", "sweep.yml", 2, "the nearest is 'sweep.yaml'"),
        ("neck: 24", "neck: wide", 4, "valid integer, not 'wide'"),
        ("neck: 24", "backbone: resnet18", 4, "needs_images"),
        ("neck: 24", "projection: {post_hoc: 5}", 4, "less than or equal to 1"),
        ("neck: 24", "train: {augment: crop}", 4, "needs_images"),
        ("  neck: 24", "\tneck: 24", 4, "invalid_yaml"),
        ("{trials: 4}", "none", 10, "invalid_search_space"),
        ("name: mistakes\n", "", 1, "'name' is required"),
        ("search: {trials: 4}", "seeds: [1, 1]", 12, "a seed is repeated"),
        ("search: {trials: 4}", "compare: {model.haed: [sfx-ce]}", 12, "the nearest is 'head'"),
        (
            "search: {trials: 4}",
            "rules: [{when: {model.head: cos-mes}, set: {seeds: 1}}]",
            12,
            "the nearest is 'cos-mse'",
        ),
        (
            "search: {trials: 4}",
            "rules: [{when: {budget: quik}, set: {methods.ga.lr: 1}}]",
            12,
            "the nearest is 'quick'",
        ),
        (
            "search: {trials: 4}",
            "rules: [{when: {scenario: clases}, set: {methods.ga.lr: 1}}]",
            12,
            "nearest is 'classes'",
        ),
        ("search: {trials: 4}", "rules: [{when: {}, set: {methods.gaa.lr: 1}}]", 12, "the nearest is 'ga'"),
        (
            "search: {trials: 4}",
            "rules: [{when: {budget: quick}, set: {methods.ga.rl: 1}}]",
            12,
            "unknown key 'rl'",
        ),
        (
            "search: {trials: 4}",
            "rules: [{when: {budget: quick}, set: {model.neck: 8}}]",
            12,
            "rule_scope",
        ),
    ],
)
def test_error_names_file_line_and_fix(plan_of, tmp_path, old, new, line, message):
    with pytest.raises(InputError) as error:
        plan_of(old=old, new=new)
    assert str(error.value).startswith(f"{tmp_path / 'sweep.yaml'}:{line}: ")
    assert message == error.value.code or message in str(error.value)


def test_override_error_names_override(plan_of):
    with pytest.raises(InputError, match=r"^override 'search.trails=3': .*nearest is 'trials'"):
        plan_of("search.trails=3")
    with pytest.raises(InputError, match="malformed_option"):
        plan_of("trials")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_windows_encodings_parse_identically(plan_of, encoding, newline):
    assert get_search_space(plan_of(old="\n", new=newline, encoding=encoding), "ga") == get_search_space(
        plan_of(), "ga"
    )


def test_overrides_index_lists_and_replace_scalars(plan_of):
    plan = plan_of(
        "forget.0.classes=[dog]", "search=none", "search.trials=2", "methods.ga.lr=1e-3", "model.neck=none"
    )
    assert plan.tables[0].scenario.request_names == ["dog"]
    assert plan.tables[0].search.trials == 2
    assert plan.tables[0].models.architecture.neck is None
    assert get_search_space(plan, "ga").fixed == {"lr": 1e-3}


RULES_YAML = """\
compare: {model.head: [sfx-ce, cos-mse], model.neck: [8, none]}
rules:
  - {when: {model.head: cos-mse}, set: {methods.ga.lr: 0.5, model.train.epochs: 2}}
  - {when: {model.head: cos-mse, budget: quick, model.neck: none}, set: {methods.ga.lr: 0.25}}
  - {when: {model.projection: joint, method: [pulse]}, set: {methods.pulse.batch_size: 7}}
"""


def test_rules_apply_in_order_to_matching_cells(plan_of):
    plan = plan_of(more=RULES_YAML)
    assert [tuple(table.axes.values()) for table in plan.tables] == [
        (head, neck) for head in ("sfx-ce", "cos-mse") for neck in (8, "none")
    ]
    learning_rates = [
        [get_search_space(plan, "ga", budget, table).fixed.get("lr") for budget in ("quick", "optimum")]
        for table in range(4)
    ]
    assert learning_rates == [[None, None], [None, None], [0.5, 0.5], [0.25, 0.5]]
    assert [table.models.recipes[0].epochs == 2 for table in plan.tables] == [False, False, True, True]
    assert get_search_space(plan, "pulse").fixed == {"batch_size": 7}, "a rule matches a default value too"


def test_override_takes_precedence(plan_of):
    plan = plan_of("model.head=cos-mse", "methods.ga.lr=0.125", more=RULES_YAML)
    assert [table.axes for table in plan.tables] == [{"model.neck": 8}, {"model.neck": "none"}]
    assert get_search_space(plan, "ga", table=1).fixed == {"lr": 0.125}
    assert {cell.method for cell in plan_of("methods=[ftr]", more=RULES_YAML).cells} == {
        "original",
        "retrain",
        "ftr",
    }


def test_override_takes_precedence_over_parent_and_child_keys(plan_of):
    compare_yaml = (
        "compare: {model.train: [{epochs: 5, lr: 0.1}, {epochs: 6, lr: 0.2}], "
        "data.features: [a.npz, b.npz]}\n"
    )
    recipes = [
        table.models.recipes[0]
        for table in plan_of(
            "model.train.epochs=1",
            "data.name=digits",
            "model.backbone=small-cnn",
            "forget.0.classes=1",
            more=compare_yaml,
        ).tables
    ]
    assert [(recipe.epochs, recipe.lr) for recipe in recipes] == [(1, 0.1), (1, 0.2)]
    rule = "rules: [{when: {}, set: {methods.ga.lr: 0.5, methods.ga.batch_size: 7, search.trials: 9}}]\n"
    plan = plan_of("methods.ga={lr: 0.25}", "search=none", more=rule)
    assert (get_search_space(plan, "ga").fixed, plan.tables[0].search) == ({"lr": 0.25, "epochs": 1}, None)
    assert get_search_space(plan_of("methods={ga: {lr: 0.25}}", more=rule), "ga").fixed == {
        "lr": 0.25,
        "batch_size": 7,
    }


@pytest.mark.parametrize(
    ("extra_yaml", "cause"),
    [
        ("compare: {model.neck: [8, 9]}\nrules: [{when: {}, set: {model.neck: 3}}]", "compared_key"),
        ("rules: [{when: {method: ftr}, set: {methods.ga.lr: 1}}]", "unknown method 'ftr'"),
        (
            "budgets: {fast: 2}\nrules: [{when: {budget: quick}, set: {methods.ga.lr: 1}}]",
            "unknown budget 'quick'",
        ),
        (
            "rules: [{when: {}, set: {methods.pulse: {use: ftr, retain: {min: 0.1, max: 100}}}}]",
            "whole number of samples",
        ),
    ],
)
def test_conflicting_rules_and_ranges_are_rejected(plan_of, extra_yaml, cause):
    with pytest.raises(InputError, match=cause):
        plan_of(more=extra_yaml)


def test_selecting_methods_preserves_options_and_labels(plan_of):
    methods = "  gentle: {use: ga, lr: 0.01, batch_size: 7}\n  pulse: {batch_size: 9}"

    def get_fixed_options(label, *overrides, more=""):
        plan = plan_of(*overrides, old="  pulse: {}", new=methods, more=more)
        assert {cell.method for cell in plan.cells} == {"original", "retrain", label}
        return [get_search_space(plan, label, table=index).fixed for index in range(len(plan.tables))]

    assert get_fixed_options("pulse", "methods=[pulse]") == [{"batch_size": 9}]
    assert get_fixed_options("gentle", "methods=gentle") == [{"lr": 0.01, "batch_size": 7}]
    assert get_fixed_options("gentle", "methods=[{gentle: {lr: 0.5}}]") == [{"lr": 0.5, "batch_size": 7}]
    assert get_fixed_options("gentle", "methods={gentle: {use: ftr}}") == [{}]
    rule = "rules: [{when: {}, set: {methods.gentle.lr: 0.2, methods.gentle.batch_size: 3}}]\n"
    assert get_fixed_options("gentle", "methods.gentle.lr=0.5", "methods=[gentle]", more=rule) == [
        {"lr": 0.5, "batch_size": 3}
    ]
    compared = get_fixed_options(
        "gentle", "methods=[gentle]", more="compare: {methods.gentle.lr: [0.1, 0.2]}"
    )
    assert [options["lr"] for options in compared] == [0.1, 0.2]


def test_label_can_alias_method(plan_of):
    plan = plan_of("methods={alone: {use: bad-teacher, retain: 0}, bad-teacher: {}}")
    assert [
        get_search_space(plan, label).build_method({}).get_required_data()
        for label in ("alone", "bad-teacher")
    ] == [
        ("forget",),
        ("forget", "retain"),
    ]


def test_evaluated_epochs_stay_within_budget(plan_of):
    plan = plan_of(
        "methods={ga: {}, listed: {use: ga, epochs: {values: [2, 10, 30]}}, long: {use: ga, epochs: 5}}"
    )
    assert [get_search_space(plan, "ga", budget).read_off["epochs"] for budget in ("quick", "optimum")] == [
        [1, 2, 3],
        list(range(1, 21)),
    ]
    assert [
        get_search_space(plan, "listed", budget).read_off["epochs"] for budget in ("quick", "optimum")
    ] == [
        [2],
        [2, 10],
    ]
    assert [cell.not_applicable for cell in plan.cells if cell.method == "long"] == [
        "it needs 5 epochs, and the budget is 3",
        None,
    ]


def test_integer_bounds_of_float_option_give_float_range(plan_of):
    assert (
        not get_search_space(
            plan_of("methods.ga.momentum={min: 0, max: 0.9}", "methods.ga.lr={min: 1, max: 2}"), "ga"
        )
        .sampled["lr"]
        .is_integer
    )


def test_limit_errors_state_limit(plan_of):
    with pytest.raises(InputError, match="limit of 1 MB"):
        plan_of(more="#" * 1_000_000)
    alias_expansion = "a0: &a0 [x, x]\n" + "".join(
        f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25)
    )
    for text in (alias_expansion, "a: &a [*a]\n", "a: " + "[" * 2000 + "]" * 2000):
        with pytest.raises(InputError, match="past the limit"):
            plan_of(more=text)
    with pytest.raises(InputError, match="limit of 1,000,000 evaluations"):
        plan_of("search.trials=300000")


def test_plan_counts_work_and_writes_nothing(sweep, tmp_path):
    plan = orchestration.plan(sweep, store=tmp_path / "store")
    # Two packs and splits; three models and four measurements; 4 trials on 2 requests and 2 finals, twice.
    assert plan["work"] == {"stored": 0, "pending": 4 + 7 + 2 * (4 + 1 + 2)}
    assert [cell["status"] for cell in plan["cells"]] == ["pending"] * 4
    assert not (tmp_path / "store").exists()


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
strings = st.text(st.characters(min_codepoint=32, max_codepoint=0xD7FF), max_size=8).filter(
    lambda text: text != "<<"
)
trees = st.recursive(
    scalars | strings, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3)
)


@given(trees)
def test_json_round_trips(tree):
    assert document.parse_document(json.dumps(tree), "test", None).to_plain() == tree


@given(st.text("ab:-[]{},&*!|>'\"#%@ \n\t01.e?<", max_size=24))
def test_any_text_parses_or_raises_input_error(text):
    try:
        assert isinstance(document.parse_document(text, "test", None), document.ConfigNode)
    except InputError as error:
        assert str(error).startswith("test: ")


def test_scalar_seeds_value_warns(sweep, tmp_path):
    plan = build_sweep_plan(sweep, tmp_path, "seeds=3", "retrain={seeds: 3}")
    assert plan.sweep.seeds == [3]
    assert "read as one seed" in plan.warnings[0] and "lists only 1" in plan.warnings[1]
    assert not build_sweep_plan(sweep, tmp_path, "seeds=[3]").warnings
