"""An exact deletion removes exactly the requested rows, or is rejected."""

import json
import shutil
import uuid
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import orchestration
from tests.support.sweeps import build_sweep_plan
from unlearn_core import InputError
from unlearn_core.data.ids.duplicates import find_identical_rows
from unlearn_core.data.sources import open_source, resolve_location
from unlearn_core.deletion.forget import apply_deletion
from unlearn_core.deletion.options import ForgetOptions

from .folders import publish_sweep
from .tables import (
    LABELS,
    ROW_COUNT,
    SPLITS,
    VECTORS,
    build_ridge_sweep,
    exclude_rows,
    export_ridge_model,
    is_refit,
    write_list,
    write_table,
)

USERS = [f"{row // 4:03}" for row in range(ROW_COUNT)]


@pytest.fixture
def ask(command):
    def ask(header, *entries, flags=(), source="model", data="t.parquet", out="new", code=0):
        write_list("list.csv", header, *entries)
        arguments = (f"--data={data}", "--ids=list.csv", f"--out={out}", "--json", *flags)
        result = command("forget", source, *arguments, code=code)
        assert Path(out).exists() == (code == 0)
        return result.err if code == 2 else result.json

    return ask


def write_indexed_table(index):
    pd.DataFrame({"vector": list(VECTORS), "label": LABELS, "split": SPLITS}, index=index).to_parquet(
        "t.parquet"
    )


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(1, ROW_COUNT + 1, name="id"), pd.Index(np.arange(ROW_COUNT)[::-1], name="ID")]
)
def test_pandas_index_provides_ids(ask, index):
    write_indexed_table(index)
    training_rows = export_ridge_model("t.parquet")
    receipt = ask("id", index[training_rows[5]], index[training_rows[50]])
    assert is_refit("new", exclude_rows(training_rows, training_rows[5], training_rows[50])) and not is_refit(
        "new", training_rows
    )
    assert receipt["guarantees"] and "row numbers" not in str(receipt["notes"])


@pytest.mark.parametrize("column", ["photo_id", "named index", "unnamed index"])
def test_row_numbers_do_not_replace_unconfigured_id_column(ask, column):
    if column == "photo_id":
        write_table("t.parquet", photo_id=np.arange(1, ROW_COUNT + 1))
    else:
        write_indexed_table(pd.RangeIndex(1, ROW_COUNT + 1, name="key" if column == "named index" else None))
    name = {"named index": "key", "unnamed index": "index"}.get(column, column)
    training_rows = export_ridge_model("t.parquet")
    row = training_rows[7]
    assert f"its column {name!r}" in ask("id", row + 1, code=2)
    assert "not the same row" in ask("id", row + 1, flags=[f"--column=id={name}"], code=2)
    with pytest.raises(InputError, match=f"its column {name!r}"):
        build_sweep_plan(build_ridge_sweep("t.parquet", exclude=str(Path("list.csv").absolute())), "store")

    assert "ids are its row numbers" in str(ask("row", row)["notes"])
    export_ridge_model("t.parquet", "named", columns={"id": name})
    ask("id", row + 1, source="named", out="newer")
    assert is_refit("new", exclude_rows(training_rows, row)) and is_refit(
        "newer", exclude_rows(training_rows, row)
    )


def test_row_numbers_are_rejected_for_modified_file(ask):
    write_table("t.parquet")
    training_rows = export_ridge_model("t.parquet")
    ask("id", training_rows[3])
    list_sweep = build_ridge_sweep("t.parquet", exclude=str(Path("list.csv").absolute()))
    directory_sweep = build_ridge_sweep("t.parquet", exclude=str(Path("new/deleted.csv").absolute()))
    assert "read as row numbers" in str(orchestration.plan(list_sweep, store="store")["notes"])
    for sweep in (list_sweep, directory_sweep):
        assert training_rows[3] not in publish_sweep(sweep, "store").plan.models[0].dataset.catalog.train.rows

    write_table("t.parquet", np.roll(VECTORS, 3, axis=0))
    assert "has changed since" in ask("id", training_rows[3], out="newer", code=2)
    for sweep, store in ((list_sweep, "store"), (directory_sweep, "another store")):
        with pytest.raises(InputError, match="stale_row_numbers"):
            build_sweep_plan(sweep, store)
    np.savez(
        "extract.npz", x=VECTORS[training_rows[4:5]], y=LABELS[training_rows[4:5]], ids=training_rows[4:5]
    )
    ask("id", training_rows[4], data="extract.npz", out="newer")
    assert is_refit("newer", exclude_rows(training_rows, training_rows[4]))


