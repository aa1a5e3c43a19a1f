"""Describes the hardware that a plan targets: the local machine, or a cluster at its maximum size."""

import math
from dataclasses import dataclass

from unlearn_core.hardware import (
    Precision,
    count_usable_cpus,
    count_usable_gpus,
    select_device,
    select_precision,
)


@dataclass(frozen=True)
class NodeGroup:
    """`count` identical nodes, each with `cpus` CPUs and `gpus` GPUs."""

    cpus: float
    gpus: float
    count: int = 1


@dataclass(frozen=True)
class Machine:
    """All the nodes that a sweep can use, and the precision that suits their hardware."""

    nodes: tuple[NodeGroup, ...]
    precision: Precision
    gpus_work: bool = True
    """False once a cluster's worker has found that torch cannot use its GPU."""

    @classmethod
    def detect_local(cls) -> "Machine":
        """Describes the machine that this process runs on."""
        return cls((NodeGroup(count_usable_cpus(), count_usable_gpus()),), select_precision(select_device()))

    @property
    def cpus(self) -> float:
        return sum(group.cpus * group.count for group in self.nodes)

    @property
    def gpus(self) -> float:
        return sum(group.gpus * group.count for group in self.nodes)

    def count_worker_slots(self, cpus: float, gpus: float) -> int:
        """Returns the maximum number of concurrent workers that each hold `cpus` and `gpus` on one node."""
        worker_count = 0
        for group in self.nodes:
            gpu_limit = group.gpus / gpus + 1e-9 if gpus else group.cpus  # 1/3 is inexact
            worker_count += group.count * int(min(group.cpus / cpus, gpu_limit))
        return worker_count

    def count_billed_gpus(self, cpus: float, gpus: float) -> int:
        """Counts the GPUs that are billed while jobs hold `cpus` and `gpus`.

        A shared GPU counts as one. If every node has GPUs, CPUs count for a proportional number of them.
        """
        if all(group.gpus for group in self.nodes if group.cpus) and self.cpus:
            gpus = max(gpus, cpus * self.gpus / self.cpus)
        return math.ceil(round(gpus, 6))

    def __str__(self) -> str:
        descriptions = [
            f"{group.count} × ({group.cpus:g} CPUs, {group.gpus:g} GPUs)"
            for group in self.nodes
            if group.cpus
        ]
        return " and ".join(descriptions) or "no node with a CPU"
