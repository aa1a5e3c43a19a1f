import pytest
import torch

from orchestration.results.notes import collect_notes
from orchestration.store.records import Store
from tests.support.images import write_colour_images
from tests.support.sweeps import build_sweep_plan, get_metric_mean, run_sweep_in_process
from unlearn_core import InputError
from unlearn_core.methods import METHODS

SUPERCLASSES_OVERRIDE = "data.superclasses={insects: [ant, bee], pets: [cat, dog], wild: [eel, fox]}"


def test_several_classes(sweep, tmp_path):
    result = run_sweep_in_process(sweep, tmp_path, "forget=[{classes: [Cat, 3]}]")
    assert result.plan.tables[0].scenario.request_names == ["cat, dog"]
    assert (
        get_metric_mean(result.row("pulse"), "test_forget_acc")
        < 0.1
        < 0.8
        < get_metric_mean(result.row("original"), "test_forget_acc")
    )
    assert {truth for truth, _, _ in result.row("pulse")["idk_confusion"]["cells"]} == {
        "ant",
        "bee",
        "cat",
        "dog",
        "eel",
        "fox",
    }
    assert sum(count for _, _, count in result.row("pulse")["idk_confusion"]["cells"]) == 240


def test_subclasses(sweep, tmp_path):
    result = run_sweep_in_process(
        sweep, tmp_path, SUPERCLASSES_OVERRIDE, "forget=[{subclasses: [dog]}]", "methods=[salun, mask-logits]"
    )
    assert result.plan.tables[0].models.architecture.classes == 3
    assert get_metric_mean(result.row("retrain"), "similar_class_acc") > 0.8
    assert (
        get_metric_mean(result.row("salun"), "test_forget_acc")
        < 0.6
        < 0.8
        < get_metric_mean(result.row("original"), "test_forget_acc")
    )
    assert (result.row("mask-logits")["status"], result.row("mask-logits")["reason"]) == (
        "not_applicable",
        "it serves only requests for classes",
    )


def test_random_samples_have_no_test_forget_set(sweep, tmp_path):
    result = run_sweep_in_process(sweep, tmp_path, "forget=[{random: 50}]")
    assert len(result.plan.tables[0].scenario.requests[0][0].items) == 50
    for row in result.rows:
        assert "test_forget_acc" not in row["metrics"]
        assert get_metric_mean(row, "test_retain_acc") == get_metric_mean(row, "test_acc")


def test_retrained_model_excludes_listed_samples(sweep, arrays, tmp_path):
    sample_ids = [f"row-{row}" for row in range(600) if arrays["train_y"][row] == 2 or row == 0]
    (tmp_path / "ids.csv").write_text("id\n" + "\n".join(sample_ids))
    result = run_sweep_in_process(
        sweep, tmp_path, f"forget=[{{samples: {tmp_path / 'ids.csv'}}}]", "search=none"
    )
    assert (
        get_metric_mean(result.row("retrain"), "forget_acc")
        <= 1 / 91
        < 0.8
        < get_metric_mean(result.row("original"), "forget_acc")
    )
    assert any(
        note.startswith(f"10 of the {len(sample_ids)} samples in ids.csv")
        for note in collect_notes(result.sweep)
    )


def test_sequence_reports_every_step(sweep, tmp_path):
    result = run_sweep_in_process(
        sweep,
        tmp_path,
        "forget=[{sequence: [fox, {classes: [ant]}, bee]}]",
        "methods=[mask-logits, pulse]",
        "search.trials=12",
    )
    assert [row["axes"] for row in result.rows] == [{"step": step} for step in (1, 2, 3) for _ in range(4)]
    latest = [
        get_metric_mean(result.row("original", step=step), "latest_test_forget_acc") for step in (1, 2, 3)
    ]
    assert get_metric_mean(result.row("original", step=3), "test_forget_acc") == pytest.approx(
        sum(latest) / 3
    )
    for step in (1, 2, 3):
        assert get_metric_mean(result.row("mask-logits", step=step), "test_forget_acc") == 0
        assert get_metric_mean(result.row("retrain", step=step), "test_forget_acc") == 0
        assert get_metric_mean(result.row("pulse", step=step), "latest_forget_acc") <= 0.05
    assert result.count("model") == 4


def test_random_fraction_selects_rows_of_its_count(sweep, tmp_path):
    by_fraction, by_count = (
        build_sweep_plan(sweep, tmp_path, f"forget=[{{random: {value}}}]").tables[0].scenario.requests
        for value in (0.1, 54)
    )
    assert by_fraction == by_count and len(by_count[0][0].items) == 54


def test_random_sequence_steps_are_disjoint(sweep, tmp_path):
    ((first, second),) = (
        build_sweep_plan(sweep, tmp_path, "forget=[{sequence: [{random: 200}, {random: 200}]}]")
        .tables[0]
        .scenario.requests
    )
    assert len({*first.items, *second.items}) == 400


def test_every_method_runs_with_default_space(sweep, tmp_path):
    sweep["methods"] = {
        name: {"noise_steps": 2} if "noise_steps" in method_class.model_fields else {}
        for name, method_class in METHODS.items()
    }
    result = run_sweep_in_process(sweep, tmp_path, "forget=[{classes: [dog]}]", "search.trials=2")
    assert not result.scheduler.failures
    assert len(result.rows) == len(METHODS) + 2
    assert {row["status"] for row in result.rows} <= {"ok", "collapsed", "not_applicable"}
    assert [row["method"] for row in result.rows if row["status"] == "not_applicable"] == ["exact"]


