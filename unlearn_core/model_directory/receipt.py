"""Records what a command did to a model, and what that does and does not show, as JSON and as text."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.errors import format_names
from unlearn_core.model_directory.content_ledger import ManifestSummary
from unlearn_core.model_directory.quality import QualityRecord
from unlearn_core.pipeline.guarantee import CaveatCode, Guarantee

RECEIPT_FORMAT_VERSION = 1
EntryStatusCode = Literal[
    "removed",
    "partly_removed",
    "suppressed",
    "already_removed",
    "already_suppressed",
    "held_out",
    "absent",
    "not_found",
    "unknown",
]
UNCERTIFIED_STATUSES: tuple[EntryStatusCode, ...] = ("not_found", "unknown")
DeletionEffect = Literal["removed", "partly_removed", "suppressed"]
_EFFECT_HEADINGS = {
    "removed": "Removed",
    "partly_removed": "Only partly removed:",
    "suppressed": "Suppressed",
}
_MAX_BRIEF_ITEMS = 20


@dataclass(frozen=True)
class EntryStatus:
    """The status of one id or group that a request lists."""

    kind: str
    name: str
    status: EntryStatusCode
    rows: int = 0


@dataclass(frozen=True)
class AccuracyRecord:
    """A model's accuracy on some data, before and after a request."""

    data: str
    rows: int
    before: float | None
    after: float
    at_most: float | None = None
    """A one-sided 95% bound on the accuracy for all data of this kind."""

    def __str__(self) -> str:
        before = "" if self.before is None else f"{self.before:.2%} before, "
        bound = "" if self.at_most is None else f"; at most {self.at_most:.2%} with 95% confidence"
        return f"{self.data} ({self.rows:,} samples): accuracy {before}{self.after:.2%} now{bound}"


@dataclass(frozen=True)
class MethodAttempt:
    """One method that a request with retained data has tried."""

    method: str
    verdict: str
    reason: str
    residual: float | None
    accuracy: float | None
    """On the retained validation rows."""
    epochs: float | None
    """Its work, in epochs of training on the retained data."""

    def __str__(self) -> str:
        columns = (
            ("work", self.epochs, "{:4.1f} epochs"),
            ("accuracy", self.accuracy, "{:6.1%}"),
            ("residual", self.residual, "{:.2f}"),
        )
        formatted = "".join(
            f"{name} {template.format(value)}  " for name, value, template in columns if value is not None
        )
        return f"{self.method:13} {formatted}{self.verdict}: {self.reason}"


