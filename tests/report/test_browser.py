"""The report in headless Chromium. SCREENSHOTS names an output directory for screenshots."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import orchestration
from orchestration.report.answer import build_answer
from orchestration.report.row_text import format_label
from orchestration.results.reader import open_sweep, read_results
from tests.report.conftest import CLASSES, LONG_METHOD_LABEL, METHOD_LABEL, SWEEP_NAME
from tests.support.sweeps import find_row, get_metric_mean, strip_timings
from unlearn_core.pipeline.verdict_names import VERDICTS_BEST_FIRST

expect.set_options(timeout=60_000)
LAPTOP_WIDTH, PHONE_WIDTH, PRINT_WIDTH = 1280, 390, 718
SHOW_CHARTS_SCRIPT = """() => {
  document.querySelectorAll("details:not(.screen-only)").forEach((each) => { each.open = true; });
  charts.forEach(draw);
}"""
FIND_OVERLAPPING_LABELS_SCRIPT = """() => charts.flatMap((chart) => {
  const frame = chart.getBoundingClientRect();
  const texts = ".xtick text, .ytick text, .xtitle, .legendtext, .annotation-text";
  const labels = [...chart.querySelectorAll(texts)]
    .map((label) => [label.textContent, label.getBoundingClientRect()]);
  const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
  return labels.filter(([, box], number) => box.left < frame.left - 1 || box.right > frame.right + 1
    || labels.slice(number + 1).some(([, other]) =>
      shared(box, other, "left", "right") > 3 && shared(box, other, "top", "bottom") > 3)
  ).map(([text]) => `${chart.previousSibling.firstChild.textContent}: ${text}`);
})"""
COUNT_OVERFLOWS_SCRIPT = """(selector) => [...document.querySelectorAll(selector)]
  .filter((each) => each.checkVisibility() && each.scrollWidth > each.clientWidth + 1).length"""


@pytest.fixture
def visit(browser):
    """Opens a page offline, and afterwards checks that it made no error, dialog or request."""
    contexts, errors = [], []

    def open_page(file, width=LAPTOP_WIDTH, **options):
        contexts.append(
            browser.new_context(offline=True, viewport={"width": width, "height": 800}, **options)
        )
        page, url = contexts[-1].new_page(), Path(file).as_uri()
        for event in ("pageerror", "dialog"):
            page.on(event, lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on(
            "request",
            lambda request: request.url.startswith((url, "data:", "blob:")) or errors.append(request.url),
        )
        page.set_default_timeout(120_000)
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def save_screenshot(page, name):
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{name}.png"), full_page=True)


def test_each_table_has_answer_and_glossary(visit, published):
    results = published[1]
    page = visit(results["report"])
    expect(page.locator("h1")).to_have_text(SWEEP_NAME)
    for index, best in enumerate(results["recommendations"]):
        answer = build_answer(best, results["rows"])
        section = page.locator(page.locator("#index a").nth(index).get_attribute("href"))
        assert section.locator(".headline").inner_text() == f"Is it gone? {answer.headline}"
        assert section.locator(".answer dd").first.inner_text() == answer.request
        assert section.locator(".export").text_content() == best["export"]
        assert (
            "only the model for class -bee, of the first seed (0)" in section.locator(".answer").inner_text()
        )
    table = page.locator("table.sortable").first
    headings = table.locator("th.number button").all_inner_texts()
    glossary_terms = set(page.locator(".terms dt").all_inner_texts())
    assert (
        headings[0] == "residual"
        and {*headings, *VERDICTS_BEST_FIRST, METHOD_LABEL, "quick", "optimum"} <= glossary_terms
    )
    assert all(table.locator("td.words").all_inner_texts()), "every row says why it stands where it does"
    deciding = page.locator(".decides").evaluate_all(
        "cells => cells.map((cell) => [cell.parentElement.cells[1].innerText, cell.cellIndex - 2])"
    )
    deciding = {verdict: headings[column] for verdict, column in deciding}
    assert deciding == {"did not forget": "forget set accuracy", "damages other classes": "validation retain"}
    assert "±" not in table.inner_text()
    for text in table.locator("td.number small").all_inner_texts():
        assert all(0 <= float(bound) <= 100 for bound in re.findall(r"[\d.]+", text))


def test_columns_sort_by_value_and_verdicts_by_severity(visit, published):
    table = visit(published[1]["report"]).locator("table.sortable").first
    for descending in (False, True):
        table.get_by_role("button", name="forget set accuracy").click()
        values = [
            float(text.lstrip("<")) for text in table.locator("tbody td:nth-child(4) b").all_inner_texts()
        ]
        assert values == sorted(values, reverse=descending) and len(set(values)) > 1
    table.get_by_role("button", name="verdict").click()
    verdicts = table.locator("tbody .verdict").all_inner_texts()
    assert verdicts == sorted(verdicts, key=VERDICTS_BEST_FIRST.index) != sorted(verdicts)


def test_charts_render_when_visible_and_match_table(visit, published):
    page = visit(published[1]["report"])
    section = page.locator("section").first
    section.get_by_text("More charts").click()
    data = {}
    for figure in section.locator("figure").all():
        figure.scroll_into_view_if_needed()
        expect(figure.locator(".main-svg").first).to_be_visible()
        assert re.search("all runs|only", figure.locator("figcaption span").inner_text())
        data[figure.locator("figcaption b").inner_text()] = figure.locator(".chart").evaluate("c => c.data")
    assert len(data) == 14 and section.locator(".missing").count() == 0
    assert {CLASSES[0], CLASSES[3]} <= set(section.locator(".ytick").all_text_contents())
    assert page.locator(".chart a, img").count() == 0
    expect(page.get_by_role("heading", name="Head × method")).to_be_visible()

    rows = [row for row in published[1]["rows"] if row["model"] == "features/sfx-ce"]
    ga = [row for row in rows if row["method"] == "ga"]
    for title, metric in (("Residual against accuracy", "val_retain_acc"), ("Residual against cost", "cost")):
        points = next(trace for trace in data[title] if trace.get("name") == "ga")
        assert points["x"] == pytest.approx([100 * get_metric_mean(row, metric) for row in ga], abs=1e-3)
        assert points["y"] == pytest.approx([get_metric_mean(row, "residual") for row in ga], abs=1e-3)
        top_symbols = [trace["marker"]["symbol"] for trace in data[title][-3:]]
        assert (top_symbols[0], top_symbols[2]) == ("star-open", "circle-open")
    for row, curve in zip(rows, data["“I don't know”: ROC"], strict=True):
        assert np.trapezoid(curve["y"], curve["x"]) / 1e4 == pytest.approx(
            get_metric_mean(row, "idk_auc"), abs=0.02
        )
    (damage,) = data["Damage by class"]
    run_counts = [1 if name in CLASSES[1:3] else 2 for name in CLASSES]
    changes = [
        100 * (get_metric_mean(row, "test_retain_acc") - get_metric_mean(rows[0], "test_retain_acc"))
        for row in rows[1:]
    ]
    assert np.average(damage["z"], axis=0, weights=run_counts) == pytest.approx(changes, abs=0.02)
    save_screenshot(page, "report")


@pytest.mark.parametrize("width", [LAPTOP_WIDTH, PHONE_WIDTH])
def test_100_classes_and_long_names_fit_viewport(visit, awkward, width):
    page = visit(awkward[1]["report"], width, has_touch=width == PHONE_WIDTH)
    page.evaluate(SHOW_CHARTS_SCRIPT)
    save_screenshot(page, f"awkward-{width}")
    assert page.evaluate(COUNT_OVERFLOWS_SCRIPT, "html, .answer, .chart") == 0
    assert page.evaluate(FIND_OVERLAPPING_LABELS_SCRIPT) == []
    assert page.get_by_text("the 30 worst-hit of 98 classes").count() == 1
    if width == LAPTOP_WIDTH:
        assert page.evaluate(COUNT_OVERFLOWS_SCRIPT, ".scroll") == 0
        return
    table = page.locator("table.sortable").first
    assert (
        table.evaluate("t => { t.parentElement.scrollLeft = 1e4; return t.parentElement.scrollLeft; }") > 200
    )
    assert 0 <= table.get_by_role("rowheader", name=LONG_METHOD_LABEL).bounding_box()["x"] < 30

    chart = page.locator(".chart").first
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    view_script = "chart => [scrollY, ...chart.layout.xaxis.range, ...chart.layout.yaxis.range]"
    before, cdp_session = chart.evaluate(view_script), page.context.new_cdp_session(page)
    for step in range(8):
        point = {"x": 200 + step, "y": 400 - 15 * step}
        cdp_session.send(
            "Input.dispatchTouchEvent",
            {"type": "touchMove" if step else "touchStart", "touchPoints": [point]},
        )
    cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"() => scrollY > {before[0]}")
    assert chart.evaluate(view_script)[1:] == before[1:]


def test_failed_row_sequence_and_missing_charts_are_reported(visit, awkward):
    page = visit(awkward[1]["report"])
    assert "3 of 15 rows are missing" in page.locator(".incomplete").inner_text()
    sequence, samples = page.locator("section").all()
    failed = sequence.locator("tr", has_text="broken (quick)").first.inner_text()
    assert "failed" in failed and "on purpose" in failed
    assert [text[:32] for text in sequence.locator("h3").all_inner_texts()] == [
        f"Step {step}: class a-class-whose-name" for step in (1, 2)
    ]
    answer = sequence.locator(".answer").inner_text()
    assert "may still change" in answer and "Do not report the data as deleted" in answer
    missing = " ".join(samples.locator(".missing").all_text_contents())
    assert "ROC. A request for samples has no such test" in missing and "needs rows of two budgets" in missing

    page.evaluate(SHOW_CHARTS_SCRIPT)
    chart = samples.locator("figure", has_text="Forget against retain").locator(".chart")
    gaps = {trace.get("name"): trace["x"] for trace in chart.evaluate("chart => chart.data")}
    ga, retrained = (
        find_row(awkward[1]["rows"], scenario="random", method=name) for name in ("ga", "retrain")
    )
    expected_gap = 100 * abs(get_metric_mean(ga, "forget_acc") - get_metric_mean(retrained, "forget_acc"))
    assert (gaps["retrain"], gaps["ga"]) == ([0], [pytest.approx(expected_gap, abs=1e-3)])


@pytest.mark.parametrize(
    ("override", "headline"),
    [("methods={ga: {lr: 1e-9}}", "No. No method removed"), ("limits={hours: 1e-9}", "Not yet.")],
)
def test_no_export_command_without_recommendation(visit, sweep, tmp_path, override, headline):
    results = orchestration.run(sweep, [override, "search=none"], store=tmp_path, executor="in-process")
    page = visit(results["report"])
    assert page.locator(".headline").inner_text().startswith(f"Is it gone? {headline}")
    assert "Do not report the data as deleted" in page.locator(".answer").inner_text()
    assert page.locator(".export, .best").count() == 0
    assert page.locator(".missing").first.is_visible()
    assert page.locator(".incomplete").count() == (not results["complete"]) == (headline == "Not yet.")


def test_dark_mode_charts_print_and_download(visit, awkward, tmp_path):
    page = visit(awkward[1]["report"], color_scheme="dark")
    chart = page.locator(".chart").first
    chart.scroll_into_view_if_needed()
    chart.hover()
    with page.expect_download() as download:
        chart.locator(".modebar-btn").click()
    image = np.array(Image.open(download.value.path()).convert("LA"))
    assert image[..., 1].min() == 255 and np.median(image[..., 0]) < 60 < 200 < image[..., 0].max()

    def count_pdf_pages():
        return len(re.findall(rb"/Type /Page\b", page.pdf(path=tmp_path / "report.pdf", format="A4")))

    page_count = count_pdf_pages()
    assert page.locator("details[open]", has_text="More charts").count() == 0
    page.set_viewport_size({"width": PRINT_WIDTH, "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("() => dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate(COUNT_OVERFLOWS_SCRIPT, "html, .scroll, .chart") == 0
    colours_script = (
        "() => charts.map((chart) => [chart.layout.paper_bgcolor, chart.layout.font.color].join())"
    )
    assert set(page.evaluate(colours_script)) == {"#ffffff,#1c1e21"}
    assert page.evaluate("() => getComputedStyle(document.body).color") == "rgb(28, 30, 33)"
    save_screenshot(page, "print")
    assert page_count == count_pdf_pages() > 4, "closed sections are counted among the pages"


def test_printed_commands_run_from_copied_store(visit, awkward, tmp_path):
    copied_store = shutil.copytree(awkward[0], tmp_path / "it's a $copy")
    page = visit(copied_store / "sweeps/awkward/report.html")
    export, repeat = (page.locator(name).first.inner_text() for name in (".export", ".repeat"))
    assert str(copied_store) in shlex.split(export) and str(copied_store) in shlex.split(repeat)
    assert export in [
        best.get("export")
        for best in read_results(open_sweep(str(copied_store), "awkward"))["recommendations"]
    ]
    script = (
        f'set -e; unlearn() {{ {shlex.quote(sys.executable)} -m orchestration "$@"; }}\n{export}\n{repeat}'
    )
    process = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (tmp_path / "model/receipt.json").exists(), process.stderr
    assert process.returncode == 1 and "on purpose" in process.stdout, process.stderr  # as the first run did
    rerun = read_results(open_sweep(str(tmp_path / "repeat-store"), "awkward"))
    assert rerun["work"]["computed"] > 0
    assert list(map(format_label, rerun["rows"])) == list(map(format_label, awkward[1]["rows"]))
    ok_rows = [[row for row in results["rows"] if row["status"] == "ok"] for results in (rerun, awkward[1])]
    assert strip_timings(ok_rows[0]) == strip_timings(ok_rows[1])
