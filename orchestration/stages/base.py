"""The stage base class, which derives its key and its upstream keys from its fields."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from orchestration.stages.keys import iter_record_keys, to_key_inputs
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey, RecordResult


class StageOutput(NamedTuple):
    """The content of a stage's record."""

    result: RecordResult
    tensors: dict[str, Tensor] | None = None


@dataclass(frozen=True)
class Stage(ABC):
    """A frozen description of one unit of work, which produces one record."""

    kind: ClassVar[str]
    """The prefix of its key, and its directory in the store."""
    version: ClassVar[int]
    """Increment with any code change that affects this stage's results."""

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return {"version": self.version, **to_key_inputs(self)}

    @cached_property
    def key(self) -> RecordKey:
        return RecordKey.from_identity(self.kind, self.inputs)

    @cached_property
    def upstream(self) -> list[RecordKey]:
        """The keys of the records that must be stored before it can run."""
        return list(dict.fromkeys(iter_record_keys(self.inputs)))

    @property
    def side_output_keys(self) -> list[RecordKey]:
        """The keys of the other stages whose records it stores as it runs."""
        return []

    def start_reading(self, workspace: Workspace) -> "Stage":
        """Returns an equal stage that is reading its data in the background, while an earlier job runs."""
        return self

    @abstractmethod
    def run(self, workspace: Workspace) -> StageOutput: ...
