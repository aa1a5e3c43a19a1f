"""Shows a sweep's progress: live on a terminal, and as plain lines elsewhere."""

import logging
import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestration.commands.run.progress_estimate import ProgressEstimate
from orchestration.report.quantities import format_duration, format_phase_counts
from orchestration.search.workflows import SweepState

logger = logging.getLogger(__name__)


class WaitingDisplay:
    """Prints what a run is waiting for: immediately, and then every 30 seconds."""

    def __init__(self, console: Console, name: str) -> None:
        self._console, self._name, self._printed_at = console, name, -float("inf")

    def update(self, reason: str) -> None:
        if time.monotonic() - self._printed_at > 30:
            self._printed_at = time.monotonic()
            logger.info("Waiting for %s.", reason)
            self._console.print(Text(f"{self._name}: waiting for {reason}"), soft_wrap=True)


class ProgressDisplay:
    """A context manager that displays the completed jobs of each phase and the remaining time."""

    def __init__(self, sweep: SweepState, console: Console) -> None:
        self._sweep, self._console = sweep, console
        self._started_at = self._printed_at = time.monotonic()
        self.estimate = ProgressEstimate.from_sweep(sweep)
        """The sweep's progress at the latest update."""
        self._wait_reason: str | None = None
        self._live = Live(
            console=console, get_renderable=self._render_bars, refresh_per_second=2, transient=True
        )

    def __enter__(self) -> "ProgressDisplay":
        if self._console.is_terminal:
            self._live.start()
        else:
            self._print_line()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._live.stop()

    def update(self, waiting: str | None) -> None:
        """Recomputes `estimate`. `waiting` is what the sweep is waiting for, if anything."""
        now, estimate = time.monotonic(), ProgressEstimate.from_sweep(self._sweep)
        began_waiting = waiting and not self._wait_reason
        if waiting and waiting != self._wait_reason:
            logger.info("Waiting for %s.", waiting)
        self.estimate, self._wait_reason = estimate, waiting
        seconds_between_lines = min(60, max(10, (now - self._started_at) / 10))
        if not self._console.is_terminal and (
            began_waiting or now - self._printed_at > seconds_between_lines
        ):
            self._printed_at = now
            self._print_line()

    def get_summary(self) -> dict[str, Any]:
        """Returns the progress as `unlearn status` reports it."""
        return {
            "progress": self.estimate.count_by_phase(),
            "seconds_left": self._get_remaining_seconds(),
            "waiting": self._wait_reason,
        }

    def _get_remaining_seconds(self) -> float:
        """Returns the estimate of the time left, which is never zero while the sweep runs."""
        return max(self.estimate.seconds, 1)

    def _format_times(self) -> str:
        elapsed = time.monotonic() - self._started_at
        qualifier = "at most" if self._sweep.plan.sweep.stop_early else "about"
        times = (
            f"{format_duration(elapsed)} elapsed, {qualifier} "
            f"{format_duration(self._get_remaining_seconds())} left"
        )
        return f"{times}; waiting for {self._wait_reason}" if self._wait_reason else times

    def _print_line(self) -> None:
        line = (
            f"{self._sweep.plan.name}: {format_phase_counts(self.estimate.count_by_phase())}; "
            f"{self._format_times()}"
        )
        self._console.print(Text(line), soft_wrap=True)

    def _render_bars(self) -> RenderableType:
        bars = Table.grid(padding=(0, 2))
        for phase, count in self.estimate.count_by_phase().items():
            done, total = count["done"], count["total"]
            bars.add_row(phase, ProgressBar(total, done, width=36), f"{done}/{total}")
        return Group(Text.assemble((self._sweep.plan.name, "bold"), f"  {self._format_times()}"), bars)