def test_directory_without_id_kind_is_checked_per_row(ask):
    """A model directory of the first release has no `row_numbers_of`, but its ids may be row numbers."""
    write_table("t.parquet")
    training_rows = export_ridge_model("t.parquet")
    card = json.loads(Path("model/model.json").read_text())
    del card["row_numbers_of"]
    Path("model/model.json").write_text(json.dumps(card))
    Path("model/receipt.json").unlink()
    ask("id", training_rows[9])
    assert is_refit("new", exclude_rows(training_rows, training_rows[9]))
    for change in ({"vectors": np.roll(VECTORS, 3, axis=0)}, {"id": np.arange(1, ROW_COUNT + 1)}):
        write_table("t.parquet", **change)
        assert "not the same row" in ask("id", training_rows[9], out="newer", code=2)


def test_configured_column_overrides_list_id_column(ask):
    write_table("t.parquet", photo_id=np.arange(ROW_COUNT), user_id=USERS)
    training_rows = export_ridge_model("t.parquet", columns={"id": "photo_id", "group": "user_id"})
    ticket, photo = training_rows[0], training_rows[40]
    assert "ambiguous" in ask("id,user_id", f"{ticket},{USERS[photo]}", code=2)
    assert "ambiguous" in ask("id,image_id", f"{ticket},{photo}", code=2)
    for out, lines in {
        "a": ("id,photo_id", f"{ticket},{photo}"),
        "b": ("id,user_id", f"{photo},{USERS[photo]}"),
        "c": ("ticket_id,id", f"{ticket},{photo}"),
    }.items():
        ask(*lines, out=out)
        assert is_refit(out, exclude_rows(training_rows, photo))


def test_all_lists_apply_and_missing_list_is_rejected(ask, command):
    write_table("t.parquet", id=[f"p{row}" for row in range(ROW_COUNT)], group=USERS)
    training_rows = export_ridge_model("t.parquet")
    write_list("users.csv", "group", USERS[training_rows[-1]])
    ask("id", f"p{training_rows[0]}", flags=["--ids=users.csv"])
    assert is_refit("new", [row for row in training_rows[1:] if USERS[row] != USERS[training_rows[-1]]])
    assert "every row of" in command("forget", "model", "--data=t.parquet", "--out=all", code=2).err
    assert "leave no model" in ask("group", *set(USERS), out="all", code=2)
    assert "--data is given 2 times" in ask("id", "p1", flags=["--data=other.npz"], out="all", code=2)


@pytest.mark.parametrize("arrow_type", [pa.uuid(), pa.binary(16)])
def test_uuids_match_canonical_text(ask, arrow_type):
    ids = [uuid.UUID(int=2**127 + row) for row in range(ROW_COUNT)]
    write_table("t.parquet", id=pa.array([sample_id.bytes for sample_id in ids], arrow_type))
    training_rows = export_ridge_model("t.parquet")
    ask("id", ids[training_rows[2]])
    assert is_refit("new", exclude_rows(training_rows, training_rows[2]))


def test_npz_array_named_id_can_be_id_column(ask):
    np.savez("t.npz", x=VECTORS, y=LABELS, id=np.arange(ROW_COUNT) + 1)
    training_rows = export_ridge_model("t.npz", columns={"id": "id"})
    ask("id", training_rows[2] + 1, data="t.npz")
    assert is_refit("new", exclude_rows(training_rows, training_rows[2]))
    assert ask("id", 0, data="t.npz", out="failed", code=1)["exact"] is False


def test_ids_accept_arrow_string_views(ask):
    write_table("t.parquet", id=pa.array([f"p{row}" for row in range(ROW_COUNT)], pa.string_view()))
    training_rows = export_ridge_model("t.parquet")
    ask("id", f"p{training_rows[2]}")
    assert is_refit("new", exclude_rows(training_rows, training_rows[2]))


