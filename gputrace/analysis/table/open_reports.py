"""The latest report of open work from each process of a recording."""

from gputrace.schema.record import Record

PROCESS_KEYS = ("host.name", "process.pid", "service.instance.id")  # an import may have only the last


class OpenReports(dict[tuple[object, ...], list[Record]]):
    """The `open` spans of each process that have the latest end. Records may come in any order, and twice."""

    def add(self, record: Record) -> None:
        report = self.setdefault(tuple(map(record.resource.get, PROCESS_KEYS)), [])
        if report and record.end_ns > report[0].end_ns:
            report.clear()
        if not report or (record.end_ns == report[0].end_ns and all(record.span_id != it.span_id for it in report)):
            report.append(record)

    def merge(self, other: "OpenReports") -> None:
        for report in other.values():
            for record in report:
                self.add(record)
