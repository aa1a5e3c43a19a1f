"""Decides whether a model is guaranteed free of deleted data, from facts that the product established.

A guarantee needs two: no row that reached the training has deleted content, and no value in the result
comes from a model that saw such a row. Sweeps, exports, `forget` and `audit` all call `decide_guarantee`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from unlearn_core.errors import format_names

Construction = Literal["refit", "retrained"]
"""`refit` equals the original's training without the rows. `retrained` has a recipe of its own."""
Exposure = Literal["checkpoint", "frozen_backbone"]
CaveatCode = Literal[
    "duplicates_trained",
    "content_unknown",
    "checkpoint",
    "frozen_backbone",
    "unaccounted_tensors",
    "contradicted",
]
_MAX_NAMES = 100
_EXPOSURE_REASONS: dict[Exposure, str] = {
    "checkpoint": "training starts from your own checkpoint, which may have been trained on this data; "
    "if it was not, set model.public_weights",
    "frozen_backbone": "the backbone was trained on this data, and is frozen, so it keeps all that it has "
    "learnt",
}
_STATEMENTS: dict[Construction, str] = {
    "refit": "What was fitted to the training data is what training without the removed data gives, up to "
    "rounding.",
    "retrained": "All that was fitted to the training data was trained anew without the removed data, from "
    "weights that never saw it.",
}


class Caveat(NamedTuple):
    """One fact that blocks a guarantee."""

    code: CaveatCode
    reason: str


@dataclass(frozen=True)
class RowFacts:
    """What a comparison of content established about the rows that reached the training."""

    duplicate_ids: Sequence[str | None] = ()
    """The id of each trained row that duplicates a deleted one, or None where the id is not known."""
    unmatched_names: Sequence[str] = ()
    """The requested ids and groups whose content was not available for the comparison."""


@dataclass(frozen=True)
class WeightFacts:
    """What is established about the origin of a result's tensors."""

    construction: Construction | None = None
    """None unless the product itself built the result without the deleted rows."""
    exposure: Exposure | None = None
    """Set if the result keeps, or was trained from, weights that may have seen the deleted rows."""
    unaccounted_tensors: Sequence[str] = ()
    """The tensors that are neither trained anew, nor constants, nor from the stated public weights."""
    trusted: Sequence[str] = ()
    """Clauses that state what cannot be checked, such as "--began-from never saw the data"."""
    contradictions: Sequence[str] = ()
    """Measurements that contradict the construction or a trusted clause."""


@dataclass(frozen=True)
class Guarantee:
    """The result of `decide_guarantee`."""

    statement: str | None
    """What is guaranteed, with all that is taken on trust. It is None unless `is_exact`."""
    doubts: tuple[Caveat, ...]
    trusted: tuple[str, ...] = ()
    """The clauses of `WeightFacts.trusted` that `statement` rests on."""

    @property
    def is_exact(self) -> bool:
        return self.statement is not None


def decide_guarantee(rows: RowFacts, weights: WeightFacts) -> Guarantee:
    """Returns the guarantee that `rows` and `weights` support, or the caveats that block it."""
    caveats = tuple(_find_caveats(rows, weights))
    if caveats or weights.construction is None:
        return Guarantee(None, caveats)
    trusted = f" Taken on trust: {'; '.join(weights.trusted)}." if weights.trusted else ""
    return Guarantee(_STATEMENTS[weights.construction] + trusted, caveats, tuple(weights.trusted))


def _find_caveats(rows: RowFacts, weights: WeightFacts) -> Iterator[Caveat]:
    if rows.duplicate_ids:
        ids = [name for name in rows.duplicate_ids if name is not None]
        reason = f"{len(rows.duplicate_ids):,} copies of deleted rows are still trained on"
        if ids:
            reason += f", under the ids {format_names(ids, _MAX_NAMES)}"
        yield Caveat("duplicates_trained", reason)
    if weights.exposure:
        yield Caveat(weights.exposure, _EXPOSURE_REASONS[weights.exposure])
    if weights.unaccounted_tensors:
        yield Caveat(
            "unaccounted_tensors",
            "these tensors were not trained anew, and are not known to be constants or public weights: "
            + format_names(weights.unaccounted_tensors, _MAX_NAMES),
        )
    for contradiction in weights.contradictions:
        yield Caveat("contradicted", contradiction)
    if rows.unmatched_names:
        yield Caveat(
            "content_unknown",
            f"{len(rows.unmatched_names):,} of those listed have no rows in the data, so they were matched "
            "by name only, and a copy under another name would be missed: "
            f"{format_names(rows.unmatched_names)}",
        )
