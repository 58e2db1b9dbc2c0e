"""What the HTML report holds, read without a browser."""

import json
import re
from html.parser import HTMLParser

import pytest

from gputrace.analysis.report import analyse
from gputrace.cli.views.html.page import render_html

from support.engine_scenes import stalled
from support.job_scenes import kernel
from support.saving import save
from support.scenes import MARKUP, MS, US, batch, gpu_server, markup_everywhere, span, stuck_behind
from support.unit_scenes import LOOP, group, service, task, under

pytestmark = pytest.mark.full  # some recordings are large


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        source = path.read_text(encoding="utf-8")
        self.feed(source.replace("<wbr>", ""))
        self.data = json.loads(re.search(r'id="data">(.*?)</script>', source)[1])

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag not in ("script", "style") and data.strip():
            self.text += " ".join(data.split()) + " "

    def spans(self):
        """The timeline's spans by row."""
        timeline = self.data["timeline"]
        columns = timeline["spans"]["columns"].items()
        found = {}
        for at, row in enumerate(timeline["spans"]["rows"]):
            found[row] = {name: column[at] if isinstance(column, list) else column for name, column in columns}
            found[row]["name"] = timeline["labels"][str(found[row]["label"])][0]
        return found

    def lit_names(self, row):
        timeline = self.data["timeline"]
        bars = [bar for bars in timeline["waits"][str(row)]["lit"].values() for bar in bars]
        return [timeline["labels"][str(timeline["execs"]["label"][bar])][0] for bar in bars]


def test_the_command_writes_one_file_with_losses_then_findings_first(cli, tmp_path):
    recording = save(
        tmp_path / "traces", [*stuck_behind("rerank", then=100), span(0, kind="loss", dropped=7, action="buffer")]
    )
    cli("report", recording, "--html", "out/report.html")
    page = Page(tmp_path / "out/report.html")
    assert re.search(r"7 tasks dropped.*Findings.*behind rerank/infer on worker.*Tasks Latency", page.text)
    assert [value for _, found in page.tags for key, value in found.items() if key in ("src", "href")] == ["data:,"]


def test_each_finding_leads_to_the_slowest_task_of_its_own_model(html_of):
    path = html_of(gpu_server(2000))
    spans = Page(path).spans()
    findings = re.findall(
        r'<span>[^<]*?(\w+/infer)[^<]*(?:<br>.*?)?</span><button type="button" data-row="(\d+)"', path.read_text()
    )
    assert len(findings) == 2
    for name, row in findings:
        assert spans[int(row)]["total"] == max(each["total"] for each in spans.values() if each["name"] == name)


def test_names_stay_text(html_of):
    page = Page(html_of(markup_everywhere()))
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("script"), tags.count("img")) == (3, 0)
    assert f"{MARKUP}/infer" in page.text
    assert page.lit_names(page.data["timeline"]["opening"])[0] == f"{MARKUP}/infer"


def test_charts_are_weighted_and_kept_tasks_count_only_towards_the_maximum(html_of):
    records = [*batch([0, 0], MS, MS, weight=50.0), span(0, MS, 4 * MS), span(0, MS, 90 * MS, weight=0.0, kept="slow")]
    page = Page(html_of(records))
    latency, (queue,) = page.data["subjects"][0], page.data["depth"]["queues"]
    assert (latency["p50"][0], latency["p99"][0], latency["max"][0]) == (2 * MS, 2 * MS, 91 * MS)
    assert [count for count in latency["counts"] if count] == [100, 1]
    assert max(queue["peaks"]) == 101
    assert "51 batches, mean size 2.0" in page.text
    assert "Sampled" in page.text


def test_queue_depth_keeps_a_brief_peak_and_carries_a_long_wait(html_of):
    records = [span(0, 120 * MS, 120 * MS), *(span(10 * MS + 1, US, 1) for _ in range(5))]
    (queue,) = Page(html_of(records)).data["depth"]["queues"]
    assert queue["peaks"] == [1] * 10 + [6] + [1] * 109 + [0] * 120


def test_a_filter_still_shows_the_blockers_that_it_leaves_out(html_of):
    page = Page(html_of(stuck_behind("rerank"), "--model", "embed"))
    assert page.lit_names(page.data["timeline"]["opening"]) == ["rerank/infer"]


