"""The report's layout in a browser, at the widths of a phone, of MLflow's artifact pane and of a desktop."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from mtl_core.reports.report import render_report

pytestmark = pytest.mark.slow

CHROMIUM_ARGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# MLflow's pane is 514 px wide in a 1280 px window.
VIEWPORT_WIDTHS = [360, 390, 509, 514, 600, 700, 800, 1090, 1280]
MIN_CONTRAST_RATIO = 4.5  # WCAG level AA

MEASURE_LAYOUT_SCRIPT = """() => {
  const findVisible = selector =>
    [...document.querySelectorAll(selector)].filter(element => element.getClientRects().length);
  const hasText = element =>
    [...element.childNodes].some(node => node.nodeType == Node.TEXT_NODE && node.data.trim());
  const getFontSize = element =>
    parseFloat(getComputedStyle(element).fontSize) * (element.ownerSVGElement?.getScreenCTM().a ?? 1);
  const isOutsideViewport = element => {
    const box = element.getBoundingClientRect();
    return box.left < 0 || box.right > document.documentElement.clientWidth;
  };
  const hasHeading = cell =>
    cell.closest("table").tHead.offsetHeight || /^".+"$/.test(getComputedStyle(cell, "::before").content);
  const texts = findVisible("body *").filter(hasText);
  const overflowing = findVisible("html, div, td, th, figure")
    .filter(element => element.scrollWidth > element.clientWidth + 1);
  return {
    min_font_size: Math.min(...texts.map(getFontSize)),
    cut: [...texts.filter(isOutsideViewport), ...overflowing].map(element => element.outerHTML.slice(0, 120)),
    hidden: [...document.querySelectorAll("td:not(:empty)")].filter(cell => !cell.offsetWidth).length,
    unnamed: findVisible("td:not(:first-child)").filter(cell => !hasHeading(cell)).length,
    matrices: findVisible(".matrix").length,
  };
}"""

TEXT_COLORS_SCRIPT = """() => {
  const elements = [...document.querySelectorAll("p, td, th, dt, small, b, text:not(.count)")];
  return elements.map(element => {
    let ancestor = element;
    while (getComputedStyle(ancestor).backgroundColor == "rgba(0, 0, 0, 0)")
      ancestor = ancestor.parentElement;
    const style = getComputedStyle(element);
    return [element.ownerSVGElement ? style.fill : style.color, getComputedStyle(ancestor).backgroundColor];
  });
}"""


@pytest.fixture(scope="module")
def page(stress_report):
    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium, and put it on the PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGS)
        page = browser.new_page()
        page.set_content(render_report(stress_report))
        yield page
        browser.close()


def compute_relative_luminance(css_color):
    channels = [int(channel) / 255 for channel in css_color.removeprefix("rgb(").removesuffix(")").split(",")]
    red, green, blue = (
        channel / 12.92 if channel <= 0.04045 else ((channel + 0.055) / 1.055) ** 2.4 for channel in channels
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("width", VIEWPORT_WIDTHS)
def test_report_has_no_clipped_hidden_or_illegible_text(page, width):
    page.set_viewport_size({"width": width, "height": 720})
    measurements = page.evaluate(MEASURE_LAYOUT_SCRIPT)
    assert measurements.pop("min_font_size") >= 10.9
    assert measurements == {"cut": [], "hidden": 0, "unnamed": 0, "matrices": 3}


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_text_contrast_meets_wcag_aa(page, color_scheme):
    page.emulate_media(color_scheme=color_scheme)
    for colors in set(map(tuple, page.evaluate(TEXT_COLORS_SCRIPT))):
        foreground, background = map(compute_relative_luminance, colors)
        assert (background < 0.1) == (color_scheme == "dark"), colors
        darker, lighter = sorted([foreground, background])
        assert (lighter + 0.05) / (darker + 0.05) >= MIN_CONTRAST_RATIO, colors
