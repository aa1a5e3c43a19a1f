"""A model is trained again only with the preprocessing that it is served with."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image

from orchestration.search.workflows import replay_sweep
from orchestration.store.records import Store
from tests.deletion.folders import run_loader_script
from tests.support.serving import IMPORT_OPTIONS, SIDE, ServingPipeline, write_photos
from tests.support.sweeps import build_sweep_plan, run_sweep_in_process
from unlearn_core.deletion.checks import AcceptanceThresholds, PredictionComparison, RequestChecks
from unlearn_core.deletion.request_data import RequestSamples, open_source_for_model, resolve_columns
from unlearn_core.errors import InputError
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import read_metadata
from unlearn_core.model_directory.receipt import Receipt

OPENCV_FLAGS = "--crop-mode squash --exif ignore --channel-order bgr"
OPENCV_PIPELINE = ServingPipeline(squash=True, bgr=True, ignore_exif=True)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


def import_model(command, *flags, out="model"):
    command("import", "own.pt", *IMPORT_OPTIONS, "--crop=1", *flags, f"--out={out}")


def build_sweep(photos, **preprocess):
    model = {
        "backbone": "tests.support.serving:build_network",
        "weights": str(Path("own.pt").resolve()),
        "image_size": SIDE,
        "preprocess": {"mean": [0.5], "std": [0.5], "crop": 1.0, **preprocess},
        "train": "none",
    }
    return {
        "name": "served",
        "data": {"folder": str(photos)},
        "model": model,
        "forget": [{"classes": [3]}],
        "methods": ["drop-output"],
        "audits": [],
    }


@pytest.mark.parametrize(
    ("pipeline", "flags"),
    [
        (ServingPipeline(squash=True), "--crop-mode squash"),
        (ServingPipeline(bgr=True), "--channel-order bgr"),
        (ServingPipeline(ignore_exif=True), "--exif ignore"),
        (ServingPipeline(bgr=True, normalise=False), "--channel-order bgr --mean 0 --std 0.00392157"),
        (OPENCV_PIPELINE, OPENCV_FLAGS),
    ],
)
def test_mismatch_is_refused_with_the_options_that_fit(command, photos, pipeline, flags):
    pipeline.train_checkpoint(photos, "own.pt")
    import_model(command)
    request = (f"--data={photos}", "--classes=3")
    for arguments in (("forget", "model", f"--retain={photos}", "--out=new"), ("audit", "model", "model")):
        assert command(*arguments, *request, code=2).err.endswith(f"import it again with {flags}\n")
    import_model(command, *flags.split(), out="matching")
    command("forget", "matching", *request, f"--check={photos}", "--out=new")


def test_served_accuracy_holds_after_retraining(command, photos):
    OPENCV_PIPELINE.train_checkpoint(photos, "own.pt")
    import_model(command, *OPENCV_FLAGS.split())
    command(
        "forget",
        "model",
        f"--data={photos}",
        f"--retain={photos}",
        "--classes=3",
        "--method=fresh",
        "--out=new",
    )
    before, after = (
        OPENCV_PIPELINE.measure_accuracy(photos, path, 3) for path in ("own.pt", "new/checkpoint.pt")
    )
    assert before > 0.95 and after > before - 0.05
    assert ServingPipeline().measure_accuracy(photos, "new/checkpoint.pt", 3) < 0.7
    for path in sorted(photos.glob("test/0/*"))[:6]:
        with Image.open(path) as image:
            torch.testing.assert_close(
                run_loader_script("new")["preprocess"](image), OPENCV_PIPELINE.load_image(path)
            )


def test_mismatch_in_retained_data_is_refused_when_data_has_one_class(command, photos):
    ServingPipeline(bgr=True).train_checkpoint(photos, "own.pt")
    import_model(command)
    shutil.copytree(photos / "train/3", "listed/3")
    Path("ids.csv").write_text(f"id\n3/{min(Path('listed/3').iterdir()).name}\n")
    request = ("--data=listed", "--ids=ids.csv", f"--retain={photos}", "--out=new")
    assert "import it again with --channel-order bgr" in command("forget", "model", *request, code=2).err


@pytest.mark.parametrize("step_count", [5, 20, 40, 150])
def test_correct_preprocessing_passes_at_any_accuracy(command, photos, step_count):
    ServingPipeline().train_checkpoint(photos, "own.pt", step_count)
    result = run_sweep_in_process(build_sweep(photos), "store")
    assert result.count("preprocessing") == 1 and not result.scheduler.failures


def test_model_trained_on_a_sideways_minority_passes_with_exif_ignored(command, photos):
    shutil.copytree(photos, "data")
    for path in Path("data").glob("*/*/*"):
        with Image.open(path) as file:
            image, tags, is_sideways = file.copy(), file.getexif(), int(path.stem) % 6 == 1
        tags[ExifTags.Base.Orientation] = 6 if is_sideways else 1
        (image.rotate(90, expand=True) if is_sideways else image).save(path, exif=tags)
    ServingPipeline(ignore_exif=True).train_checkpoint(Path("data"), "own.pt", step_count=30)
    import_model(command, "--exif=ignore")
    command("forget", "model", "--data=data", "--classes=3", "--check=data", "--out=new")


def test_sweep_checks_training_rows_before_any_training(command, photos):
    ServingPipeline(ignore_exif=True).train_checkpoint(photos, "own.pt")
    sweep = {**build_sweep(photos), "methods": ["fresh"], "audits": ["recovery"]}
    with pytest.raises(InputError, match=r'set model\.preprocess\.exif: "ignore"\n'):
        run_sweep_in_process(sweep, "store", workers=8)
    stored_kinds = {path.name for path in Path("store/records").iterdir()}
    assert "preprocessing" in stored_kinds and not stored_kinds & {"control", "trial", "train"}


def test_test_rows_do_not_decide_the_check(command, photos):
    shutil.copytree(photos, "data")
    for path in Path("data/train").glob("*/*"):
        with Image.open(path) as image:
            image.copy().save(path)  # without its tag, so only test rows show the mismatch
    ServingPipeline(ignore_exif=True).train_checkpoint(photos, "own.pt")
    assert run_sweep_in_process(build_sweep(Path("data").resolve()), "store").count("preprocessing") == 1


def test_feature_keys_depend_on_channel_order_and_exif(command, photos):
    ServingPipeline().train_checkpoint(photos, "own.pt", step_count=1)
    default, explicit, bgr, unrotated = (
        {
            key
            for key, job in replay_sweep(
                build_sweep_plan(build_sweep(photos, **options), "store"), Store("store")
            ).plan.upstream.items()
            if job.stage.kind == "features"
        }
        for options in (
            {},
            {"channel_order": "rgb", "exif": "apply"},
            {"channel_order": "bgr"},
            {"exif": "ignore"},
        )
    )
    assert default and default == explicit and not default & (bgr | unrotated)


@pytest.mark.parametrize("flag", ["--channel-order=bgr", "--exif=ignore"])
def test_audit_refuses_models_with_different_decoding(command, photos, flag):
    ServingPipeline().train_checkpoint(photos, "own.pt", step_count=1)
    import_model(command)
    import_model(command, flag, out="other")
    message = command("audit", "model", "other", f"--data={photos}", "--classes=3", code=2).err
    assert flag[2:].replace("-", "_").replace("=", " ") in message


def check_gain(photos, deleted_classes=(), **thresholds):
    """Returns the receipt of a request on `model` whose result is correct on every unseen row."""
    metadata, model, receipt = (
        read_metadata(Path("model")),
        ModelDirectory.from_path(Path("model")).model,
        Receipt("forget"),
    )
    source = open_source_for_model(photos, metadata, resolve_columns(metadata, {}))
    train, unseen = (
        RequestSamples.from_train_part(source, metadata).to_dataset(),
        RequestSamples.from_test_part(source, metadata).to_dataset(),
    )
    retained = train.select(~torch.isin(train.y, torch.tensor(deleted_classes)))
    comparison = PredictionComparison(unseen.y, model.predict(unseen), unseen.y)
    assert comparison.has_significant_gain(0.1)
    checks = RequestChecks(metadata.classes, AcceptanceThresholds(**thresholds), receipt)
    checks.check_accuracy_gain(comparison, deleted_classes, model, retained)
    return receipt


def test_unexplained_gain_is_a_problem(command, photos):
    ServingPipeline(invert=True).train_checkpoint(photos, "own.pt")
    import_model(command)
    (problem,) = check_gain(photos).problems
    assert "unexplained gain" in problem and f"--image-size {SIDE}" in problem
    assert not check_gain(photos, max_gain=1.0).problems


def test_underfitted_original_explains_a_gain(command, photos):
    ServingPipeline().train_checkpoint(photos, "own.pt", step_count=10)
    import_model(command)
    receipt = check_gain(photos)
    assert not receipt.problems and "underfitted" in receipt.notes[0]


def test_overpredicted_deleted_class_explains_gain(command, photos):
    ServingPipeline().train_checkpoint(photos, "own.pt")
    weights = torch.load("own.pt")
    weights["6.bias"][3] += 20
    torch.save(weights, "own.pt")
    import_model(command)
    assert not check_gain(photos, deleted_classes=[3]).problems
    assert check_gain(photos, deleted_classes=[4]).problems


def test_forget_writes_no_model_after_an_unexplained_gain(command, photos):
    ServingPipeline(mirror=True).train_checkpoint(photos, "own.pt")
    import_model(command)
    request = ("forget", "model", f"--data={photos}", f"--retain={photos}", "--classes=0", "--method=fresh")
    assert "unexplained gain" in command(*request, "--out=new", code=1).out
    assert not Path("new").exists()
