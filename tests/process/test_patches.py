"""`shutdown()` takes gputrace's patches off the process, and tracing that starts again puts them back."""

import signal
import textwrap

import pytest

PATCHED = """
import _signal, functools
from signal import set_wakeup_fd
PLACES = [(os, "_exit"), (os, "execv"), (os, "execve")]
PLACES += [(_signal, "signal"), (_signal, "getsignal")]
PLACES += [(signal, "set_wakeup_fd")] if os.environ.get("GPUTRACE_NATIVE") == "0" else []

def current():
    return [getattr(module, name) for module, name in PLACES]

def wrap_all(calls):
    def wrap(module, name, inner):
        setattr(module, name, functools.wraps(inner)(lambda *a, **k: calls.append(name) or inner(*a, **k)))
    for (module, name), inner in zip(PLACES, current()):
        wrap(module, name, inner)

originals = current()
"""
ENDINGS = pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os._exit(4)", 4),
        ("os.execvp('sh', ['sh', '-c', 'exit 5'])", 5),
        ("signal.signal(15, signal.SIG_DFL); signal.raise_signal(15)", -signal.SIGTERM),
    ],
    ids=["_exit", "exec", "SIGTERM"],
)


@pytest.fixture
def patched(program):
    """Run a program that also has `originals`, `current()` and `wrap_all(calls)`."""
    return lambda source, **options: program(PATCHED + textwrap.dedent(source), timeout=60, **options)


def test_shutdown_puts_the_originals_back_each_time(patched, both_paths):
    patched("""
        import pickle
        for _ in range(2):
            on()
            assert not set(current()) & set(originals)
            assert os.execve in os.supports_fd and pickle.loads(pickle.dumps(os._exit)) is os._exit
            gputrace.shutdown()
            assert current() == originals and os.execve in os.supports_fd
            assert signal.getsignal(15) is signal.SIG_DFL and signal.set_wakeup_fd(-1) == -1
    """)


@ENDINGS
@pytest.mark.parametrize("wrapped", ["never", "while on", "while off"])
def test_tracing_that_starts_again_still_flushes_at_the_end(patched, delivered, wrapped, ending, status):
    source = f"""
        on(); tasks(1)
        if {wrapped == "while on"}: wrap_all([])
        gputrace.shutdown(); tasks(2)
        if {wrapped == "while off"}: wrap_all([])
        on(); tasks(4); left = gputrace.enqueue()
        assert signal.getsignal(15) is signal.SIG_DFL
        {ending}
    """
    assert patched(source, status=status).stderr == ""
    assert len(delivered()) == 6


@ENDINGS
def test_a_patch_that_another_library_wrapped_stays_and_does_nothing(patched, delivered, ending, status):
    source = f"""
        on(); wrap_all(calls := [])
        theirs = current()
        gputrace.shutdown()
        assert current() == theirs
        signal.signal(15, signal.SIG_DFL)
        assert calls == ["signal"] and originals[4](15) == _signal.SIG_DFL and set_wakeup_fd(-1) == -1
        open("garbage", "w").close(); os.chmod("garbage", 0o755)
        try:
            os.execv("garbage", ["garbage"])
        except OSError:
            left = gputrace.enqueue()
        assert not left.traceparent
        {ending}
    """
    assert patched(source, status=status).stderr == ""
    assert delivered() == []


def test_a_capture_patches_only_for_its_block(patched):
    patched("""
        for _ in range(2):
            with gputrace.testing.capture():
                assert os._exit is not originals[0]
            assert current() == originals
    """)


def test_a_childs_shutdown_leaves_the_parent_patched(patched, delivered):
    patched("""
        on()
        if not os.fork():
            gputrace.shutdown()
            os._exit(current() != originals)
        assert os.wait()[1] == 0
        tasks(3); os._exit(0)
    """)
    assert len(delivered()) == 3


def test_a_shutdown_off_the_main_thread_keeps_its_sigterm_handler_hidden(patched, both_paths):
    source = """
        import threading
        on()
        thread = threading.Thread(target=gputrace.shutdown)
        thread.start(); thread.join()
        assert current()[:3] == originals[:3]
        assert signal.getsignal(15) is signal.SIG_DFL and signal.set_wakeup_fd(-1) == -1
        signal.raise_signal(15)
    """
    patched(source, status=-signal.SIGTERM)
