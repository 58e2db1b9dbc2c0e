"""The state of each process as the end of its recording shows it, for `gputrace top` where none can be asked."""

from collections.abc import Iterable

from gputrace.analysis.table.open_reports import PROCESS_KEYS, OpenReports
from gputrace.schema.attributes import RANK_KEY
from gputrace.schema.live import SHOWN_KINDS, WINDOW_NS, DeviceState, Latencies, ProcessState
from gputrace.schema.open_work import OpenWork
from gputrace.schema.record import Attributes, Record

_SECOND_NS = 1_000_000_000

_Process = tuple[object, ...]


class RecordedSeconds:
    """What some records say, second by second, so that a file is read once however often its last minute moves."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.resources: dict[_Process, Attributes] = {}
        self.periods_ns: dict[_Process, tuple[int, int]] = {}
        self.latencies: dict[tuple[_Process, int, str, str | None, str | None], Latencies] = {}
        self.readings: dict[tuple[_Process, str], Record] = {}
        self.open_reports = OpenReports()
        for record in records:
            self._add(tuple(map(record.resource.get, PROCESS_KEYS)), record)

    def _add(self, process: _Process, record: Record) -> None:
        self._cover(process, record.resource, record.start_ns, record.end_ns)
        if record.kind == "open":
            self.open_reports.add(record)
        elif record.kind == "device":
            self._add_reading((process, record.device_uuid or ""), record)
        elif record.kind in SHOWN_KINDS and record.result != "abandoned":
            key = process, record.end_ns // _SECOND_NS, record.kind, record.model, record.action
            latencies = self.latencies.get(key) or self.latencies.setdefault(key, Latencies(*key[2:]))
            weight = 1.0 if record.weight is None else record.weight
            latencies.count += weight
            latencies.failed += weight * (record.result == "failed")
            latencies.add_length(record.total_ns, weight)
            if record.cause_kind is not None:
                cause = record.cause_kind, record.cause_name, record.cause_where, record.cause_ns or 0
                latencies.add_slow((record.total_ns, *cause))

    def _cover(self, process: _Process, resource: Attributes, start_ns: int, end_ns: int) -> None:
        first_ns, last_ns = self.periods_ns.get(process, (start_ns, end_ns))
        self.resources[process], self.periods_ns[process] = resource, (min(first_ns, start_ns), max(last_ns, end_ns))

    def _add_reading(self, key: tuple[_Process, str], reading: Record) -> None:
        if reading.end_ns >= self.readings.get(key, reading).end_ns:
            self.readings[key] = reading

    def merge(self, other: "RecordedSeconds") -> None:
        for process, period_ns in other.periods_ns.items():
            self._cover(process, other.resources[process], *period_ns)
        for key, latencies in other.latencies.items():
            self.latencies.setdefault(key, Latencies(*key[2:])).add(latencies)
        for device, reading in other.readings.items():
            self._add_reading(device, reading)
        self.open_reports.merge(other.open_reports)

    @property
    def end_ns(self) -> int:
        return max((last_ns for _, last_ns in self.periods_ns.values()), default=0)

    def states(self, until_ns: int) -> list[ProcessState]:
        """Each process's minute up to that time. Its open work is as its last report has it, and as old as then."""
        since_ns, states = until_ns - WINDOW_NS, dict[_Process, ProcessState]()
        for process, (first_ns, _) in self.periods_ns.items():
            host, pid, service, rank = map(self.resources[process].get, (*PROCESS_KEYS[:2], "service.name", RANK_KEY))
            report = [record for record in self.open_reports.get(process, ()) if record.open_count]
            states[process] = ProcessState(
                pid if type(pid) is int else None,
                None if host is None else str(host),
                None if service is None else str(service),
                report[0].end_ns if report else until_ns,
                until_ns - max(first_ns, since_ns),
                open=list(map(OpenWork.from_record, report)),
                rank=rank if type(rank) is int else None,
            )
        for (process, second, *_), latencies in self.latencies.items():
            if second >= since_ns // _SECOND_NS:
                states[process].latencies.append(latencies)
        for (process, _), reading in self.readings.items():
            if reading.end_ns >= since_ns:
                states[process].devices.append(DeviceState.of(reading))
        return [state for process, state in states.items() if state.open or self.periods_ns[process][1] >= since_ns]
