"""Each command on a small input and a large one."""

import json
from pathlib import Path

from benchmarks.setups import BenchmarkModel
from benchmarks.timing import BenchmarkContext, BenchmarkResults, run_command, run_python, run_verdict_command


def measure_commands(context: BenchmarkContext) -> BenchmarkResults:
    """The inputs are the digits, and CIFAR-10 behind ResNet-18."""
    yield {"--help": run_command("--help").seconds, "methods": run_command("methods").seconds}
    sweep_options = {"forget": [{"each_class": [1, 5]}], "methods": ["pulse", "ga"], "search": {"trials": 8}}
    digits = {
        "name": "digits",
        "data": {"name": "digits"},
        "model": {"backbone": "small-cnn"},
        **sweep_options,
    }
    setup = BenchmarkModel("black-box", context)
    for sweep, store in (
        (digits, context.scratch / "digits"),
        (
            {**setup.build_sweep(**sweep_options), "retrain": True, "audits": ["recovery"]},
            setup.create_store(context.scratch / "cifar"),
        ),
    ):
        name, store_arguments = sweep["name"], ("--store", store)
        (file := store.with_suffix(".yaml")).write_text(json.dumps(sweep))
        results = {
            "plan": run_command("plan", file, *store_arguments),
            "run": run_command("run", file, *store_arguments),
            "run again": run_command("run", file, *store_arguments),
            "run again, from Python": run_python(
                "-c",
                "import orchestration, sys; orchestration.run(sys.argv[1], store=sys.argv[2])",
                file,
                store,
            ),
            "status": run_command("status", name, *store_arguments),
            "report": run_command("report", name, *store_arguments, "--out", store.with_suffix(".html")),
            "export": run_command(
                "export",
                name,
                *store_arguments,
                "--method",
                "original",
                "--out",
                model := Path(f"{store}-v0"),
            ),
            "store ls": run_command("store", "ls", *store_arguments),
            "store verify": run_command("store", "verify", *store_arguments),
        }
        if name != "digits" and context.cifar10:
            ship_directory = context.cifar10 / "train" / "ship"
            results["forget"] = run_command(
                "forget", model, "--data", ship_directory, "--classes", "ship", "--out", f"{store}-v1"
            )
        yield {"sweep": name, **{command: result.seconds for command, result in results.items()}}


def measure_removal_commands(context: BenchmarkContext) -> BenchmarkResults:
    """Removes a class from `small-cnn`, trained on 1,500 images and on all of CIFAR-10, and audits that."""
    for name in ("small-data", "small-cnn"):
        setup = BenchmarkModel(name, context)
        original_directory, output_directory = context.scratch / f"{name}-v0", context.scratch / f"{name}-v1"
        run_command(
            "export",
            name,
            "--store",
            setup.trained_store,
            "--method",
            "original",
            "--out",
            original_directory,
        )
        image_directory = setup.build_sweep()["data"]["folder"]
        request = ("--data", image_directory, "--classes", "deer")
        forget_result = run_verdict_command(
            "forget", original_directory, *request, "--retain", image_directory, "--out", output_directory
        )
        audit_result = run_verdict_command("audit", original_directory, output_directory, *request)
        yield {
            "model": name,
            "forget_s": forget_result.seconds,
            "ok": forget_result.json["ok"],
            "method": forget_result.json["method"],
            "epochs": forget_result.json["options"].get("epochs"),
            "audit_s": audit_result.seconds,
            "verdict": audit_result.json["verdict"],
        }
