"""Proxies. The resolver takes 127.1 for the loopback address, but it does not look like one, so it is proxied."""

import os

import pytest

import gputrace
from gputrace.exporters.transport.endpoint import Endpoint
from gputrace.exporters.transport.proxy import proxy_for

from support.delivering import run_tasks
from support.receivers import OtlpStub
from support.waiting import wait_until


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def through(monkeypatch):
    def through(proxy_url, receiver, *others):
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy_url.replace("//", "//me:hunter22@"))
        gputrace.configure(export=[f"otlp:{receiver.url.replace('127.0.0.1', '127.1')}", *others], exit_timeout=0)

    return through


@pytest.mark.parametrize("proxy_tls", [False, True])
def test_tls_is_tunnelled_and_only_the_proxy_gets_its_password(through, certificate, monkeypatch, proxy_tls):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(certificate.pem))
    tls = certificate.server_context()
    with OtlpStub(tls=tls if proxy_tls else None) as proxy, OtlpStub(tls=tls) as receiver:
        through(proxy.url, receiver)
        for _ in range(2):
            run_tasks(50, attributes={"text": "x" * 4000})
            assert gputrace.flush()
    (tunnel,) = proxy.requests
    assert (tunnel.method, tunnel.headers["proxy-authorization"]) == ("CONNECT", "Basic bWU6aHVudGVyMjI=")
    assert len(receiver.tasks) == 100 and "proxy-authorization" not in receiver.requests[0].headers


def test_a_plain_request_goes_to_an_https_proxy_over_tls(through, certificate, receiver, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.pem))
    with OtlpStub(tls=certificate.server_context()) as proxy:
        through(proxy.url, receiver)
        run_tasks(1)
        assert gputrace.flush() and len(proxy.tasks) == 1 and not receiver.requests


def test_a_proxy_that_is_not_trusted_is_sent_nothing(through, certificate, receiver, warnings):
    with OtlpStub(tls=certificate.server_context()) as proxy:
        through(proxy.url, receiver)
        run_tasks(1)
        assert f"proxy {proxy.url}: its TLS certificate is not trusted" in wait_until(warnings)[0]
        assert not proxy.requests


def test_a_refused_tunnel_is_named_and_tried_again(through, certificate, monkeypatch, warnings):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(certificate.pem))
    with OtlpStub() as proxy, OtlpStub(tls=certificate.server_context()) as receiver:
        proxy.faults.append(407)
        through(proxy.url, receiver)
        run_tasks(1)
        assert gputrace.flush() and len(receiver.tasks) == 1
    assert "407" in warnings()[0] and "bWU6" not in warnings()[0]


def test_a_kind_of_proxy_that_cannot_be_used_is_not_bypassed_and_leaves_files_on(through, receiver, tmp_path, warnings):
    through("socks5://127.0.0.1", receiver, f"file:{tmp_path}")
    run_tasks(1)
    assert not gputrace.flush() and not receiver.requests and list(tmp_path.glob("*.jsonl"))
    assert "HTTP_PROXY" in warnings()[0] and "hunter22" not in warnings()[0]


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("*", ["a.test", "10.0.0.1"], []),
        ("10.0.0.0/8, 192.168.1.7/24", ["10.9.8.7:4318", "192.168.1.200"], ["11.0.0.1", "[::2]", "10.a.test"]),
        ("10.0.0.1", ["10.0.0.1:9"], ["110.0.0.1", "10.0.0.10"]),
        ("10.0.0.0/8:4318 a.test:80", ["10.1.1.1:4318", "a.test"], ["10.1.1.1", "a.test:4318"]),
        ("fd00::/8,2001:DB8::1", ["[fd12::1]:4318", "[2001:db8:0::1]"], ["[fe00::1]", "10.0.0.1"]),
        ("[fd00::1]:4318,[fd00::2]", ["[fd00::1]:4318", "[fd00::2]:1"], ["[fd00::1]"]),
        ("A.test,.b.test,*.c.test", ["a.test", "x.A.test.", "b.test", "x.y.c.test"], ["xa.test", "a.test.other"]),
        (",.,10.0.0.0/99,[,:,", ["localhost"], ["a.test", "10.0.0.1"]),
    ],
)
def test_no_proxy_takes_ranges_domains_and_ports(monkeypatch, no_proxy, direct, proxied):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert [host for host in direct + proxied if proxy_for(Endpoint(f"http://{host}", "URL"))] == proxied
