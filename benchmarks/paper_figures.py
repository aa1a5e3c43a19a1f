"""Quantifies Figures 1 and 2 of the PULSE paper, from the views of `sweeps/checks/spectrum.yaml`.

python -m benchmarks.paper_figures STORE
"""

import sys

import numpy as np
from sklearn.neighbors import NearestNeighbors

from orchestration.results.reader import open_sweep, read_details
from orchestration.results.schema.details import FeatureSample

NEIGHBOUR_COUNT = 5


def compute_neighbour_purity(sample: FeatureSample) -> float:
    """Returns the fraction of the forgotten points' nearest neighbours in `sample` that are forgotten too."""
    first_forgotten_index = len(sample["points"]) - sample["forgotten"]
    nearest = (
        NearestNeighbors(n_neighbors=NEIGHBOUR_COUNT).fit(sample["points"]).kneighbors(return_distance=False)
    )
    return float((nearest[first_forgotten_index:] >= first_forgotten_index).mean())


def main(store: str) -> None:
    for table in read_details(open_sweep(store, "check-spectrum")).values():
        before, after = (cell["views"] for cell in table["cells"])
        change = np.subtract(after["spectrum"]["eigenvalues"], before["spectrum"]["eigenvalues"])
        chance = (before["features"]["forgotten"] - 1) / (len(before["features"]["points"]) - 1)
        print(
            f"{table['requests'][0]}: {(change < 0).sum()} of {len(change)} eigenvalues fall; neighbours of "
            f"the same class go from {compute_neighbour_purity(before['features']):.0%} to "
            f"{compute_neighbour_purity(after['features']):.0%}, and would be {chance:.0%} if scattered"
        )


if __name__ == "__main__":
    main(sys.argv[1])
