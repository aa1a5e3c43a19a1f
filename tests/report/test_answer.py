"""The summary answer is consistent with the verdicts, and ends the terminal output."""

import io

import pytest
from rich.console import Console

from orchestration.report.answer import build_answer, format_forget_set
from orchestration.report.html.charts.base import shorten_labels
from orchestration.report.html.reasons import explain_rank, get_deciding_metric
from orchestration.report.terminal import show_results
from orchestration.results.reader import open_sweep, read_results
from tests.support.released import unpack_released
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS, VERDICT_DESCRIPTIONS, VERDICTS_BEST_FIRST

TABLE = {"model": "net/sfx-ce", "axes": {}, "scenario": "classes"}
SUBJECT = {
    "data": "pets",
    "kind": "classes",
    "harmful": False,
    "requests": ["cat"],
    "steps": [],
    "seeds": [0],
    "frozen": False,
    "pretrained": False,
}


def build_row(method, verdict, rank=None, step=None, **means):
    return {
        **TABLE,
        "axes": {"step": step} if step else {},
        "method": method,
        "budget": None if method in ("original", "retrain") else "quick",
        "status": "ok",
        "runs": 1,
        "verdict": verdict,
        "verdict_reason": "of a reason",
        "rank": rank,
        "best": rank == 1,
        "metrics": {name: {"mean": value, "n": 1} for name, value in means.items()},
    }


def build_example_answer(verdict, rows, **subject):
    best = {**TABLE, "subject": SUBJECT | subject, "passes": verdict in PASSING_VERDICTS, "verdict": verdict}
    return build_answer(
        best | {"method": "m", "budget": "quick", "tied_with": [], "not_compared_with": []}, rows
    )


@pytest.mark.parametrize("verdict", VERDICTS_BEST_FIRST)
def test_only_exact_answers_yes_and_only_pass_recommends_use(verdict):
    answer = build_example_answer(verdict, [build_row("m", verdict, rank=1, residual=0.1)])
    assert (answer.word == "Yes") == ("guarantee" in answer.evidence) == (verdict == "exact")
    assert (answer.tone == "good") == ("use it in place" in answer.next_step) == (verdict in PASSING_VERDICTS)
    assert (
        ("Do not report" in answer.next_step)
        == ("not passed" in answer.export_note)
        == (verdict not in PASSING_VERDICTS)
    )
    assert ("not proof" in answer.headline) == (verdict == "no recovery found")
    assert (answer.word == "Not shown") == (verdict in ("inconclusive", "not audited"))
    assert verdict in VERDICT_DESCRIPTIONS


def test_answer_includes_request_cost_and_limits():
    rows = [
        build_row("original", "did not forget", test_retain_acc=0.9),
        build_row("m", "exact", rank=1, cost=0.15, request_s=2.0, test_retain_acc=0.88),
        build_row("hider", "recoverable", rank=2),
    ]
    answer = build_example_answer("exact", rows, frozen=True)
    assert answer.request == "From the data set pets: class cat."
    assert "15.0% of the work of retraining, or 2.0 s" in answer.cost and "from 90.0% to 88.0%" in answer.cost
    assert answer.others.startswith("hider (quick): “recoverable”")
    assert "backbone" in answer.limits and "backbone" not in build_example_answer("exact", rows).limits


def test_sequence_answer_names_worst_step():
    rows = [
        build_row("m", "recoverable", rank=1, step=1),
        build_row("m", "no recovery found", rank=1, step=2),
    ]
    answer = build_example_answer("recoverable", rows, steps=["cat", "dog"])
    assert "“recoverable” at step 1 (class cat), its worst" in answer.evidence and answer.word == "No"


def test_retraining_is_suggested_only_if_it_passed():
    for verdict in ("exact", "not audited"):
        answer = build_example_answer(
            "recoverable", [build_row("retrain", verdict), build_row("m", "recoverable", rank=1)]
        )
        assert ("--method retrain" in answer.next_step) == (verdict == "exact")


