"""Runs the steps of a pass: as replays of a captured graph where that is safe, and otherwise eagerly.

A replay freezes whatever Python does in a step. A step that runs only library code is captured after one
eager step. One that runs user code must also leave Python state unchanged, and must give an eager step's
result in one replay. No check calls the loss an extra time, so after a failed check the pass continues
exactly as an eager one would.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from unlearn_core import pass_counter
from unlearn_core.data.dataset_view import Batch
from unlearn_core.training import cuda_graph, distributed
from unlearn_core.training.python_state import CodeTracer

logger = logging.getLogger(__name__)

GRAPHS_VARIABLE = "UNLEARN_CUDA_GRAPHS"
"""Set to 0, every step runs eagerly."""
MIN_BATCH_COUNT = 8
"""A pass with fewer full batches does not repay a capture."""
# A GPU's forward kernels repeat almost exactly, but its backward kernels add in no fixed order.
_LOSS_TOLERANCE, _UPDATE_TOLERANCE = 1e-5, 0.01

StepFunction = Callable[[Batch], Tensor]
"""Updates the weights from one batch, clears the gradients, and returns the detached loss."""


class CaptureError(Exception):
    """A step cannot be replayed. Each batch that was taken from the pass has been trained on."""


@dataclass(frozen=True)
class _CapturedStep:
    graph: cuda_graph.Graph
    static_batch: Batch
    static_loss: Tensor
    row_count: int
    """The forward passes that the step counted during its capture."""

    def replay(self, batch: Batch) -> None:
        for static_tensor, tensor in zip(self.static_batch, batch, strict=True):
            static_tensor.data.copy_(tensor)  # the loss may have set `requires_grad` on it
        self.graph.replay()


class StepRunner:
    """Runs one optimiser's steps. After one `CaptureError` it logs the cause and stays eager."""

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        # Only a fused optimiser keeps its step count and learning rate on the device.
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        is_enabled = is_fused and distributed.get_world_size() == 1 and os.environ.get(GRAPHS_VARIABLE) != "0"
        self._backend = cuda_graph.create_backend(device) if is_enabled else None

    def run_pass(
        self, step: StepFunction, batches: Iterator[Batch], full_batch_count: int, inputs: Sequence[object]
    ) -> None:
        """Trains on each of `batches`. The graph is captured anew, so `step` may differ between passes.

        Args:
            step: Trains on one batch.
            batches: The pass. Its iterator may update tensors in place, such as the learning rate.
            full_batch_count: The number of leading batches that have one shape.
            inputs: The objects that `step` uses, such as the model and the loss function.
        """
        if self._backend is None or full_batch_count < MIN_BATCH_COUNT:
            _run_eagerly(step, batches)
            return
        # The backward pass then runs in this thread, where the tracer and the capture see it.
        with self._backend.use_capture_stream(), torch.autograd.set_multithreading_enabled(False):
            try:
                self._run_captured(step, islice(batches, full_batch_count), [*inputs, self._optimizer])
            except CaptureError as error:
                logger.warning("Training continues without CUDA graphs: %s", error)
                self._backend = None
            _run_eagerly(step, batches)

    def _run_captured(self, step: StepFunction, batches: Iterator[Batch], inputs: Sequence[object]) -> None:
        tracer = CodeTracer()
        fallback_reason = self._warm_up(step, next(batches), tracer)
        if fallback_reason or tracer.user_code:  # a first step may take another branch, or fill a cache
            fallback_reason = self._warm_up(step, next(batches), tracer)
        if fallback_reason:
            raise CaptureError(fallback_reason)
        if has_user_code := bool(tracer.user_code):
            snapshot = tracer.take_snapshot(inputs, self._device)
            if snapshot.opaque_types:
                raise CaptureError(
                    f"the step uses a {snapshot.opaque_types[0].__name__}, which has hidden state"
                )
            step(next(batches))
            if tracer.take_snapshot(inputs, self._device).values != snapshot.values:
                raise CaptureError(
                    "the step changes Python state, such as a counter, a list or a tensor's binding"
                )
        captured = self._capture(step, next(batches))
        if has_user_code:
            tensors = tracer.take_snapshot(inputs, self._device).tensors
            self._verify_replay(step, captured, next(batches), tensors)
        for batch in batches:
            captured.replay(batch)
            pass_counter.add_forward_passes(captured.row_count)

    def _warm_up(self, step: StepFunction, batch: Batch, tracer: CodeTracer) -> str | None:
        """Runs an eager step, which allocates the optimiser's state. Returns any reason not to capture it."""
        assert self._backend
        host_rng_state = torch.get_rng_state()

        def run_traced_step() -> None:
            with tracer.trace():
                step(batch)

        if self._backend.warm_up(run_traced_step):
            return "the step makes the host wait for the GPU, as .item() or a boolean mask does"
        if self._device.type != "cpu" and not torch.get_rng_state().equal(host_rng_state):
            return "the step draws random numbers on the CPU"
        return None

    def _capture(self, step: StepFunction, batch: Batch) -> _CapturedStep:
        """Captures `step`, and trains on `batch` whether or not the capture succeeds."""
        assert self._backend
        static_batch, losses = Batch(*(tensor.clone() for tensor in batch)), list[Tensor]()
        try:
            with (
                pass_counter.count_forward_passes(pass_counter.ForwardPassCounter()) as counter,
                _set_capturable(self._optimizer),
            ):
                graph = self._backend.capture(lambda: losses.append(step(static_batch)))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        else:
            graph.replay()
            pass_counter.add_forward_passes(counter.rows)
            return _CapturedStep(graph, static_batch, losses[0], counter.rows)
        self._optimizer.zero_grad()
        step(batch)
        raise CaptureError(f"the capture failed with {cause}")

    def _verify_replay(
        self, step: StepFunction, captured: _CapturedStep, batch: Batch, tensors: list[Tensor]
    ) -> None:
        """Replays a step on `batch`, restores `tensors`, and compares an eager step, whose result is kept."""
        tensors = [
            tensor for tensor in tensors if tensor.device == self._device and tensor.layout == torch.strided
        ]
        initial_values, initial_weights = [tensor.clone() for tensor in tensors], self._copy_weights()
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            captured.replay(batch)
        replayed_loss, replayed_weights = float(captured.static_loss), self._copy_weights()
        for tensor, initial_value in zip(tensors, initial_values, strict=True):
            if not tensor.equal(initial_value):
                tensor.copy_(initial_value)
        eager_loss, eager_weights = float(step(batch)), self._copy_weights()
        if abs(replayed_loss - eager_loss) > _LOSS_TOLERANCE * abs(eager_loss):
            raise CaptureError(
                f"a replay gave the loss {replayed_loss:.8g}, and an eager step {eager_loss:.8g}"
            )
        error_norm, update_norm = eager_weights.dist(replayed_weights), eager_weights.dist(initial_weights)
        if error_norm > _UPDATE_TOLERANCE * update_norm:
            raise CaptureError(
                f"a replay's update is over {_UPDATE_TOLERANCE:.0%} from an eager step's: "
                f"they differ by {float(error_norm):.3g}, and the eager one has norm {float(update_norm):.3g}"
            )

    def _copy_weights(self) -> Tensor:
        """Returns the optimiser's parameters as one vector."""
        groups = self._optimizer.param_groups
        return torch.cat([weight.detach().flatten() for group in groups for weight in group["params"]])


def _run_eagerly(step: StepFunction, batches: Iterator[Batch]) -> None:
    for batch in batches:
        step(batch)


@contextmanager
def _set_capturable(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Adam refuses a capture without this option, and warns about an eager step with it."""
    groups = [group for group in optimizer.param_groups if group.get("capturable") is False]
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False
