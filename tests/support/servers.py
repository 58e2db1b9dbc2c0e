"""Real servers on free loopback ports, installed on first use. A GPUTRACE_TEST_*_URL variable replaces each.

A server named by a variable holds someone's data: write under a `unique_service()`, and delete nothing.
"""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pytest
import urllib3

from support.installing import from_conda_forge, program_from_debian

_reserved = []


class Receiver(NamedTuple):
    http: str  # http://HOST:PORT, with no path
    grpc: str


def given(server):
    """The address in GPUTRACE_TEST_{server}_URL, if any."""
    return os.environ.get(f"GPUTRACE_TEST_{server}_URL", "").strip().rstrip("/") or None


def required(server):
    """The address of a server that cannot be installed here. It skips the test where there is none."""
    return given(server) or pytest.skip(f"GPUTRACE_TEST_{server}_URL is not set")


def unique_service():
    return f"gputrace-test-{uuid.uuid4().hex[:12]}"


def free_ports(count):
    """Ports for servers to bind later. They stay bound here, so the kernel gives them to no other socket meanwhile.

    Linux lets a server bind beside a socket that does not listen, if both have `SO_REUSEADDR`, as every server does.
    """
    for _ in range(count):
        _reserved.append(holder := socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
    return [holder.getsockname()[1] for holder in _reserved[-count:]]


def sink_port():
    """Where to listen for what `rotel()` forwards: any port, unless a receiver of the user's own forwards to one."""
    return int(os.environ.get("GPUTRACE_TEST_SINK_PORT", 0)) if given("OTLP") else 0


def call(method, url, body=None, **options):
    """The JSON answer to a request that must succeed. The URL may hold a user and a password."""
    parts = urllib3.util.parse_url(url)
    headers = urllib3.make_headers(basic_auth=unquote(parts.auth)) if parts.auth else {}
    answer = urllib3.request(method, parts._replace(auth=None).url, json=body, headers=headers, timeout=60, **options)
    assert answer.status < 300, f"{method} {parts.path} got {answer.status}: {answer.data[:2000]}"
    return answer.json()


def _answers(url):
    try:
        return urllib3.request("GET", url, retries=False, timeout=5).status not in (408, 503)
    except urllib3.exceptions.HTTPError:
        return False


@contextlib.contextmanager
def _scratch():
    with tempfile.TemporaryDirectory(prefix="gputrace-server-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextlib.contextmanager
def _running(command, ready_url, folder, **options):
    log = folder / "server.log"
    with open(log, "wb") as output:
        server = subprocess.Popen(
            [str(part) for part in command],
            **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options,
            cwd=folder,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 170
        while not _answers(ready_url):
            alive = server.poll() is None and time.monotonic() < deadline
            assert alive, f"{command[0]} did not start:\n{log.read_text(errors='replace')[-3000:]}"
            time.sleep(0.1)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # its data is thrown away, so a clean stop would only cost time
        server.wait()


def _mirror(source, target):
    def link_or_copy(old, new):
        try:
            os.link(os.path.realpath(old), new)
        except OSError:
            shutil.copy2(old, new)

    shutil.copytree(source, target, copy_function=link_or_copy, ignore=_dangling)


def _dangling(folder, names):
    return [name for name in names if not Path(folder, name).exists()]


@contextlib.contextmanager
def opensearch():
    """The URL of OpenSearch, or of the user's Elasticsearch. It takes 15 s: use the fixture `opensearch_url`."""
    if url := given("ELASTICSEARCH") or given("OPENSEARCH"):
        yield url
        return
    prefix = from_conda_forge("opensearch", "3.5.0")
    with _scratch() as folder:
        home, java, account = folder / "home", prefix / "lib/jvm", {}
        _mirror(prefix / "libexec/opensearch", home)
        for name in ("plugins", "data", "logs", "tmp"):
            (home / name).mkdir(exist_ok=True)
        if os.geteuid() == 0:
            # OpenSearch refuses root, and `nobody` may be unable to enter the checkout.
            _mirror(java, java := folder / "jvm")
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, *(path for path in folder.rglob("*") if path.is_dir())):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        port, transport_port = free_ports(2)
        url = f"http://127.0.0.1:{port}"
        command = [
            home / "bin/opensearch",
            "-Ediscovery.type=single-node",
            "-Enetwork.host=127.0.0.1",
            f"-Ehttp.port={port}",
            f"-Etransport.port={transport_port}",
            "-Ecluster.routing.allocation.disk.threshold_enabled=false",
        ]
        env = {
            "PATH": os.defpath,
            "OPENSEARCH_JAVA_HOME": str(java),
            "OPENSEARCH_JAVA_OPTS": "-Xms512m -Xmx512m -XX:TieredStopAtLevel=1",  # the quick compiler starts sooner
            "OPENSEARCH_TMPDIR": str(home / "tmp"),
        }
        with _running(command, f"{url}/_cluster/health?wait_for_status=yellow&timeout=1s", folder, env=env, **account):
            yield url


@contextlib.contextmanager
def rotel(sink_url):
    """An independent OTLP `Receiver`, which forwards what it accepts to `sink_url` as HTTP/protobuf."""
    if given("OTLP"):
        yield Receiver(given("OTLP"), required("OTLP_GRPC"))
        return
    agent = Path(pytest.importorskip("rotel").__path__[0]) / "rotel-agent"
    http, grpc = (f"127.0.0.1:{port}" for port in free_ports(2))
    command = [agent, "start", "--otlp-http-endpoint", http, "--otlp-grpc-endpoint", grpc]
    command += ["--otlp-exporter-protocol", "http", "--otlp-exporter-endpoint", sink_url]
    with _scratch() as folder, _running(command, f"http://{http}/v1/traces", folder):
        yield Receiver(f"http://{http}", f"http://{grpc}")


class Collector(NamedTuple):
    http: str
    grpc: str
    screen: object  # call it for the text on the screen: a row for each trace, with its service and root span's name


@contextlib.contextmanager
def collector(file=None):
    """The Collector's own `otlp` receiver, and its `otlpjsonfile` receiver on one existing file, inside otel-tui."""
    tmux = shutil.which("tmux") or pytest.skip("otel-tui needs tmux for its screen")
    program = from_conda_forge("otel-tui", "0.7.1") / "bin/otel-tui"
    http, grpc = free_ports(2)
    command = [program, "--host", "127.0.0.1", "--http", str(http), "--grpc", str(grpc), "--disable-internal-metrics"]
    command += ["--from-json-file", file] if file else []
    with _scratch() as folder:

        def terminal(*arguments):
            words = [tmux, "-f", os.devnull, "-S", folder / "tmux", *arguments]
            return subprocess.run(words, capture_output=True, text=True, env=os.environ | {"HOME": str(folder)}).stdout

        pid = int(terminal("new", "-d", "-x", "250", "-y", "100", "-P", "-F", "#{pane_pid}", *command))
        try:
            deadline = time.monotonic() + 60
            while not _answers(f"http://127.0.0.1:{http}/v1/traces"):
                assert time.monotonic() < deadline, "otel-tui did not start"
                time.sleep(0.1)
            yield Collector(
                f"http://127.0.0.1:{http}", f"http://127.0.0.1:{grpc}", lambda: terminal("capture-pane", "-p")
            )
        finally:
            with contextlib.suppress(ProcessLookupError):  # it can outlive its terminal
                os.kill(pid, signal.SIGKILL)
            terminal("kill-server")


def promtool():
    return program_from_debian("prometheus", "promtool")


@contextlib.contextmanager
def prometheus(targets):
    """The URL of a Prometheus that scrapes each HOST:PORT in `targets` four times a second, from about 5 s on."""
    if url := given("PROMETHEUS"):
        yield url
        return
    job = f"{{job_name: test, scrape_interval: 250ms, static_configs: [{{targets: {list(targets)}}}]}}"
    with _scratch() as folder, _prometheus_in(folder, job, "--enable-feature=exemplar-storage") as url:
        yield url


@contextlib.contextmanager
def prometheus_holding(open_metrics, scrape_interval_s):
    """The URL of a Prometheus that scrapes nothing, and has the samples of this text, each with its own time."""
    with _scratch() as folder:
        (folder / "history").write_text(open_metrics)
        load = [promtool(), "tsdb", "create-blocks-from", "openmetrics", "history", "data"]
        subprocess.run(load, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        # A failed scrape would have ended each series at once. Loaded samples have no such marks.
        with _prometheus_in(folder, "", f"--query.lookback-delta={scrape_interval_s}s") as url:
            yield url


@contextlib.contextmanager
def _prometheus_in(folder, job, *flags):
    program, address = program_from_debian("prometheus", "prometheus"), f"127.0.0.1:{free_ports(1)[0]}"
    (folder / "config.yml").write_text(f"scrape_configs: [{job}]")
    command = [program, "--config.file=config.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with _running([*command, *flags], f"http://{address}/-/ready", folder):
        yield f"http://{address}"
