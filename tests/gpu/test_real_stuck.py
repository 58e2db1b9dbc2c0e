"""A kernel that runs for long is stuck on the device, and so is the host that waits for it."""

import pytest

from gputrace.readers.recording import Recording

pytestmark = pytest.mark.gpu


def test_a_long_kernel_and_the_wait_for_it_are_stuck_on_the_device(under_run, tmp_path):
    source = """
        stream = gpu.stream()
        with gpu.using(stream):
            gpu.spin(0.001)
            stream.synchronize()
            with gputrace.trace(model="launches"):
                gpu.spin(1.5)
            with gputrace.trace(model="waits"):
                stream.synchronize()
    """
    under_run(source, "--stuck-after", "300ms")
    stuck = {(each.model, each.open_phase, each.stuck_on) for each in Recording([tmp_path / "out"]) if each.stuck_on}
    assert stuck == {("launches", "gpu", "device"), ("waits", "exec", "device")}
