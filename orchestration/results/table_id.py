"""Identifies the table that a row, a recommendation or a set of details belongs to."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from orchestration.results.schema.details import CellDetails, TableDetails
from orchestration.results.schema.results import CellKeys, TableKeys


@dataclass(frozen=True)
class TableId:
    """A hashable identifier of a table within its sweep. All steps of a sequence share one."""

    model: str
    axes: frozenset[tuple[str, str]]
    """Each `compare` key with its value as JSON, so that 1, 1.0, true and "1" all differ."""
    scenario: str

    @classmethod
    def from_keys(cls, item: TableKeys) -> Self:
        """Returns the identifier of the table to which `item` belongs."""
        axes = frozenset(
            (key, json.dumps(value, sort_keys=True)) for key, value in item["axes"].items() if key != "step"
        )
        return cls(item["model"], axes, item["scenario"])


def get_step(item: TableKeys) -> int:
    """Returns the 1-based step of `item`, which is 1 unless its scenario is a sequence."""
    return item["axes"].get("step", 1)


def group_by_table[Item: TableKeys](items: Iterable[Item]) -> dict[TableId, list[Item]]:
    """Groups `items` by table, preserving their order."""
    groups: dict[TableId, list[Item]] = {}
    for item in items:
        groups.setdefault(TableId.from_keys(item), []).append(item)
    return groups


def group_by_table_and_step[Item: TableKeys](items: Iterable[Item]) -> list[list[Item]]:
    """Groups `items` by table and step, preserving their order. Each group shares its baselines."""
    groups: dict[tuple[TableId, int], list[Item]] = {}
    for item in items:
        groups.setdefault((TableId.from_keys(item), get_step(item)), []).append(item)
    return list(groups.values())


def get_cell_details(table: TableDetails, cell: CellKeys) -> CellDetails:
    """Returns the entry of `table` with the method and budget of `cell`."""
    cell_key = cell["method"], cell["budget"]
    return next(
        cell_details
        for cell_details in table["cells"]
        if (cell_details["method"], cell_details["budget"]) == cell_key
    )
