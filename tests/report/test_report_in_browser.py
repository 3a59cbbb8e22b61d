import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, full_report, tmp_path):
    """The report, opened offline from a copy outside its output directory. It must raise no error."""
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(shutil.copy(full_report / "report.html", tmp_path / "copy.html").as_uri())
    yield page
    page.close()
    assert not errors


def read_column(page, column_number):
    return page.locator(f"#groups tbody tr:not([hidden]) td:nth-child({column_number})").all_text_contents()


def test_the_table_filters_and_sorts(page, full_report):
    groups = pd.read_csv(full_report / "summary" / "groups.csv")
    assert len(read_column(page, 1)) == len(groups)
    page.locator("#groups").get_by_label("metric").select_option("js")
    page.locator("#groups input").fill("VGG11 resonant")
    expected = groups.query("metric == 'js' and model == 'vgg11' and regime.str.startswith('resonant')")
    assert page.locator("#groups output").text_content() == f"6 of {len(groups)} rows"
    for ascending in (True, False):
        page.locator("#groups").get_by_role("button", name="Δ").click()
        displayed = [float(text.replace("−", "-")) for text in read_column(page, 4)]
        assert displayed == pytest.approx(list(expected["mean"].sort_values(ascending=ascending)), rel=0.006)


def test_undefined_values_sort_last_in_both_directions(page):
    for _ in range(2):
        page.locator("#groups").get_by_role("button", name="D2/D1").click()
        ratios = read_column(page, 11)
        assert ratios[0] != "–" == ratios[-1]


def test_figures_load_and_names_are_escaped(page, full_report, unescaped_name):
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == len(list((full_report / "figures").glob("*.png")))
    assert min(widths) >= 1000
    assert page.locator("b").count() == 0
    assert f"{unescaped_name} · standard" in read_column(page, 1)
