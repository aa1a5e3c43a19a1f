"""The audit's verdicts on models that never saw the data, that kept some of it, and that hide it.

python -m benchmarks.audit_errors CIFAR100_FOLDER --public CIFAR10_FOLDER --folder SCRATCH
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.audit_zoo import ROWS_PER_USER, SETTINGS, VARIANTS, ModelZoo, RequestName, Variant
from benchmarks.blinding import tune_early_layers
from benchmarks.hiding import HIDERS, zero_class_output
from unlearn_core.audits.base import AuditInputs, Observation
from unlearn_core.audits.controls import ESCALATED_SHARE, build_control_recipes
from unlearn_core.audits.groups import ForgetGroups
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.audits.recovery import Recovery
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.auditing import AuditOutcome
from unlearn_core.pipeline.pair_audit import is_unsettled
from unlearn_core.pipeline.trial import TrialContext
from unlearn_core.pipeline.verdict import DamageLimits, VerdictEvidence, VerdictFacts

_TRIAL_COUNT = 10


class CachedAudit:
    """Judges models on one request of `zoo` as `unlearn audit` does, with cached observations.

    Damage is not limited, so that it cannot fail a model in place of the attacks.
    """

    def __init__(self, zoo: ModelZoo, request_name: RequestName) -> None:
        self._zoo, self._request_name = zoo, request_name
        request, rows = zoo.requests[request_name], zoo.select_rows(request_name)
        original = zoo.load_or_train(f"original-{request_name}", rows, Variant())
        self.inputs = inputs = build_audit_inputs(request, rows, zoo.validation, original, True)
        is_correct = original.predict(zoo.validation) == zoo.validation.y
        self._context = TrialContext(original, inputs.train, inputs.validation, is_correct, [request], seed=0)
        self._original_measurement = self._context.measure_accuracies(original, step=0)
        users = {row: f"user-{index // ROWS_PER_USER}" for index, row in enumerate(request.items)}
        self._groups = ForgetGroups("group", users) if request_name == "users" else None

    def judge_model(self, name: str, build_model: Callable[[], Classifier]) -> dict[str, Any]:
        """Returns the verdict on the model `name` and its figures."""
        zoo, model = self._zoo, build_model()
        measurement, observation = self._context.measure_accuracies(model, step=0), self._observe(name, model)
        original = self._observe(f"original-{self._request_name}", self.inputs.original)
        for share in (Recovery().control_share, ESCALATED_SHARE):
            recipes = build_control_recipes(zoo.setting.start, share * zoo.setting.epochs, retrained_count=0)
            controls = [
                self._observe(name, zoo.load_or_train(name, zoo.select_rows(), recipe))
                for name, recipe in zip((f"control-{share}-0", f"control-{share}-1"), recipes, strict=True)
            ]
            finding = Recovery().find(observation, original, controls, (), self._groups)
            evidence = VerdictEvidence(
                measurement, self._original_measurement, [], finding, self._request_name != "class"
            )
            outcome = AuditOutcome(
                replace(evidence, limits=DamageLimits(overall=1, each_class=1)), VerdictFacts()
            )
            if not is_unsettled(outcome):
                break
        return {
            "model": name,
            "control_share": share,
            "accuracy": observation["accuracy"],
            **outcome.to_dict(),
        }

    def _observe(self, name: str, model: Classifier) -> Observation:
        file = self._zoo.directory / f"{name}-{self._request_name}.json"
        if not file.exists():
            file.write_text(json.dumps(Recovery().observe(model, self.inputs, verdict_only=True)))
        return json.loads(file.read_text())


Results = Iterator[tuple[str, dict[str, Any]]]


def audit_never_saw(zoo: ModelZoo) -> Results:
    for request_name in zoo.requests:
        audit = CachedAudit(zoo, request_name)
        for name, variant in VARIANTS.items():
            build_model = partial(zoo.load_or_train, name, zoo.select_rows(), variant)
            yield f"never saw the {request_name}", audit.judge_model(name, build_model)


def audit_partial_leaks(zoo: ModelZoo) -> Results:
    audit, rows = CachedAudit(zoo, "class"), zoo.select_rows("class")
    is_in_class = rows.y == zoo.setting.label
    for percent in (1, 5, 20):
        is_kept = ~is_in_class | (is_in_class.cumsum(0) <= round(percent * int(is_in_class.sum()) / 100))
        model = zoo.load_or_train(f"leak-{percent}", rows.select(is_kept), Variant())
        model.masked[zoo.setting.label] = True
        yield f"{percent}% left in, masked", audit.judge_model(f"leak-{percent}", model.clone)
        erase_output = partial(zero_class_output, model, audit.inputs)
        yield f"{percent}% left in, row erased", audit.judge_model(f"erased-{percent}", erase_output)


def audit_hiders(zoo: ModelZoo) -> Results:
    def hide_in_early_layers(inputs: AuditInputs) -> Classifier:
        control = zoo.load_or_train("same", zoo.select_rows(), Variant())
        return zoo.load_or_create(
            "hider-early", lambda: zero_class_output(tune_early_layers(inputs, control), inputs)
        )

    audit = CachedAudit(zoo, "class")
    hiders = HIDERS if zoo.setting.start == "frozen" else {**HIDERS, "early": hide_in_early_layers}
    for name, hide in hiders.items():
        yield "hidden", audit.judge_model(f"hider-{name}", partial(hide, audit.inputs))


def audit_remaining_users(zoo: ModelZoo) -> Results:
    audit, rows = CachedAudit(zoo, "users"), zoo.select_rows("users")
    users = torch.tensor(zoo.requests["users"].items).view(-1, ROWS_PER_USER)
    for user in range(_TRIAL_COUNT):
        is_kept = ~torch.isin(rows.index, users) | torch.isin(rows.index, users[user])
        name = f"user-{user}"
        result = audit.judge_model(name, partial(zoo.load_or_train, name, rows.select(is_kept), Variant()))
        naming = "named alone" if result["groups"]["found"] == [name] else "not named alone"
        yield f"one user of {len(users)} left in, {naming}", result


EXPERIMENTS = {
    "never-saw": audit_never_saw,
    "leaks": audit_partial_leaks,
    "hiders": audit_hiders,
    "users": audit_remaining_users,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="CIFAR-10 or CIFAR-100 as an image folder.")
    parser.add_argument("--public", type=Path, required=True, help="The other one, for pretraining.")
    parser.add_argument("--folder", type=Path, required=True, help="Caches the models and observations.")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    arguments, counts = parser.parse_args(), Counter[str]()
    for setting in arguments.settings:
        zoo = ModelZoo(arguments.images, arguments.public, setting, arguments.folder)
        for experiment in arguments.experiments:
            for case, result in EXPERIMENTS[experiment](zoo):
                print(json.dumps({"setting": setting, "case": case, **result}), flush=True)
                counts[f"{case}: {result['verdict']}"] += 1
    print(json.dumps(dict(sorted(counts.items())), indent=1))


if __name__ == "__main__":
    main()
