"""`store erase` deletes rows and the models trained on them, and reports each entry's status."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from orchestration.commands.erase.rows import erase_rows
from orchestration.store.backends import s3
from tests.store.traces import (
    build_ridge_sweep,
    can_export,
    extract_weight_signatures,
    find_files_containing,
    generate_grouped_table,
    populate_store,
    read_all_files,
    run_store_command,
    write_list,
    write_table,
)
from tests.support.released import unpack_released
from tests.support.sweeps import run_sweep_in_process
from unlearn_core import InputError

pytestmark = pytest.mark.usefixtures("quick_database")


def get_entry_statuses(receipt):
    return {entry["name"]: entry["status"] for entry in receipt["entries"]}


def get_row_bytes(table, *rows):
    return [table["vector"][row].tobytes() for row in rows]


@pytest.mark.parametrize("fixture_name", ["bucket", "versioned_bucket"])
def test_rows_go_from_every_version_and_from_data_that_shares_their_shard(fixture_name, request, tmp_path):
    bucket = request.getfixturevalue(fixture_name)
    store, source = bucket, f"{bucket} data/mine.parquet"
    table = generate_grouped_table(1, train_each=400)  # two training shards

    def run_named_sweep(name, without=(), **changes):
        write_table(tmp_path / "mine.parquet", table, without)
        s3.get_client().upload_file(Filename=str(tmp_path / "mine.parquet"), **s3.to_object_arguments(source))
        populate_store(build_ridge_sweep(name, source, **changes), store)

    populate_store(
        build_ridge_sweep(
            "unrelated", write_table(tmp_path / "unrelated.parquet", generate_grouped_table(2))
        ),
        store,
    )
    run_named_sweep(
        "mine", without=[*range(10, 15), 20]
    )  # the source as it will be once the rows are deleted
    clean = read_all_files(store)
    run_named_sweep("earlier")
    run_named_sweep("earlier", without=[0])
    populate_store(
        build_ridge_sweep("sharing", write_table(tmp_path / "sharing.parquet", table, without=[2399])), store
    )
    s3.get_client().delete_object(**s3.to_object_arguments(source))
    before = read_all_files(store)
    byte_patterns = [*get_row_bytes(table, *range(10, 15), 20), "person-1-0002", "photo-1-00020"]
    weights = extract_weight_signatures(before) - extract_weight_signatures(clean)
    assert len(weights) >= 6 and all(find_files_containing(before, pattern) for pattern in byte_patterns)
    assert any("/mlflow/artifacts/" in name for name in find_files_containing(before, *weights))
    groups = write_list(tmp_path / "groups.csv", "group", "person-1-0002")
    lists = ["--ids", groups, "--ids", write_list(tmp_path / "ids.csv", "id", "photo-1-00020")]

    _, dry_run_receipt = run_store_command(store, "erase", source, *lists, "--dry-run")
    assert (
        set(get_entry_statuses(dry_run_receipt).values()) == {"would_erase"}
        and read_all_files(store) == before
    )
    code, receipt = run_store_command(store, "erase", source, *lists)

    after = read_all_files(store)
    assert (code, receipt["complete"], receipt["shards"]) == (0, True, 2)
    assert receipt["entries"] == [
        {"kind": "group", "name": "person-1-0002", "status": "erased", "rows": 5},
        {"kind": "id", "name": "photo-1-00020", "status": "erased", "rows": 1},
    ]
    assert receipt["sweeps"] == ["earlier", "sharing"]
    assert find_files_containing(after, *byte_patterns, *weights) == []
    assert {name for name in before if "/tensors/pack/" in name} - after.keys() == {
        name for name in find_files_containing(before, *byte_patterns) if "/tensors/pack/" in name
    }
    for surviving_sweep in ("mine", "unrelated"):
        assert can_export(store, surviving_sweep, tmp_path / surviving_sweep)
    assert all(
        fragment in " ".join(receipt["not_reached"]) for fragment in (source, "Exported", "data.exclude")
    )


def test_unmatched_entry_is_not_found_and_reingested_rows_are_erased(tmp_path):
    store, table = tmp_path / "store", generate_grouped_table(1)
    populate_store(
        sweep := build_ridge_sweep("mine", source := write_table(tmp_path / "mine.parquet", table)), store
    )
    before = read_all_files(store)
    assert not find_files_containing(
        {name: content for name, content in before.items() if "/ids/" in name}, "photo-1", "person-1"
    )
    code, stdout = run_store_command(
        store, "erase", source, "--ids", write_list(tmp_path / "typo.csv", "id", "photo-1-7"), as_json=False
    )
    assert code == 1 and "not found, so not erased" in stdout
    assert {Path(name).name for name, _ in read_all_files(store).items() ^ before.items()} <= {"mlflow.db"}

    list_path = write_list(tmp_path / "ids.csv", "id", "photo-1-7", "photo-1-00007")
    expected = {"photo-1-7": "not_found", "photo-1-00007": "erased"}
    assert get_entry_statuses(erase_rows(str(store), str(source), [list_path])) == expected
    assert set(get_entry_statuses(erase_rows(str(store), str(source), [list_path])).values()) == {"not_found"}
    populate_store(sweep, store)
    assert find_files_containing(read_all_files(store), *get_row_bytes(table, 7))
    assert get_entry_statuses(erase_rows(str(store), str(source), [list_path])) == expected
    assert not find_files_containing(read_all_files(store), *get_row_bytes(table, 7))


def test_sweep_that_excluded_rows_is_preserved(tmp_path):
    store, table = tmp_path / "store", generate_grouped_table(1)
    source, list_path = write_table(tmp_path / "mine.parquet", table), tmp_path / "ids.csv"
    populate_store(build_ridge_sweep("mine", source), store)
    weights = extract_weight_signatures(read_all_files(store))
    (store / "sweeps/mine/umap").mkdir()
    (store / "sweeps/mine/umap/earlier.json").write_text("{}")
    write_list(list_path, "group", "person-1-0002")
    populate_store(
        build_ridge_sweep("mine", source, data={"features": str(source), "exclude": str(list_path)}), store
    )
    assert not list(store.glob("sweeps/mine/umap/*"))

    receipt = erase_rows(str(store), str(source), [list_path])

    assert (get_entry_statuses(receipt), receipt["sweeps"]) == ({"person-1-0002": "erased"}, [])
    assert "the sweep 'mine'" in receipt["kept"][0]
    assert not find_files_containing(read_all_files(store), *get_row_bytes(table, *range(10, 15)), *weights)
    assert len(list(store.glob("mlflow/artifacts/*/artifacts/model"))) == 1
    assert can_export(store, "mine", tmp_path / "model")


def test_erasing_test_row_preserves_model(tmp_path):
    store, table = tmp_path / "store", generate_grouped_table(1)
    populate_store(
        sweep := build_ridge_sweep("mine", source := write_table(tmp_path / "mine.parquet", table)), store
    )

    erase_rows(str(store), str(source), [write_list(tmp_path / "ids.csv", "id", "photo-1-00400")])

    assert not find_files_containing(read_all_files(store), *get_row_bytes(table, 400), "photo-1-00400")
    rerun = run_sweep_in_process(sweep, store)
    assert (rerun.count("pack"), rerun.count("model")) == (1, 0)


def test_ambiguous_list_is_rejected(tmp_path):
    store, table = tmp_path / "store", generate_grouped_table(1)
    table["photo"], table["owner"] = [str(row) for row in range(1, 421)], table.pop("group")
    del table["id"]
    source = write_table(tmp_path / "mine.parquet", table)
    data = {"features": str(source), "columns": {"id": "photo", "group": "owner"}}
    populate_store(build_ridge_sweep("mine", source, data=data), store)
    before = read_all_files(store)
    for lines, cause in (
        (("id,owner", "1,person-1-0040"), "is ambiguous"),
        (("id,image_id", "1,300"), "is ambiguous"),
        (("row", "1"), "has ids"),
        (("id",), "empty_forget_set"),
    ):
        with pytest.raises(InputError, match=cause):
            erase_rows(str(store), str(source), [write_list(tmp_path / "list.csv", *lines)])
    assert read_all_files(store) == before

    tickets = write_list(tmp_path / "tickets.csv", "id,photo", "1,300")
    assert get_entry_statuses(erase_rows(str(store), str(source), [tickets], dry_run=True)) == {
        "300": "would_erase"
    }
    renamed = write_list(tmp_path / "renamed.csv", "customer", "person-1-0040")
    _, receipt = run_store_command(store, "erase", source, "--ids", renamed, "--column", "group=customer")
    assert receipt["entries"] == [{"kind": "group", "name": "person-1-0040", "status": "erased", "rows": 5}]


def test_row_numbers_are_rejected_for_other_versions(tmp_path):
    store, table = tmp_path / "store", generate_grouped_table(1, train_each=400)
    del table["id"], table["group"]
    source, list_path = (
        write_table(tmp_path / "mine.parquet", table),
        write_list(tmp_path / "rows.csv", "id", "2047"),
    )
    populate_store(build_ridge_sweep("mine", source), store)
    (first_version,) = erase_rows(str(store), str(source), [list_path], dry_run=True)["searched"]
    with pytest.raises(InputError, match="no_groups"):
        erase_rows(str(store), str(source), [write_list(tmp_path / "groups.csv", "group", "a")])
    # A row at the start moves the listed one into the second shard.
    write_table(source, {name: [values[1], *values] for name, values in table.items()})
    with pytest.raises(InputError, match=f"may have changed.*{first_version}"):
        erase_rows(str(store), str(source), [list_path])
    populate_store(build_ridge_sweep("mine", source), store)
    with pytest.raises(InputError, match="several versions"):
        erase_rows(str(store), str(source), [list_path])

    receipt = erase_rows(str(store), first_version, [list_path])

    assert f"row numbers, from 0, of version {first_version}" in receipt["notes"][0]
    assert not find_files_containing(read_all_files(store), *get_row_bytes(table, 2047))
    assert find_files_containing(read_all_files(store), *get_row_bytes(table, 2048))


@pytest.mark.parametrize("is_indexed", [False, True])
def test_unindexed_released_store_erases_whole_version(is_indexed, tmp_path):
    root = unpack_released(tmp_path)
    store, table = root / "store", pq.read_table(root / "users.parquet").to_pydict()
    if is_indexed:
        populate_store(root / "users.yaml", store)
    row = pq.read_table(root / "users.parquet")["vector"][table["group"].index("user-10")].values.to_numpy()
    assert find_files_containing(read_all_files(store), row.tobytes())
    list_path = write_list(tmp_path / "groups.csv", "group", "user-10", "nobody")

    receipt = erase_rows(str(store), "/tmp/example/users.parquet", [list_path])

    expected = ["erased", "not_found"] if is_indexed else ["unconfirmed", "unconfirmed"]
    assert list(get_entry_statuses(receipt).values()) == expected
    assert receipt["shards"] == (1 if is_indexed else 2)  # the test shard stays where an index clears it
    assert not find_files_containing(read_all_files(store), row.tobytes(), "user-10")
    assert can_export(store, "vectors", tmp_path / "model", "original")


def test_cached_source_is_deleted_even_if_rows_were_excluded(bucket, tmp_path):
    source, list_path = f"{bucket}/mine.parquet", write_list(tmp_path / "ids.csv", "id", "photo-1-00007")
    write_table(tmp_path / "mine.parquet", generate_grouped_table(1))
    s3.get_client().upload_file(Filename=str(tmp_path / "mine.parquet"), **s3.to_object_arguments(source))
    populate_store(
        build_ridge_sweep("mine", source, data={"features": source, "exclude": str(list_path)}),
        tmp_path / "store",
    )
    assert find_files_containing(read_all_files(), "photo-1-00007")

    receipt = erase_rows(str(tmp_path / "store"), source, [list_path])

    assert (get_entry_statuses(receipt), receipt["cached_files"]) == ({"photo-1-00007": "not_found"}, 1)
    assert not find_files_containing(read_all_files(), "photo-1-00007")


def test_row_numbers_apply_to_all_versions_of_one_file(tmp_path):
    store, table = tmp_path / "store", generate_grouped_table(1)
    del table["id"], table["group"]
    source, list_path = (
        write_table(tmp_path / "mine.parquet", table),
        write_list(tmp_path / "rows.csv", "row", "7"),
    )
    populate_store(build_ridge_sweep("mine", source), store)
    populate_store(
        build_ridge_sweep("mine", source, data={"features": str(source), "exclude": str(list_path)}), store
    )
    assert find_files_containing(read_all_files(store), *get_row_bytes(table, 7))

    assert get_entry_statuses(erase_rows(str(store), str(source), [list_path])) == {"7": "erased"}

    assert not find_files_containing(read_all_files(store), *get_row_bytes(table, 7))
    assert can_export(store, "mine", tmp_path / "model")
