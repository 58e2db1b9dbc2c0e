"""A server's address and credentials, kept apart so that no message can show the latter."""

import base64
import contextlib
import ipaddress
import re
import socket
import ssl
from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, unquote, unquote_to_bytes, urlsplit

from gputrace.errors import ConfigError

_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
_LONGEST_REASON = 300
_SHORTEST_SECRET = 4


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
        self.path = quote(parts.path, safe="/%:+,;=~")
        self.query = f"?{quote(parts.query, safe='/%:+,;=~&')}" if parts.query else ""
        self.headers: dict[str, str] = {}
        self.tls: ssl.SSLContext | None = None
        self._secrets = [value for _, value in parse_qsl(parts.query)]
        if parts.username or parts.password:
            self._secrets += [parts.password or "", unquote(parts.password or "")]
            pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self.add_headers({"authorization": f"Basic {base64.b64encode(pair).decode()}"}, source)

    def add_headers(self, headers: Mapping[str, str], source: str) -> None:
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name.lower()) or not value.isprintable():
                raise ConfigError(f"{source} has a character that an HTTP header cannot hold.")
            self.headers[name.lower()] = value
            self._secrets += [value, value.rpartition(" ")[2]]

    def trust(self, ca_file: str | None, certificate: str | None = None, key: str | None = None) -> None:
        """Prepare TLS, if the URL asks for it. With no `ca_file`, the system's authorities are trusted."""
        if not self.secure:
            return
        loading = ca_file
        try:
            self.tls = ssl.create_default_context(cafile=ca_file)
            if certificate:
                loading = f"{certificate} or its key"
                self.tls.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask on the terminal
        except OSError as error:
            cause = "it is not in PEM format, or is encrypted" if isinstance(error, ssl.SSLError) else error.strerror
            raise ConfigError(f"{self.source}: the certificate {loading} cannot be loaded: {cause}.") from None

    def safe(self, text: str) -> str:
        """The text as one short line with no credentials, for a server may repeat what it was sent."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        words = " ".join(text[: 4 * _LONGEST_REASON].split())[:_LONGEST_REASON]
        return "".join(char if char.isprintable() else "?" for char in words)

    def explain(self, error: Exception) -> str:
        """Why a request got no answer."""
        if isinstance(error, ssl.SSLCertVerificationError):
            return self.safe(f"its TLS certificate is not trusted ({error.verify_message})")
        if isinstance(error, ssl.SSLError):
            hint = "; it may want http://" if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE") else ""
            return f"the TLS handshake or connection failed ({error.reason or type(error).__name__}){hint}"
        if isinstance(error, socket.gaierror):
            return f"the name {self.host} cannot be resolved"
        if isinstance(error, TimeoutError):
            return "timed out with no answer"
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