@pytest.mark.parametrize("value", [1e3, 1e5, 1e7, 999_999_999, 1e20, 3e38])
def test_outlier_row_gives_refit_or_error(ask, value):
    training_rows = export_ridge_model(write_table("plain.parquet"), "plain")
    row, vectors = training_rows[10], VECTORS.copy()
    vectors[row, 1] = value
    assert export_ridge_model(write_table("t.parquet", vectors, id=np.arange(ROW_COUNT))) == training_rows
    ask("id", row)
    assert is_refit("new", exclude_rows(training_rows, row))
    np.savez("own.npz", x=vectors[[row]], y=LABELS[[row]], ids=[row])
    if value <= 1e3:
        ask("id", row, data="own.npz", out="newer")
        assert is_refit("newer", exclude_rows(training_rows, row))
    elif value >= 1e7:
        assert "Give all the training data" in ask("id", row, data="own.npz", out="newer", code=2)
        sweep = {**build_ridge_sweep("t.parquet"), "forget": [{"samples": str(Path("list.csv").absolute())}]}
        with pytest.raises(AssertionError, match="rounding has spoilt"):
            publish_sweep(sweep, "store")


def test_rounding_error_accumulates_across_requests(ask):
    """Each removal alone shrinks the sums only tenfold, and together they would lose every other row."""
    training_rows = export_ridge_model(write_table("plain.parquet"), "plain")
    vectors, outlier_rows = VECTORS.copy(), training_rows[:16]
    vectors[outlier_rows, 0] = 3.0 ** np.arange(18, 2, -1)
    export_ridge_model(write_table("t.parquet", vectors, id=np.arange(ROW_COUNT)), "0")
    for step, row in enumerate(outlier_rows):
        ask("id", row, source=step, out=str(step + 1))
    assert is_refit("16", training_rows[16:])


@pytest.mark.parametrize("same_label", [True, False])
def test_an_identical_copy_is_removed_or_else_blocks_every_guarantee(ask, same_label):
    trained = export_ridge_model(write_table("plain.parquet"), "plain")
    row, other = trained[0], trained[-1]
    copy = next(each for each in trained[1:] if (LABELS[each] == LABELS[row]) == same_label)
    vectors = VECTORS.copy()
    vectors[copy] = vectors[row]
    export_ridge_model(write_table("t.parquet", vectors, id=[f"p{each}" for each in range(ROW_COUNT)]))

    np.savez("own.npz", x=vectors[[row]], y=LABELS[[row]])
    for data, duplicates in (("t.parquet", [f"p{copy}"]), ("own.npz", [])):
        receipt = ask("id", f"p{row}", data=data, out=f"{data}-model")
        assert receipt["exact"] and receipt["duplicates"] == duplicates
        assert is_refit(f"{data}-model", exclude_rows(trained, row, copy), vectors)

    shutil.rmtree("model/rows")
    receipt = ask("id", f"p{row}", data="own.npz")
    assert is_refit("new", exclude_rows(trained, row), vectors)
    assert (receipt["ids"][0]["status"], receipt["exact"]) == ("partly_removed", False)
    assert (receipt["guarantees"], receipt["doubts"]) == ([], ["duplicates_trained"])
    assert "Guaranteed" not in Path("new/receipt.txt").read_text().splitlines()
    assert not ask("id", f"p{other}", source="new", out="later")["guarantees"]
    assert ask("id", f"p{copy}", source="later", out="last")["guarantees"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target=0.1"], "--target is for classes"),
        (["--max-drop=0.2"], "--max-drop needs --check"),
        (["--min-recognised=0.2"], "--min-recognised needs --check"),
        (["--approximate"], "--approximate is not for exact"),
        (["--seed=1"], "--seed is not for exact"),
        (["--margin=1"], "--margin is for --method pulse"),
        (["--unlabelled"], "--unlabelled is for"),
        (["--column=id=a", "--column=id=b"], "gives id twice"),
    ],
)
def test_inapplicable_option_is_rejected(ask, flags, message):
    export_ridge_model(write_table("t.parquet"))
    assert message in ask("id", 1, flags=flags, code=2)


