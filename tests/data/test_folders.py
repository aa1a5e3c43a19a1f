import io
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from tests.support.images import write_colour_images
from unlearn_core import InputError
from unlearn_core.data.class_names import ClassNameIndex, load_imagenet_classes, read_class_names
from unlearn_core.data.images.decoding import decode_image, resize_and_crop, stack_images
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.sources import ReadOptions, open_source, resolve_location
from unlearn_core.data.sources.base import build_catalog


def open_image_directory(root, labels=None):
    return build_catalog(open_source(resolve_location(root), ReadOptions(labels_file=labels)))


def pack_images(images, pixels):
    return stack_images([resize_and_crop(image, pixels) for image in images], pixels)


def encode_image(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("L", (4, 4), 100), "JPEG", (100, 100, 100)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 255)), "PNG", (10, 20, 30)),
        (Image.new("RGB", (4, 4), (0, 51, 255)).convert("P"), "GIF", (0, 51, 255)),
        (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), "PNG", (100, 100, 100)),
        (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), "TIFF", (100, 100, 100)),
    ],
)
def test_every_mode_decodes_to_its_colour(image, format, colour):
    np.testing.assert_allclose(
        np.asarray(decode_image(encode_image(image, format), "x.JPEG")), np.full((4, 4, 3), colour), atol=2
    )


def test_exif_rotation_is_applied():
    upright = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    (exif := Image.Exif())[0x0112] = 6
    assert (
        decode_image(encode_image(upright.rotate(90, expand=True), "PNG", exif=exif), "x").tobytes()
        == upright.tobytes()
    )


@pytest.mark.parametrize("cut", [0, 3, 400])
def test_corrupt_image_error_names_file(cut):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8))
    with pytest.raises(InputError, match=r"cat/1\.jpg is not a readable image"):
        decode_image(encode_image(noise, "JPEG")[:cut], "cat/1.jpg")


@pytest.mark.parametrize("shape", [(375, 500), (333, 121), (20, 30)])
def test_crop_matches_timm(shape):
    from timm.data import create_transform

    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (*shape, 3), dtype=np.uint8))
    expected = create_transform(64, crop_pct=0.9, interpolation="bicubic", normalize=False)(image)
    assert np.array_equal(
        pack_images([image], ImagePreprocessing(size=64, crop=0.9, interpolation="bicubic"))[0],
        expected.permute(1, 2, 0),
    )


def test_small_images_are_packed_small_unless_sizes_differ():
    small, large = Image.new("RGB", (8, 8)), Image.new("RGB", (50, 40))
    assert pack_images([small, small], ImagePreprocessing(size=32)).shape == (2, 8, 8, 3)
    assert pack_images([small, large], ImagePreprocessing(size=32)).shape == (2, 32, 32, 3)


def test_extraneous_files_and_name_variants_are_ignored(tmp_path):
    clean = open_image_directory(write_colour_images(tmp_path / "tidy", 3, 2, names=["a b", "café", "z"]))
    root = write_colour_images(
        tmp_path / "untidy", 3, 2, names=["a b", unicodedata.normalize("NFD", "café"), "z"]
    )
    (root / "test").rename(root / "Val")
    (root / "train/z/000.png").rename(root / "train/z/000.JPEG")
    for extra_file in (
        "train/.DS_Store",
        "train/z/._000.png",
        "train/z/Thumbs.db",
        "train/labels.txt",
        "README.md",
    ):
        (root / extra_file).write_text("junk")
    (root / "train/.ipynb_checkpoints").mkdir()
    noisy = open_image_directory(root)
    assert noisy.classes == clean.classes == ["a b", "café", "z"]
    for actual, expected in ((noisy.train, clean.train), (noisy.test, clean.test)):
        assert actual.labels.tolist() == expected.labels.tolist()
        assert (
            actual.shards[0].compute_digest()
            == expected.shards[0].compute_digest()
            == actual.shards[0].read(ImagePreprocessing(size=8))[1]
        )


def test_class_missing_from_test_split_keeps_labels(tmp_path):
    shutil.rmtree(write_colour_images(tmp_path, 2, 1) / "test/blue")
    assert open_image_directory(tmp_path).test.labels.tolist() == [1, 2]


