"""Default preprocessing is that of each network's own library, here and in `load.py`."""

import io
import json

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torchvision import models

from unlearn_core.data.images.decoding import decode_square, resize_and_crop, stack_images
from unlearn_core.data.images.preprocessing import (
    ImagePreprocessing,
    IntensityRange,
    PreprocessingOverrides,
    apply_augmentation,
    compute_crop_fraction,
    parse_image_size,
)
from unlearn_core.errors import InputError
from unlearn_core.model_directory import loader_template
from unlearn_core.models.sources import get_network_source


def generate_noise_image(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def preprocess_and_compare(image, pixels, directory):
    inputs = pixels.to_inputs(torch.tensor(stack_images([resize_and_crop(image, pixels)], pixels)))[0]
    (directory / "model.json").write_text(json.dumps({"network": {"pixels": pixels.model_dump(mode="json")}}))
    torch.testing.assert_close(loader_template.preprocess(image, directory), inputs)
    return inputs


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("shape", [(301, 500), (433, 97)])
def test_crop_modes_match_timm(mode, shape, tmp_path):
    name = next(name for name in timm.list_pretrained() if timm.get_pretrained_cfg(name).crop_mode == mode)
    config, pixels = timm.get_pretrained_cfg(name), get_network_source(name).get_published_preprocessing(name)
    reference_transform = timm.data.create_transform(**timm.data.resolve_data_config(config.to_dict()))
    torch.testing.assert_close(
        preprocess_and_compare(generate_noise_image(*shape), pixels, tmp_path),
        reference_transform(generate_noise_image(*shape)),
    )


def test_preprocessing_matches_torchvision(tmp_path):
    image, model_by_preprocessing = generate_noise_image(700, 811), {}
    for model in models.list_models(models):
        name = f"torchvision:{model}"
        model_by_preprocessing[get_network_source(name).get_checkpoint_preprocessing(name)] = model
    assert {224, 299, 384, 600} <= {pixels.size for pixels in model_by_preprocessing}
    for pixels, model in model_by_preprocessing.items():
        reference_transform = next(iter(models.get_model_weights(model))).transforms()
        torch.testing.assert_close(
            preprocess_and_compare(image, pixels, tmp_path), reference_transform(image)
        )


@given(st.integers(4, 2048), st.integers(0, 500))
@settings(derandomize=True)
def test_crop_fraction_round_trips_resized_side(size, more):
    assert int(size / compute_crop_fraction(size, size + more)) == size + more


def test_single_channel_matches_pillow_greyscale(tmp_path):
    pixels = PreprocessingOverrides(mean=[0.0] * 3, std=[1.0]).apply_to(
        ImagePreprocessing(size=9).with_channels(1)
    )
    grey = torch.tensor(np.asarray(generate_noise_image(9, 9).convert("L")))[None] / 255
    torch.testing.assert_close(
        preprocess_and_compare(generate_noise_image(9, 9), pixels, tmp_path), grey, atol=0.51 / 255, rtol=0
    )
    with pytest.raises(InputError, match="its mean is one value"):
        PreprocessingOverrides(mean=[0.1, 0.2, 0.3]).apply_to(pixels)


def test_bgr_takes_mean_and_std_in_the_network_channel_order(tmp_path):
    mean, std = [0.2, 0.4, 0.8], [0.1, 0.2, 0.3]
    pixels = PreprocessingOverrides(mean=mean, std=std, channel_order="bgr").apply_to(
        ImagePreprocessing(size=9)
    )
    expected = (np.asarray(generate_noise_image(9, 9))[..., ::-1] / 255 - mean) / std
    np.testing.assert_allclose(
        preprocess_and_compare(generate_noise_image(9, 9), pixels, tmp_path).permute(1, 2, 0),
        expected,
        atol=1e-5,
    )
    padded = preprocess_and_compare(
        generate_noise_image(6, 18), pixels.model_copy(update={"crop_mode": "border"}), tmp_path
    )
    assert padded[:, 0].abs().max() < 1e-5
    with pytest.raises(InputError, match="channel_mismatch"):
        PreprocessingOverrides(channel_order="bgr").apply_to(pixels.with_channels(1))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("exif", "rotation_count"), [("apply", -1), ("ignore", 0)])
