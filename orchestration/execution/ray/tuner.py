"""Runs the one Tuner, with a searcher and a scheduler that leave every decision to the dispatcher."""

import logging
import tempfile
from typing import Any

import ray.tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestration.environment import override_environment
from orchestration.execution.ray import ray_private
from orchestration.execution.ray.dispatch import Dispatcher
from orchestration.execution.ray.trainable import BatchRunner

_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # the store is the only state
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the searcher holds trials back itself
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _DispatchSearcher(Searcher):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its parts for a restore that replay makes needless

    def save(self, checkpoint_path: str) -> None:
        pass

    def suggest(self, trial_id: str) -> Any:
        if self._dispatcher.is_finished:
            return Searcher.FINISHED
        batch = self._dispatcher.create_batch(trial_id)
        return batch and {"batch": batch}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._dispatcher.handle_trial_end(trial_id)


class _DispatchScheduler(FIFOScheduler):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        report = result["report"]
        outcomes, report.outcomes = report.outcomes, []  # Tune keeps each trial's last result for ever
        self._dispatcher.handle_trial_result(trial.trial_id, outcomes)
        return TrialScheduler.NOOP

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trials_by_id = ray_private.get_live_trials(tune_controller)
        pending_trial_ids = [
            trial_id for trial_id, trial in trials_by_id.items() if trial.status == Trial.PENDING
        ]
        for trial_id in self._dispatcher.select_trials_to_stop(pending_trial_ids):
            ray_private.stop_trial(tune_controller, trials_by_id[trial_id])
        return None


def run_tuner(dispatcher: Dispatcher) -> None:
    """Runs the trials of `dispatcher` until every workflow has ended, or the sweep has stopped."""
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory(prefix="unlearn-tune-") as storage_directory,
        override_environment(_TUNE_VARIABLES),
    ):
        ray.tune.Tuner(
            BatchRunner,
            tune_config=ray.tune.TuneConfig(
                search_alg=_DispatchSearcher(dispatcher),
                scheduler=_DispatchScheduler(dispatcher),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=ray.tune.RunConfig(
                name="sweep",
                storage_path=storage_directory,
                verbose=0,
                callbacks=[ray_private.create_silent_progress_callback()],
                checkpoint_config=ray.tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if dispatcher.error:
        raise dispatcher.error