def test_shared_work_is_stored_once_with_duration(sweep, tmp_path):
    result = run_sweep_in_process(sweep, tmp_path, "methods=[ssd]")
    shared = [
        Store(tmp_path).get_record(f"shared/{path.stem}") for path in (tmp_path / "records/shared").iterdir()
    ]
    assert sorted(record["inputs"]["name"] for record in shared) == ["everything", "forget", "forget"]
    (setup_seconds,) = [
        record["result"]["seconds"] for record in shared if record["inputs"]["name"] == "everything"
    ]
    assert get_metric_mean(result.row("ssd"), "setup_s") == setup_seconds


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return {
        "name": "images",
        "data": {"folder": str(write_colour_images(tmp_path_factory.mktemp("images")))},
        "model": {"backbone": "small-cnn", "train": {"epochs": 6, "batch_size": 8, "augment": "flip-crop"}},
        "forget": [{"classes": ["green"]}],
        "budgets": {"quick": 2},
        "methods": {"pulse": {"lr": 0.05}, "ftr": {}},
        "search": "none",
    }


def test_full_network_on_image_directory(images, tmp_path):
    result = run_sweep_in_process(images, tmp_path)
    assert get_metric_mean(result.row("original"), "test_acc") == 1
    assert get_metric_mean(result.row("pulse"), "forget_acc") == 0
    store = Store(tmp_path)
    keys = [f"unlearned/{path.stem}" for path in tmp_path.glob("records/unlearned/*")]
    weights_by_method = {
        store.get_record(key)["inputs"]["setting"]["code"]["use"]: store.load_tensors(key) for key in keys
    }
    assert "backbone.0.weight" in weights_by_method["ftr"]
    assert "backbone.0.weight" not in weights_by_method["pulse"]


def test_post_hoc_projection_preserves_other_weights(images, tmp_path):
    result = run_sweep_in_process(
        images, tmp_path, "compare.model.projection=[none, {post_hoc: 0.5}, {post_hoc: 0.2}]", "retrain=false"
    )
    assert result.count("model") == 1
    base_weights, *projected_weights = (
        Store(tmp_path).load_tensors(job.key)
        for job in result.computed
        if job.stage.kind in ("model", "projection")
    )
    for weights in projected_weights:
        assert not torch.equal(weights.pop("projection"), torch.eye(128))
        torch.testing.assert_close(weights, base_weights, rtol=0, atol=0)
    assert [get_metric_mean(row, "setup_s") > 0 for row in result.rows if row["method"] == "pulse"] == [
        False,
        True,
        True,
    ]


def test_feature_cache_is_shared_by_heads_and_seeds(images, tmp_path):
    overrides = ("model.frozen=true", "model.train={epochs: 2}", "retrain=false")
    first = run_sweep_in_process(images, tmp_path, *overrides)
    second = run_sweep_in_process(
        images, tmp_path, *overrides, "model.neck=12", "seeds=[4]", "compare.model.head=[orc-ce, msl-mse]"
    )
    assert (first.count("features"), second.count("features"), second.count("model")) == (2, 0, 2)


def test_changed_image_is_detected(images, tmp_path):
    directory = write_colour_images(tmp_path / "data")
    overrides = (f"data.folder={directory}", "retrain=false", "model.train.epochs=1", "methods=[mask-logits]")
    run_sweep_in_process(images, tmp_path / "store", *overrides)
    (directory / "train/red/000.png").write_bytes((directory / "train/red/001.png").read_bytes())
    assert run_sweep_in_process(images, tmp_path / "store", *overrides).count("model") == 1
    (directory / "test/red/000.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"test/red/000\.png is not a readable image"):
        run_sweep_in_process(images, tmp_path / "store", *overrides)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["forget=[{classes: [0, 1, 2, 3, 4, 5]}]"], "empty_retain_set"),
        (["forget=[{sequence: [0, 1, 2, 3, 4, 5]}]"], "empty_retain_set"),
        (["forget=[{classes: []}]"], "must not be empty"),
        (["forget=[{random: 0}]"], "greater than 0"),
        (["forget=[{random: 1.0}]"], "a fraction below 1, got 1.0"),
        (["forget=[{random: 541}]"], "the model trains on only 540"),
        (["forget=[{classes: [cat, 2]}]"], "'cat' is listed twice"),
        (["forget=[{sequence: [cat, cat]}]"], "already_deleted"),
        (["forget=[{sequence: [cat, {random: 3}]}]"], "mixed_sequence"),
        (["forget=[{subclasses: [cat]}]"], "needs_superclasses"),
        (["forget=[{classes: [cat], random: 3}]"], "exactly one of"),
        (["model.head=orc-mse", "model.neck=5"], "needs a dimension for each class, but there are 5 for 6"),
        (["data.superclasses={a: [ant, bee], b: [cat, dog, eel]}"], "no super-class holds 'fox'"),
        (["data.superclasses={a: [ant, bee, fox], b: [cat, dog, eel, fox]}"], "'fox' is in both"),
        (["retrain=false", "search.objective=retrain_gap"], "needs_retrained_model"),
    ],
)
def test_invalid_request_error_names_cause(sweep, tmp_path, overrides, cause):
    with pytest.raises(InputError, match=cause):
        build_sweep_plan(sweep, tmp_path, *overrides)
