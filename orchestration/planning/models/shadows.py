"""Plans shadow models: copies of the original's jobs, with other seeds and training subsets."""

from dataclasses import dataclass, replace

from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.stages.jobs import Job
from orchestration.stages.models import FitProjectionStage, TrainingStage
from orchestration.stages.references import ModelRef
from orchestration.store.records import RecordKey
from unlearn_core import seeds
from unlearn_core.audits import ShadowAudit
from unlearn_core.data.splits import Request
from unlearn_core.training.recipes import Recipe


@dataclass(frozen=True)
class ShadowModel:
    model_ref: ModelRef
    excluded_request: Request
    seed: int


def plan_shadows(models: ModelJobPlanner, audit: ShadowAudit, jobs: dict[str, Job]) -> list[ShadowModel]:
    """Returns the shadow models of `audit`, and adds the jobs that train them to `jobs`.

    They depend on no request or method, so every cell of a model shares them.
    """
    original, _ = models.plan_original(models.sweep.seeds[0], top_only=False)

    def copy_job(key: RecordKey, excluded_request: Request, seed: int) -> RecordKey:
        stage, cost = jobs[key].stage, jobs[key].cost
        assert isinstance(stage, TrainingStage | FitProjectionStage)
        stage = replace(stage, excluded_request=excluded_request, seed=seed)
        if isinstance(stage, TrainingStage) and audit.fast_epochs:
            cost = replace(cost, seconds=cost.seconds * audit.fast_epochs / stage.recipe.epochs)
            stage = replace(stage, recipe=Recipe(optimizer="muon", epochs=audit.fast_epochs))
        if isinstance(stage, FitProjectionStage):
            stage = replace(
                stage,
                model_ref=replace(
                    stage.model_ref, weights=copy_job(stage.model_ref.weights, excluded_request, seed)
                ),
            )
        jobs.setdefault(stage.key, Job(stage, replace(cost, phase="audits", seconds=cost.seconds / 2)))
        return stage.key

    shadows = []
    for index in range(audit.shadows):
        excluded_request, seed = (
            audit.left_out(models.dataset.splits[0], index),
            seeds.derive_seed("shadow", index),
        )
        shadows.append(
            ShadowModel(
                replace(original, weights=copy_job(original.weights, excluded_request, seed)),
                excluded_request,
                seed,
            )
        )
    return shadows
