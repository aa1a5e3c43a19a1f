"""Estimates how much of a sweep is done, and how long the rest will take."""

from collections import Counter
from dataclasses import dataclass

from orchestration.search.workflows import SweepState
from orchestration.stages.jobs import PHASES


@dataclass(frozen=True)
class ProgressEstimate:
    """A sweep's completed jobs and estimated remaining time at one moment."""

    done: Counter[str]
    remaining: Counter[str]
    """`done` and `remaining` count jobs by phase."""
    seconds: float
    """The time that the remaining jobs should take on the whole machine."""
    gpu_seconds: float
    """The time that each remaining job should take, times its GPUs, added up."""
    serial_seconds: float
    """The time that the remaining jobs should take one after another."""
    uses_ray_train: bool

    @classmethod
    def from_sweep(cls, sweep: SweepState) -> "ProgressEstimate":
        """Counts the pending jobs of `sweep`, and those that its searches have not requested yet."""
        scheduler, machine = sweep.scheduler, sweep.plan.machine
        costs = Counter(job.cost for job in scheduler.get_pending_jobs())
        for state in sweep.cells:
            if state.status == "pending" and state.cell.space:
                costs[state.table.jobs.costs.estimate_trial(state.cell)] += state.unrequested_trial_count
                for run in state.runs[: state.unrequested_final_count]:
                    costs[state.table.jobs.costs.estimate_final_run(state.cell, run)] += 1
        for table in sweep.tables:
            if table.cells[0].status == "pending" and not table.has_requested_controls:
                costs.update(table.jobs.list_baseline_audit_costs())
        uses_ray_train = any(cost.slot.workers for cost in +costs)  # the plus drops counts of zero
        running = scheduler.estimate_running_jobs()
        costs.subtract(job.cost for job, _ in running)
        estimates = [(cost, count, scheduler.estimate_seconds(cost)) for cost, count in (+costs).items()]
        estimates += [(job.cost, 1, seconds) for job, seconds in running]
        remaining_counts = Counter[str]()
        parallel_seconds = longest_seconds = gpu_seconds = serial_seconds = 0.0
        for cost, count, seconds in estimates:
            slot, worker_count = cost.slot, cost.slot.workers or 1
            concurrency = max(1, machine.count_worker_slots(slot.cpus, slot.gpus) // worker_count)
            # Jobs that share a GPU are time-sliced. Measured times include those waits already.
            kernel_seconds = cost.gpu_busy_fraction * min(seconds, cost.seconds) if 0 < slot.gpus < 1 else 0
            remaining_counts[cost.phase] += count
            parallel_seconds += count * max(seconds / concurrency, kernel_seconds / max(1, machine.gpus))
            serial_seconds += count * seconds
            longest_seconds = max(longest_seconds, seconds)
            gpu_seconds += count * max(seconds * slot.gpus, kernel_seconds) * worker_count
        done_counts = scheduler.computed + scheduler.reused
        return cls(
            done_counts,
            remaining_counts,
            max(parallel_seconds, longest_seconds),
            gpu_seconds,
            serial_seconds,
            uses_ray_train,
        )

    def count_by_phase(self) -> dict[str, dict[str, int]]:
        """Returns the number of jobs that are done, and their total, for each phase that has any."""
        totals = self.done + self.remaining
        return {
            phase: {"done": self.done[phase], "total": totals[phase]} for phase in PHASES if totals[phase]
        }
