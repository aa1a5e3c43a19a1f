"""Tests each group of a request for samples alone, since pooling hides one remaining user among many."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from unlearn_core.data.catalog import SampleTable
from unlearn_core.errors import format_names

GroupUnit = Literal["group", "row"]

_MIN_CORRELATION = 0.1
"""The least correlation that is assumed between the scores of two rows of one group."""
_TAIL_DEGREES_OF_FREEDOM = 10
"""One row's score has the tails of Student's t. A mean over n rows has n times as many degrees."""
_POWER_MARGIN = 1.28
"""A group whose expected statistic is this far above the critical value is found 9 times in 10."""


@dataclass(frozen=True)
class ForgetGroups:
    """The units of a request for samples that are tested separately."""

    unit: GroupUnit
    names: Mapping[int, str]
    """The name of each forget row's group, or its own id, by its index in the training data."""

    @classmethod
    def from_table(cls, table: SampleTable, indices: Sequence[int]) -> "ForgetGroups":
        """Returns the groups of the rows of `table` at `indices`, or those rows if it has no groups."""
        unit: GroupUnit = "row" if table.groups is None else "group"
        names = (table.ids if table.groups is None else table.groups)[np.asarray(indices, dtype=int)]
        return cls(unit, dict(zip(indices, map(str, names), strict=True)))


class GroupResults(TypedDict):
    """The outcome of the tests on each group, as JSON values."""

    unit: GroupUnit
    count: int
    found: list[str]
    """The groups that are still found."""
    no_power: list[str]
    """The groups that the test would probably miss, even if they were still in the model."""


class RowScores(NamedTuple):
    """One attack's normal scores of the members and then of the unseen rows."""

    model: Tensor
    original: Tensor
    controls: Tensor
    """[controls, rows]"""


def run_group_tests(
    scores: Sequence[RowScores], rows: Sequence[int], groups: ForgetGroups, false_alarm_rate: float
) -> GroupResults:
    """Tests each group for higher scores under the model than under the controls.

    A group is found only if the same test finds it in the original.

    Args:
        scores: Those of each attack.
        rows: The index in the training data of each member. A group with no member has no power.
        groups: The group of each forget row.
        false_alarm_rate: The rate for all groups and attacks together, by Bonferroni's correction.
    """
    names = list(dict.fromkeys(groups.names.values()))
    index_by_name = {name: index for index, name in enumerate(names)}
    group_index = torch.tensor([index_by_name[groups.names[row]] for row in rows])
    sizes = group_index.bincount(minlength=len(names)).clamp(min=1).double()
    level = false_alarm_rate / (len(group_index.unique()) * len(scores))
    degrees = np.minimum(
        _TAIL_DEGREES_OF_FREEDOM * sizes.numpy(), max(1, len(scores[0].model) - len(rows) - 1)
    )
    critical_values = torch.from_numpy(stdtrit(degrees, 1 - level))

    def sum_groups(values: Tensor) -> Tensor:
        return group_index.bincount(values[: len(rows)], minlength=len(names))

    def standardize(differences: Tensor) -> Tensor:
        return differences / differences[len(rows) :].square().mean().sqrt().clamp(min=1e-6)

    def estimate_correlation(controls: Tensor) -> float:
        """Two controls differ only by noise, so their differences show how alike a group's rows behave."""
        pair_count = float((sizes * (sizes - 1)).sum())
        if len(controls) < 2 or not pair_count:
            return _MIN_CORRELATION
        noise = standardize(controls[0] - controls[1])
        products = float((sum_groups(noise).square() - sum_groups(noise.square())).sum())
        return min(1.0, max(_MIN_CORRELATION, products / pair_count))

    is_found = has_power = torch.zeros(len(names), dtype=torch.bool)
    for model, original, controls in scores:
        errors = (sizes * (1 + (sizes - 1) * estimate_correlation(controls))).sqrt()
        model_margins, original_margins = (
            sum_groups(standardize(values - controls.mean(0))) / errors - critical_values
            for values in (model, original)
        )
        is_found = is_found | ((model_margins > 0) & (original_margins > 0))
        has_power = has_power | (original_margins > _POWER_MARGIN)
    return GroupResults(
        unit=groups.unit,
        count=len(names),
        found=[names[index] for index in is_found.nonzero()[:, 0].tolist()],
        no_power=[names[index] for index in (~has_power & ~is_found).nonzero()[:, 0].tolist()],
    )


def describe_groups(results: GroupResults | None) -> list[str]:
    """Returns lines that name the groups that are still found, and those for which the test had no power."""
    if results is None:
        return []
    return [
        f"{heading} ({len(names):,} of {results['count']:,} {results['unit']}s): {format_names(names, 20)}"
        for heading, names in (
            ("Still found", results["found"]),
            ("Too little memorised to be tested alone", results["no_power"]),
        )
        if names
    ]
