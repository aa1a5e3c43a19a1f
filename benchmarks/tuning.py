"""Whole sweeps beside the stock recipe. Both sides unlearn from the same model, with the same rows."""

import json
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from safetensors.torch import save_file

from benchmarks.setups import MODELS, BenchmarkModel, load_original
from benchmarks.timing import BenchmarkContext, BenchmarkResults, TimedProcess, run_python, run_sweep_command
from orchestration.planning.resources.machine import Machine
from orchestration.store.records import Store
from unlearn_core.data.splits import Request, Split
from unlearn_core.methods import METHODS
from unlearn_core.models.classifier import Classifier

_FORGOTTEN_CLASSES, _RETAIN_ROWS_PER_CLASS = [0, 3, 8], 500
_NETWORK_RATES = {
    "ga": [1e-6, 1e-5, 1e-4, 1e-3],
    "ftr": [3e-3, 1e-2, 3e-2, 1e-1],
    "salun": [1e-3, 3e-3, 1e-2, 3e-2],
}
TrialRecord = dict[str, Any]


def _run_stock_sweep(
    original: tuple[Classifier, Split, Split], directory: Path, requests: list[int], **study: Any
) -> TimedProcess:
    (model, train, validation), arrays = original, {}
    if "train" in study:
        arrays = {"train/x": train.rows.source.index_select(0, train.rows.index), "train/y": train.rows.y}
    for label in requests:
        request = Request("classes", (label,))
        subsets = {
            "forget": train.divide(request).forget,
            "retain": METHODS["ftr"](retain=_RETAIN_ROWS_PER_CLASS).sample_retain_rows(
                train.divide(request).retain, seed=0
            ),
            "validation": validation.divide(request).retain,
        }
        for name, rows in subsets.items():
            arrays[f"{label}/{name}/x"] = rows.source.index_select(0, rows.index)
            arrays[f"{label}/{name}/y"] = rows.y
    directory.mkdir()
    save_file(arrays, directory / "data.safetensors")
    save_file({k: v.contiguous() for k, v in model.state_dict().items()}, directory / "weights.safetensors")
    (directory / "study.json").write_text(json.dumps({"requests": requests, **study}))
    return run_python("-m", "benchmarks.stock.tune", directory)


def _read_trial_records(store: Path, request_count: int) -> list[TrialRecord]:
    """The product's results on all requests, in the stock recipe's form, and when each was stored."""
    points_by_setting: dict[str, dict[str, TrialRecord]] = {}
    for file in sorted((store / "records" / "trial").iterdir(), key=lambda path: path.stat().st_mtime):
        record = Store(store).get_record(f"trial/{file.stem}")
        setting = record["inputs"]["setting"]
        for point in (
            trial_point for trial_point in record["result"]["points"] if not trial_point.get("sampled")
        ):
            options = {"method": setting["code"]["use"], **setting["options"], **point["options"]}
            # A setting can run twice on one request, under two budgets. The earlier record counts.
            points_by_request = points_by_setting.setdefault(json.dumps(options), {})
            points_by_request.setdefault(
                str(record["inputs"]["steps"]), {**point, "stored": file.stat().st_mtime}
            )
    names = ("score", "forget_acc", "val_retain_acc")
    return [
        {
            **json.loads(options),
            **{name: fmean(point[name] for point in request_points.values()) for name in names},
            "stored": max(point["stored"] for point in request_points.values()),
        }
        for options, request_points in points_by_setting.items()
        if len(request_points) == request_count
    ]


