"""What only a browser shows: double clicks, reloads, focus, a frozen Flower, widths and contrast."""

import threading

import pytest
from selenium.webdriver import ActionChains

from batch_celery import Chunk, Skip
from batch_celery.flower.guards import Page
from tests.flower.app import discard, explode
from tests.flower.visitor import Visitor

# The lowest contrast of any button's text, by WCAG's formula.
CONTRAST = """
const numbers = (colour) => colour.match(/[\\d.]+/g).map(Number);
const light = (colour) => numbers(colour).slice(0, 3).map((part) => part / 255)
  .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
  .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0.05);
const behind = (element) => {
  const colour = getComputedStyle(element).backgroundColor;
  return numbers(colour)[3] === 0 ? behind(element.parentElement) : colour;
};
return Math.min(...[...document.querySelectorAll(".batch .btn")].map((button) => {
  const ratio = light(getComputedStyle(button).color) / light(behind(button));
  return Math.max(ratio, 1 / ratio);
}));
"""


@pytest.fixture
def visitor(sqlite_batch, serve, browser, open_api):
    yield Visitor(browser, serve(sqlite_batch).url)
    browser.get("about:blank")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def test_double_clicks_second_taps_and_reloads_do_nothing_twice(sqlite_batch, visitor, browser):
    first = sqlite_batch.job("nightly", explode).run()
    visitor.open(f"/batch/executions/{first.id}")
    visitor.click("#restart")
    ActionChains(browser).double_click(visitor.find("#submit")).perform()
    visitor.sees("STARTING", "#status")
    visitor.click("#stop")  # A second tap that lands on Stop only opens its form.
    visitor.sees("Stop nightly")
    second, _ = sqlite_batch.executions()
    assert second.status == "STARTING"

    visitor.open(f"/batch/executions/{second.stop().id}/restart")
    third = second.restart()
    visitor.submit()
    visitor.sees(f"Nothing was done. #{second.id} was restarted as execution {third.id}")
    third.stop()
    browser.refresh()
    visitor.click("#receipt a")
    visitor.sees(f"#{third.id} STOPPED", "h1")
    assert len(sqlite_batch.executions()) == 3


def test_a_new_row_leaves_the_focus_and_a_frozen_flower_is_noticed(sqlite_batch, visitor, browser, monkeypatch):
    job = sqlite_batch.job("nightly", explode)
    first = job.run(new=True)
    visitor.open("/batch/executions")
    link = visitor.find(f"#execution-{first.id} a")
    browser.execute_script("arguments[0].focus()", link)
    visitor.sees(f"#{job.run(new=True).id}")
    assert browser.switch_to.active_element == link

    thawed, prepare = threading.Event(), Page.prepare
    monkeypatch.setattr(Page, "prepare", lambda page: thawed.wait() and prepare(page))
    try:
        visitor.sees("Not updating", "#batch-refresh")
    finally:
        thawed.set()
    visitor.sees("Live", "#batch-refresh")


def test_long_values_fit_and_buttons_can_be_read(sqlite_batch, visitor, browser):
    def reject(item):
        raise ValueError("It is not a number")

    skip = Skip(ValueError, limit=1)
    load = Chunk("load", lambda ctx: ["x" * 150, "y"], discard, processor=reject, resume="count", size=1, skip=skip)
    job = sqlite_batch.job("n" * 150, load)
    home = f"/batch/executions/{job.run({'note': 'z' * 300}).id}"
    for width, scheme in ((1280, "light"), (390, "dark")):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        colours = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", colours)
        for path in ("/batch/executions", "/batch/jobs", f"{home}/restart", home):
            visitor.open(path)
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width, path
            assert browser.execute_script(CONTRAST) >= 4.5, path
        cells = browser.execute_script(
            "return [...document.querySelectorAll('#skips td.batch-text')].map((cell) => cell.getBoundingClientRect())"
        )
        assert min(cell["width"] for cell in cells) > 150
        assert max(cell["right"] for cell in cells) <= width
