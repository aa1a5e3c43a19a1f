"""`forget` on a ridge head, from a sweep's export and back into a sweep."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestration.commands.export.query import RunQuery, export_matching_run
from tests.support.sweeps import build_sweep_plan
from unlearn_core import InputError
from unlearn_core.data.class_names import normalise_accents
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.ridge_ledger import RidgeLedger, RowIdentifiers
from unlearn_core.training.recipes import Recipe, train_model

from .folders import compute_correct_mask, publish_sweep, read_directory_files


class RidgeSweepFixture:
    def __init__(self, root, clusters):
        self.root, self.clusters = root, clusters
        np.savez(root / "all.npz", **clusters, test_ids=[f"test-{row}" for row in range(1200)])
        (root / "users.csv").write_text("group\n" + "".join(f"user-{user}\n" for user in range(5)))
        self.sweep = {
            "name": "users",
            "data": {"features": str(root / "all.npz")},
            "model": {"head": "ridge", "neck": 48},
            "forget": [{"samples": str(root / "users.csv")}],
            "methods": {"exact": {}, "pulse": {"alpha": 0.99}},
        }
        self.result = publish_sweep(self.sweep, root / "store")
        export_matching_run(str(root / "store"), "users", RunQuery("original"), root / "model")
        inputs = self.result.plan.models[0].dataset
        self.training_rows = np.sort(inputs.catalog.train.rows[inputs.splits[0].rows.index.numpy()])
        self.users = sorted(set((self.training_rows // 12).tolist()))
        self.held_out = min(set(range(150)) - set(self.users))

    def measure_refit_gap(self, directory, is_removed):
        model, retained_rows = (
            ModelDirectory.from_path(Path(directory)).model,
            self.training_rows[~is_removed[self.training_rows]],
        )
        refit = model.clone()
        x, y = (torch.from_numpy(self.clusters[name][retained_rows]) for name in ("train_x", "train_y"))
        train_model(refit, DatasetView.from_array(x, y), Recipe(), 0)
        assert torch.allclose(model.head.weight, refit.head.weight, atol=1e-7, rtol=0)
        return float((model.head.compute_solution() - refit.head.compute_solution()).abs().max())


@pytest.fixture(scope="module")
def swept(tmp_path_factory, clusters):
    return RidgeSweepFixture(tmp_path_factory.mktemp("ridge"), clusters)


@pytest.fixture
def ask(command, swept):
    shutil.copytree(swept.root / "model", "model")

    def ask(source, out, *names, column="group", data=swept.root / "all.npz", code=0):
        Path("list.csv").write_text("\n".join([column, *names]))
        return command(
            "forget", source, f"--data={data}", "--ids=list.csv", f"--out={out}", "--json", code=code
        )

    return ask


def get_id_statuses(result):
    return [(entry["status"], entry["rows"]) for entry in result.json["ids"]]


def test_sweep_exact_equals_retrained_model(swept):
    exact, retrain = (swept.result.row(name)["metrics"] for name in ("exact", "retrain"))
    assert exact["retrain_gap"]["mean"] == 0
    assert exact["forget_entropy"]["mean"] == pytest.approx(retrain["forget_entropy"]["mean"], abs=1e-7)
    assert exact["forget_entropy"] != swept.result.row("original")["metrics"]["forget_entropy"]


def test_sweep_rejects_inexact_configurations(swept, tmp_path):
    with pytest.raises(InputError, match="inapplicable_key"):
        build_sweep_plan(swept.sweep, tmp_path, "model.projection={post_hoc: 0.05}")
    with pytest.raises(InputError, match="needs_frozen_backbone"):
        build_sweep_plan({**swept.sweep, "data": {"name": "digits"}}, tmp_path, "model.backbone=small-cnn")
    cells = build_sweep_plan(swept.sweep, tmp_path, "model.head=sfx-ce").cells
    assert {cell.not_applicable for cell in cells if cell.method == "exact"} == {"it needs the ridge head"}


def test_hundred_requests_equal_refit(ask, swept):
    source = "model"
    for user in swept.users[:100]:
        assert get_id_statuses(ask(source, user, f"user-{user}")) == [("removed", 12)]
        shutil.rmtree(source)
        source = str(user)
    assert swept.measure_refit_gap(source, np.isin(np.arange(1800) // 12, swept.users[:100])) < 1e-8
    assert len(list(Path(source, "earlier-receipts").glob("*.json"))) == 100


def test_each_id_has_status_and_is_removed_once(ask, swept):
    first, second = swept.users[:2]
    assert get_id_statuses(ask("model", "a", f"row-{12 * first}", column="id")) == [("removed", 1)]
    result = ask("a", "b", f"user-{first}", f"user-{swept.held_out}", f"user-{first}")
    assert get_id_statuses(result) == [("removed", 11), ("held_out", 0)] and result.json["exact"]
    result = ask("b", "c", f"row-{12 * first + 1}", f"row-{12 * swept.held_out}", "test-7", column="id")
    assert get_id_statuses(result) == [("already_removed", 0), ("held_out", 0), ("held_out", 0)]
    assert result.json["model_after"] == result.json["model_before"]
    assert swept.measure_refit_gap("c", np.arange(1800) // 12 == first) < 1e-8
    result = ask("c", "d", f"user-{second}", "nobody", code=1)
    assert [entry["status"] for entry in result.json["ids"]] == ["not_removed", "unknown"]
    assert not Path("d").exists()
    assert not any(f"user-{second}".encode() in content for content in read_directory_files("c").values())


@pytest.mark.parametrize("change", ["features", "label", "missing"])
def test_rows_that_differ_from_training_come_from_the_folder_or_are_refused(ask, swept, clusters, change):
    user = swept.users[0]
    x, y = (clusters[name][12 * user : 12 * user + 12].copy() for name in ("train_x", "train_y"))
    np.savez("right.npz", x=x.astype(np.float64), y=y)
    if change == "features":
        x[3, 0] = np.nextafter(x[3, 0], 9)
    y[3] = (y[3] + (change == "label")) % 6
    np.savez("wrong.npz", x=x[change == "missing" :], y=y[change == "missing" :])
    ask("model", "restored", f"user-{user}", data="wrong.npz")
    assert swept.measure_refit_gap("restored", np.arange(1800) // 12 == user) < 1e-8
    shutil.rmtree("model/rows")
    assert "lacks 1 of the 12 rows" in ask("model", "a", f"user-{user}", data="wrong.npz", code=2).err
    ask("model", "a", f"user-{user}", data="right.npz")


def test_all_data_rows_are_removed_without_id_list(ask, command, swept, clusters):
    rows = swept.training_rows[:7]
    np.savez("some.npz", **{name: clusters[f"train_{name}"][rows] for name in ("x", "y", "ids")})
    command("forget", "model", "--data=some.npz", "--out=a")
    assert swept.measure_refit_gap("a", np.isin(np.arange(1800), rows)) < 1e-8


def test_exact_class_removal_requires_all_rows(ask, command, swept, clusters):
    is_cat = clusters["train_y"] == 2
    np.savez("some.npz", x=clusters["train_x"][is_cat][:200])
    command("forget", "model", "--data=some.npz", "--classes=cat", "--out=restored")
    assert swept.measure_refit_gap("restored", is_cat) < 1e-8
    shutil.rmtree("model/rows")
    assert (
        "more rows of 'cat'"
        in command("forget", "model", "--data=some.npz", "--classes=cat", "--out=a", code=1).out
    )
    command("forget", "model", f"--data={swept.root}/all.npz", "--classes=cat", "--out=a")
    assert swept.measure_refit_gap("a", is_cat) < 1e-8
    row = swept.training_rows[is_cat[swept.training_rows]][0]
    assert get_id_statuses(ask("a", "b", f"row-{row}", column="id")) == [("already_removed", 0)]

    command("forget", "model", "--data=some.npz", "--classes=cat", "--method=pulse", "--out=c")
    assert compute_correct_mask("c", clusters)[clusters["test_y"] == 2].mean() <= 0.005
    assert not {"exact.safetensors", "ledger.npy"} & {path.name for path in Path("c").iterdir()}
    assert "--approximate" in ask("c", "d", "user-1", code=2).err


@pytest.mark.parametrize("method", ["exact", "retrain"])
def test_export_records_sweep_deletions(ask, command, swept, method):
    command("export", "users", f"--store={swept.root}/store", f"--method={method}", "--out=a")
    assert Path("a/deleted.csv").read_text().splitlines()[1:] == [
        f"sample-group,user-{user}" for user in range(5)
    ]
    result = ask("a", "b", f"user-{swept.users[0]}", f"user-{swept.users[9]}")
    assert get_id_statuses(result) == [("already_removed", 0), ("removed", 12)]
    assert swept.measure_refit_gap("b", np.isin(np.arange(1800) // 12, [*range(5), swept.users[9]])) < 1e-8


def test_approximate_export_has_no_gram_matrix(command, swept):
    command("export", "users", f"--store={swept.root}/store", "--method=pulse", "--out=a")
    assert ModelDirectory.from_path(Path("a")).ledger is None and not any(
        b"gram" in content[:999] for content in read_directory_files("a").values()
    )


def test_deleted_csv_propagates_through_new_sweep(ask, command, swept, clusters, tmp_path):
    user, row = swept.users[20], swept.training_rows[-1]
    ask("model", "a", f"user-{user}")
    ask("a", "b", f"row-{row}", column="id")
    command("forget", "b", f"--data={swept.root}/all.npz", "--classes=cat", "--out=c")
    sweep = {**swept.sweep, "forget": [{"classes": ["dog"]}], "methods": ["exact"]}
    sweep["data"] = {**sweep["data"], "exclude": str(tmp_path / "c/deleted.csv")}
    catalog = publish_sweep(sweep, "again").plan.models[0].dataset.catalog
    is_removed = (np.arange(1800) // 12 == user) | (np.arange(1800) == row) | (clusters["train_y"] == 2)
    assert sorted(catalog.train.rows) == np.flatnonzero(~is_removed).tolist() and 2 not in catalog.test.labels
    command("export", "users", "--store=again", "--method=original", "--out=d")
    assert Path("d/deleted.csv").read_text() == Path("c/deleted.csv").read_text()
    assert get_id_statuses(ask("d", "e", f"user-{user}")) == [("already_removed", 0)]
    assert (
        "past deletions"
        in command(
            "forget", "d", f"--data={swept.root}/all.npz", "--ids=c/deleted.csv", "--out=f", code=2
        ).err
    )
    command("store", "rm", swept.root / "all.npz", "--store=again")
    assert not any(b"user-" in content for content in read_directory_files("again").values())


def test_deleted_csv_without_header_is_rejected(swept, tmp_path):
    (tmp_path / "list.csv").write_text(
        DeletionList(ids=["row-1"], groups=["user-1"]).to_csv().replace("_", " ")
    )
    with pytest.raises(InputError, match="no column named"):
        build_sweep_plan(swept.sweep, tmp_path, f"data.exclude={tmp_path}/list.csv")


@given(
    st.lists(
        st.text("=+-@'\",;|%3D \t\r\n\xa0aé", min_size=1).map(normalise_accents), min_size=1, unique=True
    )
)
def test_deleted_csv_round_trips_and_escapes_formulas(names):
    deleted = DeletionList(ids=names, groups=names[:1])
    assert DeletionList.from_csv(deleted.to_csv().encode(), "list") == deleted
    for separator in ",;\t":
        cells = [
            cell for row in csv.reader(deleted.to_csv().splitlines(), delimiter=separator) for cell in row
        ]
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)


def test_ledger_reads_and_verifies_only_needed_pages():
    rows = DatasetView.from_array(torch.arange(3000.0)[:, None], torch.zeros(3000, dtype=torch.long))
    ledger = RidgeLedger.from_datasets(
        [rows], [RowIdentifiers(str(row), "big" if row < 1000 else None) for row in range(3000)], []
    )
    assert [entry.number for entry in ledger.find_by_name("group", "big")] == list(range(1000))
    assert all(ledger.find_by_name("id", str(row))[0].number == row for row in range(3000))
    assert not ledger.find_by_name("group", "7")
    ledger.table[np.flatnonzero(ledger.table[:, 1] == 2999), 2] += 1
    corrupt_count = 0
    for row in range(3000):
        try:
            ledger.find_by_name("id", str(row))
        except InputError:
            corrupt_count += 1
    assert 0 < corrupt_count <= 2 * 257


def _write_perturbed_features(clusters, noise, **changes):
    x = clusters["train_x"] * (1 + noise * np.random.default_rng(0).normal(size=clusters["train_x"].shape))
    arrays = {**clusters, "train_x": x.astype(np.float32), **changes}
    np.savez("again.npz", **{name: values for name, values in arrays.items() if values is not None})
    return "again.npz"


@pytest.mark.parametrize("changes", [{}, {"train_ids": None}], ids=["by id", "by group"])
def test_perturbed_features_subtract_stored_rows(ask, swept, clusters, changes):
    user = swept.users[7]
    ask("model", "new", f"user-{user}", data=_write_perturbed_features(clusters, 0.01, **changes))
    assert swept.measure_refit_gap("new", np.arange(1800) // 12 == user) < 1e-10

    row = clusters["train_x"][12 * user].tobytes()
    contains_row = {
        directory: any(row in content for content in read_directory_files(directory).values())
        for directory in ("model", "new")
    }
    assert contains_row == {"model": True, "new": False}


def test_exact_class_removal_from_recomputed_features(command, ask, swept, clusters):
    command(
        "forget", "model", f"--data={_write_perturbed_features(clusters, 0.01)}", "--classes=cat", "--out=new"
    )
    assert swept.measure_refit_gap("new", clusters["train_y"] == 2) < 1e-10
    command("verify", "new")


@pytest.mark.parametrize("fault", ["far", "label", "damaged", "deleted"])
def test_unverifiable_row_is_rejected(ask, swept, clusters, fault):
    labels = (clusters["train_y"] + (fault == "label")) % 6
    (rows_file,) = Path("model/rows").iterdir()
    if fault == "damaged":
        np.save(rows_file, np.load(rows_file) * np.float32(1.001))
    if fault == "deleted":
        rows_file.unlink()
    data = _write_perturbed_features(clusters, 0.5 if fault == "far" else 0.01, train_y=labels)
    ask("model", "new", f"row-{swept.training_rows[0]}", column="id", data=data, code=2)
    assert not Path("new").exists()


def test_skip_unknown_reports_unknown_groups(command, ask, swept):
    user = swept.users[0]
    assert "--skip-unknown" in ask("model", "new", f"user-{user}", "stranger", code=1).err
    arguments = ("forget", "model", f"--data={swept.root / 'all.npz'}", "--ids=list.csv", "--skip-unknown")
    result = command(*arguments, "--out=new", "--json")
    assert get_id_statuses(result) == [("removed", 12), ("unknown", 0)]
    assert (
        result.json["removed"]["groups"] == [f"user-{user}"]
        and "stranger" not in Path("new/deleted.csv").read_text()
    )
    assert swept.measure_refit_gap("new", np.arange(1800) // 12 == user) < 1e-10

    Path("list.csv").write_text(f"group\nUSER-{user}\n")
    assert f"user-{user}" in command(*arguments, "--out=newer", code=2).err


def test_all_rows_export_fits_validation_rows(command, ask, swept, monkeypatch):
    export = ("export", "users", f"--store={swept.root / 'store'}", "--all-rows", "--out=whole")
    assert "--method original" in command(*export, "--method=exact", code=2).err
    command(*export, "--method=original")
    monkeypatch.setattr(swept, "training_rows", np.arange(1800))
    assert swept.measure_refit_gap("whole", np.zeros(1800, bool)) < 1e-10
    assert get_id_statuses(ask("whole", "new", f"user-{swept.held_out}")) == [("removed", 12)]
    assert swept.measure_refit_gap("new", np.arange(1800) // 12 == swept.held_out) < 1e-10