ID_FORMATTERS = {"number": str, "padded": "{:05}".format, "text": "Photo-{}".format, "long": "9{:017}".format}


@given(
    order=st.sampled_from(["from 0", "from 1", "shuffled"]),
    id_format=st.sampled_from(list(ID_FORMATTERS)),
    column=st.sampled_from(["id", "ID", "photo_id", "key"]),
    as_index=st.booleans(),
    configured=st.booleans(),
    header=st.sampled_from(["id", "{column}", "id,{column}", "id,group", "group"]),
    requested_rows=st.lists(st.integers(0, ROW_COUNT - 1), min_size=1, max_size=4, unique=True),
)
@example("from 1", "number", "id", True, False, "id", [5, 6])
@example("from 0", "number", "key", False, False, "id,{column}", [0])
@example("shuffled", "number", "photo_id", False, True, "id,{column}", [5, 6])
def test_exact_equals_refit_without_requested_rows_or_is_rejected(
    tmp_path_factory, order, id_format, column, as_index, configured, header, requested_rows
):
    """Where a list has two columns, its `id` holds ticket numbers."""
    numbers = np.random.default_rng(1).permutation(ROW_COUNT) if order == "shuffled" else np.arange(ROW_COUNT)
    ids = [ID_FORMATTERS[id_format](number + (order == "from 1")) for number in numbers.tolist()]
    values = list(map(int, ids)) if id_format in ("number", "long") else ids
    names, header = USERS if header.endswith("group") else ids, header.format(column=column)
    expected_rows = [
        row for row in range(ROW_COUNT) if names[row] in {names[index] for index in requested_rows}
    ]
    tickets = [f"{ticket}," if "," in header else "" for ticket in range(50, 54)]
    if header == "id,group" and any(
        USERS[ids.index(prefix[:-1])] in {USERS[row] for row in requested_rows}
        for prefix in tickets
        if prefix[:-1] in ids
    ):
        return  # a ticket number that is also one of that user's photos can only be read as the photo
    is_unambiguous = "," not in header and (header == "group" or configured or column.lower() == "id")
    with chdir(tmp_path_factory.mktemp("rows")):
        table = pd.DataFrame({"vector": list(VECTORS), "label": LABELS, "split": SPLITS, "group": USERS})
        table[column] = values
        (table.set_index(column) if as_index else table).to_parquet("t.parquet")
        training_rows = export_ridge_model("t.parquet", **({"columns": {"id": column}} if configured else {}))
        list_path = write_list(
            "list.csv",
            header,
            *(tickets[position] + names[row] for position, row in enumerate(requested_rows)),
        )
        try:
            receipt = apply_deletion(
                Path("model"), ForgetOptions(Path("t.parquet"), ids=[list_path]), Path("new")
            )
        except InputError:
            receipt = None
        if receipt is None or receipt.problems:
            assert not is_unambiguous and not Path("new").exists()
            return
        removed_names = {prefix.name for prefix in receipt.ids if prefix.status == "removed"}
        assert removed_names == {names[row] for row in expected_rows if row in training_rows}
        assert is_refit("new", exclude_rows(training_rows, *expected_rows))


def is_rejected_as_ambiguous(ask, header, *entries):
    """Returns whether `forget` and `data.exclude` both reject the list as ambiguous."""
    message = ask(header, *entries, code=2)
    with pytest.raises(InputError, match="ambiguous"):
        build_sweep_plan(build_ridge_sweep("t.parquet", exclude=str(Path("list.csv").absolute())), "store")
    return "ambiguous" in message


def test_id_column_beside_unconfigured_column_is_ambiguous(ask):
    users = [f"u{name}" for name in USERS]
    write_table("t.parquet", id=np.arange(ROW_COUNT), group=users)
    training_rows = export_ridge_model("t.parquet")
    first, second, photo = training_rows[0], training_rows[1], training_rows[40]
    assert is_rejected_as_ambiguous(ask, "id,user_id", f"{first},{users[photo]}")
    assert is_rejected_as_ambiguous(ask, "id,image_id", f"{first},{photo}", f"{second},9999")
    ask("id,user_id,valid", f"{photo},{users[photo]},1")
    assert is_refit("new", exclude_rows(training_rows, photo))


