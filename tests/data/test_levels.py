"""Images with more than 8 bits a channel give the pixels of their 8-bit originals, or an error."""

import io
import json
import runpy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from orchestration.commands.export.query import RunQuery, export_matching_run
from orchestration.planning.models.architectures import list_intensity_range_warnings
from tests.deletion.folders import publish_sweep
from tests.support.deep_images import encode_png, encode_tiff
from tests.support.images import write_colour_images
from tests.support.sweeps import build_sweep_plan, get_metric_mean, run_sweep_in_process, strip_timings
from unlearn_core import InputError
from unlearn_core.data.images.decoding import decode_image
from unlearn_core.data.images.preprocessing import ImagePreprocessing, IntensityRange, PreprocessingOverrides
from unlearn_core.data.intensity_range import infer_intensity_range
from unlearn_core.data.io.filesystem import ImageFiles, LocalFileSystem
from unlearn_core.model_directory.layout import build_loader_source

PIXELS = ImagePreprocessing(size=8)
COLOUR = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3))
COLOUR[0] //= 20  # a dark image, which must stay dark
GREY = COLOUR[..., 0]


def scale_images(images, black, white, dtype):
    values = black + images / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def add_alpha(values):
    return np.dstack([values, np.full_like(np.atleast_3d(values)[..., 0], 7)])


def write_image_files(directory, contents):
    names = [f"{index:04}.img" for index in range(len(contents))]
    for name, content in zip(names, contents, strict=True):
        (directory / name).write_bytes(content)
    return ImageFiles(LocalFileSystem(str(directory)), names)


def to_rgb(images):
    return images if images.ndim == 4 else images[..., None].repeat(3, -1)


def encode_with_pillow(values, **options):
    Image.fromarray(values).save(file := io.BytesIO(), "TIFF", **options)
    return file.getvalue()


def preprocess_standalone(directory, pixels, image):
    """Returns the 8-bit pixels that a model directory's load.py computes from `image`."""
    plain = pixels.model_copy(update={"mean": (0.0,) * 3, "std": (1 / 255,) * 3})
    (directory / "model.json").write_text(json.dumps({"network": {"pixels": plain.model_dump(mode="json")}}))
    (directory / "load.py").write_text(build_loader_source(SimpleNamespace(network=None)), encoding="utf-8")
    return runpy.run_path(str(directory / "load.py"))["preprocess"](image).permute(1, 2, 0).round().numpy()


SCALES = [
    *[(0, 2**bits - 1, "u2") for bits in (8, 10, 11, 12, 14)],
    (0, 4095, "i2"),
    (-32768, 32767, "i2"),
    (0, 255, "i4"),
    (0, 2**20 - 1, "i4"),
    (0, 2**32 - 1, "u4"),
    (0, 1, "f4"),
    (0, 255, "f4"),
    (-1, 1, "f4"),
    (0, 1, "f8"),
    (0, 1, "f2"),
]


