"""Programs that fork, close every descriptor or clear their umask."""

import json
import signal
import stat

import pytest

from support.raw_spans import raw_spans

pytestmark = pytest.mark.usefixtures("both_paths")
# Without the extension, signals come through a pipe, which gputrace replaces once it has seen the old one end.
WAIT_FOR_NEW_PIPE = (
    "wait_until(lambda: os.environ['GPUTRACE_NATIVE'] == '1' "
    "or any(int(number) > 100 for number in os.listdir('/proc/self/fd')))"
)


@pytest.mark.parametrize(
    "fork",
    [pytest.param("", marks=pytest.mark.full), "os.fork() and os._exit(os.wait()[1])"],
    ids=["same process", "child"],
)
def test_descriptors_that_a_daemon_opens_in_place_of_ours_stay_its_own(program, delivered, tmp_path, fork):
    done = program(f"""
        import contextlib, hashlib, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        on(); tasks(1); gputrace.flush()
        {fork}
        tasks(1); gputrace.flush()
        os.closerange(3, 128)
        {WAIT_FOR_NEW_PIPE}
        own = [os.open(f"own-{{at}}", os.O_RDWR | os.O_CREAT) for at in range(110)]
        signal.signal(signal.SIGHUP, lambda *_: None)
        signal.raise_signal(signal.SIGHUP)
        tasks(1); gputrace.flush()
        if not os.fork():
            [os.write(number, b"own") for number in own]
            os._exit(0)
        assert os.wait()[1] == 0
    """)
    assert {path.read_bytes() for path in tmp_path.glob("own-*")} == {b"own"}
    assert (len(delivered()), done.stderr) == (3, "")
    assert all(b'"closed"' in path.read_bytes().splitlines()[-1] for path in (tmp_path / "out").iterdir())


def test_a_child_has_its_own_file_for_top_as_soon_as_it_has_worked(program):
    program("""
        import ctypes
        readlink, link = ctypes.PyDLL(None).readlink, ctypes.create_string_buffer(100)  # it keeps the GIL
        on()
        os.fork() and os._exit(bool(os.wait()[1]))
        sys.setswitchinterval(60)  # so that no thread of ours makes the file meanwhile
        tasks(1)
        own = b"%d (deleted)" % os.getpid()
        assert any(readlink(b"/proc/self/fd/%d" % at, link, 100) > 0 and own in link.raw for at in range(3, 20))
    """)


@pytest.mark.parametrize("both_paths", ["1", "0"], indirect=True)  # the quick case without the extension
def test_sigterm_still_flushes_in_a_c_call_after_the_descriptors_were_closed(start, delivered):
    process = start(f"""
        import hashlib
        on(); os.closerange(3, 5000); {WAIT_FOR_NEW_PIPE}; tasks(3)
        ready(); hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
    """)
    process.terminate()
    assert (process.communicate(timeout=60)[1], process.returncode, len(delivered())) == ("", -signal.SIGTERM, 3)


def test_nothing_that_we_make_under_a_umask_of_0_is_writable_by_others(program, tmp_path):
    program("""
        import glob, socket
        ends = "jsonl", "ndjson", "spool"
        os.umask(0)
        (closed := socket.socket()).bind(("127.0.0.1", 0))
        url = f"otlp:http://127.0.0.1:{closed.getsockname()[1]}"
        on(export=["file:made/a/b", "ndjson:made/c/d", url], spool_dir="made/e/f", exit_timeout=0); tasks(1)
        wait_until(lambda: gputrace.flush(0.01) or all(glob.glob(f"made/**/*.{end}", recursive=True) for end in ends))
    """)
    made = [tmp_path / "made", *(tmp_path / "made").rglob("*")]
    assert {path.suffix for path in made} >= {".jsonl", ".ndjson", ".spool"}
    assert [path for path in made if path.stat().st_mode & stat.S_IWOTH] == []


def test_a_child_has_one_thread_and_the_default_sigterm_until_it_traces(program, delivered):
    done = program("""
        import json
        on(settings_file="settings.toml"); tasks(1)
        def state():
            status = dict(line.split(":\\t", 1) for line in open("/proc/self/status"))
            return int(status["Threads"]), bool(int(status["SigCgt"], 16) >> (signal.SIGTERM - 1) & 1)
        if not os.fork():
            gputrace.flush()
            before = state()
            tasks(1)
            print(json.dumps([before, state()]), flush=True)
            os._exit(0)
        os.wait()
    """)
    before, after = json.loads(done.stdout)
    assert before == [1, False] and after[0] > 1 and after[1]
    assert len(delivered()) == 2


def test_a_childs_first_task_is_abandoned_by_sigterm_though_another_thread_began_it(program, delivered):
    program("""
        import threading
        on()
        if not (pid := os.fork()):
            held = []
            thread = threading.Thread(target=lambda: held.append(gputrace.enqueue()))
            thread.start(); thread.join()
            signal.raise_signal(signal.SIGTERM)
        assert os.wait()[1] == signal.SIGTERM
    """)
    assert [task["result"] for task in delivered()] == ["abandoned"]


def test_a_child_follows_an_edit_that_was_made_before_its_first_task(program, tmp_path):
    program("""
        on(settings_file="settings.toml")
        if not os.fork():
            with open("settings.toml", "w") as file:
                file.write('export = "file:edited"')
            tasks(2)
            os._exit(0)
        os.wait()
    """)
    assert len(raw_spans(tmp_path / "edited")) == 2


def test_a_file_that_gets_the_number_and_the_inode_of_our_deleted_one_is_left_alone(program, tmp_path):
    done = program("""
        on(); tasks(1); gputrace.flush()
        [name] = os.listdir("out")
        os.closerange(3, 100)
        os.rename(f"out/{name}", "own")  # as a new file may get the inode of one that was deleted
        own = [os.open("own", os.O_WRONLY | os.O_TRUNC) for _ in range(20)]
        tasks(1); gputrace.shutdown()
        print(all(os.path.samestat(os.fstat(number), os.stat("own")) for number in own))
    """)
    assert (done.stdout, (tmp_path / "own").read_bytes()) == ("True\n", b"")


@pytest.mark.parametrize(
    "mishap",
    [
        "write('export = \"nowhere:at all\"')",
        pytest.param("write('')", marks=pytest.mark.full),
        pytest.param(
            "sys.addaudithook(lambda event, args: event == 'open' and 'toml' in str(args[0]) and time.sleep(3600))",
            marks=pytest.mark.full,
        ),
    ],
    ids=["bad edit", "being saved", "hangs"],
)
@pytest.mark.parametrize("both_paths", ["1"], indirect=True)
def test_a_child_that_cannot_use_the_settings_file_keeps_its_parents_settings(program, delivered, mishap):
    program(f"""
        def write(text):
            with open("settings.toml", "w") as file:
                file.write(text)
        write('export = "file:out"')
        on(export=[], settings_file="settings.toml", exit_timeout="5s")
        if not os.fork():
            {mishap}
            tasks(2)
            os._exit(0)
        os.wait()
    """)
    assert len(delivered()) == 2
