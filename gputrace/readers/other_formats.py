"""The formats that people who profile GPUs have at hand and gputrace does not read, with what to do about each."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

_NSIGHT = "Record with nsys profile --trace=cuda,nvtx, and export that as SQLite"
_PYTORCH = "Record with PyTorch's profiler, and save with export_chrome_trace"
_EXPORT = "Convert it with: nsys export --type sqlite {path}"
_FETCH = "Fetch each trace from /api/traces/ID"


class OtherFormat(NamedTuple):
    title: str
    advice: str
    content: str = ""  # a pattern for the start of its text
    name: str = ""  # a pattern for the end of its file's name, for a format that its content does not give away


# The first has the category `Kernel`, like an old PyTorch trace, so it is looked for before the formats that we read.
_LOOKALIKE = OtherFormat(
    "an ONNX Runtime profile",
    "It has no launches, devices or wall clock. Use gputrace run, or Nsight Systems",
    r'(?s)\[.*?"cat"\s*:\s*"(?:Session|Node)"',
)
_OTHERS = (
    _LOOKALIKE,
    OtherFormat("an Nsight Systems report", _EXPORT, "NVIDIA Tegra Profiler Report", r"\.(?:nsys-rep|qdrep)"),
    OtherFormat(
        "an unfinished Nsight Systems report",
        "Open it in Nsight Systems, or run QdstrmImporter, and export the result as SQLite",
        name=r"\.qdstrm",
    ),
    OtherFormat(
        "an Nsight Compute report", f"It has no timeline. {_NSIGHT}", "NVR\0", r"\.(?:ncu-rep|nsight-cuprof-report)"
    ),
    OtherFormat(
        "a JSON export of Nsight Systems",
        "Export with --type sqlite",
        r'(?s)\{.*?"(?:CudaEvent|NvtxEvent|TraceProcessEvent)"\s*:',
    ),
    OtherFormat(
        "a table from nsys stats",
        "Give gputrace the .sqlite file beside it",
        r'"?(?:Time ?\(%\)"?,"?Total Time|Start ?\(ns\)"?,"?Duration)',
    ),
    OtherFormat("a profile from nvprof", _NSIGHT, name=r"\.(?:nvvp|nvprof)"),
    OtherFormat(
        "an XPlane profile from JAX or TensorFlow", f"Open it in XProf. {_NSIGHT}", name=r"xplane\.(?:pb|riegeli)"
    ),
    OtherFormat(
        "a timeline from JAX or TensorFlow",
        f"Open it in Perfetto. {_NSIGHT}",
        r'(?s)\{.*?"name"\s*:\s*"/(?:host:CPU|device:[GT]PU|job:)',
    ),
    OtherFormat(
        "a Perfetto protobuf trace",
        "Give gputrace the profiler's own JSON or SQLite",
        name=r"\.(?:pftrace|perfetto[-_]trace|perfetto)",
    ),
    OtherFormat(
        "a TensorBoard event file", "PyTorch's profiler writes *.pt.trace.json beside it", name=r"\.tfevents\..*"
    ),
    OtherFormat(
        "a PyTorch memory snapshot",
        "Open it at pytorch.org/memory_viz",
        r"(?s)\ufffd[\x02-\x05].{0,200}?(?:segments|device_traces)",
    ),
    OtherFormat(
        "a Python pickle, such as a memory snapshot or a flight recorder's dump", _PYTORCH, name=r"\.(?:pickle|pkl)"
    ),
    OtherFormat(
        "a PyTorch execution trace",
        f"It has no times. {_PYTORCH}",
        r'\{\s*"schema"\s*:\s*"[0-9.]+(?:-chakra|",\s*"pid")',
    ),
    OtherFormat(
        "a trace from rocprof",
        _PYTORCH,
        r'\{\s*"rocprofiler-sdk-tool"|[^\n]{0,2000}(?:Kernel_?Name[^\n]{0,2000}(?:BeginNs|Start_Timestamp))|(?s:\{.*?"BeginNs"\s*:)',
    ),
    OtherFormat("a profile from Triton's Proton", f"It has no timeline. {_NSIGHT}", name=r"\.hatchet"),
    OtherFormat("a CPU profile for speedscope", "Use gputrace run", r'(?s)\{.*?"https://www\.speedscope\.app/'),
    OtherFormat("a list of search results from Tempo", _FETCH, r'(?s)\{\s*"traces"\s*:.*?"rootServiceName"'),
    OtherFormat(
        "a reply from Jaeger with no trace",
        "Check the query",
        r'\{\s*"data"\s*:\s*(?:null|\[\s*\])\s*,\s*"(?:total|errors)"',
    ),
    OtherFormat("a list of Zipkin spans", "Save the spans as OTLP/JSON", r'(?s)\[.*?"localEndpoint"\s*:'),
)
_LOOKALIKE_HEAD = 1 << 12


def lookalike(head: str) -> str | None:
    """Why a file that one of the readers would take is not read, if it is not."""
    return _refusal(_LOOKALIKE, Path()) if re.match(_LOOKALIKE.content, head[:_LOOKALIKE_HEAD]) else None


def other_format(path: Path, head: str) -> str | None:
    """What the file is and what to do, if its content or else its name is that of a known format."""
    name, head = path.name.lower().removesuffix(".gz"), head[: 1 << 16]
    found = [row for row in _OTHERS if row.content and re.match(row.content, head)]
    found += [row for row in _OTHERS if row.name and re.search(rf"(?:{row.name})\Z", name)]
    return _refusal(found[0], path) if found else None


def _refusal(row: OtherFormat, path: Path) -> str:
    # A full stop ends the message, so something other than the path must come last.
    command = f"{shlex.quote(str(path))} (which writes a .sqlite file)"
    return f"it is {row.title}, which gputrace does not read. {row.advice.format(path=command)}"
