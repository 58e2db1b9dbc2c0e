"""Time, memory and size of the HTML report and of the Perfetto timeline, for a million tasks."""

import argparse
import itertools
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from gputrace.analysis.report import analyse
from gputrace.analysis.table.builder import build_table
from gputrace.cli.views.html.page import render_html
from gputrace.exporters.perfetto.exporter import PerfettoExporter
from gputrace.settings import Settings

from support.scenes import gpu_server

MOST_PAGE_MB, MOST_EXPORT_MB = 5, 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    tasks = parser.parse_args().tasks
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "output")
        exporter, records, start = PerfettoExporter(str(path), Settings()), gpu_server(tasks), time.process_time()
        while chunk := list(itertools.islice(records, 2000)):
            exporter.send(exporter.encode(chunk))
        exporter.close()
        cpu_s, peak_mb = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        print(f"Perfetto: {path.stat().st_size / 1e6:,.0f} MB, {cpu_s:.0f} s of CPU, {peak_mb:.0f} MB of memory")

        table = build_table(gpu_server(tasks))
        report, start = analyse(table), time.process_time()
        path.write_bytes(render_html(report))
        page_mb = path.stat().st_size / 1e6
        print(f"HTML: {page_mb:.2f} MB, {time.process_time() - start:.1f} s of CPU after the analysis")
    if page_mb >= MOST_PAGE_MB or peak_mb >= MOST_EXPORT_MB:
        sys.exit(f"The page must stay under {MOST_PAGE_MB} MB, and the export's memory under {MOST_EXPORT_MB} MB.")


if __name__ == "__main__":
    main()
