"""The attributes of a span that ran out of device memory, and of an exec with allocator retries or a new peak."""

ALLOCATOR_KEY = "oom.allocator"  # every span that ran out has it
SIZE_KEY = "oom.size"  # of the exec, which for a batch's member is the batch's
RUNNING_KEY = "oom.running"  # the names of some of the process's other execs
RUNNING_COUNT_KEY = "oom.running_count"
BYTES_KEYS = {name: f"oom.{name}_bytes" for name in ("requested", "allocated", "reserved", "free", "capacity", "limit")}

RETRIES_KEY = "allocator.retries"
PEAK_KEY = "allocator.peak_bytes"

PYTORCH, CUPY, CUDA = "PyTorch", "CuPy", "CUDA"
