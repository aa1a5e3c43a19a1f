import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def write_colour_images(root, train=20, test=6, side=8, names=None):
    """Writes noisy square images under `root`, with one colour for each class."""
    generator = np.random.default_rng(0)
    for split, count in (("train", train), ("test", test)):
        for name, colour in zip(names or COLOURS, COLOURS.values(), strict=False):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = np.clip(generator.normal(colour, 40, (side, side, 3)), 0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index:03}.png")
    return root
