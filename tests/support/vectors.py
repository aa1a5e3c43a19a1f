import numpy as np


def generate_six_clusters(seed, width, spread, train_per_class, test_per_class):
    """Returns the arrays of a features file, with six overlapping classes."""
    generator = np.random.default_rng(seed)
    centres = generator.normal(size=(6, width)) * spread

    def draw_samples(rows_per_class):
        labels = generator.permutation(np.repeat(np.arange(6), rows_per_class))
        return (centres[labels] + generator.normal(size=(len(labels), width))).astype(np.float32), labels

    (train_x, train_y), (test_x, test_y) = draw_samples(train_per_class), draw_samples(test_per_class)
    return {
        "train_x": train_x,
        "train_y": train_y,
        "test_x": test_x,
        "test_y": test_y,
        "classes": np.array(["ant", "bee", "cat", "dog", "eel", "fox"]),
        "train_ids": np.array([f"row-{row}" for row in range(len(train_y))]),
    }
