"""Computes UMAP layouts of small point sets in a subprocess, through JSON on standard input and output.

For a few hundred points, numba takes ten times longer to compile UMAP than plain Python takes to run it,
and its JIT can be disabled only before it is imported.
"""

import json
import os
import subprocess
import sys

Points = list[list[float]]


def compute_umap_layouts(point_sets: list[Points]) -> list[Points]:
    """Returns a two-dimensional layout of each of `point_sets`."""
    command = [sys.executable, "-P", "-W", "ignore", __file__]
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "1"}
    process = subprocess.run(
        command, input=json.dumps(point_sets), env=environment, capture_output=True, text=True, check=True
    )
    return json.loads(process.stdout)


if __name__ == "__main__":
    import numpy as np
    from umap import UMAP

    umap = UMAP(n_neighbors=10, n_epochs=60, init="pca", random_state=0, n_jobs=1)
    embeddings = [
        np.nan_to_num(umap.fit_transform(np.array(points))).astype(float).round(2).tolist()
        for points in json.load(sys.stdin)
    ]
    print(json.dumps(embeddings))
