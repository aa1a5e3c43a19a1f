"""The commands that run, inspect and report on a sweep."""

import os
import shlex
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, NoReturn, cast

import typer

import orchestration
from orchestration import DEFAULT_STORE, JSON_SCHEMA_VERSION
from orchestration.cli.common import (
    AddressOption,
    ExecutorName,
    ExecutorOption,
    JsonOption,
    OverridesArgument,
    StoreOption,
    SweepArgument,
    SweepNameArgument,
    TrackingOption,
    VerboseOption,
    print_result,
)
from orchestration.report import terminal
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.schema.results import ResultRow, SweepResults
from unlearn_core.errors import InputError

app = typer.Typer()


def _print_results_and_exit(
    results: SweepResults,
    as_json: bool,
    store: str | None,
    descriptions: MetricDescriptions | None = None,
    rows: list[ResultRow] | None = None,
) -> NoReturn:
    document = results if rows is None else {**results, "rows": rows}
    print_result(
        document, as_json, lambda console: terminal.show_results(console, results, store, descriptions, rows)
    )
    raise typer.Exit(0 if results["complete"] else 1)


@app.command()
def run(
    sweep: SweepArgument,
    overrides: OverridesArgument = None,
    store: StoreOption = DEFAULT_STORE,
    tracking: TrackingOption = None,
    address: AddressOption = None,
    executor: ExecutorOption = ExecutorName.auto,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run whatever is missing. Run it again to resume or extend a sweep."""
    results = orchestration.run(
        sweep,
        overrides or (),
        store=store,
        tracking=tracking,
        address=address,
        executor=executor,
        verbose=verbose,
    )
    _print_results_and_exit(results, as_json, None if tracking else store)


@app.command()
def plan(
    sweep: SweepArgument,
    overrides: OverridesArgument = None,
    store: StoreOption = DEFAULT_STORE,
    price: Annotated[
        float | None, typer.Option(min=0, help="Of one GPU for an hour, to estimate the cost.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a sweep, and list its cells, pending work and time. Computes nothing."""
    planned_sweep = orchestration.plan(sweep, overrides or (), store=store, price=price)
    print_result(planned_sweep, as_json, lambda console: terminal.show_plan(console, planned_sweep))


@app.command()
def features(
    sweep: SweepArgument,
    overrides: OverridesArgument = None,
    store: StoreOption = DEFAULT_STORE,
    address: AddressOption = None,
    executor: ExecutorOption = ExecutorName.auto,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build only a sweep's feature caches."""
    cache_list = orchestration.features(
        sweep, overrides or (), store=store, address=address, executor=executor, verbose=verbose
    )
    print_result(cache_list, as_json, lambda console: terminal.show_caches(console, cache_list))
    raise typer.Exit(0 if cache_list["complete"] else 1)


def _build_tracking_options(tracking: str | None, store: str) -> list[str]:
    """Returns the options that make a submitted job use the same MLflow as a run from this shell would."""
    from orchestration.store.records import Store
    from orchestration.store.redaction import strip_credentials
    from orchestration.tracking.location import TrackingBackend

    uri = tracking or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return []
    if strip_credentials(uri) != uri:
        raise InputError(
            "the tracking URI holds a password, which everyone who can list the cluster's jobs could read; "
            "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD on the cluster's head instead",
            code="password_in_uri",
        )
    return ["--tracking", TrackingBackend.resolve(uri, Store(store)).uri]


@app.command()
def submit(
    sweep: SweepArgument,
    address: Annotated[str, typer.Option(help="The cluster's dashboard, such as http://127.0.0.1:8265.")],
    store: StoreOption,
    overrides: OverridesArgument = None,
    tracking: TrackingOption = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return as soon as the job is submitted.")] = False,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a sweep as a job on a Ray cluster, with its code and files."""
    from orchestration.execution.ray.submit import Submission

    options = _build_tracking_options(tracking, store)
    if verbose:
        options.append("--verbose")
    submission = Submission(sweep, overrides or (), address, store, options)
    print(
        f"Submitted as {submission.id}. See: "
        f"{shlex.join(['unlearn', 'status', submission.name, '--store', store])}",
        file=sys.stderr,
    )
    if detach:
        return print_result(
            {"schema": JSON_SCHEMA_VERSION, "sweep": submission.name, "job": submission.id},
            as_json,
            lambda console: None,
        )
    exit_code, results = submission.stream_until_finished()
    if results:
        _print_results_and_exit(cast(SweepResults, results), as_json, None)
    raise typer.Exit(exit_code)


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="A sweep's name. By default, all.")] = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Say whether a sweep is running, stopped, dead or complete."""
    from orchestration.results import reader

    sweep_status = reader.read_status(store, name)
    print_result(
        sweep_status,
        as_json,
        lambda console: terminal.show_status(console, sweep_status.get("sweeps", [sweep_status])),
    )
    raise typer.Exit(1 if sweep_status.get("state") in ("stopped", "dead") else 0)


@app.command()
def stop(name: SweepNameArgument, store: StoreOption = DEFAULT_STORE, as_json: JsonOption = False) -> None:
    """Stop a sweep cleanly, wherever it runs. Running it again resumes it."""
    from orchestration.results.reader import open_sweep
    from orchestration.store.heartbeats import request_stop

    is_stopping = request_stop(open_sweep(store, name)) > 0
    message = "It will stop when its running work has been saved." if is_stopping else "It is not running."
    print_result(
        {"schema": JSON_SCHEMA_VERSION, "sweep": name, "stopping": is_stopping},
        as_json,
        lambda console: console.print(message),
    )


class ReportFormat(StrEnum):
    html = "html"
    csv = "csv"
    runs_csv = "runs-csv"
    markdown = "markdown"
    latex = "latex"
    sweep = "sweep"


_FORMAT_BY_SUFFIX = {
    ".csv": ReportFormat.csv,
    ".md": ReportFormat.markdown,
    ".tex": ReportFormat.latex,
    ".yaml": ReportFormat.sweep,
}


@app.command()
def report(
    name: SweepNameArgument,
    form: Annotated[
        ReportFormat | None,
        typer.Option("--format", help="By default that of --out's suffix, else a table on screen."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A file to write, in place of standard output.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Keep only these rows, as in budget=quick.")
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Keep only the best method for each head and budget.")
    ] = False,
    metric: Annotated[list[str] | None, typer.Option(help="A column to show. Repeat it for more.")] = None,
    preset: Annotated[
        Literal["benchmark"] | None,
        typer.Option(
            help="A paper's table: UA, RA, TA and MIA with their gaps to retraining, and the settings."
        ),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Show a sweep's results, or write HTML, CSV, Markdown, LaTeX or its sweep file. Needs only the store."""
    from orchestration.report.html import page, rerun
    from orchestration.report.tables import benchmark, filters, markup, spreadsheets
    from orchestration.results.reader import open_sweep, read_details, read_manifest, read_results

    sweep_directory = open_sweep(store, name)
    results = read_results(sweep_directory)
    rows = filters.select_rows(results["rows"], where or (), best)
    metrics = filters.validate_metric_names(rows, metric or ())
    form = form or (_FORMAT_BY_SUFFIX.get(out.suffix.lower(), ReportFormat.html) if out else None)
    if preset:
        form = form or ReportFormat.markdown
        if metric or form not in (ReportFormat.markdown, ReportFormat.latex, ReportFormat.csv):
            raise InputError(
                f"--preset {preset} has fixed columns, and is written as markdown, latex or csv",
                code="conflicting_options",
            )
    if form is None:
        with suppress(OSError):  # the store may be read-only
            page.write_report(sweep_directory)
        _print_results_and_exit(
            results, as_json, store, MetricDescriptions.from_directory(sweep_directory), rows
        )
    if as_json and not out:
        raise InputError(
            "--json and --format both write to standard output; add --out FILE", code="conflicting_options"
        )
    formatters = {
        ReportFormat.html: lambda: page.render_report(sweep_directory, rows),
        ReportFormat.csv: lambda: spreadsheets.format_rows_csv(rows, metrics),
        ReportFormat.runs_csv: lambda: spreadsheets.format_runs_csv(
            rows, metrics, read_details(sweep_directory)
        ),
        ReportFormat.markdown: lambda: markup.format_markdown(
            rows, metrics, MetricDescriptions.from_directory(sweep_directory)
        ),
        ReportFormat.latex: lambda: markup.format_latex(
            rows, metrics, MetricDescriptions.from_directory(sweep_directory)
        ),
        ReportFormat.sweep: lambda: rerun.format_sweep_file(read_manifest(sweep_directory)),
    }
    if preset:
        formatters = {
            ReportFormat.csv: lambda: benchmark.format_benchmark_csv(rows),
            ReportFormat.markdown: lambda: benchmark.format_benchmark_markdown(rows),
            ReportFormat.latex: lambda: benchmark.format_benchmark_latex(rows),
        }
    text = formatters[form]()
    if out:
        out.write_text(text, encoding="utf-8", newline="")
        results.update({"rows": rows, "report": str(out.absolute())})
        print_result(results, as_json, lambda console: console.out(results["report"]))
    else:
        sys.stdout.write(text)
    raise typer.Exit(0 if results["complete"] or form is ReportFormat.sweep else 1)


@app.command()
def demo(
    overrides: OverridesArgument = None,
    store: StoreOption = DEFAULT_STORE,
    executor: ExecutorOption = ExecutorName.auto,
    verbose: VerboseOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run the demo: two methods forget a handwritten digit. It downloads nothing."""
    sweep_path = Path(orchestration.__file__).with_name("demo.yaml")
    run(sweep_path, overrides, store, executor=executor, verbose=verbose, as_json=as_json)


@app.command()
def methods(
    names: Annotated[
        list[str] | None, typer.Argument(help="Only these; my_module:MyMethod works too.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the methods, with their options and default ranges."""
    from orchestration.cli.method_list import describe_methods

    descriptions = describe_methods(names or ())
    print_result(
        {"schema": JSON_SCHEMA_VERSION, "methods": descriptions},
        as_json,
        lambda console: terminal.show_methods(console, descriptions),
    )


@app.command()
def ui(
    store: StoreOption = DEFAULT_STORE,
    tracking: TrackingOption = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Start the MLflow UI on this machine."""
    from orchestration.store.records import Store
    from orchestration.tracking.location import TrackingBackend
    from orchestration.tracking.ui import serve_ui

    serve_ui(TrackingBackend.resolve(tracking, Store(store, writable=False)), port)
