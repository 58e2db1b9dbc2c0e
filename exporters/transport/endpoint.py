"""A server's address and credentials, kept apart so that no message can show the latter."""

import base64
import contextlib
import ipaddress
import os
import re
import socket
import ssl
from collections.abc import Mapping
from urllib.parse import quote, unquote_to_bytes, urlsplit

from gputrace.errors import ConfigError

from .redaction import Secrets

_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
TIMED_OUT = "timed out with no answer"

_loaded: dict[object, tuple[int, ssl.SSLContext]] = {}


class Endpoint:
    """A parsed URL with its headers and TLS. `source` names the setting in errors, which never repeat the URL."""

    def __init__(self, url: str, source: str) -> None:
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment:
                raise ConfigError(f"{source} has an @ after its host. In a password, write / ? # as %2F %3F %23.")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ConfigError:
            raise
        except ValueError:
            raise ConfigError(f"{source} has a host or a port that is not valid.") from None
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", host) or port == 0:
            raise ConfigError(f"{source} needs a URL such as http://HOST:PORT or https://HOST:PORT.")
        self.source = source
        self.secure = parts.scheme == "https"
        self.host, self.port = host, port or (443 if self.secure else 80)
        self.authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        self.origin = f"{parts.scheme}://{self.authority}"
        self.path = quote(os.fsencode(parts.path), safe="/%:+,;=~")
        self.query = f"?{quote(os.fsencode(parts.query), safe='/%:+,;=~&')}" if parts.query else ""
        self.headers: dict[str, str] = {}
        self.tls: ssl.SSLContext | None = None
        self.ca_file: str | None = None
        self.secrets = Secrets()
        self.secrets.add(*(pair.split("=", 1)[-1] for pair in self.query[1:].split("&")))
        if parts.username or parts.password:
            pair = unquote_to_bytes(os.fsencode(f"{parts.username}:{parts.password or ''}"))
            self.add_headers({"authorization": f"Basic {base64.b64encode(pair).decode()}"}, source)

    def add_headers(self, headers: Mapping[str, str], source: str) -> None:
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name.lower()) or not value.isprintable():
                raise ConfigError(f"{source} has a character that an HTTP header cannot hold.")
            self.headers[name.lower()] = value
            self.secrets.add_header(value)

    def trust(
        self, ca_file: str | None, certificate: str | None = None, key: str | None = None, *, and_system: bool = False
    ) -> None:
        """Prepare TLS, if the URL asks for it. With no `ca_file`, the system's authorities are trusted."""
        self.ca_file = loading = ca_file
        if not self.secure:
            return
        inputs = self.origin, ca_file, certificate, key
        try:
            self.tls = ssl.create_default_context(cafile=ca_file)
            if ca_file and and_system:
                self.tls.load_default_certs()
            if certificate:
                loading = f"{certificate} or its key"
                self.tls.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask on the terminal
            _loaded[inputs] = os.getpid(), self.tls
        except OSError as error:
            pid, self.tls = _loaded.get(inputs, (os.getpid(), None))
            if pid != os.getpid():  # a forked child may have changed its user or its directory by its first task
                return
            cause = "it is not in PEM format, or is encrypted" if isinstance(error, ssl.SSLError) else error.strerror
            shown = "given as text, not as a path," if "-----BEGIN" in str(loading) else loading  # it may hold a key
            raise ConfigError(f"{self.source}: the certificate {shown} cannot be loaded: {cause}.") from None

    def safe(self, text: str) -> str:
        """The text as one short line with no credentials, for a server may repeat what it was sent."""
        return self.secrets.redact(text)

    def explain(self, error: Exception) -> str:
        """Why a request got no answer."""
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"its TLS certificate is not trusted ({error.verify_message})"
        if isinstance(error, ssl.SSLError):
            hint = "; it may want http://" if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE") else ""
            return f"the TLS handshake or connection failed ({error.reason or type(error).__name__}){hint}"
        if isinstance(error, socket.gaierror):
            return f"the name {self.host} cannot be resolved"
        if isinstance(error, TimeoutError):
            return TIMED_OUT
        if isinstance(error, ConnectionRefusedError):
            return "connection refused"
        if isinstance(error, ConnectionError):
            return "it closed the connection with no answer" + ("" if self.secure else " (does it want https://?)")
        return self.safe(getattr(error, "strerror", None) or str(error) or type(error).__name__)


def api_key_header(key: str) -> str:
    """The authorization for an Elasticsearch key, whether encoded or written as `id:key`."""
    key = key.removeprefix("ApiKey ")
    return "ApiKey " + (base64.b64encode(key.encode(errors="replace")).decode() if ":" in key else key)


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"
