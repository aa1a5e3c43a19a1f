"""Saves a checkpoint after each training pass, and resumes a run from one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unlearn_core.hardware import get_synchronized_time


@dataclass(frozen=True)
class TrainingCheckpoint:
    """The state of a training run at the end of a pass."""

    passes: int
    """The number of completed passes."""
    seconds: float
    """The time that those passes took."""
    notes: dict[str, Any]
    """The checkpointer's `notes`."""
    tensors: dict[str, Tensor]
    """The state of each model and optimiser, as `NUMBER/model/NAME` and `NUMBER/PARAMETER/NAME`."""


class TrainingCheckpointer:
    """Counts the passes of one training run, and makes the run resumable.

    To resume, the same code runs again from its start. Passes that the checkpoint covers are skipped, and
    the last of them loads its state, so a method needs no code of its own to be resumable.

    Args:
        resume: The checkpoint from which to resume.
        save: Called with a checkpoint after each pass.
    """

    def __init__(
        self,
        resume: TrainingCheckpoint | None = None,
        save: Callable[[TrainingCheckpoint], None] | None = None,
    ) -> None:
        self._resume, self._save = resume, save
        self._tracked: list[tuple[nn.Module, torch.optim.Optimizer]] = []
        self._pass_start_time = 0.0
        self.passes = 0
        self.seconds = resume.seconds if resume else 0.0
        self.time_correction = 0.0
        """The seconds to add to the measured duration: plus skipped passes, minus checkpoint saves."""
        self.notes: dict[str, Any] = resume.notes if resume else {}
        """JSON values that are saved with each checkpoint."""

    @property
    def is_replaying(self) -> bool:
        """Whether the checkpoint has yet to be loaded, in which case the models must not be evaluated."""
        return self._resume is not None

    def register_model(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Includes `model` and `optimizer` in every checkpoint."""
        self._tracked.append((model, optimizer))

    def skip_pass(self) -> bool:
        """Begins a pass, and returns whether to skip it because the checkpoint already holds it."""
        self.passes += 1
        if self._resume is None:
            self._pass_start_time = get_synchronized_time()
            return False
        if self.passes == self._resume.passes:
            self._load_tensors(self._resume.tensors)
            self.time_correction += self._resume.seconds
            self._resume = None
        return True

    def get_pass_row_count(self) -> int:
        """Returns the forward-pass count of the latest pass, even if that pass was skipped."""
        return self.notes.get("rows", {}).get(str(self.passes), 0)

    def end_pass(self, row_count: int = 0) -> None:
        """Ends a pass that was not skipped, records its `row_count`, and saves a checkpoint."""
        self.notes.setdefault("rows", {})[str(self.passes)] = row_count
        end_time = get_synchronized_time()
        self.seconds += end_time - self._pass_start_time
        if self._save:
            self._save(TrainingCheckpoint(self.passes, self.seconds, self.notes, self._collect_tensors()))
            self.time_correction -= get_synchronized_time() - end_time

    def _collect_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for model_index, (model, optimizer) in enumerate(self._tracked):
            tensors.update(model.state_dict(prefix=f"{model_index}/model/"))
            for parameter_index, state in optimizer.state_dict()["state"].items():
                tensors.update(
                    {
                        f"{model_index}/{parameter_index}/{k}": v
                        for k, v in state.items()
                        if isinstance(v, Tensor)
                    }
                )
        return tensors

    def _load_tensors(self, tensors: dict[str, Tensor]) -> None:
        for model_index, (model, optimizer) in enumerate(self._tracked):
            states_by_section: dict[str, dict[str, Tensor]] = {}
            for path, tensor in tensors.items():
                owner, section, name = path.split("/", 2)
                if owner == str(model_index):
                    states_by_section.setdefault(section, {})[name] = tensor
            model.load_state_dict(states_by_section.pop("model"))
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {
                int(parameter_index): _match_memory_layout(parameters[int(parameter_index)], saved_state)
                for parameter_index, saved_state in states_by_section.items()
            }
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def _match_memory_layout(parameter: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies optimiser `state` into the memory layout of `parameter`, which fused kernels assume."""
    return {
        name: torch.empty_like(parameter).copy_(value) if value.ndim else value.clone()
        for name, value in state.items()
    }
