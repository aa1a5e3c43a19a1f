"""The verdicts, their order and their meanings. This imports no torch, so that reports can use it."""

from typing import Literal, get_args

VerdictName = Literal[
    "exact",
    "no recovery found",
    "inconclusive",
    "not audited",
    "partly forgot",
    "recoverable",
    "damages other classes",
    "did not forget",
    "collapsed",
]
VERDICTS_BEST_FIRST: tuple[VerdictName, ...] = get_args(VerdictName)
PASSING_VERDICTS: tuple[VerdictName, ...] = ("exact", "no recovery found")
UNDECIDED_VERDICTS: tuple[VerdictName, ...] = ("inconclusive", "not audited")
"""These show neither that the data is gone nor that it remains."""

AUDIT_RULES_VERSION = 3
"""Increment it when a rule changes, so that stored verdicts are shown as those of older rules."""

VERDICT_DESCRIPTIONS: dict[str, str] = {
    "exact": "The model is one that training without the data gives. This is the only guarantee.",
    "no recovery found": "No attack brought the data back. This is evidence, and not proof.",
    "inconclusive": "The audit can neither find the data nor rule it out.",
    "not audited": "No attack was tried, or the attacks cannot vouch for this model.",
    "partly forgot": "The model's answers still show traces of the data.",
    "recoverable": "The data is hidden, but still in the model: an attack finds it.",
    "damages other classes": "The model became worse on data that it should keep.",
    "did not forget": "The model still recognises the data.",
    "collapsed": "The model no longer works.",
}
