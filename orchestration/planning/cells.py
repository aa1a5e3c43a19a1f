"""The immutable tables and cells of a planned sweep."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from orchestration.config.schema import SearchConfig
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.planning.models.shadows import ShadowModel
from orchestration.planning.scenarios import Scenario
from orchestration.planning.search_spaces import SearchSpace
from unlearn_core import seeds

MAX_ATTACKED_REQUESTS = 10
"""Attacks and audits are slow, so they run only on this many requests, the first of each scenario."""
_TARGET_VALIDATION_SAMPLE_COUNT = 60


class CellRun(NamedTuple):
    """One (request, seed) pair of a cell."""

    request: int
    """The request's index in its scenario."""
    seed: int

    @property
    def is_attacked(self) -> bool:
        return self.request < MAX_ATTACKED_REQUESTS


@dataclass(frozen=True, eq=False)
class Cell:
    """A method under one budget, or a baseline. It produces one result row for each scenario step."""

    method: str
    """Its label in the sweep file, or `original` or `retrain`."""
    budget: str | None = None
    epochs: int = 0
    """The maximum epoch count of its budget."""
    space: SearchSpace | None = None
    """The search space, or None for a baseline or a method that is not applicable."""
    not_applicable: str | None = None
    """The reason why the method is not applicable, or None."""

    @property
    def is_baseline(self) -> bool:
        return self.budget is None

    @property
    def is_searched(self) -> bool:
        """Whether it runs trials. A rebuilding method with no sampled option would repeat its final run."""
        return self.space is not None and bool(self.space.sampled or not self.space.kind.rebuilds)


@dataclass(frozen=True, eq=False)
class TablePlan:
    """The cells of one model and scenario, which share their original and their retrained models."""

    models: ModelJobPlanner
    axes: dict[str, Any]
    """This table's value of each key under `compare`."""
    scenario: Scenario
    shadows: dict[str, list[ShadowModel]]
    """The shadow models of each audit that has them."""
    cells: tuple[Cell, ...]
    """The original comes first, and any `retrain` second."""

    @property
    def search(self) -> SearchConfig | None:
        return self.models.sweep.search

    @property
    def tunes_for_removal(self) -> bool:
        return self.search is not None and self.search.objective == "residual"

    @cached_property
    def runs(self) -> list[CellRun]:
        requests = range(len(self.scenario.requests))
        return [CellRun(request, seed) for seed in self.models.sweep.seeds for request in requests]

    def select_tuning_runs(self, excluded_requests: Collection[int] = ()) -> list[CellRun]:
        """Samples the runs on which each trial is scored, skipping `excluded_requests`.

        Further seeds are used only when the requests are exhausted, so adding a seed rarely changes a search.
        """
        search, (train, validation) = self.search or SearchConfig(), self.models.dataset.splits
        validation_rows_per_class = len(validation.rows) / len(train.rows.y.unique())
        run_count = search.requests or min(
            10, max(3, math.ceil(_TARGET_VALIDATION_SAMPLE_COUNT / validation_rows_per_class))
        )
        permutation = torch.randperm(
            len(self.scenario.requests), generator=seeds.generator(search.seed, "requests")
        )
        requests = [request for request in permutation.tolist() if request not in excluded_requests]
        return [CellRun(request, seed) for seed in self.models.sweep.seeds for request in requests][
            :run_count
        ]

    @property
    def retrain_seeds(self) -> list[int]:
        retrain = self.models.sweep.retrain
        return self.models.sweep.seeds[: retrain.seeds] if retrain and self.models.recipes else []

    def get_retrained_runs(self, run: CellRun) -> list[CellRun]:
        """Returns the retrained baselines of `run`: the one with its seed, or else all for its request."""
        if run.seed in self.retrain_seeds:
            return [run]
        return [CellRun(run.request, seed) for seed in self.retrain_seeds]
