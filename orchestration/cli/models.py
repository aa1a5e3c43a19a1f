"""The commands that create, modify and verify model directories."""

import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer

from orchestration import DEFAULT_STORE, JSON_SCHEMA_VERSION
from orchestration.cli.common import (
    JsonOption,
    StoreOption,
    SweepNameArgument,
    TrainingFunctionOption,
    get_single_path,
    load_network_code,
    load_training_function,
    parse_key_values,
    print_result,
)
from orchestration.report.terminal.console import EscapingConsole
from unlearn_core.errors import InputError, escape_message

if TYPE_CHECKING:
    from unlearn_core.deletion.audited_deletion import DeletionSearch
    from unlearn_core.deletion.checks import AcceptanceThresholds
    from unlearn_core.deletion.options import ForgetOptions
    from unlearn_core.model_directory.receipt import Receipt

app = typer.Typer()

OutputDirectoryOption = Annotated[
    Path, typer.Option(help="The new model folder. It must not exist yet.", show_default=False)
]
SkipUnreadableOption = Annotated[
    bool, typer.Option("--skip-unreadable", help="Go on without the images that cannot be read.")
]
TrainedEpochsOption = Annotated[
    int | None, typer.Option(min=1, help="The length of the model's own training, which sizes later ones.")
]
MaxDropOption = Annotated[
    float | None, typer.Option(help="The most accuracy that the other classes may lose overall: 0.1.")
]
MaxClassDropOption = Annotated[
    float | None, typer.Option(help="The most accuracy that any one class may lose. By default, --max-drop.")
]


def _print_receipt_and_exit(receipt: "Receipt", as_json: bool) -> NoReturn:
    """Prints `receipt`, and exits with 1 if it lists problems."""
    encoding = sys.stdout.encoding or "utf-8"  # an unencodable name must not fail a completed request
    text = receipt.to_text(brief=True).encode(encoding, "backslashreplace").decode(encoding)
    print_result(receipt.to_dict(), as_json, lambda console: console.out(text))
    if as_json and receipt.problems:
        print("error:", *map(escape_message, receipt.problems), file=sys.stderr)
    raise typer.Exit(1 if receipt.problems else 0)


