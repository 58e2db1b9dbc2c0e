"""The HTML report, driven in Chromium. Every test also fails on a console error or a network request."""

import pytest

from support.browser import chromium, offline_page, settle
from support.engine_scenes import stalled
from support.scenes import MARKUP, MS, gpu_server, markup_everywhere, process, span, stuck_behind

# The first test may have to install the browser.
pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def in_view(page):
    settle(page)
    return tuple(float(page.get_attribute("#lanes", f"data-{edge}")) for edge in ("from", "to"))


def point(page, time_ns):
    """Where an instant is on the canvas, along the foot of the bars of its last track."""
    (start, end), box, gutter = in_view(page), page.locator("#lanes canvas").bounding_box(), 170
    return {"x": gutter + (time_ns - start) / (end - start) * (box["width"] - gutter), "y": box["height"] - 10}


def opacity(page, time_ns):
    pixel = """async (canvas, {x, y}) => {
        const copy = new OffscreenCanvas(1, 1).getContext("2d");
        copy.drawImage(canvas, Math.round(x), Math.round(y), 1, 1, 0, 0, 1, 1);
        return copy.getImageData(0, 0, 1, 1).data[3] / 255;
    }"""
    return page.locator("#lanes canvas").evaluate(pixel, point(page, time_ns))


def test_a_click_on_a_slow_request_lights_up_what_it_waited_behind(browser, html_of):
    with offline_page(browser, html_of(stuck_behind("rerank"))) as page:
        page.click("#zoom-all")
        page.keyboard.press("Escape")
        assert (opacity(page, 30 * MS), opacity(page, 270 * MS)) == (1, 1)
        page.click("#lanes canvas", position=point(page, 400.5 * MS))
        assert opacity(page, 30 * MS) < 0.5
        assert opacity(page, 270 * MS) == 1
        assert "embed/infer took 291 ms" in page.inner_text("#request")
        assert " ".join(page.inner_text("#request .meters").split()) == "rerank/infer on the executor 100% 290 ms"


def test_the_pointer_zooms_around_itself_and_pans(browser, html_of):
    with offline_page(browser, html_of(stuck_behind("rerank"))) as page:
        start, end = in_view(page)
        place = point(page, 300 * MS)
        page.hover("#lanes canvas", position=place)
        assert "exec 300 ms on worker" in page.inner_text("#tooltip")
        page.keyboard.down("Control")
        page.mouse.wheel(0, -100)
        page.keyboard.up("Control")
        page.wait_for_selector(f"#lanes:not([data-to^='{int(end)}'])")
        zoomed = in_view(page)
        assert zoomed[1] - zoomed[0] < (end - start) * 0.7
        assert point(page, 300 * MS)["x"] == pytest.approx(place["x"], abs=2)
        page.mouse.down()
        page.hover("#lanes canvas", position=place | {"x": place["x"] - 100})
        page.mouse.up()
        assert point(page, 300 * MS)["x"] == pytest.approx(place["x"] - 100, abs=3)


def test_the_keyboard_reaches_a_finding_and_steers_the_timeline(browser, html_of):
    quick = [span(-(1 + n) * MS // 10, run=MS // 10, model="early") for n in range(99)]
    with offline_page(browser, html_of([*quick, *stuck_behind("rerank")])) as page:
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        assert "early/infer took 60.0 ms" in page.inner_text("#request")
        start, end = in_view(page)
        for key in ("+", "ArrowRight"):
            page.keyboard.press(key)
        assert in_view(page) == pytest.approx((start + (end - start) * 0.35, start + (end - start) * 0.85))
        for key in ("n", "p", "p", "p"):
            page.keyboard.press(key)
        assert "embed/infer took 291 ms" in page.inner_text("#request")
        for key in ("Tab", "ArrowDown"):
            page.keyboard.press(key)
        assert "embed/infer" in page.inner_text("#slowest [aria-pressed=true]:focus")


def test_markup_in_names_is_shown_and_not_run(browser, html_of):
    with offline_page(browser, html_of(markup_everywhere())) as page:
        for part in ("notes", "findings", "units", "phases", "slowest", "request", "depth", "occupancy", "batches"):
            assert MARKUP in page.text_content(f"#{part}")
        assert page.locator("img").count() == 0


def test_the_theme_follows_the_system_until_it_is_switched(browser, html_of):
    def look():
        settle(page)
        canvases = page.eval_on_selector_all("canvas", "all => all.map((canvas) => canvas.toDataURL())")
        return [page.evaluate("getComputedStyle(document.body).backgroundColor"), *canvases]

    with offline_page(browser, html_of(gpu_server(500)), color_scheme="dark") as page:
        dark = look()
        page.click("#theme")
        light = look()
    assert (dark[0], light[0], len(dark)) == ("rgb(15, 18, 24)", "rgb(245, 246, 248)", 5)
    assert not set(dark) & set(light)


SCENES = {
    "no tasks": lambda: [span(0, kind="loss", dropped=3)],
    "one instant": lambda: [span(0, run=0, model=None, action=None, executor=None)],
    "never ran": lambda: [span(0, MS, result="abandoned")],
    "only a blocker": lambda: [span(0, MS, MS, weight=0.0, kept="blocker")],
    "many processes": lambda: [span(n * MS, MS, 9 * MS, resource=process(n)) for n in range(300)],
    "coroutines": lambda: [span(n * MS, run=99 * MS, holds_executor=False) for n in range(300)],
    "large": lambda: gpu_server(25_000),
}


def explore(page):
    for button in page.locator("#findings button, #zoom-in, #zoom-all").all():
        button.click()
    if page.locator("#latency-of").count():
        page.select_option("#latency-of", index=1)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    assert not {"NaN", "undefined", "None", "null"} & set(page.inner_text("body").split())


@pytest.mark.parametrize("scene", SCENES)
def test_any_recording_works_in_a_narrow_window(browser, html_of, scene):
    with offline_page(browser, html_of(SCENES[scene]()), viewport={"width": 360, "height": 700}) as page:
        explore(page)


@pytest.mark.parametrize("name", ["triton/ensemble.json", "kineto/a100_alexnet.json.gz"])
def test_imported_traces_work(browser, cli, shared, tmp_path, name):
    cli("report", shared / "data" / name, "--html", "report.html")
    with offline_page(browser, tmp_path / "report.html") as page:
        explore(page)
        assert page.locator("#slowest button").count() >= 10


def test_a_generation_lights_up_its_iterations_and_says_what_stalled_it(browser, html_of):
    records = [*stalled(model=MARKUP)[0], span(1400 * MS, run=100 * MS, executor="engine")]
    with offline_page(browser, html_of(records)) as page:
        page.click("#slowest button")
        panel = " ".join(page.inner_text("#request").split())
        assert "Tokens: 60." in panel and "of 610 ms another request's prefill, of 6,000 tokens 98%" in panel
        assert opacity(page, 1205 * MS) == opacity(page, 700 * MS) == 1
        assert opacity(page, 1430 * MS) < 0.5
        page.click("#lanes canvas", position=point(page, 700 * MS))
        assert "An iteration of 1 task: 1 in prefill, which took 600 ms." in page.inner_text("#request")
        assert page.locator("#batch-size canvas").count() == 1