def test_a_large_recording_keeps_each_slow_task_with_its_blockers_and_says_what_is_left_out(html_of):
    page = Page(html_of(gpu_server(25_000)))
    timeline = page.data["timeline"]
    for row in timeline["slowest"][0]:
        assert len(page.lit_names(row)) == timeline["waits"][str(row)]["blockers"]
    totals = {each["total"] for each in page.spans().values()}
    assert set(page.data["subjects"][0]["max"]) <= totals, "a click on any spike finds its task"
    assert sum(len(each["rows"]) for each in timeline["failures"]) == timeline["failures_in_all"] > 0
    assert f"draws {len(timeline['execs']['row']):,} of {timeline['execs_in_all']:,} execs" in page.text


@pytest.mark.parametrize(
    "scene",
    [
        lambda: (span(n * 10, n * 990, 1000) for n in range(100_000)),
        lambda: (span(n * MS, 1, 9, model=f"{n % 300}{'<' * 99}", executor=f"{n}{'<' * 99}") for n in range(10_000)),
    ],
    ids=["a long backlog", "thousands of long names"],
)
def test_the_page_stays_under_5_mb(scene):
    page = render_html(analyse(scene()))
    assert len(page) < 5_000_000
    assert re.search(rb"draws\s+[\d,]+\s+of\s+[\d,]+\s+execs", page), "the scene must be too large to draw whole"


def test_requests_come_first_with_their_causes(html_of):
    page = Page(html_of(service({LOOP: 500})))
    assert re.search(r"blocks the event loop.*Try:.*Requests.*100% event loop.*app.py:41.*Tasks Latency", page.text)
    assert [(each["name"], max(each["max"])) for each in page.data["subjects"]] == [
        ("All requests", 500 * MS),
        ("GET /embed", 500 * MS),
        ("embed/infer", 3 * MS),
    ]


def test_generations_have_their_figures_and_only_their_iterations_are_bars(html_of):
    page = Page(html_of(stalled(on_device=True)[0]))
    assert "llm/generate 115 90.6 11.0 s 30.0 ms 589 ms 10.0 ms" in page.text
    assert max(page.data["batch_size"]["engines"][0]["sizes"]) == 3
    timeline = page.data["timeline"]
    assert [(track["name"], len(track["bars"]), max(track["levels"])) for track in timeline["tracks"]] == [
        ("generations", 3, 2),
        ("engine", 67, 0),
        ("cuda:0 stream 7", 67, 0),
    ]
    slowest = str(timeline["slowest"][0][0])
    assert timeline["generations"][slowest]["own"] == [[1, 21], [27, 36], [38, 66]]
    assert timeline["holders"][slowest] == [[0, 0], [22, 26], [37, 37]]


def test_an_ensemble_has_its_own_latency_and_its_path_the_time_outside_its_steps(html_of):
    runs = [group(at, 100) for at in range(0, 2000, 200)]
    page = Page(html_of([*runs, *(under(run, task(n * 200 + 10, run=5)) for n, run in enumerate(runs))]))
    assert "pipeline 10 0 100 ms 100 ms 100 ms 100 ms 1.00 s" in page.text
    assert (page.data["subjects"][0]["name"], page.data["subjects"][0]["p50"][0]) == ("All groups", 100 * MS)
    assert "embed/infer 5% 5.00 ms outside any step 95% 95.0 ms" in page.text


def test_long_names_that_differ_only_in_the_middle_stay_different(html_of):
    names = [f"{'a' * 50}{first}{'b' * 70}{second}{'c' * 50}" for first in "12" for second in "34"]
    fields = [{"model": name, "executor": name} for name in names]
    page = Page(html_of([span(n * MS, run=MS, **each) for n, each in enumerate(fields)]))
    timeline = page.data["timeline"]
    shown = {name for name, _ in timeline["labels"].values()}
    assert len(shown) == len({track["name"] for track in timeline["tracks"]}) == 4
    assert all(f"{name} 1 0 1.00 ms" in page.text for name in shown)
    by_tenant = html_of([span(0, run=MS, attributes={"tenant": name}) for name in names], "--by", "tenant")
    assert (
        len({subject["name"] for subject in Page(by_tenant).data["subjects"][1:] if "(tasks)" not in subject["name"]})
        == 4
    )


def test_a_section_or_a_column_is_shown_only_where_the_recording_has_it(html_of):
    def sections(page):
        return [found["id"] for tag, found in page.tags if tag == "section" and "id" in found]

    assert sections(Page(html_of([span(0, run=MS)]))) == ["findings", "phases", "latencies", "timeline", "occupancy"]
    page = Page(html_of([kernel(at, 1, rank=rank) for rank in (0, 1) for at in (0, 5)]))
    assert sections(page)[:5] == ["findings", "ranks", "idle", "operators", "kernels"]
    assert "Rank Collectives GPU idle Most of the idle time Rank 0" in page.text
