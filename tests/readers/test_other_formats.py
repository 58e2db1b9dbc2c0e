"""Profiles that gputrace does not read are refused by name."""

import gzip
import pickle

import pytest

import gputrace
from gputrace.errors import InputError

FILES = {
    "my run.nsys-rep": (b"NVIDIA Tegra Profiler Report 2025", "nsys export --type sqlite '.*/my run.nsys-rep' "),
    "renamed": (b"NVIDIA Tegra Profiler Report 2025", "an Nsight Systems report"),
    "old.qdrep": (b"\x01\x02\x03\x04", "nsys export --type sqlite"),
    "gemm.ncu-rep": (b"NVR\0\x08\x01", "Nsight Compute"),
    "host.xplane.pb": (b"\n\x85\x01\x12\t/host:CPU", "XPlane"),
    "run.pftrace": (b"\n\x10\x08\x01", "Perfetto protobuf"),
    "snapshot": (pickle.dumps({"segments": [], "device_traces": []}), "a PyTorch memory snapshot"),
    "results.csv": (b'"Index","KernelName","gpu-id","BeginNs","EndNs"\n', "rocprof"),
    "kern_sum.csv": (b"Time (%),Total Time (ns),Instances\n", "nsys stats"),
    "host.trace.json.gz": (gzip.compress(b'{"traceEvents":[{"ph":"M","args":{"name":"/device:GPU:0"}}]}'), "JAX"),
    "ort.json": (b'[\n{"cat" : "Session","ph" : "X"},\n{"cat" : "Kernel","pid" :-1,"ph" : "X"}]', "ONNX Runtime"),
    "search.json": (b'{"traces":[{"traceID":"1","rootServiceName":"app"}]}', "/api/traces/ID"),
    "none.json": (b'{"data":[],"total":0,"limit":0,"offset":0,"errors":null}', "Jaeger with no trace"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_known_format_is_named_even_among_other_files(tmp_path, name):
    content, message = FILES[name]
    (tmp_path / name).write_bytes(content)
    (tmp_path / "README").write_text("mine")
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match=message):
            gputrace.load(path)
