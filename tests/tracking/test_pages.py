"""The real MLflow UI in headless Chromium. SCREENSHOTS names an output directory for screenshots."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.store.traces import populate_store
from tests.support.processes import find_free_port, is_responding, start_unlearn_process

pytestmark = pytest.mark.usefixtures("quick_database")
expect.set_options(timeout=60_000)
MARKUP_LABEL = "*a* <img src=x onerror=alert(1)> [b](http://127.0.0.1:9) `c`_d_"


def save_screenshot(page, name):
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"mlflow-{name}.png"))


def test_ui_shows_answer_report_and_comparison(browser, sweep, tmp_path):
    sweep.update(
        forget=[{"classes": ["bee"]}, {"sequence": ["ant", "cat"]}],
        methods={MARKUP_LABEL: {"use": "pulse"}, "fresh": {}},
        audits=["recovery"],
    )
    populate_store(sweep, tmp_path / "store")
    port = find_free_port()
    with start_unlearn_process(
        tmp_path, "ui", "--store", tmp_path / "store", "--port", port, cwd=tmp_path
    ) as ui:
        ui.wait_until(lambda: is_responding(f"http://127.0.0.1:{port}/health"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(60_000)
        page.goto(re.search(r"http://127\S+", ui.stdout)[0])

        def name(row_index):
            return page.locator(f'.ag-pinned-left-cols-container [row-index="{row_index}"]').get_by_role(
                "link"
            )

        def assert_recommended_runs_lead():
            expect(name(0)).to_contain_text("★ fresh · exact · quick · forget class bee")
            expect(name(1)).to_contain_text("★ fresh · step 2 · exact · quick · forget class cat")

        assert_recommended_runs_lead()
        save_screenshot(page, "runs")
        for column in ("residual", "test_retain_acc"):
            expect(page.locator(".ag-header").get_by_text(column, exact=True)).to_be_in_viewport()
        page.get_by_role("button", name="Close").last.click()  # MLflow's assistant takes a third of the page
        name(1).click()
        expect(page.get_by_text("Is it gone? Yes")).to_be_in_viewport()
        save_screenshot(page, "run")
        expect(page.locator("p").filter(has_text="Others:")).to_contain_text(MARKUP_LABEL)
        with page.expect_popup() as popup:
            page.get_by_role("link", name="Open the report").click()
        expect(popup.value.frame_locator("iframe").locator("h1")).to_contain_text("small")
        save_screenshot(popup.value, "report")
        popup.value.close()
        page.go_back()
        assert_recommended_runs_lead()
        page.reload()
        assert_recommended_runs_lead()
        save_screenshot(page, "reloaded")

        for row_index in range(2):
            page.locator(f'[row-index="{row_index}"] input.ag-checkbox-input').check(force=True)
        page.get_by_role("button", name="Compare").click()
        expect(page.get_by_text("Comparing 2 Runs").first).to_be_visible()
        for role, text in (("rowheader", "step"), ("link", "request_s"), ("rowheader", "forget")):
            expect(page.get_by_role(role, name=text, exact=True).first).to_be_attached()
        save_screenshot(page, "compare")
