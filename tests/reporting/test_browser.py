"""The report page, opened as a file in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

# For each chart: its size, its marks, its smallest text in pixels, and any text that is clipped or overlaps other text.
MEASURE_CHARTS = """() => [...document.querySelectorAll("figure > svg")].map(svg => {
  const box = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll("text")];
  const boxes = texts.map(text => text.getBoundingClientRect());
  const overlaps = (a, b) =>
    a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 3 && b.top < a.bottom - 3;
  const isClipped = a => Math.max(box.left - a.left, a.right - box.right, box.top - a.top, a.bottom - box.bottom) > 2;
  return {
    width: box.width,
    height: box.height,
    markCount: [...svg.querySelectorAll("g > path, use")].filter(mark => mark.getBoundingClientRect().width > 0).length,
    minFontSize: Math.min(...texts.map(text => parseFloat(getComputedStyle(text).fontSize))) * svg.getScreenCTM().a,
    illegibleTexts: texts
      .filter((_, i) => isClipped(boxes[i]) || boxes.some((other, j) => j != i && overlaps(boxes[i], other)))
      .map(text => text.textContent),
  };
})"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not start as root
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS, chromium_sandbox=not is_root)


@pytest.fixture
def open_page(browser, pages, tmp_path):
    """Open a case's page in a phone's viewport. The test fails if the page fetches, logs, throws or opens anything."""
    tab, file, events = browser.new_page(viewport={"width": 390, "height": 844}), tmp_path / "report.html", []
    tab.context.set_offline(True)
    for name in ("console", "pageerror", "dialog"):
        tab.on(name, lambda event: events.append(str(event)))
    tab.on("request", lambda request: events.append(request.url))

    def open_case(case):
        file.write_text(pages[case], encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield open_case
    tab.close()
    assert events == [file.as_uri()]


def test_the_page_fits_a_phone_and_a_desktop_with_its_charts_drawn_and_legible(open_page, case):
    tab = open_page(case)
    tab.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    for width in (390, 760, 1280):
        tab.set_viewport_size({"width": width, "height": 844})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        charts = tab.evaluate(MEASURE_CHARTS)
        assert len(charts) == tab.locator("figure").count() >= 3
        for chart in charts:
            assert chart["width"] > 300 and chart["height"] > 40 and chart["markCount"] > 2
            assert chart["minFontSize"] >= (11 if width == 390 else 10)
            assert chart["illegibleTexts"] == []


def test_markup_in_names_stays_text(open_page):
    tab = open_page("markup_in_names")
    assert tab.locator("script, img").count() == 0
    assert tab.locator("b, i").evaluate_all("tags => tags.filter(tag => /^(none|left)$/.test(tag.textContent))") == []
    text, chart_text = tab.locator("main").inner_text(), " ".join(tab.locator("svg text").all_text_contents())
    for name in (
        "<b>none</b>",
        "_$5 off $20",
        "优惠券 café",
        "<script>alert(1)</script>",
        "</svg>{{ 7 * 7 }}\\x07距上次",
    ):
        assert name in text
        assert name in chart_text
    assert "Guardrail: <i>left</i>" in text
    assert 'Effect on "><img src=x onerror=alert(1)' in text


def test_print_shows_the_collapsed_tables(open_page):
    tab = open_page("many_arms")
    row = tab.locator("#plans tbody tr").first
    assert not row.evaluate("row => row.checkVisibility()")
    tab.emulate_media(media="print")
    assert row.evaluate("row => row.checkVisibility()")