@pytest.mark.parametrize(
    ("subject_overrides", "expected"),
    [
        ({"requests": ["cat, dog"]}, "classes cat and dog"),
        (
            {"requests": list("abcdefghij")},
            "each of the classes a, b, c, d, e and 5 more, in separate experiments",
        ),
        ({"kind": "subclasses", "steps": ["oak", "elm"]}, "sub-class oak, then sub-class elm"),
        ({"kind": "samples", "requests": ["5 random samples"]}, "5 random samples"),
        (
            {"kind": "samples", "requests": ["a.csv"], "harmful": True},
            "the harmful effect of the samples listed in a.csv",
        ),
    ],
)
def test_request_description_text(subject_overrides, expected):
    assert format_forget_set(SUBJECT | subject_overrides) == expected


@pytest.mark.parametrize(
    ("verdict", "rank", "cost", "accuracy", "expected"),
    [
        ("recoverable", 2, 0.01, 0.99, "Does not pass"),
        ("exact", 2, 0.1, 0.8, "Passes for less, but is less accurate"),
        ("exact", 2, 0.5, 0.9, "Passes, but costs more"),
        ("exact", 2, 0.5, 0.91, "Passes, but costs more, and its lead in accuracy may be luck"),
        ("no recovery found", 2, 0.2, 0.91, "Passes at the same cost, with no guarantee"),
        ("no recovery found", None, 0.0, 0.91, "A control, which is never recommended"),
    ],
)
def test_rank_explanation_text(verdict, rank, cost, accuracy, expected):
    other_row = build_row("other", verdict, rank, cost=cost, val_retain_acc=accuracy)
    assert (
        explain_rank(other_row, [build_row("m", "exact", 1, cost=0.2, val_retain_acc=0.9), other_row])
        == expected
    )


def test_deciding_metric_by_verdict():
    attacked_row = {**build_row("m", "did not forget"), "attacks": {"trigger": {}}}
    assert [get_deciding_metric(attacked_row, is_harmful) for is_harmful in (False, True)] == [
        "forget_acc",
        "residual",
    ]
    assert [get_deciding_metric(build_row("m", name), False) for name in ("recoverable", "exact")] == [
        "residual",
        None,
    ]


def test_unchecked_first_release_guarantee_is_withdrawn(tmp_path):
    store = str(unpack_released(tmp_path) / "store")

    def get_first_answer(name):
        results = read_results(open_sweep(store, name))
        return build_answer(results["recommendations"][0], results["rows"])

    samples_answer, checkpoint_answer = get_first_answer("users"), get_first_answer("tuned")
    assert samples_answer.word == "Not shown" and "did not look for copies" in samples_answer.evidence
    assert samples_answer.request == "From the data set users.parquet: the samples listed in request.csv."
    assert "retrained" not in checkpoint_answer.next_step


def test_truncated_labels_stay_unique():
    names = [f"{'a' * 20}{index}{'z' * 20}" for index in range(3)]
    assert len(set(shorten_labels([*names, "<b>", "<b>"]))) == 5


def render_terminal(results, width, rows=None):
    console = Console(record=True, width=width, force_terminal=True, file=io.StringIO())
    show_results(console, results, None, rows=rows)
    return console.export_text()


@pytest.mark.parametrize("width", [80, 100])
@pytest.mark.parametrize("sweep_name", ["published", "awkward"])
def test_terminal_output_fits_width_and_ends_with_answer(request, sweep_name, width):
    results = request.getfixturevalue(sweep_name)[1]
    text = render_terminal(results, width)
    tables = [block for block in text.split("\n\n") if "───" in block]
    assert tables and "…" not in text and "±" not in text
    table_lines = [line for line in text.splitlines() if line.startswith(" ") and len(line.split()) > 1]
    assert max(map(len, table_lines)) <= width
    assert all(name in text for name in ("residual", "forget set", "validation", "cost"))
    answer = build_answer(results["recommendations"][-1], results["rows"])
    ending = " ".join(text.rpartition("Is it gone?")[2].split())
    assert ending.startswith(answer.headline) and ending.endswith(answer.export_note or answer.next_step)


def test_filtering_rows_does_not_change_answer(published):
    results = published[1]
    baselines = [row for row in results["rows"] if not row["budget"]]
    answers = [render_terminal(results, 100, rows).partition("Is it gone?")[2] for rows in (None, baselines)]
    assert answers[0] == answers[1] != ""