def test_exif_mode_decides_the_orientation(dtype, exif, rotation_count, tmp_path):
    values, tags, file = np.arange(81, dtype=dtype).reshape(9, 9), Image.Exif(), io.BytesIO()
    tags[ExifTags.Base.Orientation] = 6
    Image.fromarray(values).save(file, "PNG", exif=tags)
    pixels = ImagePreprocessing(size=9, exif=exif, levels=IntensityRange(black=0, white=255))
    decoded = decode_square(file.getvalue(), "tagged.png", pixels)
    np.testing.assert_array_equal(np.asarray(decoded)[..., 0], np.rot90(values, rotation_count))
    expected = preprocess_and_compare(decoded, pixels, tmp_path)
    torch.testing.assert_close(loader_template.preprocess(Image.open(file), tmp_path), expected)


def test_channel_order_and_exif_are_stored_only_if_set():
    assert ImagePreprocessing(size=8).model_dump().keys() == {"size", "crop", "interpolation", "mean", "std"}
    pixels = ImagePreprocessing(size=8, channel_order="bgr", exif="ignore")
    assert ImagePreprocessing.model_validate_json(pixels.model_dump_json()) == pixels


def test_describe_gives_import_options():
    pixels = ImagePreprocessing(
        size=8, mean=(0.5,) * 3, std=(0.1, 0.2, 0.3), channel_order="bgr", exif="ignore"
    )
    assert pixels.describe() == (
        "--image-size 8 --crop-mode center --crop 1 --interpolation bilinear --exif ignore "
        "--channel-order bgr --mean 0.5 --std 0.1,0.2,0.3"
    )
    grey = ImagePreprocessing(size=8, levels=IntensityRange(black=0, white=4095)).with_channels(1).describe()
    assert "--channels 1" in grey and grey.endswith("--levels 0,4095")


@settings(max_examples=25)
@given(
    st.sampled_from(["center", "squash", "border"]),
    st.sampled_from([(16, 32), (40, 24)]),
    st.sampled_from([(160, 320), (96, 48), (240, 240), (80, 480)]),
)
def test_rectangular_input_matches_timm(tmp_path_factory, mode, size, image_shape):
    pixels = ImagePreprocessing(size=size, crop=0.8, crop_mode=mode)
    transform = timm.data.create_transform(
        (3, *size), crop_pct=0.8, crop_mode=mode, mean=pixels.mean, std=pixels.std
    )
    image = generate_noise_image(*image_shape)
    inputs = preprocess_and_compare(image, pixels, tmp_path_factory.mktemp("model"))
    torch.testing.assert_close(inputs, transform(image))


def test_small_rectangular_image_is_upscaled_on_device(tmp_path):
    pixels, image = ImagePreprocessing(size=(16, 32)), generate_noise_image(8, 16)
    assert resize_and_crop(image, pixels).size == (16, 8)
    assert preprocess_and_compare(image, pixels, tmp_path).shape == (3, 16, 32)


@pytest.mark.parametrize(
    ("value", "expected"), [(32, 32), ("32", 32), ("16,32", (16, 32)), ([16, 32], (16, 32)), ("8, 8", 8)]
)
def test_image_size_has_one_stored_form(value, expected):
    pixels = ImagePreprocessing(size=parse_image_size(value))
    assert ImagePreprocessing.model_validate(pixels.model_dump(mode="json")).size == expected


@pytest.mark.parametrize("value", [3, 2049, "16,", "a", [8, 8, 8], [], 16.5, True])
def test_invalid_image_size_is_rejected(value):
    with pytest.raises(InputError, match="invalid_image_size"):
        parse_image_size(value)


def test_rectangular_augmentation_equals_reflection_padding():
    images = torch.randint(256, (1, 16, 32, 3), dtype=torch.uint8)
    padded = torch.nn.functional.pad(images.permute(0, 3, 1, 2), (4, 4, 2, 2), "reflect").permute(0, 2, 3, 1)
    assert apply_augmentation(images, torch.tensor([[0, 0.999, 1]])).equal(padded[:, :16, 8:].flip(2))