def test_sample_list_with_group_column_does_not_remove_groups(ask):
    write_table("t.parquet", id=[f"p{row}" for row in range(ROW_COUNT)], group=USERS)
    training_rows = export_ridge_model("t.parquet")
    user = USERS[training_rows[40]]
    user_rows = [row for row in range(ROW_COUNT) if USERS[row] == user]
    assert is_rejected_as_ambiguous(ask, "photo,group", f"p{user_rows[0]},{user}")
    ask("photo,group", *(f"p{row},{user}" for row in user_rows))
    ask("note,group", f"by mail,{user}", out="newer")
    assert is_refit("new", exclude_rows(training_rows, *user_rows)) and is_refit(
        "newer", exclude_rows(training_rows, *user_rows)
    )


def test_groups_from_different_column_are_rejected(ask):
    write_table("t.parquet", id=np.arange(ROW_COUNT), group=USERS, household=USERS[::-1])
    user = USERS[export_ridge_model("t.parquet")[40]]
    assert "not have the same rows" in ask("household", user, flags=["--column=group=household"], code=2)


def test_approximate_request_does_not_record_ids_as_row_numbers(ask):
    write_table("t.parquet", key=np.arange(ROW_COUNT)[::-1])
    export_ridge_model("t.parquet")
    flags = ["--column=id=key", "--method=pulse", "--approximate", "--check=t.parquet"]
    assert "ids are the row numbers" in ask("key", 50, flags=flags, code=2)


def test_class_named_minus_one_is_deleted_from_subset_file(command):
    write_table("t.parquet", id=np.arange(ROW_COUNT), label=np.array([-2, -1, 2])[LABELS])
    training_rows = export_ridge_model("t.parquet")
    rows = [next(row for row in training_rows if LABELS[row] == label) for label in (1, 2)]
    np.savez("own.npz", x=VECTORS[rows], y=[-1, 2], ids=rows)
    command("forget", "model", "--data=own.npz", "--out=new")
    assert is_refit("new", exclude_rows(training_rows, *rows))


def test_id_is_partly_removed_while_relabelled_duplicate_remains(ask):
    training_rows = export_ridge_model(write_table("plain.parquet"), "plain")
    row, vectors = training_rows[0], VECTORS.copy()
    vectors[next(index for index in training_rows if LABELS[index] != LABELS[row])] = vectors[row]
    export_ridge_model(write_table("t.parquet", vectors, id=np.arange(ROW_COUNT)))
    shutil.rmtree("model/rows")
    np.savez("own.npz", x=vectors[[row]], y=LABELS[[row]], ids=[row])
    ask("id", row, data="own.npz")
    np.savez("other.npz", x=vectors[-1:], y=LABELS[-1:], ids=[ROW_COUNT - 1])
    assert ask("id", row, source="new", data="other.npz", out="again")["ids"][0]["status"] == "partly_removed"


def test_stored_run_with_precision_loss_is_not_exported(command, monkeypatch):
    row, vectors = export_ridge_model(write_table("plain.parquet"), "plain")[10], VECTORS.copy()
    vectors[row, 1] = 1e8
    write_table("t.parquet", vectors, id=np.arange(ROW_COUNT))
    sweep = {
        **build_ridge_sweep("t.parquet"),
        "forget": [{"samples": str(write_list("list.csv", "id", row))}],
    }
    with monkeypatch.context() as patcher:
        patcher.setattr("unlearn_core.training.ridge.validate_precision", lambda model: None)
        publish_sweep(sweep, "store")
    result = command("export", "rows", "--store=store", "--method=exact", "--out=a", code=2)
    assert "rounding has spoilt" in result.err


def test_identical_rows_form_one_group(command):
    """The pair count is quadratic in the row count, as when blank images share one vector."""
    np.savez("blank.npz", x=np.zeros((1000, 4)))
    listing = open_source(resolve_location(Path("blank.npz"))).train
    (duplicate_group,) = find_identical_rows(
        listing.select(np.arange(400)), listing.select(np.arange(400, 1000))
    )
    assert (duplicate_group.requested_indices, duplicate_group.duplicate_indices) == (
        list(range(400)),
        list(range(600)),
    )
