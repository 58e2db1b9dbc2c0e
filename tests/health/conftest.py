import pytest

from support.simulated_nvml import SimulatedNvml


@pytest.fixture
def nvml(tmp_path):
    return SimulatedNvml(tmp_path)
