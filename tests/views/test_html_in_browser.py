"""The HTML report, driven in Chromium. Every test also fails on a console error or a network request."""

import re

import pytest

import gputrace
from gputrace.schema.open_work import OpenWork

from support.browser import chromium, offline_page, resize, settle
from support.engine_scenes import stalled
from support.job_scenes import job, late
from support.kineto_traces import event, launch, profile, work
from support.saving import save
from support.scenes import EPOCH_NS, MARKUP, MS, gpu_server, markup_everywhere, on_stream, process, span, stuck_behind
from support.unit_scenes import LOOP, WORK, request, task, under

# The first test may have to install the browser.
pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

PHONE = {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def tab():
    with chromium() as opened:
        yield opened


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


def test_a_click_on_a_slow_request_lights_up_what_it_waited_behind(tab, html_of):
    with offline_page(tab, html_of(stuck_behind("rerank"))) as page:
        page.click("#zoom-all")
        page.keyboard.press("Escape")
        assert (opacity(page, 30 * MS), opacity(page, 270 * MS)) == (1, 1)
        page.click("#lanes canvas", position=point(page, 400.5 * MS))
        assert opacity(page, 30 * MS) < 0.5
        assert opacity(page, 270 * MS) == 1
        assert "embed/infer took 291 ms" in page.inner_text("#request")
        assert " ".join(page.inner_text("#request .meters").split()) == "rerank/infer on the executor 100% 290 ms"


def test_the_pointer_zooms_around_itself_and_pans(tab, html_of):
    with offline_page(tab, html_of(stuck_behind("rerank"))) as page:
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


def test_the_keyboard_reaches_a_finding_and_steers_the_timeline(tab, html_of):
    quick = [span(-(1 + n) * MS // 10, run=MS // 10, model="early") for n in range(99)]
    with offline_page(tab, html_of([*quick, *stuck_behind("rerank")])) as page:
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        assert "early/infer took 60.0 ms" in page.inner_text("#request")
        start, end = in_view(page)
        for key in ("+", "ArrowRight"):
            page.keyboard.press(key)
        middle = 39.9 * MS  # of the selected task, around which it zooms
        assert in_view(page) == pytest.approx([(edge + middle) / 2 + (end - start) / 10 for edge in (start, end)])
        for key in ("n", "p", "p", "p"):
            page.keyboard.press(key)
        assert "embed/infer took 291 ms" in page.inner_text("#request")
        for key in ("Tab", "ArrowDown"):
            page.keyboard.press(key)
        assert "embed/infer" in page.inner_text("#slowest [aria-pressed=true]:focus")


def test_markup_in_names_is_shown_and_not_run(tab, html_of):
    with offline_page(tab, html_of(markup_everywhere())) as page:
        for part in (
            "warnings",
            "subject",
            "findings",
            "units",
            "phases",
            "slowest",
            "request",
            "depth",
            "occupancy",
            "batches",
        ):
            assert MARKUP in page.text_content(f"#{part}")
        assert page.locator("img").count() == 0


def test_the_theme_follows_the_system_until_it_is_switched(tab, html_of):
    def look():
        settle(page)
        canvases = page.eval_on_selector_all("canvas", "all => all.map((canvas) => canvas.toDataURL())")
        return [page.evaluate("getComputedStyle(document.body).backgroundColor"), *canvases]

    with offline_page(tab, html_of(gpu_server(500)), color_scheme="dark") as page:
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
    "all refused": lambda: [span(n * MS, 0, result="failed") for n in range(3)],
    "only requests": lambda: [request(0, 5)],
    "large": lambda: gpu_server(25_000),
}


def explore(page):
    for button in page.locator("button[data-row], #zoom-in, #zoom-all").all():
        button.click()
    settle(page)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    if page.viewport_size["width"] < 400:
        assert page.eval_on_selector_all(".scroll", "all => all.filter((it) => it.scrollWidth > it.clientWidth)") == []
    if page.locator("#subject:visible").count():
        page.select_option("#subject", index=1)
    assert not {"NaN", "undefined", "None", "null"} & set(page.inner_text("body").split())


@pytest.mark.parametrize("scene", SCENES)
def test_any_recording_works_in_a_narrow_window(tab, html_of, scene):
    with offline_page(tab, html_of(SCENES[scene]()), viewport=PHONE) as page:
        explore(page)


@pytest.mark.parametrize("name", ["triton/ensemble.json", "triton/failures.json", "kineto/a100_alexnet.json.gz"])
def test_imported_traces_work(tab, html_of, shared, name):
    with offline_page(tab, html_of(shared / "data" / name), viewport=PHONE) as page:
        assert page.locator("#slowest button").count() >= 8
        explore(page)


def test_a_generation_lights_up_its_iterations_and_says_what_stalled_it(tab, html_of):
    records = [*stalled(model=MARKUP)[0], span(1400 * MS, run=100 * MS, executor="engine")]
    with offline_page(tab, html_of(records)) as page:
        page.click("#slowest button")
        panel = " ".join(page.inner_text("#request").split())
        assert "Tokens: 60." in panel and "of 610 ms another request's prefill, of 6,000 tokens 98%" in panel
        assert opacity(page, 1205 * MS) == opacity(page, 700 * MS) == 1
        assert opacity(page, 1430 * MS) < 0.5
        page.click("#lanes canvas", position=point(page, 700 * MS))
        assert "An iteration of 1 task: 1 in prefill, which took 600 ms." in page.inner_text("#request")
        assert page.locator("#batch-size canvas").count() == 1
        resize(page, PHONE)
        explore(page)


def text(page, selector):
    return " ".join(page.inner_text(selector).split())


def rows(page, section):
    return page.locator(f"#{section} > .scroll tbody th:visible").all_inner_texts()


def point_in_chart(page, chart, share):
    width = page.locator(f"#{chart} .u-over").bounding_box()["width"]
    return {"selector": f"#{chart} .u-over", "position": {"x": share * width, "y": 50}}


def drawn_texts(page):
    """What the timeline writes when it is next drawn."""
    page.evaluate("""() => {
        const pen = document.querySelector("#lanes canvas").getContext("2d");
        window.written = [];
        pen.fillText = (text) => written.push(text);
    }""")
    page.press("#lanes", "0")
    settle(page)
    return set(page.evaluate("written"))


def serving():
    """A request a second. That at 120 s waits while Rerank holds the event loop, and two at about 50 s fail."""
    heavy = request(119_990, 512, action="GET /rerank")
    records = [heavy, under(heavy, task(119_990, run=506, model="Rerank", action="forward"))]
    for at in range(0, 200_000, 1000):
        if at == 120_000:
            outer, inner = request(at, 500, {LOOP: 496, WORK: 3}), task(at + 497, run=3)
        elif at == 50_000:
            outer = request(at, 4, result="failed", error_type="503")
            inner = span(at * MS, 0, result="failed", error_type="QueueFull")
        elif at == 51_000:
            outer, inner = request(at, 40), task(at + 1, run=30, result="failed", error_type="ValueError")
        else:
            outer, inner = request(at, 4), task(at + 1, run=3)
        records += [outer, under(outer, inner)]
    return records


def test_a_click_on_a_spike_shows_its_request_and_a_link_restores_the_view(tab, html_of):
    path = html_of(serving())
    with offline_page(tab, path) as page:
        assert page.url == path.as_uri()
        page.select_option("#subject", label="GET /embed")
        assert (rows(page, "units"), rows(page, "phases")) == (["GET /embed"], ["embed/infer"])
        assert "GET /rerank" not in text(page, "#slowest")
        page.click(**point_in_chart(page, "latency", 0.26))
        page.wait_for_selector("#request :text('GET /embed took 40.0 ms')")
        page.click(**point_in_chart(page, "latency", 0.605))
        page.wait_for_selector("#request :text('GET /embed took 500 ms')")
        assert "held by Rerank/forward, at app.py:41 in rerank_route 99% 496 ms" in text(page, "#request")
        assert opacity(page, 120_400 * MS) == 1
        page.click("#zoom-out")
        view, panel = in_view(page), text(page, "#request")
        assert 119_000 * MS < view[0] < view[1] < 121_500 * MS
        page.wait_for_url(f"**to={view[1]:.0f}")
        link = page.url.partition("#")[2]

        page.hover(**point_in_chart(page, "distribution", 0.083))
        low, high, count = re.findall(r"[\d.]+", text(page, "#distribution"))
        assert float(low) < 4 < float(high) and count == "198"
    with offline_page(tab, path, link) as page:
        assert (text(page, "#request"), rows(page, "units")) == (panel, ["GET /embed"])
        assert in_view(page) == pytest.approx(view, abs=1)
        page.evaluate("location.hash = 'trace=0000&from=x&filter=gone'")
        page.wait_for_selector("#found:has-text('no such trace')")
        assert len(rows(page, "units")) == 2


def test_failures_are_listed_and_marked_and_any_trace_can_be_found(tab, html_of):
    records = serving()
    with offline_page(tab, html_of(records)) as page:
        assert "embed/infer QueueFull 1 1 50.0 s" in text(page, "#failures")
        page.click("#failures tr:has-text('QueueFull') button")
        assert "Failed: QueueFull, never ran." in text(page, "#request")
        assert page.locator("#slowest .danger").all_inner_texts() == [
            "failed: QueueFull, never ran",
            "failed: HTTP 503",
            "failed: ValueError",
        ]
        page.hover("#lanes canvas", position=point(page, 51_001 * MS) | {"y": 55})
        assert text(page, "#tooltip") == "embed/infer 30.0 ms in all failed: ValueError"
        page.keyboard.press("ArrowLeft")
        page.wait_for_selector("#tooltip", state="hidden")

        usual = records[2 + 2 * 77]
        for typed in (usual.trace_id[:10].upper(), f"00-{usual.trace_id}-{'1' * 16}-01"):
            page.fill("#search", "")
            page.click("#request :text('Clear')")
            page.fill("#search", typed)
            assert text(page, "#slowest") == "GET /embed at 77.0 s 4.00 ms embed/infer at 77.0 s 3.00 ms"
            assert text(page, "#request").endswith(f"--trace-id {usual.trace_id}")
        page.press("#lanes", "0")
        for _ in range(12):
            page.keyboard.press("+")
        start, end = in_view(page)
        assert start < 77_002 * MS < end < start + 100 * MS, "zooming keeps the selection in view"
        page.fill("#search", "embed")
        assert "hexadecimal" in text(page, "#found")

        resize(page, PHONE)
        p99 = page.locator("#units td[data-title=p99]").first.bounding_box()
        assert p99["x"] + p99["width"] < PHONE["width"]
        explore(page)


def test_a_job_shows_its_ranks_and_a_step_with_its_streams(tab, html_of):
    with offline_page(tab, html_of(job(2, late(1, jitter=0), wait_in="backward"))) as page:
        assert rows(page, "ranks") == ["Rank 0", "Rank 1 (late)"]
        assert "train.py:12 in augment" in text(page, "#idle")
        assert "First step 51.0 ms" in text(page, "#units") and "Backward on the device" in text(page, "#units")
        page.locator("#slowest button:has-text('on rank 1')").first.click()
        assert "its own code, augment, at train.py:12 in augment 39% 20.0 ms" in text(page, "#request")
        page.click("#request .span:has-text('Net/forward')")
        assert "gpu 10.0 ms" in text(page, "#request") and "In this step" in text(page, "#request")
        assert {"rank 0 steps", "rank 0 cuda:0 stream 7", "rank 1 cuda:1 stream 7"} <= drawn_texts(page)
        resize(page, PHONE)
        explore(page)


def test_a_profile_sorts_by_gpu_time_and_gives_each_kernel_its_own_command(tab, cli, html_of, tmp_path):
    events = [event("user_annotation", "step", 0, 9000), event("cpu_op", "aten::mm", 10, 90)]
    events += [event("cpu_op", "aten::relu", 200, 900), launch(1, 20), work(1, 30, 5000, "gemm")]
    for n in range(2, 12):
        events += [launch(n, 200 + 10 * n), work(n, 5000 + 300 * n, 250, "relu")]
    (tmp_path / "trace.json").write_text(profile(events))
    with offline_page(tab, html_of(tmp_path / "trace.json")) as page:
        assert "aten::mm 1 5.00 ms 5.00 ms 67% aten::relu 10 250 µs 2.50 ms 33%" in text(page, "#operators")
        assert rows(page, "phases") == ["step/aten::mm", "step/aten::relu"]
        for title, first in [("Total", "relu"), ("Total", "mm"), ("p50", "relu"), ("Model/action", "mm")]:
            page.click(f"#phases > .scroll thead button:text-is('{title}')")
            assert rows(page, "phases")[0] == f"step/aten::{first}"
        written = drawn_texts(page)
        assert "step/aten::mm" in written and not any("…" in each or "relu" in each for each in written)
        commands = []
        for button in page.locator("#slowest button").all():
            button.click()
            commands.append(text(page, "#request code"))
        assert len(set(commands)) == len(commands) > 3
        took = re.search(r"took (.*? ms)", text(page, "#request"))[1]
    assert re.search(
        rf"\n\nstep/aten::\w+ +{took}", cli(*commands[-1].replace("PATH", "trace.json").split()[1:]).stdout
    )


def test_open_work_leads_the_page_and_health_and_the_bill_follow(tab, html_of):
    def still_open(model, phase, count, *stuck):
        work = OpenWork("task", model, None, phase, count, EPOCH_NS, EPOCH_NS, *stuck, "a" * 32, f"{count:016x}")
        return work.to_record(process(), EPOCH_NS + 9000 * MS)

    def reading(second, **figures):
        figures |= {"kind": "device", "device": "cuda:0", "device_uuid": "GPU-0", "utilization_percent": 40}
        return span(second * 1000 * MS, end_ns=EPOCH_NS + (second + 1) * 1000 * MS, **figures)

    records = [
        still_open(MARKUP, "exec", 1, "app.py:7 in load", f"app.py:7 in load\n{MARKUP}", "host"),
        still_open("embed", "queue", 19, None, None, None),
        *(reading(second, throttled_heat_ns=1000 * MS * (second == 1)) for second in range(4)),
        *(span(at * MS, run=MS, attributes={"tenant": MARKUP}, **on_stream(0, 40 * MS, MS)) for at in (0, 3960)),
    ]
    with offline_page(tab, html_of(records, "--by", "tenant"), viewport=PHONE) as page:
        first = text(page, "main > :first-child")
        assert f"Stuck on the host: {MARKUP} in process 100 made no progress for 9.00 s, at app.py:7 in load" in first
        assert "embed waiting in queue 19 9.00 s" in first and f"first app.py:7 in load {MARKUP}" in first
        assert "cuda:0 40% 25% heat" in text(page, "#health")
        page.hover(**point_in_chart(page, "health-0", 0.3))
        assert page.locator("#health-0 .u-value").all_inner_texts() == ["1.0 s", "40%", "0%", "100%"]
        assert f"{MARKUP} 80.0 ms 100%" in text(page, "#bill")
        explore(page)


def test_two_reports_in_one_notebook_do_not_clash(tab, tmp_path):
    reports = [gputrace.report(save(tmp_path / name, stuck_behind(name))) for name in ("first", "second")]
    (tmp_path / "notebook.html").write_text('<meta charset="utf-8">' + "".join(each._repr_html_() for each in reports))
    with offline_page(tab, tmp_path / "notebook.html") as page:
        # Each frame has a process of its own, so they load in any order, and a pointer may not reach a new one.
        first, second = (page.locator("iframe").nth(at).content_frame.locator("#request") for at in (0, 1))
        first.get_by_text("Clear").dispatch_event("click")
        assert first.inner_text().startswith("Select a bar")
        second.get_by_text("Clear").wait_for()
        assert "second/infer on the executor" in second.inner_text()
        assert page.locator("style, script, section").count() == 0