def _compare_grid(
    sweep: dict, store: Path, requests: list[int], grids: dict[str, dict], fixed: dict, **study: Any
) -> BenchmarkResults:
    sweep = {
        **sweep,
        "forget": [{"each_class": requests}],
        "budgets": {"optimum": 20},
        "methods": {
            method: {**fixed.get(method, {}), **{name: {"values": values} for name, values in grid.items()}}
            for method, grid in grids.items()
        },
        "search": {"sampler": "grid", "requests": len(requests)},
    }
    product_run = run_sweep_command("run", sweep, store)
    settings = [
        {"method": method, **dict(zip(grid, values, strict=True))}
        for method, grid in grids.items()
        for values in product(*grid.values())
    ]
    space = {name: ["choice", sorted({candidate[name] for candidate in settings})] for name in settings[0]}
    study.update(space=space, points=settings, trials=len(settings))
    stock_run = _run_stock_sweep(load_original(sweep, store), store.with_name("stock"), requests, **study)
    yield {
        "settings": len(settings),
        "stock_s": stock_run.seconds,
        "stock_workers": len({trial["worker"] for trial in stock_run.json}),
        "ours_s": product_run.seconds,
        "ratio": stock_run.seconds / product_run.seconds,
        "workers_busy": product_run.json["busy"]["cpu_s"]
        / (product_run.seconds * Machine.detect_local().cpus),
    }
    for method in grids:
        product_points, stock_points = (
            {
                tuple(point[name] for name in space): point
                for point in implementation_points
                if point["method"] == method
            }
            for implementation_points in (_read_trial_records(store, len(requests)), stock_run.json)
        )
        # The two sides shuffle differently. A setting that the product lacks came after a collapse.
        result = {"method": method, "settings_compared": len(product_points)}
        for name in ("forget_acc", "val_retain_acc"):
            gaps = [
                abs(point[name] - stock_points[setting][name]) for setting, point in product_points.items()
            ]
            result.update({f"{name}_gap_median": median(gaps), f"{name}_gap_mean": fmean(gaps)})
        for implementation, points in (("stock", stock_points), ("ours", product_points)):
            best = max(points.values(), key=lambda point: point["score"])
            result.update(
                {f"{implementation}_best_{name}": best[name] for name in ("forget_acc", "val_retain_acc")}
            )
        yield result


def compare_pulse_grid(context: BenchmarkContext) -> BenchmarkResults:
    grid = {
        "lr": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2],
        "epochs": [1, 2, 3, 10, 20],
        "alpha": np.linspace(0.51, 0.99, 25).round(2).tolist(),
    }
    setup = BenchmarkModel("black-box", context)
    model = {name: MODELS[setup.name][name] for name in ("neck", "train")}
    sweep = setup.build_sweep(
        data={"features": str(setup.write_features(context.scratch / "features.npz"))}, model=model
    )
    return _compare_grid(
        sweep, context.scratch / "ours", _FORGOTTEN_CLASSES, {"pulse": grid}, {}, train=model["train"]
    )


def compare_network_grid(context: BenchmarkContext, model: str = "small-cnn") -> BenchmarkResults:
    grids = {
        method: {"lr": rates, "epochs": [1, 2, 3, 5, 10, 20]} for method, rates in _NETWORK_RATES.items()
    }
    fixed = {
        "ftr": {"retain": _RETAIN_ROWS_PER_CLASS, "weight_decay": 0.0},
        "salun": {"retain": _RETAIN_ROWS_PER_CLASS, "sparsity": 0.5},
    }
    setup = BenchmarkModel(model, context)
    return _compare_grid(
        setup.build_sweep(),
        setup.create_store(context.scratch / "ours"),
        _FORGOTTEN_CLASSES[1:2],
        grids,
        fixed,
    )


def compare_small_network_grid(context: BenchmarkContext) -> BenchmarkResults:
    return compare_network_grid(context, "small-data")


def compare_search(context: BenchmarkContext) -> BenchmarkResults:
    """Fine-tunes a full network. Our default search is timed until it stores as good a score."""
    setup = BenchmarkModel("small-data", context)
    space = {
        "method": ["choice", ["ftr"]],
        "lr": ["loguniform", 1e-3, 1.0],
        "weight_decay": ["loguniform", 1e-5, 1e-2],
        "epochs": ["randint", 1, 21],
    }
    for seed in range(context.seeds):
        stock_run = _run_stock_sweep(
            setup.load_original(),
            context.scratch / f"stock-{seed}",
            _FORGOTTEN_CLASSES,
            space=space,
            seed=seed,
            trials=50,
        )
        target_score = max(trial["score"] for trial in stock_run.json)
        sweep = setup.build_sweep(
            forget=[{"each_class": _FORGOTTEN_CLASSES}],
            methods=["ftr"],
            search={"seed": seed},
        )
        product_run = run_sweep_command(
            "run", sweep, store := setup.create_store(context.scratch / f"ours-{seed}")
        )
        points = _read_trial_records(store, len(_FORGOTTEN_CLASSES))
        seconds_to_target = min(
            (point["stored"] - product_run.began for point in points if point["score"] >= target_score),
            default=None,
        )
        yield {
            "seed": seed,
            "stock_s": stock_run.seconds,
            "stock_score": target_score,
            "reached_s": seconds_to_target,
            "share": seconds_to_target and seconds_to_target / stock_run.seconds,
            "ours_s": product_run.seconds,
            "ours_score": max(point["score"] for point in points),
        }
