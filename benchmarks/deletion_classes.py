"""`unlearn forget --classes` with no retained data, on a features file.

    python benchmarks/deletion_classes.py FEATURES.npz [--neck 256] [--samples 200] [--in-a-row 4] [--on test]

A model is trained on nine tenths of the training data. Each request supplies its class's rows of that, and is
measured on the other tenth or on the test data. None is given --check, so damage never stops a sequence.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import select_holdout
from unlearn_core.deletion.checks import AcceptanceThresholds
from unlearn_core.deletion.forget import apply_deletion
from unlearn_core.deletion.options import ForgetOptions
from unlearn_core.errors import InputError
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.models.architecture import Architecture
from unlearn_core.training.recipes import Recipe, train_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path)
    parser.add_argument("--method", default="drop-output")
    parser.add_argument("--neck", type=int)
    parser.add_argument("--samples", type=int, help="of a class that a request brings; all by default")
    parser.add_argument("--each", type=int, default=10, help="classes to delete one at a time")
    parser.add_argument("--in-a-row", type=int, default=4)
    parser.add_argument("--on", choices=["validation", "test"], default="validation")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    file = np.load(arguments.features)
    x, y, names = file["train_x"], file["train_y"], file["classes"].tolist()
    validation_mask = select_holdout(y, 0.1)
    unseen = (
        (file["test_x"], file["test_y"])
        if arguments.on == "test"
        else (x[validation_mask], y[validation_mask])
    )
    rows, (x, y) = (
        DatasetView.from_array(*map(torch.from_numpy, unseen)),
        (x[~validation_mask], y[~validation_mask]),
    )
    neck = arguments.neck
    architecture = Architecture(
        backbone=None, width=x.shape[1], classes=len(names), neck=neck, projection=bool(neck)
    )
    model = architecture.build(0)
    train_model(model, DatasetView.from_array(torch.from_numpy(x).float(), torch.from_numpy(y)), Recipe(), 0)
    scores = model.over(rows)
    print(f"original: {(scores.argmax(1) == rows.y).double().mean():.2%}")

    # A hard class is not always the top prediction for its own rows, so a few requests may be refused.
    options = {
        "method": arguments.method,
        "unlabelled": True,
        "thresholds": AcceptanceThresholds(min_recognised=0.05),
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        ModelDirectory(ModelMetadata.from_architecture(architecture, names), model).write(
            root / "original", Receipt("export")
        )

        def delete_class(
            source: str, output_name: str, label: int, deleted_labels: list[int]
        ) -> list[float] | None:
            np.savez(root / "data.npz", x=x[y == label][: arguments.samples])
            try:
                problems = apply_deletion(
                    root / source,
                    ForgetOptions(root / "data.npz", [names[label]], **options),
                    root / output_name,
                ).problems
            except InputError as error:
                problems = [str(error)]
            if problems:
                print(f"{names[label]:>14}: refused. {problems[0]}")
                return None
            new_scores = ModelDirectory.from_path(root / output_name).model.over(rows)
            retain_mask = ~torch.isin(rows.y, torch.tensor([*deleted_labels, label]))
            statistics = [
                max(
                    float((new_scores.argmax(1)[rows.y == deleted_label] == deleted_label).double().mean())
                    for deleted_label in (*deleted_labels, label)
                ),
                *(
                    float((model_scores.argmax(1) == rows.y)[retain_mask].double().mean())
                    for model_scores in (scores, new_scores)
                ),
                *(
                    float(model_scores.softmax(1).amax(1)[retain_mask].mean())
                    for model_scores in (scores, new_scores)
                ),
            ]
            masked = scores.index_fill(1, torch.tensor([*deleted_labels, label]), -torch.inf)
            changed_count = int((masked.argmax(1) != new_scores.argmax(1)).sum())
            print(
                f"{names[label]:>14}: {_format_statistics(statistics)}; {changed_count} answers are not the "
                "masked original's"
            )
            return statistics

        single_results = [
            delete_class("original", f"alone-{label}", label, []) for label in range(arguments.each)
        ]
        if completed := [statistics for statistics in single_results if statistics]:
            print(
                f"{f'mean of {len(completed)}':>14}: "
                f"{_format_statistics(np.mean(completed, axis=0).tolist())}"
            )
        print("in a row:")
        source, deleted_labels = "original", list[int]()
        for label in range(len(names) - 1):
            if len(deleted_labels) < arguments.in_a_row and delete_class(
                source, f"step-{label}", label, deleted_labels
            ):
                source, deleted_labels = f"step-{label}", [*deleted_labels, label]


def _format_statistics(statistics: list[float]) -> str:
    return "worst deleted class {:.2%}, others {:.2%} -> {:.2%}, confidence {:.2f} -> {:.2f}".format(
        *statistics
    )


if __name__ == "__main__":
    main()