@pytest.mark.parametrize("originals", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(("black", "white", "dtype"), SCALES)
def test_common_scales_are_detected(tmp_path, originals, black, white, dtype):
    values = scale_images(originals, black, white, dtype)
    images = write_image_files(tmp_path, [encode_tiff(image) for image in values])
    pixels = infer_intensity_range(PIXELS, images)
    assert pixels.levels == IntensityRange(black=black, white=white)
    np.testing.assert_array_equal(images.read(pixels)[0], to_rgb(originals))
    np.testing.assert_array_equal(preprocess_standalone(tmp_path, pixels, values[1]), to_rgb(originals)[1])


CONTAINERS = {
    "grey PNG": (GREY, 4095, "u2", encode_png),
    "grey PNG with alpha": (GREY, 4095, "u2", lambda values: encode_png(add_alpha(values))),
    "colour PNG": (COLOUR, 4095, "u2", encode_png),
    "colour PNG with alpha": (COLOUR, 4095, "u2", lambda values: encode_png(add_alpha(values))),
    "colour TIFF": (COLOUR, 4095, "u2", encode_tiff),
    "big-endian grey TIFF": (GREY, 4095, "u2", partial(encode_tiff, order=">")),
    "big-endian colour TIFF": (COLOUR, 4095, "u2", partial(encode_tiff, order=">")),
    "compressed colour TIFF": (COLOUR, 4095, "u2", partial(encode_tiff, deflate=True)),
    "compressed big-endian colour TIFF": (COLOUR, 4095, "u2", partial(encode_tiff, order=">", deflate=True)),
    "unsigned 32-bit TIFF": (GREY, 2**32 - 1, "u4", encode_tiff),
    "compressed float TIFF": (GREY, 1, "f4", partial(encode_with_pillow, compression="tiff_lzw")),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_decoder_and_load_py_match_for_each_container(tmp_path, container):
    originals, white, dtype, encode = CONTAINERS[container]
    images = write_image_files(
        tmp_path, [encode(image) for image in scale_images(originals, 0, white, dtype)]
    )
    pixels, file = infer_intensity_range(PIXELS, images), tmp_path / images.names[1]
    np.testing.assert_array_equal(images.read(pixels)[0], to_rgb(originals))
    with Image.open(file) as fresh, Image.open(file) as loaded:
        loaded.load()
        for image in (fresh, fresh, loaded, Image.open(io.BytesIO(file.read_bytes()))):
            np.testing.assert_array_equal(
                preprocess_standalone(tmp_path, pixels, image), to_rgb(originals)[1]
            )


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_float_colour_with_alpha_in_each_byte_order(order, deflate):
    content = encode_tiff(add_alpha(scale_images(COLOUR[1, :5], 0, 1, "f4")), order, deflate)
    np.testing.assert_array_equal(decode_image(content, "x", IntensityRange(black=0, white=1)), COLOUR[1, :5])


def test_8_bit_and_full_16_bit_keep_preprocessing(tmp_path):
    for contents in (map(encode_with_pillow, COLOUR.astype("u1")), map(encode_png, COLOUR * 257)):
        images = write_image_files(tmp_path, list(contents))
        assert infer_intensity_range(PIXELS, images) == PIXELS
        np.testing.assert_array_equal(images.read(PIXELS)[0], COLOUR)
    assert list(PIXELS.model_dump()) == ["size", "crop", "interpolation", "mean", "std"]


def test_nan_is_black_and_slight_overshoot_is_clipped(tmp_path):
    values, expected = scale_images(GREY, 0, 1, "f4"), GREY.copy()
    values[1, 0, :5], expected[1, 0, :5] = [np.nan, np.inf, -np.inf, 1.04, -0.03], [0, 255, 0, 255, 0]
    values[2], expected[2] = np.nan, 0
    images = write_image_files(tmp_path, [encode_tiff(image) for image in values])
    np.testing.assert_array_equal(images.read(infer_intensity_range(PIXELS, images))[0], to_rgb(expected))


def replace_last(values, replacement):
    return [*values[:-1], replacement]


AMBIGUOUS_SCALES = {
    "a CT scan": (scale_images(GREY, -1024, 3071, "i2"), "from -1024 to 3055, which is no usual scale"),
    "standardised": (scale_images(GREY, -2, 2.5, "f4"), "no usual scale"),
    "tiny floats": (scale_images(GREY, 0, 0.001, "f4"), "no usual scale"),
    "floats to 4": (scale_images(GREY, 0, 4, "f4"), "no usual scale"),
    "two float scales": (
        replace_last(GREY.astype("f4"), scale_images(GREY[1], 0, 1, "f4")),
        "scale from 0 to 1",
    ),
    "two types": (replace_last(GREY.astype("u2"), GREY[1].astype("f4")), "one holds floats and one integers"),
    "one deeper image": (replace_last(GREY.astype("u2"), (GREY[1] * 257).astype("u2")), "nearly black"),
    "all black": (np.zeros_like(GREY, "u2"), "nearly black"),
}


@pytest.mark.parametrize("case", AMBIGUOUS_SCALES)
def test_ambiguous_scale_is_rejected(tmp_path, case):
    values, cause = AMBIGUOUS_SCALES[case]
    with pytest.raises(InputError, match=f"{cause}.*State them with `levels"):
        infer_intensity_range(PIXELS, write_image_files(tmp_path, [encode_tiff(image) for image in values]))


def test_explicit_levels_clip_values(tmp_path):
    images = write_image_files(tmp_path, [encode_tiff(image) for image in (GREY * 3 - 300).astype("i2")])
    pixels = infer_intensity_range(PreprocessingOverrides(levels=[-100, 155]).apply_to(PIXELS), images)
    np.testing.assert_array_equal(images.read(pixels)[0], to_rgb((GREY * 3 - 200).clip(0, 255)))


@pytest.mark.parametrize(
    ("content", "levels", "cause"),
    [
        (encode_tiff(scale_images(GREY[1], 0, 1, "f4")), None, "holds float32 values"),
        (encode_tiff(scale_images(GREY[1], -9, 9, "i2")), None, "not known which are black and white"),
        (
            encode_png(GREY[1] * 16),
            IntensityRange(black=0, white=1023),
            "suggested 0 as black and 1023 as white",
        ),
        (encode_tiff(COLOUR[1].astype("u2"), more_tags={284: [2]}), None, "separate planes"),
        (encode_tiff(COLOUR[1].astype("f4"), more_tags={317: [3]}), None, "a compression predictor"),
        (encode_tiff(np.zeros((4, 4, 5), "f4")), None, "5 channels are neither grey nor RGB"),
    ],
    ids=["float", "signed", "deeper", "planar", "predictor", "multispectral"],
)
def test_unsupported_image_error_names_file(content, levels, cause):
    with pytest.raises(InputError, match=f"cat/1.tif .*{cause}"):
        decode_image(content, "cat/1.tif", levels)


@pytest.mark.parametrize(
    ("encode", "max_reads"), [(lambda x: encode_with_pillow(x.astype("u1")), 64), (encode_png, 576)]
)
def test_scale_detection_reads_bounded_sample(encode, max_reads):
    content, read_names = encode(GREY[1]), []

    class Huge(LocalFileSystem):
        def read(self, name):
            read_names.append(name)
            return content, b""

    infer_intensity_range(PIXELS, ImageFiles(Huge("huge"), range(1_281_167)))
    assert len(read_names) <= max_reads and max(read_names) > 1_200_000


def build_sweep(directory, **model):
    return {
        "name": "deep",
        "data": {"folder": str(directory)},
        "model": {"backbone": "small-cnn", "train": {"epochs": 6, "batch_size": 8, "lr": 0.02}, **model},
        "forget": [{"classes": "red"}],
        "retrain": False,
        "budgets": {"quick": 1},
        "methods": ["mask-logits"],
        "search": "none",
        "audits": [],
    }


def reencode_images(directory, encode, pattern="*/*/*.png"):
    for file in directory.glob(pattern):
        file.write_bytes(encode(np.asarray(Image.open(file)).astype(int)))
    return directory


def test_12_bit_sweep_and_export_match_8_bit(tmp_path):
    clean = write_colour_images(tmp_path / "clean")
    deep = reencode_images(
        write_colour_images(tmp_path / "deep"), lambda x: encode_png(scale_images(x, 0, 4095, "u2"))
    )
    actual, expected = (
        publish_sweep(build_sweep(deep), tmp_path / "store"),
        run_sweep_in_process(build_sweep(clean), tmp_path / "other"),
    )
    assert strip_timings(actual.rows) == strip_timings(expected.rows)
    assert get_metric_mean(actual.row("original"), "test_acc") == 1
    assert (
        "0 as black and 4095 as white" in list_intensity_range_warnings(actual.plan.models[0].architecture)[0]
    )
    assert list_intensity_range_warnings(expected.plan.models[0].architecture) == []

    export_matching_run(str(tmp_path / "store"), "deep", RunQuery(method="original"), tmp_path / "model")
    preprocess = runpy.run_path(str(tmp_path / "model/load.py"))["preprocess"]
    assert torch.equal(*(preprocess(Image.open(root / "test/red/000.png")) for root in (deep, clean)))


def test_scale_ignores_test_images(tmp_path):
    directory = reencode_images(
        write_colour_images(tmp_path / "images"), lambda x: encode_png(x * 4), "train/*/*.png"
    )
    reencode_images(directory, lambda x: encode_png(x * 257), "test/*/*.png")
    backbone = build_sweep_plan(build_sweep(directory), tmp_path / "store").models[0].architecture.backbone
    assert backbone.pixels.levels == IntensityRange(black=0, white=1023)


def test_sweep_levels_are_in_key(tmp_path):
    directory = reencode_images(
        write_colour_images(tmp_path / "images"), lambda x: encode_tiff((x - 100).astype("i2"))
    )
    with pytest.raises(InputError, match="unknown_levels"):
        build_sweep_plan(build_sweep(directory), tmp_path / "store")
    with pytest.raises(InputError, match=r"levels.*the higher one of white"):
        build_sweep_plan(build_sweep(directory, preprocess={"levels": [155, -100]}), tmp_path / "store")
    wide, narrow = (
        build_sweep_plan(build_sweep(directory, preprocess={"levels": levels}), tmp_path / "store").models[0]
        for levels in ([-100, 155], [0, 155])
    )
    assert wide.architecture.backbone.pixels.levels == IntensityRange(black=-100, white=155, stated=True)
    assert wide.plan_original(0, False)[0].data.train != narrow.plan_original(0, False)[0].data.train
