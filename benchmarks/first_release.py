"""Sweeps beside the same sweeps under the first release, which is taken from the git history."""

import shutil
import subprocess
from pathlib import Path
from statistics import fmean

from benchmarks.setups import BenchmarkModel
from benchmarks.timing import BenchmarkContext, BenchmarkResults, run_sweep_command

_COMMIT = "3c53194"


def _prepare_source_trees(context: BenchmarkContext) -> dict[str, Path | None]:
    archive = context.scratch / "first.tar"
    subprocess.run(
        ["git", "archive", "--output", archive, _COMMIT], check=True, cwd=Path(__file__).parent.parent
    )
    shutil.unpack_archive(archive, context.scratch / "first")
    return {"first": context.scratch / "first", "now": None}


def compare_default_search(context: BenchmarkContext) -> BenchmarkResults:
    """Each release starts from an empty store."""
    setup, trees = BenchmarkModel("small-data", context), _prepare_source_trees(context)
    scores: dict[str, list[float]] = {release: [] for release in trees}
    for seed in range(context.seeds):
        sweep = setup.build_sweep(
            forget=[{"each_class": [0, 3, 8]}], methods=["ga", "ftr", "salun"], search={"seed": seed}
        )
        result = {}
        for release, tree in trees.items():
            run = run_sweep_command("run", sweep, context.scratch / f"{release}-{seed}", tree)
            cells = {
                f"{row['method']} {row['budget']}": round(row["metrics"]["val_score"]["mean"], 4)
                for row in run.json["rows"]
                if row["budget"]
            }
            scores[release] += cells.values()
            result.update({f"{release}_s": run.seconds, f"{release}_scores": cells})
        yield {"seed": seed, **result, "ratio": result["first_s"] / result["now_s"]}
    yield {f"{release}_mean_val_score": fmean(release_scores) for release, release_scores in scores.items()}


def compare_small_sweep(context: BenchmarkContext) -> BenchmarkResults:
    sweep = BenchmarkModel("small-data", context).build_sweep(
        forget=[{"classes": [3]}], methods=["ga"], budgets={"quick": 3}, search={"trials": 4}
    )
    trees = _prepare_source_trees(context)
    for repeat in range(3):
        for phase in ("run", "run again"):
            seconds = {
                f"{release}_s": run_sweep_command(
                    "run", sweep, context.scratch / f"{release}-{repeat}", tree
                ).seconds
                for release, tree in trees.items()
            }
            yield {"work": phase, **seconds, "ratio": seconds["first_s"] / seconds["now_s"]}