def _parse_json_or_string(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _parse_float_list(flag: str, text: str | None, example: str = "0.5,0.5,0.5") -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(
            f"{flag} takes numbers, such as {example}, not {text!r}", code="malformed_option"
        ) from error


@contextmanager
def _translate_validation_errors() -> Iterator[None]:
    """Converts a `ValidationError` to an `InputError` that names the command-line flag."""
    from pydantic import ValidationError

    from unlearn_core.options import describe_first_error

    try:
        yield
    except ValidationError as error:
        location, problem = describe_first_error(error)
        raise InputError(
            f"--{str(location[0]).replace('_', '-')}: {problem}", code="invalid_value"
        ) from error


def _build_thresholds(**values: float | None) -> "AcceptanceThresholds":
    """Returns the thresholds with those of `values` that are not None."""
    from unlearn_core.deletion.checks import AcceptanceThresholds

    with _translate_validation_errors():
        return AcceptanceThresholds(**{name: value for name, value in values.items() if value is not None})


def _create_request_search(request: "ForgetOptions") -> "AbstractContextManager[DeletionSearch | None]":
    """Returns the search context for `request`. The sweep code is imported only if `retain` is set."""
    if request.retain is None:
        return nullcontext()
    from orchestration.commands.forget.search import RequestSearch

    return RequestSearch(EscapingConsole(stderr=True))


@app.command("import")
def import_(
    checkpoint: Annotated[
        Path,
        typer.Argument(help="A file from torch.save or safetensors, or a Hugging Face folder or hub id."),
    ],
    out: OutputDirectoryOption,
    backbone: Annotated[
        str | None,
        typer.Option(help="A file's network: a timm name, torchvision:NAME, my_module:factory, or linear."),
    ] = None,
    key: Annotated[str | None, typer.Option(help="Which set of weights to take, where several fit.")] = None,
    task: Annotated[
        Literal["single-label", "multi-label"] | None,
        typer.Option(help="Whether it picks one class, or has a sigmoid for each output."),
    ] = None,
    channels: Annotated[int | None, typer.Option(help="Of its images: 1 or 3. By default, found.")] = None,
    classes: Annotated[
        str | None, typer.Option(help="The outputs' names, in order: a file, a,b,c or imagenet.")
    ] = None,
    image_size: Annotated[str | None, typer.Option(help="The side of its input, or HEIGHT,WIDTH.")] = None,
    mean: Annotated[str | None, typer.Option(help="Of each channel, such as 0.485,0.456,0.406.")] = None,
    std: Annotated[str | None, typer.Option(help="Of each channel.")] = None,
    crop: Annotated[float | None, typer.Option(help="The share of the short side that is kept.")] = None,
    crop_mode: Annotated[str | None, typer.Option(help="center, squash or border.")] = None,
    interpolation: Annotated[str | None, typer.Option(help="bilinear or bicubic.")] = None,
    channel_order: Annotated[
        str | None, typer.Option(help="rgb, or bgr as in OpenCV. --mean and --std are in this order.")
    ] = None,
    exif: Annotated[
        str | None, typer.Option(help="Whether to apply or ignore an image's orientation tag: apply.")
    ] = None,
    levels: Annotated[
        str | None, typer.Option(help="Black and white in float or 16-bit images, such as 0,4095.")
    ] = None,
    width: Annotated[
        int | None, typer.Option(min=1, help="For a factory that takes vectors: their length.")
    ] = None,
    trained_epochs: TrainedEpochsOption = None,
    keep_entry: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A checkpoint entry to pass on unexamined. Repeat it for more."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Make a model folder from your own checkpoint, or from a Hugging Face classifier."""
    from unlearn_core.data.images.preprocessing import PreprocessingOverrides, parse_image_size
    from unlearn_core.model_directory.importer import ImportOptions, import_checkpoint
    from unlearn_core.models.user_networks import NetworkOptions

    if channels not in (None, 1, 3):
        raise InputError(f"--channels is 1 or 3, not {channels}", code="invalid_value")
    with _translate_validation_errors():
        preprocess_options = {
            "mean": _parse_float_list("--mean", mean),
            "std": _parse_float_list("--std", std),
            "levels": _parse_float_list("--levels", levels, "0,4095"),
            "crop": crop,
            "crop_mode": crop_mode,
            "interpolation": interpolation,
            "channel_order": channel_order,
            "exif": exif,
        }
        preprocess = PreprocessingOverrides.model_validate(preprocess_options)
    network_options = NetworkOptions(
        parse_image_size(image_size),
        preprocess,
        channels,
        width,
        key,
        task,
        keep_entries=tuple(keep_entry or ()),
    )
    with load_network_code(backbone):
        receipt = import_checkpoint(
            checkpoint, ImportOptions(backbone, classes, network_options, trained_epochs=trained_epochs), out
        )
    _print_receipt_and_exit(receipt, as_json)


@app.command()
def export(
    name: SweepNameArgument,
    out: OutputDirectoryOption,
    method: Annotated[
        str | None, typer.Option(help="Or original, or retrain. By default, the best row's.")
    ] = None,
    budget: Annotated[str | None, typer.Option(help="By default, the method's best.")] = None,
    model: Annotated[str | None, typer.Option(help="Such as resnet18/sfx-ce.")] = None,
    scenario: Annotated[str | None, typer.Option(help="Its name in the results.")] = None,
    axis: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A value of `compare`, or a sequence's step."),
    ] = None,
    request: Annotated[
        str | None, typer.Option(help="The class, with each_class. By default, the first.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="By default, the first.")] = None,
    max_drop: MaxDropOption = None,
    max_class_drop: MaxClassDropOption = None,
    all_rows: Annotated[
        bool, typer.Option("--all-rows", help="Fit a ridge head to the rows that the sweep held out too.")
    ] = False,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Make a model folder from a sweep's result."""
    from orchestration.commands.export.query import RunQuery, export_matching_run

    query = RunQuery(method, budget, model, scenario, parse_key_values("--axis", axis), request, seed)
    thresholds = _build_thresholds(max_drop=max_drop, max_class_drop=max_class_drop)
    with load_network_code(None):
        receipt = export_matching_run(store, name, query, out, thresholds, all_rows)
    _print_receipt_and_exit(receipt, as_json)


@app.command()
def forget(
    model: Annotated[Path, typer.Argument(metavar="MODEL_DIR", help="A model folder. It is never changed.")],
    data: Annotated[
        list[Path], typer.Option(help="The data to forget: a folder, a table, tar shards or .npz.")
    ],
    out: OutputDirectoryOption,
    more_classes: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="CLASS")] = None,
    classes: Annotated[list[str] | None, typer.Option(help="The classes to forget, such as cat,dog.")] = None,
    ids: Annotated[
        list[Path] | None,
        typer.Option(help="A CSV file with a column named id or group. Repeat it for more."),
    ] = None,
    retain: Annotated[
        list[Path] | None,
        typer.Option(help="The training data, with a test part. The model is retrained without the request."),
    ] = None,
    train: TrainingFunctionOption = None,
    trained_epochs: TrainedEpochsOption = None,
    harmful: Annotated[
        bool,
        typer.Option("--harmful", help="The rows are poisoned or mislabelled, and their effect must go."),
    ] = False,
    harm: Annotated[
        Path | None, typer.Option(help="Data that shows that effect, such as images with the trigger.")
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(min=0.001, help="A time limit for --retain. Its first attempt always finishes."),
    ] = None,
    began_from: Annotated[
        str | None,
        typer.Option(
            help="The public weights that your network was tuned from: imagenet, hf:NAME or a file."
        ),
    ] = None,
    skip_unknown: Annotated[
        bool,
        typer.Option("--skip-unknown", help="Report listed entries that the model never held, and go on."),
    ] = False,
    check: Annotated[
        list[Path] | None,
        typer.Option(help="Labelled data on which to measure damage and earlier deletions."),
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(help="By default exact for a ridge head; else a search with --retain, or drop-output."),
    ] = None,
    options: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option of the method.")
    ] = None,
    margin: Annotated[
        float | None, typer.Option(min=0, max=10, help="How much further pulse goes than the data needs.")
    ] = None,
    approximate: Annotated[
        bool, typer.Option("--approximate", help="Allow an approximate method on single samples.")
    ] = False,
    target: Annotated[
        float | None, typer.Option(help="The highest accuracy at which a class counts as forgotten: 0.005.")
    ] = None,
    max_drop: MaxDropOption = None,
    max_class_drop: MaxClassDropOption = None,
    max_gain: Annotated[
        float | None,
        typer.Option(
            help="With --retain, the most accuracy that the other classes may gain unexplained: 0.1."
        ),
    ] = None,
    min_recognised: Annotated[
        float | None,
        typer.Option(help="The least accuracy on the data that the model must begin with: 0.33."),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=NAME", help="Names a vector, image, label, id, group or split column."),
    ] = None,
    unlabelled: Annotated[
        bool, typer.Option("--unlabelled", help="State that all of --data is of the one class to forget.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Of a training or an approximate method: 0.")] = None,
    skip_unreadable: SkipUnreadableOption = False,
    as_json: JsonOption = False,
) -> None:
    """Apply one deletion request to a model folder, and write a new one with a receipt."""
    from unlearn_core.deletion import forget as forgetting
    from unlearn_core.deletion.options import ForgetOptions
    from unlearn_core.model_directory.metadata import read_metadata

    if more_classes and not classes:
        raise InputError(f"unexpected argument {more_classes[0]!r}", code="unexpected_argument")
    thresholds = _build_thresholds(
        target=target,
        max_drop=max_drop,
        max_class_drop=max_class_drop,
        max_gain=max_gain,
        min_recognised=min_recognised,
    )
    request = ForgetOptions(
        data=get_single_path("--data", data),
        classes=[*(classes or ()), *(more_classes or ())],
        ids=ids or (),
        check=get_single_path("--check", check) if check else None,
        method=method,
        method_options={
            name: _parse_json_or_string(text) for name, text in parse_key_values("--set", options).items()
        },
        margin=margin,
        approximate=approximate,
        columns=parse_key_values("--column", column),
        thresholds=thresholds,
        unlabelled=unlabelled,
        seed=seed,
        skip_unknown=skip_unknown,
        retain=get_single_path("--retain", retain) if retain else None,
        harmful=harmful,
        harm=harm,
        minutes=minutes,
        began_from=began_from,
        skip_unreadable=skip_unreadable,
        trained_epochs=trained_epochs,
    )
    network = read_metadata(model).network
    with (
        load_network_code(network.name if network else None),
        load_training_function(train) as training_function,
        _create_request_search(request) as search,
    ):
        receipt = forgetting.apply_deletion(model, replace(request, train=training_function), out, search)
    _print_receipt_and_exit(receipt, as_json)


@app.command()
def verify(
    model: Annotated[Path, typer.Argument(metavar="MODEL_DIR", help="A model folder.")],
    source: Annotated[
        Path | None, typer.Option(help="Your own checkpoint, from which the model must descend.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check every file of a model folder against its hash, and the chain of its receipts."""
    from unlearn_core.model_directory.verifier import verify_model_directory

    verification = verify_model_directory(model, source)
    print_result(
        {"schema": JSON_SCHEMA_VERSION, **verification.to_dict()},
        as_json,
        lambda console: console.out(verification.to_text()),
    )
    raise typer.Exit(1 if verification.problems else 0)
