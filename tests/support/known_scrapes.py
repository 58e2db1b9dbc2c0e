"""What Prometheus would hold after scraping the known workload every 10 s, as a file that `promtool` can load.

`web` and `trainer` start with the workload, so their first scrapes already have counts. `llm` has run for long before
it, and goes on running through the outage, but is not scraped then.
"""

import dataclasses
import time
from collections import Counter, defaultdict

from gputrace.metrics import scrape_page
from gputrace.metrics.totals import Totals, origin_of
from gputrace.schema import causes, metrics

from support import known_workload
from support.known_workload import INTERVAL_S, INTERVALS, OUTAGE

SERVICE = "known"


def _observe(totals, records):
    totals.observe([(record, record.exec_ns) for record in records if record.kind == "task"])
    totals.observe_iterations([record for record in records if record.kind == "iteration"])
    readings, now_ns = [record for record in records if record.kind == "device"], time.time_ns()
    totals.observe_readings([dataclasses.replace(r, start_ns=now_ns - r.total_ns, end_ns=now_ns) for r in readings])
    for unit in [record for record in records if record.kind in ("request", "step")]:
        totals.observe_units([(unit, {cause.kind: ns for cause, ns in causes.from_text(unit.causes).items()})])


def _pages(records, start_s):
    """Yield the time and the page of each scrape of one program."""
    resource, by_end, totals, lost = records[0].resource, defaultdict(list), Totals(SERVICE), Counter(otlp=0)
    host, began_s = resource["host.name"], records[0].start_ns // 10**9 - 1
    for record in records:
        by_end[(record.end_ns // 10**9 - start_s) // INTERVAL_S].append(record)
    if host == "llm":
        _observe(totals, records)
        began_s -= 3600
    for interval in range(min(by_end), min(max(by_end) + 1, INTERVALS)):
        _observe(totals, by_end[interval])
        lost["otlp"] += sum(record.dropped or 0 for record in by_end[interval])
        at_s = start_s + (interval + 1) * INTERVAL_S
        stuck = {(r.model, r.action): 1 for r in records if r.stuck_on and r.start_ns < at_s * 10**9 < r.end_ns}
        series = totals.snapshot({("embed", "infer"): 3} if host == "web" else {}, lost, stuck)
        series[totals.key(metrics.START_TIME)] = [began_s * 10**9]
        if interval not in OUTAGE or host == "trainer":
            yield at_s, scrape_page.render(series, origin_of(resource)).decode()


def history(start_s):
    programs, lines = defaultdict(list), []
    for record in known_workload.whole(SERVICE, start_s * 10**9):
        programs[record.resource.get("k8s.pod.name") or record.resource["host.name"]].append(record)
    for instance, records in programs.items():
        for at_s, page in _pages(records, start_s):
            samples = [line for line in page.splitlines() if not line.startswith("#")]
            lines += [line.replace("{", f'{{job="known",instance="{instance}",', 1) + f" {at_s}\n" for line in samples]
    return "".join(lines) + "# EOF\n"
