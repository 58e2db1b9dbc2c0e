import signal
from collections import Counter

import pytest

pytestmark = pytest.mark.usefixtures("both_paths")


def terminate(process):
    process.terminate()
    output, errors = process.communicate(timeout=60)
    assert errors == ""
    return process.returncode, output


@pytest.mark.parametrize(
    "wait",
    [
        "ready(); time.sleep(600)",
        "import hashlib; ready(); hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)",  # no bytecode runs meanwhile
        "import asyncio; loop = asyncio.new_event_loop(); loop.add_signal_handler(signal.SIGHUP, print); "
        "loop.call_soon(ready); loop.run_forever()",
    ],
    ids=["asleep", "in a C call", "asyncio has the wake-up descriptor"],
)
def test_with_no_handler_all_is_written_and_the_process_dies_by_sigterm(start, delivered, wait):
    process = start(f"on(); tasks(100)\nwith gputrace.trace():\n    {wait}")
    assert terminate(process) == (-signal.SIGTERM, "")
    assert Counter(task["result"] for task in delivered()) == {"ok": 100, "abandoned": 1}


@pytest.mark.parametrize("order", ["install(); on()", "on(); install()"])
def test_the_programs_handler_runs_once_and_its_draining_is_traced(start, delivered, order):
    process = start(f"""
        def drain(*_):
            print("draining")
            signal.signal(signal.SIGTERM, previous)
            time.sleep(0.1); tasks(5)
            sys.exit(3)
        def install():
            global previous
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            previous = signal.signal(signal.SIGTERM, drain)
            assert previous is signal.SIG_DFL
        {order}
        tasks(100); ready()
        while True:  # Python runs no handler for a signal that comes just before a sleep, until that is over
            time.sleep(0.05)
    """)
    assert terminate(process) == (3, "draining\n")
    assert len(delivered()) == 105


def test_a_handler_that_restores_the_default_and_signals_again_loses_nothing(start, delivered):
    process = start("""
        def again(*_):
            tasks(1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
        signal.signal(signal.SIGTERM, again)
        on(); tasks(10); ready()
        while True:
            time.sleep(0.05)
    """)
    assert terminate(process)[0] == -signal.SIGTERM
    assert len(delivered()) == 11


def test_an_ignored_sigterm_stays_ignored_and_no_wakeup_descriptor_shows(program, delivered):
    program("""
        on()
        assert signal.set_wakeup_fd(-1) == -1
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.raise_signal(signal.SIGTERM)
        tasks(1)
    """)
    assert len(delivered()) == 1


def test_flush_on_sigterm_can_be_turned_off(start, delivered):
    process = start("on(); on(flush_on_sigterm=False); left = gputrace.enqueue(); ready(); time.sleep(600)")
    assert terminate(process)[0] == -signal.SIGTERM
    assert delivered() == []


def test_sigterm_during_the_last_flush_waits_for_it(program, delivered):
    program(
        """
        from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
        class Signalling(SpanExporter):
            def export(self, spans):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.1)
                print(len(spans), flush=True)
                return SpanExportResult.SUCCESS
        on(export=["file:out", Signalling()])
        left = [gputrace.enqueue() for _ in range(50)]
        os._exit(0)
        """,
        status=-signal.SIGTERM,
    )
    assert len(delivered()) == 50


@pytest.mark.parametrize(
    "source",
    [
        "on(); tasks(1); signal.pthread_sigmask(signal.SIG_BLOCK, [15]); "
        "os.kill(os.getpid(), 15); signal.sigwait([15])",
        # CPython reads the stacks of other threads without the GIL, which can crash any program that has them.
        "import faulthandler; faulthandler.register(15, open('log', 'w'), all_threads=False); "
        "on(); tasks(1); signal.raise_signal(15)",
    ],
    ids=["blocked and waited for", "handled in C"],
)
def test_a_sigterm_that_the_program_takes_in_another_way_stays_its_own(program, delivered, source):
    program(f"{source}; time.sleep(0.1); sys.exit(3)", status=3)
    assert len(delivered()) == 1
