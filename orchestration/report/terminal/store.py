"""The terminal output of the `unlearn store` commands."""

from collections import Counter
from typing import Any

from rich import filesize
from rich.console import Console
from rich.text import Text

from orchestration.report.terminal.console import create_table, escape_strings, print_line

_MAX_ENTRIES_SHOWN = 40
_STATUS_LABELS = {
    "not_found": "not found, so not erased",
    "incomplete": "not fully erased",
    "unconfirmed": "unconfirmed, since no index has it",
    "would_erase": "would be erased",
    "erased": "erased",
}
"""The label for each status of an erased entry. Those that need attention come first."""


def show_store(console: Console, listing: dict[str, Any]) -> None:
    """Prints the data sets, sweeps and record kinds in `listing`, the result of `store ls`."""
    listing = escape_strings(listing)
    print_line(console, f"{listing['store']}: {filesize.decimal(listing['bytes'])}")
    sections = {
        "Data, with all that came of it": [
            {**entry, "bytes": filesize.decimal(entry["bytes"])} for entry in listing["data"]
        ],
        "Sweeps": [{**entry, "data": ", ".join(entry["data"])} for entry in listing["sweeps"]],
        "By kind": [{**entry, "bytes": filesize.decimal(entry["bytes"])} for entry in listing["kinds"]],
    }
    for title, entries in sections.items():
        table = create_table(title)
        for name in entries[0] if entries else ():
            table.add_column("size" if name == "bytes" else name, overflow="fold")
        for entry in entries:
            table.add_row(*(Text(str(value)) for value in entry.values()))
        console.print(table if entries else "")


def show_verification(console: Console, verification: dict[str, Any]) -> None:
    """Prints the damaged records in `verification`, the result of `store verify`."""
    verification = escape_strings(verification)
    for record in verification["damaged"]:
        print_line(console, f"{record['key']}: {record['problem']}")
    advice = (
        "They are set aside, and the next run computes them again."
        if verification["repaired"]
        else "Add --repair to set them aside."
    )
    print_line(
        console,
        f"{len(verification['damaged'])} of {verification['records']:,} records are damaged. "
        f"{advice if verification['damaged'] else ''}",
    )


def show_removal(console: Console, removal: dict[str, Any]) -> None:
    """Prints what `removal` deleted, retained and could not access."""
    removal = escape_strings(removal)
    parts = [f"{removal['records']:,} records ({filesize.decimal(removal['bytes'])})"]
    count_labels = {
        "mlflow_runs": "MLflow runs",
        "cached_files": "cached files",
        "unfinished_uploads": "unfinished uploads",
        "old_versions": "old versions of objects",
    }
    parts += [f"{removal[key]:,} {label}" for key, label in count_labels.items() if removal[key]]
    if removal["sweeps"]:
        parts.append(f"the results of {', '.join(removal['sweeps'])}")
    print_line(console, f"{'Would remove' if removal['dry_run'] else 'Removed'} {'; '.join(parts)}.")
    for title, key in (("Kept:", "kept"), ("Not reached:", "not_reached")):
        if removal[key]:
            print_line(console, "\n  - ".join([title, *removal[key]]))
    if not removal["complete"]:
        print_line(console, "NOT COMPLETE: see above.")


def show_erasure(console: Console, receipt: dict[str, Any]) -> None:
    """Prints the receipt of `store erase`."""
    receipt = escape_strings(receipt)
    entries = sorted(receipt["entries"], key=lambda entry: list(_STATUS_LABELS).index(entry["status"]))
    table = create_table(f"Erasure from {receipt['store']} at {receipt['time']}")
    for name in ("kind", "name", "rows", "status"):
        table.add_column(name, overflow="fold")
    for entry in entries[:_MAX_ENTRIES_SHOWN]:
        table.add_row(
            entry["kind"], Text(entry["name"]), f"{entry['rows']:,}", _STATUS_LABELS[entry["status"]]
        )
    console.print(table)
    if len(entries) > _MAX_ENTRIES_SHOWN:
        counts = Counter(_STATUS_LABELS[entry["status"]] for entry in entries)
        totals = "; ".join(f"{count:,} {status}" for status, count in counts.items())
        print_line(console, f"In all: {totals}. --json lists every entry.")
    for note in receipt["notes"]:
        print_line(console, note)
    show_removal(console, receipt)
