"""Copies an image folder with only the first training images of each class, for sweeps/removal."""

import argparse
import shutil
from pathlib import Path


def copy_subset(
    source_directory: Path, output_directory: Path, training_images: int, test_images: int | None = None
) -> None:
    for split, image_count in (("train", training_images), ("test", test_images)):
        class_directories = sorted((source_directory / split).iterdir())
        for class_directory in class_directories:
            (target := output_directory / split / class_directory.name).mkdir(parents=True)
            for image in sorted(class_directory.iterdir())[
                : image_count and image_count // len(class_directories)
            ]:
                shutil.copyfile(image, target / image.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It holds train/CLASS and test/CLASS.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=20_000, help="The training images to keep.")
    arguments = parser.parse_args()
    copy_subset(arguments.folder, arguments.out, arguments.images)


if __name__ == "__main__":
    main()
