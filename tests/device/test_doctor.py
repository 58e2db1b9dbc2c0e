"""`gputrace doctor` passes true timing, fails false timing, and says when there is no GPU."""

import ctypes.util

import pytest

from support import simulated_cuda


@pytest.fixture
def doctor(cli):
    def doctor(*arguments, kind="small", status=0, **settings):
        if reason := simulated_cuda.why_unavailable(kind):
            pytest.skip(reason)
        env = {f"SIMULATED_{name.upper()}": value for name, value in settings.items()}
        env["LD_LIBRARY_PATH"] = simulated_cuda.build(kind).parent
        return cli("doctor", *arguments, env=env, status=status).stdout

    return doctor


@pytest.mark.parametrize("kind", ["small", pytest.param("strict", marks=pytest.mark.full)])
def test_each_gpu_and_destination_is_checked(doctor, kind):
    output = doctor("--export", "file:traces", kind=kind)
    assert "CUDA 13.0 driver, 2 GPUs" in output and "FAILED" not in output
    assert output.count("cuda:0") == output.count("cuda:1") == 4 and "traces" in output


def test_it_says_whether_the_extension_is_in_use(cli):
    if simulated_cuda.why_unavailable():
        pytest.skip("the extension needs a C compiler")
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    assert "Native extension: in use" in cli("doctor", env=no_gpu | {"GPUTRACE_NATIVE": ""}).stdout
    assert "not in use, as GPUTRACE_NATIVE" in cli("doctor", env=no_gpu | {"GPUTRACE_NATIVE": 0}).stdout


def test_a_device_clock_that_runs_slow_fails(doctor):
    output = doctor(devices=1, drift_ppm=-100_000, status=1)
    assert any(line.startswith("FAILED") and "by synchronising" in line for line in output.splitlines())


def test_a_driver_that_cannot_start_fails_by_name(doctor):
    assert "cuInit gave CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in doctor(init_error=803, status=1)


def test_no_gpu_is_said_plainly_and_is_no_failure(doctor):
    assert "No GPU: the CUDA driver sees no device" in doctor(devices=0)


@pytest.mark.full
def test_no_driver_is_said_plainly_and_is_no_failure(cli):
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a CUDA driver")
    assert "No GPU: no CUDA driver" in cli("doctor").stdout


@pytest.mark.full
def test_a_bad_destination_fails_whatever_the_gpu(doctor, tmp_path):
    (tmp_path / "taken").write_text("")
    assert "taken" in doctor("--export", "file:taken/traces", devices=0, status=1)
