"""Ten classes in a row with `unlearn forget --retain`, and then each of them audited in the last model.

    python -m benchmarks.removal_queue MODEL_FOLDER IMAGE_FOLDER WORK_FOLDER

The audit compares the last model with the first, which has all ten, so each class has its positive control.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def run_command(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "orchestration", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "images", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--requests", type=int, default=10)
    arguments = parser.parse_args()
    model, image_directory = arguments.model, arguments.images
    names = json.loads((model / "model.json").read_text())["classes"][: arguments.requests]

    for name in names:
        output_directory = arguments.work / name
        receipt = run_command(
            "forget",
            model,
            "--data",
            image_directory,
            "--classes",
            name,
            "--retain",
            image_directory,
            "--out",
            output_directory,
        )
        if not receipt["ok"]:
            sys.exit(f"{name}: {receipt['problems']}")
        earlier_classes, model = receipt["audit"].get("earlier", []), output_directory
        print(
            f"{name}: {receipt['method']}, {receipt['options']['epochs']} epochs, "
            f"{receipt['audit']['verdict']}, "
            f"residual {receipt['audit']['residual']}; {sum(entry['found'] for entry in earlier_classes)} of "
            f"{len(earlier_classes)} earlier classes found",
            flush=True,
        )
    audit = run_command(
        "audit", arguments.model, model, "--data", image_directory, "--classes", ",".join(names)
    )
    print(
        f"all in the last model: {audit['verdict']}, residual {audit['residual']}: {audit['verdict_reason']}"
    )


if __name__ == "__main__":
    main()
