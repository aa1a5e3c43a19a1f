"""The terminal output of `unlearn plan`, `features`, `status` and `methods`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from orchestration.report.quantities import format_duration, format_phase_counts
from orchestration.report.terminal.console import create_table, escape_strings, format_job_counts, print_line
from orchestration.results.formatting import format_option_value, format_table_title
from orchestration.results.schema.commands import (
    FeatureCacheList,
    MethodDescription,
    PlannedCell,
    PlannedSweep,
)
from orchestration.results.table_id import group_by_table


def show_caches(console: Console, cache_list: FeatureCacheList) -> None:
    """Prints the size and location of each feature cache in `cache_list`, and the job counts."""
    for cache in cache_list["caches"]:
        summary = "not built"
        if cache["ready"]:
            summary = f"{cache['rows']:,} rows × {cache['width']} in {cache['shards']} shards"
        print_line(
            console, f"{cache['backbone'] or 'features'}, {cache['split']}: {summary}\n  {cache['uri']}"
        )
    print_line(console, f"Work: {format_job_counts(cache_list['work'])}")


def show_methods(console: Console, methods: Sequence[MethodDescription]) -> None:
    """Prints each method's summary, what it reads and serves, and a table of its options."""
    for method in methods:
        console.print(Text.assemble((method["name"], "bold"), f"  {method['summary']}"))
        reads, serves = ", ".join(method["reads"]) or "no data", ", ".join(method["serves"])
        print_line(console, f"  Reads: {reads}. Serves: {serves}.")
        table = Table("option", "default", "searched", "meaning", box=box.SIMPLE_HEAD)
        for name, option in method["options"].items():
            texts = (
                name,
                format_option_value(option["default"]),
                option["searched"] or "",
                option["meaning"] or "",
            )
            table.add_row(*map(Text, texts))
        console.print(table if method["options"] else "")


def show_plan(console: Console, plan: PlannedSweep) -> None:
    """Prints the cells of each table, and then the work, time and cost of the whole sweep."""
    plan = escape_strings(plan)
    for cells in group_by_table(plan["cells"]).values():
        console.print(_build_plan_table(cells))
    for note in plan["notes"]:
        print_line(console, note)
    job_counts, machine = plan["work"], plan["machine"]
    print_line(console, f"Work: {job_counts['stored']} stored, {job_counts['pending']} pending")
    hardware = f"{machine['cpus']:g} CPUs" + (f" and {machine['gpus']:g} GPUs" if machine["gpus"] else "")
    print_line(
        console,
        f"Time: roughly {format_duration(plan['estimate_s'])} on {hardware}, in {machine['precision']}",
    )
    print_line(
        console, f"Disk: each node needs {decimal(plan['disk_bytes'])} for decoded images and features"
    )
    if plan["gpu_hours"]:
        cost = "" if plan["cost"] is None else f", costing roughly {plan['cost']:,.2f}"
        print_line(console, f"GPU time: roughly {plan['gpu_hours']:.3g} GPU-hours{cost}")


def _build_plan_table(cells: list[PlannedCell]) -> Table:
    table = create_table(format_table_title(cells[0]))
    for label in ("method", "budget", "state", "trials", "runs", "searched"):
        table.add_column(label, justify="right" if label in ("trials", "runs") else "left", overflow="fold")
    for cell in cells:
        ranges = "; ".join(f"{name} {domain}" for name, domain in cell["space"].items())
        state, searched = cell["status"].replace("_", " "), cell.get("reason") or ranges
        values = (cell["method"], cell["budget"], state, cell["trials"], cell["runs"], searched)
        table.add_row(*(Text(str(value or "")) for value in values))
    return table


def show_status(console: Console, sweeps: Sequence[Mapping[str, Any]]) -> None:
    """Prints a line for each of `sweeps`, from its name and its driver's latest heartbeat."""
    for sweep in sweeps:
        clauses = [f"{sweep['sweep']}: {sweep['state']}", format_phase_counts(sweep.get("progress", {}))]
        clauses.append(sweep.get("reason") or "")
        if sweep["state"] == "running" and sweep.get("seconds_left"):
            clauses.append(f"about {format_duration(sweep['seconds_left'])} left")
        if sweep["state"] == "running" and sweep.get("waiting"):
            clauses.append(f"waiting for {sweep['waiting']}")
        if sweep["gpu_hours"]:
            clauses.append(f"{sweep['gpu_hours']:.3g} GPU-hours used")
        print_line(console, "; ".join(clause for clause in clauses if clause))
    if not sweeps:
        print_line(console, "There is no sweep in this store.")
