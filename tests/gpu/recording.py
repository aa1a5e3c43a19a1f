"""A CPU stand-in for CUDA graphs: it records a step's operators, and replays them on the same buffers."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from unlearn_core.training import cuda_graph


def list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_host_read(operator, args):
    """Whether a GPU would have to send a value to the host, which CUDA forbids during a capture."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in list_tensors(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


class OperatorLog(TorchDispatchMode):
    """Lists the operators that are dispatched, and those of them that read a value on the host."""

    def __init__(self):
        super().__init__()
        self.operators, self.host_reads = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        if is_host_read(operator, args):
            self.host_reads.append(operator)
        return operator(*args, **(kwargs or {}))


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.initial_contents = {}
        """For each storage, its content before the recording, or None if the recording created it."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if is_host_read(operator, args):
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        kwargs = kwargs or {}
        for tensor in list_tensors((args, kwargs)):
            if (storage := tensor.untyped_storage()) not in self.initial_contents:
                self.initial_contents[storage] = storage.clone()
        result = operator(*args, **kwargs)
        for tensor in list_tensors(result):
            self.initial_contents.setdefault(tensor.untyped_storage(), None)
        is_kernel = operator.namespace == "aten" and not operator.is_view
        if is_kernel and torch.Tag.inplace_view not in operator.tags:
            # Aliases keep the shapes and strides that the tensors have now.
            self.calls.append((operator, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        with torch._C._DisableTorchDispatch():  # as on a GPU, no dispatch mode sees inside a graph
            for operator, args, kwargs, result in self.calls:
                outputs = list_tensors(operator(*args, **kwargs))
                for buffer, output in zip(list_tensors(result), outputs, strict=True):
                    if buffer.data_ptr() != output.data_ptr():
                        buffer.copy_(output)


class RecordingBackend:
    def use_capture_stream(self):
        return nullcontext()

    def warm_up(self, function):
        function()
        return False  # a CPU never waits, so a host read shows only in the capture

    def capture(self, function):
        """Records `function` and undoes its effects, since a CUDA capture executes nothing."""
        graph = RecordedGraph()
        try:
            with torch.random.fork_rng(devices=[]), graph:
                function()
        finally:
            for storage, content in graph.initial_contents.items():
                if content is not None:
                    storage.copy_(content)
        return graph


@dataclass
class GraphCalls:
    device: torch.device
    capture_count: int = 0
    replay_count: int = 0


def count_graph_calls(monkeypatch, device, create_backend):
    """Makes training loops use `create_backend`, and returns the running counts of its calls."""
    calls = GraphCalls(device)

    class CountingGraph:
        def __init__(self, graph):
            self.graph = graph
            calls.capture_count += 1

        def replay(self):
            calls.replay_count += 1
            self.graph.replay()

    def create_counting_backend(device):
        backend = create_backend(device)
        capture = backend.capture
        backend.capture = lambda function: CountingGraph(capture(function))
        return backend

    monkeypatch.setattr(cuda_graph, "create_backend", create_counting_backend)
    return calls
