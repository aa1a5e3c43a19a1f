"""The names that the first release's manual shows keep working, whatever today's manual says."""

import inspect
import pkgutil

import pytest
import typer

from orchestration.cli import app
from tests.core.model_fixtures import CLASS_3_REQUEST, build_features_fixture, load_digit_tensors
from unlearn_core.methods import GradientMethod

PYTHON_NAMES = {
    "orchestration": "run",
    "unlearn_core": "InputError evaluate unlearn",
    "unlearn_core.methods": "GradientMethod Method UsesRetain GradientMethod.loop Method.space Method.run "
    "Method.serves Method.only_head Method.exact Method.changes_backbone",
    "unlearn_core.models.classifier": "entropy",
    "unlearn_core.space": "log_range",
}
ARGUMENTS = {
    "unlearn_core:unlearn": "model method forget retain classes input_shape seed precision options",
    "unlearn_core:evaluate": "model forget retain test validation original retrained",
    "orchestration:run": "store tracking",
}
OPTIONS = {
    "run": "--store --tracking --address --json",
    "plan": "--store --json",
    "demo": "",
    "features": "--store",
    "submit": "--address --store",
    "status": "--store",
    "stop": "--store",
    "report": "--out --format --where --best --metric",
    "export": "--out --method --budget --model --scenario --axis --request --seed --json",
    "import": "--out --backbone --classes --image-size --mean --std --crop --interpolation --width --json",
    "forget": "--out --data --classes --ids --check --method --set --seed --column --target --max-drop "
    "--min-recognised --margin --approximate --json",
    "store ls": "--store",
    "store verify": "--repair",
    "store rm": "--dry-run",
    "methods": "",
    "ui": "--port",
}


@pytest.mark.parametrize(
    "name", [f"{home}:{name}" for home in PYTHON_NAMES for name in PYTHON_NAMES[home].split()]
)
def test_python_name_is_importable(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("function", ARGUMENTS)
def test_function_accepts_documented_arguments(function):
    assert set(ARGUMENTS[function].split()) <= set(
        inspect.signature(pkgutil.resolve_name(function)).parameters
    )


@pytest.mark.parametrize("command_path", OPTIONS)
def test_command_accepts_documented_options(command_path):
    command = typer.main.get_command(app)
    for subcommand in command_path.split():
        command = command.commands[subcommand]
    assert set(OPTIONS[command_path].split()) <= {flag for option in command.params for flag in option.opts}


def test_user_method_context_has_documented_attributes():
    observed = {}

    class InspectingMethod(GradientMethod):
        reads = ("forget", "retain", "everything")

        def run(self, task):
            batch = next(iter(task.forget.batches(4)))
            observed.update(
                rows=(len(task.forget) + len(task.retain), len(task.everything)),
                classes=(list(task.classes), len(task.kept_classes)),
                seed=task.seed,
                has_loss=bool(task.model.loss(batch.x, batch.y).isfinite().all()),
                shared=task.shared("labels", lambda: {"y": batch.y}, size=4)["y"].tolist(),
            )
            yield task.model

    build_features_fixture("sfx-ce", *load_digit_tensors()).unlearn(
        InspectingMethod(epochs=1), CLASS_3_REQUEST, seed=5
    )
    assert observed == {
        "rows": (600, 600),
        "classes": ([3], 9),
        "seed": 5,
        "has_loss": True,
        "shared": [3] * 4,
    }
