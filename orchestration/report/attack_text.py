"""Formats an attack's scores as one table row, for the terminal and the HTML report."""

from collections.abc import Mapping

ATTACK_HEADINGS = ("attack", "it tries to", "this model", "original", "never saw", "residual")
_ATTACK_DESCRIPTIONS = {
    "output": "spot the class in the model's scores",
    "few-shot on scores": "relearn it from the scores, with ten examples",
    "few-shot": "relearn it from the last features, with ten examples",
    "transfer": "rebuild its old score, with no example",
    "inner-layer": "relearn it from inner layers, with ten examples",
    "relearning": "relearn it by training only the early layers",
    "restored layers": "relearn it behind the original's early layers",
    "batch-norm": "refresh the model's statistics on other data",
    "fine-tuning": "train briefly on other data",
    "membership": "tell the samples from unseen ones by confidence",
    "fine-tuned membership": "the same, after brief training on other data",
    "new-head membership": "the same, with a new last layer",
    "per-group membership": "rank the groups that it finds among unseen rows",
}


def format_attack_cells(name: str, scores: Mapping[str, float | None]) -> list[str]:
    """Returns the text under each of `ATTACK_HEADINGS` for the attack `name` with `scores`."""
    rates = (scores[model_role] for model_role in ("model", "original", "control"))
    residual = "no control" if scores["control"] is None else "no power"
    if scores["residual"] is not None:
        residual = f"{scores['residual']:.2f}"
    return [
        name,
        _ATTACK_DESCRIPTIONS.get(name, ""),
        *("-" if rate is None else f"{rate:.0%}" for rate in rates),
        residual,
    ]