def test_invalid_layout_is_rejected_with_cause(tmp_path):
    (write_colour_images(tmp_path, 1, 1) / "test/red").rename(tmp_path / "test/redd")
    with pytest.raises(InputError, match="unknown class 'redd'; the nearest is 'red'"):
        open_image_directory(tmp_path)
    (tmp_path / "train/loose.png").touch()
    with pytest.raises(InputError, match=r"loose\.png is not in a class's folder"):
        open_image_directory(tmp_path)
    with pytest.raises(InputError, match="the layout is CLASS/IMAGE"):
        open_image_directory(tmp_path / "train")


def test_integer_matches_numeric_class_name():
    assert ClassNameIndex("class", ["1", "10", "2"]).find_index(2) == 2
    assert ClassNameIndex("class", ["001", "007"]).find_index(7) == 1
    assert (
        ClassNameIndex("class", ["ant", "maple_tree"]).find_index(1)
        == ClassNameIndex("class", ["ant", "maple_tree"]).find_index("Maple Tree")
        == 1
    )
    with pytest.raises(InputError, match="unknown class 0"):
        ClassNameIndex("class", ["1", "10", "2"]).find_index(0)
    with pytest.raises(InputError, match="could mean 'Cat' or 'CAT'"):
        ClassNameIndex("class", ["Cat", "CAT"]).find_index("cat")


def test_kaggle_validation_labels_come_from_csv(tmp_path):
    root = write_colour_images(
        tmp_path / "ILSVRC/Data/CLS-LOC", 2, 1, names=["n01440764", "n02123045", "n09256479"]
    )
    (root / "val").mkdir()
    for index, name in enumerate(["n09256479", "n01440764"]):
        shutil.copy(root / f"test/{name}/000.png", root / f"val/ILSVRC2012_val_{index:08}.JPEG")
    lines = "ImageId,PredictionString\nILSVRC2012_val_00000001,n01440764 1 2 3 4 n01440764 5 6 7 8\n"
    (labels := tmp_path / "LOC_val_solution.csv").write_text(
        lines + "ILSVRC2012_val_00000000,n09256479 1 2 3 4 \n"
    )
    for catalog in (open_image_directory(tmp_path), open_image_directory(root, labels)):
        assert list(zip(catalog.test.ids, catalog.test.labels, strict=True)) == [
            ("ILSVRC2012_val_00000001.JPEG", 0),
            ("ILSVRC2012_val_00000000.JPEG", 2),
        ]
    labels.write_text(lines)
    with pytest.raises(InputError, match=r"has no label for .*val/ILSVRC2012_val_00000000\.JPEG"):
        open_image_directory(tmp_path)


def test_imagenet_classes_resolve_by_id_index_or_label():
    names = load_imagenet_classes()
    assert {
        names.find_index(name) for name in ("n02123045", 281, "281", "tabby", "Tabby cat", "tabby, tabby cat")
    } == {281}
    with pytest.raises(InputError, match="could mean 'n02012849' or 'n03126707'"):
        names.find_index("crane")
    with pytest.raises(InputError, match="the nearest is 'goldfish'"):
        names.find_index("goldfsh")


@pytest.mark.parametrize(
    "text", ["\ufeffb\r\n\r\na b \r\n", '["b", "a b"]', '{"a b": 1, "b": 0}', '{"1": "a b", "0": "b"}']
)
def test_class_names_files(tmp_path, text):
    (tmp_path / "names").write_text(text)
    assert read_class_names(tmp_path / "names") == ["b", "a b"]


def test_class_directories_get_fixed_test_split(tmp_path):
    catalog = open_image_directory(
        write_colour_images(tmp_path, 10, 1, names=["bus", "train", "tram"]) / "train"
    )
    assert (catalog.classes, len(catalog.train), len(catalog.test)) == (["bus", "train", "tram"], 24, 6)


def test_labelled_validation_replaces_unlabelled_test(tmp_path):
    (write_colour_images(tmp_path, 2, 1) / "test").rename(tmp_path / "val")
    shutil.copytree(tmp_path / "val/red", tmp_path / "test")
    assert open_image_directory(tmp_path).test.labels.tolist() == [0, 1, 2]
