"""Stored keys and hashes are literal, so no rename or move can orphan a record or change a verdict.

Change a value here only together with the `version` of the stage that it belongs to.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from orchestration.stages.base import Stage
from orchestration.stages.container_scans import ScanContainersStage
from orchestration.stages.controls import ControlTrainingStage, MemorizedSamplesStage
from orchestration.stages.data import DecodeShardStage, ExtractFeaturesStage, HarmData, SplitIndexStage
from orchestration.stages.inspections import (
    AuditStage,
    BaselineStage,
    EvaluationSpec,
    FinalRunStage,
    ModelViewsStage,
)
from orchestration.stages.model_sources import RetentionPolicy, TrainedModelSource, UnlearningModelSource
from orchestration.stages.models import (
    FitProjectionStage,
    InitialWeightsStage,
    ModelDirectoryWeightsStage,
    RetrainedControlStage,
    TrainingStage,
)
from orchestration.stages.original_checks import (
    ConfusionMatrixStage,
    PreprocessingCheckStage,
    PublicWeightsCheck,
)
from orchestration.stages.references import AuditRef, MethodCode, MethodSetting, ModelRef, TrainingData
from orchestration.stages.shadows import ShadowRunStage
from orchestration.stages.trials import RemovalObjectiveSpec, TrialStage
from orchestration.store.records import RecordKey
from unlearn_core.audits import AUDITS
from unlearn_core.audits.attacks.layers import hash_structure
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.splits import Request
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.comparison import RenormalizedBackbone
from unlearn_core.models.wrapping import FeatureExtractor
from unlearn_core.training.fast_recipe import FastRecipe
from unlearn_core.training.recipes import Recipe

EXPECTED_KEYS = [
    "pack/e81695a67391b240e1746765581e07c6",
    "features/44d825f75f405789b83cd10f06de96cc",
    "split/cb59ab0b62e98f77c8f9e722fcab8425",
    "start/0b5ed5d56f9d7192623eea02ab27d2a6",
    "start/76a18e6ea343ca594ea2090fe3dca384",
    "model/094b1ea8f247b28d8e20bdc2b790081e",
    "projection/8a5f9a85f06e5552cf243712adaebe9e",
    "control/a0483b08fb39267d5025ae8cfc491d6e",
    "memorised/accb65e28670ae2931c95fd93ae365e5",
    "trial/0289365b3cede0445a688f5e5212c099",
    "final/6ece2fd9ee293d7933b9dfabf5982bc8",
    "baseline/f644d26d8e40f2fa8292786730a117ba",
    "audit/fa79eb0ec69b0b8a4667c00474b654aa",
    "views/7e86b92d01c8637f71b668dbcae59b53",
    "shadow/0d337c73ba1489f6d8177f4ea41a41d1",
    "preprocessing/39e7d3e76d8c5784c08a10c0d9a09559",
    "answers/2c91391c77c5e3435774dcba25be66cb",
    "scan/151c09bad215693c6fb59cf176ed0a5b",
    "control/e88296319858d1bf380c00f6d08a64d7",
]


def build_stages():
    """Returns one instance of each stage, with every optional field set. Positions survive a rename."""
    key, pixels = RecordKey("model/0"), ImagePreprocessing(size=8)
    backbone = Backbone(name="small-cnn", pretrained=False, pixels=pixels, precision="float32")
    architecture = Architecture(backbone=backbone, width=4, classes=3)
    data = TrainingData(key, key, pixels)
    model = ModelRef(architecture, key, data)
    classes, samples = Request("classes", (1,), False, (7,)), Request("samples", (2, 3), True)
    setting = MethodSetting(MethodCode("ga", 1, None, None), {"lr": 0.5}, public_weights_key=key)
    run = UnlearningModelSource(model, (classes,), 0, setting, 1, RetentionPolicy())
    trained = TrainedModelSource(model, model, (samples,), 0, public_start=PublicWeightsCheck(model, model))
    harm = HarmData(("content",), "labels", pixels, (architecture, key), (), ())
    evaluation = EvaluationSpec(key, True, {"accuracy": 1})
    objective = RemovalObjectiveSpec(1, model, samples, (model,), True, harm)
    return [
        DecodeShardStage("content", pixels, None),
        ExtractFeaturesStage(architecture, key, "content", key, None),
        SplitIndexStage((key,), "labels", None),
        InitialWeightsStage(architecture, None),
        ModelDirectoryWeightsStage(architecture, "weights", {}),
        TrainingStage(architecture, key, data, classes, Recipe(epochs=1), 0, 1),
        FitProjectionStage(model, classes, 0.5, 0),
        ControlTrainingStage(architecture, key, data, samples, FastRecipe(epochs=1, lr=1, backbone_lr=1), 0),
        MemorizedSamplesStage(model, (model,), 5),
        TrialStage(
            model, (classes,), 0, setting, 1, {"epochs": [1]}, removal=objective, pruning_threshold=0.5
        ),
        FinalRunStage(run, evaluation, ()),
        BaselineStage(trained, evaluation, ()),
        AuditStage(run, AuditRef("recovery", 1, AUDITS["recovery"]()), model, True, harm=harm),
        ModelViewsStage(run),
        ShadowRunStage(model, samples, (samples,), 0, setting, AuditRef("ulira", 1, AUDITS["ulira"]())),
        PreprocessingCheckStage(architecture, key, key, (1,), (), None),
        ConfusionMatrixStage(model),
        ScanContainersStage(architecture, key, ("scans/a",), (), None, None),
        RetrainedControlStage(0, {}),
    ]


def list_subclasses(base):
    return [subclass for child in base.__subclasses__() for subclass in (child, *list_subclasses(child))]


@pytest.mark.parametrize("index", range(len(EXPECTED_KEYS)), ids=EXPECTED_KEYS)
def test_stage_key_is_unchanged(index):
    assert build_stages()[index].key == EXPECTED_KEYS[index]


def test_every_stage_has_a_literal_key():
    stage_types = {
        stage_type
        for stage_type in list_subclasses(Stage)
        if "kind" in vars(stage_type) and stage_type.__module__.startswith("orchestration")
    }
    assert {type(stage) for stage in build_stages()} == stage_types
    assert len(EXPECTED_KEYS) == len(stage_types)


def test_structure_hash_is_that_of_stored_audits():
    network = FeatureExtractor(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)), "1")
    backbone = RenormalizedBackbone(network, torch.ones(3), torch.zeros(3))
    assert hash_structure(SimpleNamespace(backbone=backbone, neck=nn.Identity())) == 541047300