@dataclass
class Receipt:
    """The record of one `import`, `export` or `forget`, which is filled in as the command runs."""

    command: str
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    problems: list[str] = field(default_factory=list)
    """Why the request failed. If there are any, no model is written."""
    out: str | None = None
    method: str | None = None
    exact: bool = False
    """Whether the model is guaranteed to be what training without the data gives."""
    effect: DeletionEffect | None = None
    """What the method did to the data that `removed` names."""
    options: dict[str, Any] = field(default_factory=dict)
    removed: DeletionList = field(default_factory=DeletionList)
    ids: list[EntryStatus] = field(default_factory=list)
    model_before: str | None = None
    model_after: str | None = None
    source_sha256: str | None = None
    """The hash of the file from which the whole chain of models descends."""
    previous_receipt_sha256: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file of the new model, and of what `model.json` says of it."""
    source: dict[str, Any] = field(default_factory=dict)
    measured: list[AccuracyRecord] = field(default_factory=list)
    quality: QualityRecord | None = None
    """The classes that stay, on unseen rows, beside the previous version and the first."""
    not_measured: list[str] = field(default_factory=list)
    guarantees: list[str] = field(default_factory=list)
    does_not_guarantee: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    headline: str | None = None
    """A warning that is printed as the first line."""
    audit: dict[str, Any] | None = None
    """With retained data, the verdict, its reason, the residual and each attack's figures."""
    tried: list[MethodAttempt] = field(default_factory=list)
    doubts: list[CaveatCode] = field(default_factory=list)
    """The code of each fact that blocked a guarantee."""
    duplicates: list[str] = field(default_factory=list)
    """The ids of the rows that were removed because they duplicate deleted ones."""
    manifest: ManifestSummary | None = None
    preprocessing: str | None = None
    """How images were prepared for all training and measuring, which serving must repeat."""

    def record_method(
        self,
        name: str,
        is_removal: bool,
        has_network: bool,
        is_of_classes: bool = False,
        is_from_scratch: bool = False,
    ) -> None:
        """Records the method, with the limits of its kind. Only `record_guarantee` makes a receipt exact.

        Args:
            name: The method's name.
            is_removal: Whether it refits or retrains without the data, and does not only change predictions.
            has_network: Whether the model has a backbone, and does not take another model's embeddings.
            is_of_classes: Whether the request removes whole classes, which are never predicted again.
            is_from_scratch: Whether the whole network was trained from random weights.
        """
        self.method, self.effect = name, "removed" if is_removal else "suppressed"
        if is_removal:
            upstream = "any pretrained weights" if has_network else "the embedding model"
            if not is_from_scratch:
                self.does_not_guarantee.append(f"Nothing is known about the data behind {upstream}.")
            if not is_of_classes:
                self.does_not_guarantee.append(
                    "Removed samples may still be classified correctly, as any unseen sample may."
                )
        else:
            self.does_not_guarantee += [
                "The method is approximate. It changes the answers, and does not give a retrained model.",
                "The weights may still hold traces of the data"
                + (" that the audit missed." if self.audit else ", and a little training can bring it back."),
            ]
        self.does_not_guarantee.append(
            "Comparing this model with an earlier one reveals something of the removed data."
        )

    def set_hidden_headline(self) -> None:
        """Sets `headline` to a warning that the request's classes are only hidden."""
        names, pronoun = format_names(self.removed.classes), "them" if len(self.removed.classes) > 1 else "it"
        self.headline = (
            f"HIDDEN, NOT REMOVED: the model no longer answers {names}, but its features still hold "
            f"{pronoun}. To remove {pronoun}, repeat this with --retain and your training data."
        )

    def replace_status(
        self,
        old_status: EntryStatusCode,
        new_status: EntryStatusCode,
        names: Collection[tuple[str, str]] | None = None,
    ) -> None:
        """Changes `old_status` to `new_status` for every entry, or only for the (kind, name) in `names`."""
        self.ids = [
            replace(outcome, status=new_status)
            if outcome.status == old_status and (names is None or (outcome.kind, outcome.name) in names)
            else outcome
            for outcome in self.ids
        ]

    def get_unmatched_names(self) -> list[str]:
        """Returns the listed entries that block a guarantee: the absent ones, or all if none has matched."""
        has_match = any(outcome.status not in UNCERTIFIED_STATUSES for outcome in self.ids)
        return [outcome.name for outcome in self.ids if outcome.status == "absent" or not has_match]

    def record_guarantee(self, guarantee: Guarantee) -> None:
        """Records the result of `decide_guarantee`: its statement, or why the data may still be there."""
        self.exact, self.doubts = guarantee.is_exact, [caveat.code for caveat in guarantee.doubts]
        self.guarantees = [guarantee.statement] if guarantee.statement else []
        self.does_not_guarantee[:0] = [
            f"THE DATA MAY STILL BE IN THE MODEL: {caveat.reason}." for caveat in guarantee.doubts
        ]
        if self.effect == "removed" and not self.exact:
            self.effect = "partly_removed"

    def record_earlier_deletions(self, name_only: Sequence[str]) -> None:
        """Records how earlier deletions were kept out of a training. `name_only` have no content digests."""
        if name_only:
            self.does_not_guarantee.append(
                f"{len(name_only):,} entries of earlier deletions have no content digests, and were matched "
                f"by name only: {format_names(name_only)}. If their rows came back under other names, they "
                "were trained on."
            )
        elif self.exact:
            self.guarantees.append(
                "All that earlier requests named was left out of that training too, by name and by content."
            )

    def mark_partly_removed(self, names: Collection[tuple[str, str]]) -> None:
        """Sets the status `partly_removed` for the entries whose (kind, name) is in `names`."""
        self.ids = [
            replace(outcome, status="partly_removed") if (outcome.kind, outcome.name) in names else outcome
            for outcome in self.ids
        ]

    def record_harm_limits(self) -> None:
        """Records the limit of a passed test for harm, which covers only the listed rows."""
        self.does_not_guarantee.append("Harmful rows that were not listed may have effects of their own.")

    def record_duplicate_limits(self) -> None:
        """Records which copies of deleted rows the comparison of content can miss."""
        if self.removed.classes and not (self.removed.ids or self.removed.groups):
            self.does_not_guarantee.append(
                "An altered copy under another label can be missed. The rows of a class are matched only if "
                "they are identical after decoding."
            )
            return
        self.does_not_guarantee.append(
            "An altered copy under another name can be missed. Near duplicates are searched for only in the "
            "data that was given, and only for rows that it holds and that a list names. All other rows, "
            "and classes, are matched only if they are identical after decoding."
        )

    def record_row_numbers(self, fingerprint: str) -> None:
        """Records that the ids are row numbers of the file with `fingerprint`."""
        self.notes.append(
            f"The training data had no ids, so ids are its row numbers, from 0. They hold only for the file "
            f"with this fingerprint: {fingerprint}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of `receipt.json`. A request that failed claims nothing in it."""
        removed = (DeletionList() if self.problems else self.removed).model_dump()
        # Nothing is removed by a request that fails, whatever became of its other ids.
        ids = [
            {**asdict(outcome), "status": "not_removed"}
            if self.problems and outcome.status in get_args(DeletionEffect)
            else asdict(outcome)
            for outcome in self.ids
        ]
        return {
            "schema": RECEIPT_FORMAT_VERSION,
            "ok": not self.problems,
            **asdict(self),
            "exact": self.exact and not self.problems,
            "effect": None if self.problems else self.effect,
            "headline": None if self.problems else self.headline,
            "audit": None if self.problems else self.audit,
            "removed": removed,
            "ids": ids,
            "guarantees": [] if self.problems else self.guarantees,
        }

    def to_text(self, brief: bool = False) -> str:
        """Returns the content of `receipt.txt`. With `brief`, long lists are shortened for a screen."""
        document = self.to_dict()
        ids = sorted(document["ids"], key=lambda entry: entry["status"] != "unknown")
        counts = ", ".join(
            f"{count:,} {status}" for status, count in Counter(entry["status"] for entry in ids).items()
        )
        options = ", ".join(
            f"{name}={f'{value:.4g}' if isinstance(value, float) else value}"
            for name, value in self.options.items()
        )
        kind = {"removed": "exact", "partly_removed": "not guaranteed"}.get(self.effect or "", "approximate")
        sections: dict[str, list[Any]] = {
            "Why": self.problems,
            "Tried": self.tried,
            "Audit": [f"{audit['verdict']}: {audit['verdict_reason']}"]
            if (audit := document["audit"])
            else [],
            "From": [f"{name}: {value}" for name, value in self.source.items() if value not in (None, {})],
            "Method": [f"{self.method} ({kind}) {options}".strip()] if self.method else [],
            **{
                f"{_EFFECT_HEADINGS[self.effect or 'suppressed']} {name}": document["removed"][name]
                for name in ("classes", "subclasses", *(() if ids else ("ids", "groups")))
            },
            f"Listed: {counts}": [f"{entry['kind']} {entry['name']}: {entry['status']}" for entry in ids],
            "SHA-256 of the weights": [
                f"{label} {value}"
                for label, value in (
                    ("source", self.source_sha256),
                    ("before", self.model_before),
                    ("after ", self.model_after),
                )
                if value
            ],
            "Trained on": [_format_manifest(self.manifest)] if self.manifest else [],
            "Preprocessing": [self.preprocessing] if self.preprocessing else [],
            "Measured": self.measured,
            "The classes that stay": self.quality.format_table() if self.quality else [],
            "Not measured": self.not_measured,
            "Notes": self.notes,
        }
        if not self.problems:
            sections["Guaranteed"] = self.guarantees
            sections["Not guaranteed"] = self.does_not_guarantee
            sections["Known copies that remain"] = self.copies
        result = "FAILED, and no model was written" if self.problems else f"wrote {self.out}"
        lines = [f"unlearn {self.command} {result} ({self.time})"]
        if document["headline"]:
            lines.insert(0, escape_control_characters(document["headline"]))
        for title, items in sections.items():
            visible_items = items[:_MAX_BRIEF_ITEMS] if brief else items
            if visible_items:
                lines += ["", title, *(f"  {escape_control_characters(str(item))}" for item in visible_items)]
            if omitted_count := len(items) - len(visible_items):
                lines.append(f"  and {omitted_count:,} more")
        return "\n".join(lines)


def _format_manifest(manifest: ManifestSummary) -> str:
    text = f"{manifest['rows']:,} rows, whose manifest has the SHA-256 {manifest['sha256']}"
    if manifest["added"] is None:
        return text
    return f"{text}; {manifest['added']:,} added and {manifest['gone']:,} gone since the last version"


def escape_control_characters(text: str) -> str:
    """Escapes control characters in `text`, so that a name cannot inject lines or terminal sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
