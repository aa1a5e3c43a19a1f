import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestration.planning.table_jobs import TableJobFactory
from orchestration.store.records import RecordKey
from orchestration.store.sweeps import to_directory_name
from tests.support.sweeps import build_sweep_plan

key_inputs = st.dictionaries(
    st.text(max_size=3), st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)


def compute_final_key(sweep, store, *overrides):
    table = build_sweep_plan(sweep, store, "search=none", "methods={ftr: {}}", *overrides).tables[-1]
    cell = table.cells[-1]
    return (
        TableJobFactory(table)
        .build_final_jobs(cell, table.runs[0], cell.space.build_setting({}))
        .measurement.key
    )


@given(key_inputs, key_inputs)
def test_key_depends_on_content_not_order(first, second):
    assert RecordKey.from_identity("x", first) == RecordKey.from_identity("x", dict(reversed(first.items())))
    is_equal = sorted(map(repr, first.items())) == sorted(map(repr, second.items()))
    assert (RecordKey.from_identity("x", first) == RecordKey.from_identity("x", second)) == is_equal


def test_key_includes_result_affecting_options(sweep, tmp_path):
    overrides = [
        "name=unchanged",
        "data.validation=0.2",
        "model.neck=8",
        "model.projection=none",
        "model.projection={post_hoc: 0.1}",
        "model.head=msl-mse",
        "model.train.lr=0.5",
        "model.train.schedule=cosine",
        "seeds=[1]",
        "forget=[{classes: cat}]",
        "forget=[{random: 9}]",
        "forget=[{random: 9, seed: 1}]",
        "budgets={quick: 1}",
        "methods.ftr.retain=1",
        "methods.ftr.retain=1.0",
        "resources.train.workers=2",
        "resources.trial.workers=2",
    ]
    assert len({compute_final_key(sweep, tmp_path, override) for override in overrides}) == len(overrides)


@pytest.mark.parametrize(
    "override",
    [
        "name=other",
        "methods={label: {use: ftr, lr: 0.01}}",
        "budgets={other: 2}",
        "resources.train.workers=1",
    ],
)
def test_key_excludes_names_and_paths(sweep, features, tmp_path, override):
    copied_path = shutil.copy(features, tmp_path / "moved.npz")
    assert compute_final_key(
        sweep, tmp_path / "a", override, f"data.features={copied_path}"
    ) == compute_final_key(sweep, tmp_path / "b")


def test_key_includes_precision_from_manifest(sweep, tmp_path):
    sweep.update(data={"name": "digits"}, model={"backbone": "small-cnn"}, forget=[{"classes": 1}])
    float32_key, bfloat16_key = (
        compute_final_key(sweep, tmp_path),
        compute_final_key(sweep, tmp_path, "precision=bfloat16"),
    )
    (tmp_path / "sweeps/small").mkdir(parents=True)
    (tmp_path / "sweeps/small/manifest.json").write_text('{"precision": "bfloat16"}')
    assert float32_key != bfloat16_key == compute_final_key(sweep, tmp_path)


@given(st.text(min_size=1, max_size=200), st.text(min_size=1, max_size=200))
def test_directory_names_are_safe_and_unique(first, second):
    assert to_directory_name(first).replace("-", "").replace("_", "").replace(".", "").isalnum()
    assert not to_directory_name(first).startswith(".")
    assert len(to_directory_name(first).encode()) <= 80
    assert (to_directory_name(first).lower() == to_directory_name(second).lower()) == (first == second)
