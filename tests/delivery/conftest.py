import logging
import shutil
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from support.receivers import ElasticsearchStub, GrpcStub, OtlpStub


@pytest.fixture
def receiver():
    with OtlpStub() as stub:
        yield stub


@pytest.fixture
def grpc_receiver():
    with GrpcStub() as stub:
        yield stub


@pytest.fixture
def elastic():
    with ElasticsearchStub() as stub:
        yield stub


@pytest.fixture
def warnings(caplog):
    """Call it for the warnings so far, none of which may have a traceback."""

    def so_far():
        assert not any(record.exc_info for record in caplog.records), caplog.text
        return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]

    return so_far


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, which serves as authority, server and client."""
    openssl = shutil.which("openssl") or pytest.skip("openssl is not installed")
    pem, key = (tmp_path_factory.mktemp("tls") / name for name in ("certificate.pem", "key.pem"))
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    extension = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:127.1", "-addext", "keyUsage=digitalSignature,keyCertSign"]
    subprocess.run(
        [openssl, *command.split(), *extension, "-keyout", key, "-out", pem], check=True, capture_output=True
    )

    def server_context(*, mutual=False):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
        context.load_cert_chain(pem, key)
        context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
        return context

    return SimpleNamespace(pem=pem, key=key, server_context=server_context)
