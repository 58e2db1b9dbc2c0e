"""A rejection says whether it is about the credentials or the address, in which case a spool may keep the items."""

import contextlib

import grpc
import pytest

import gputrace
from gputrace.delivery.registry import open_exporter
from gputrace.settings import Settings

from support.delivering import run_tasks
from support.receivers import Reply

WEB_PAGE = Reply(200, b"<p>Sign in", {"Content-Type": "text/html"})


@pytest.fixture
def opened():
    """Open a destination, and return a function that sends it one task."""
    with gputrace.testing.capture() as records:
        run_tasks(1)
    with contextlib.ExitStack() as stack:

        def opened(target):
            exporter = stack.enter_context(contextlib.closing(open_exporter(target, Settings())))
            return lambda: exporter.send(exporter.encode(list(records)))

        yield opened


@pytest.mark.parametrize("kind", ["otlp", "elasticsearch"])
def test_over_http(opened, receiver, kind):
    send = opened(f"{kind}:{receiver.url}")
    for receiver.always in (401, 403, 404, 405, 407, 301, 308, WEB_PAGE, 400, 500):
        outcome = send()
        assert (list(outcome.rejected), outcome.misconfigured) == ([0], receiver.always not in (400, 500))


def test_over_grpc(opened, grpc_receiver):
    send = opened(f"otlp-grpc:{grpc_receiver.url}")
    for code in ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "NOT_FOUND", "INVALID_ARGUMENT"):
        grpc_receiver.always = lambda context, code=code: context.abort(grpc.StatusCode[code], "no")
        outcome = send()
        assert (list(outcome.rejected), outcome.misconfigured) == ([0], code != "INVALID_ARGUMENT")


def test_for_bulk_items(opened, elastic):
    send = opened(f"elasticsearch:{elastic.url}")
    for status in (401, 403, 404, 400):
        elastic.item_status = lambda document, status=status: status
        outcome = send()
        assert (list(outcome.rejected), outcome.misconfigured) == ([0], status != 400)


def test_the_template_is_installed_once_the_account_is_mended(opened, elastic):
    send = opened(f"elasticsearch:{elastic.url}")
    elastic.always = 403
    assert send().misconfigured
    elastic.always = None
    assert not send().rejected and elastic.template
