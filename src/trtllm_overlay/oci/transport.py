"""HTTP with retries and redirects. An Authorization header never follows a redirect to another origin."""

import email.utils
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing

import httpx

from .. import console
from ..errors import OverlayError
from ..resources import VERSION
from .documents import MAX_DOCUMENT_BYTES, oversized
from .reference import is_loopback
from .tls import tls_context

ATTEMPTS = 6
CONNECT_ATTEMPTS = 3
FIRST_PAUSE_SECONDS = 0.2
MAX_PAUSE_SECONDS = 300
MAX_REDIRECTS = 10
PASSING_STATUSES = (408, 429, 500, 502, 503, 504, 520, 522, 524)
# A registry can take minutes to commit a layer of many gigabytes, but not to send the next bytes of one.
READ_TIMEOUT = httpx.Timeout(60, connect=15)
WRITE_TIMEOUT = httpx.Timeout(600, connect=15)

Body = bytes | Callable[[], Iterable[bytes]] | None


class Unreachable(OverlayError):
    """The network or the server failed; the request itself may be fine."""

    def __init__(self, cause: str, remedy: str, *, server_answered: bool = True) -> None:
        super().__init__(cause, remedy)
        self.server_answered = server_answered


class Transport:
    def __init__(self, registry: str) -> None:
        self._registry = registry
        self._clients: dict[tuple[bool, bool], httpx.Client] = {}
        self._lock = threading.Lock()

    def send(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], body: Body = None, attempts: int = ATTEMPTS
    ) -> httpx.Response:
        """The response with its body unread; the caller closes it."""
        for attempt in range(attempts):
            wait = None
            try:
                response = self._follow(method, url, dict(headers), body)
            except httpx.TransportError as error:
                failure = unreachable(url, error)
                never_connected = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
                if never_connected and attempt + 1 >= CONNECT_ATTEMPTS:
                    raise failure from None
            else:
                if response.status_code not in PASSING_STATUSES:
                    return response
                response.close()
                wait = _retry_after(response)
                failure = Unreachable(
                    f"{host_of(response.url)} keeps answering {response.status_code} {response.reason_phrase}.",
                    f"Try again in {wait:.0f} seconds, as it asks." if wait else "Try again later.",
                )
                if wait and wait > MAX_PAUSE_SECONDS:
                    raise OverlayError(failure.cause, failure.remedy)
            if wait or attempt + 1 < attempts:
                pause(attempt, wait)
        raise failure

    def _follow(self, method: str, url: httpx.URL, headers: dict[str, str], body: Body) -> httpx.Response:
        timeout = READ_TIMEOUT if method in ("GET", "HEAD") else WRITE_TIMEOUT
        for _ in range(MAX_REDIRECTS):
            client = self._client(url)
            content = body() if callable(body) else body
            request = client.build_request(method, url, headers=headers, content=content, timeout=timeout)
            response = client.send(request, stream=True)
            if not response.has_redirect_location:
                return response
            response.close()
            target = location_of(response)
            if origin_of(target) != origin_of(url):
                headers.pop("Authorization", None)
                if headers.get("Content-Type") == "application/x-www-form-urlencoded":
                    break  # the form of a token request holds a secret
            url = target
        raise OverlayError(f"{host_of(url)} redirects in a way that cannot be followed.", "Check its configuration.")

    def _client(self, url: httpx.URL) -> httpx.Client:
        loopback, secure = is_loopback(url.host), url.scheme == "https"
        with self._lock:
            if (loopback, secure) not in self._clients:
                # Loading the system's certificates is slow, and plain HTTP has no use for them.
                context = tls_context(self._registry) if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                headers = {"User-Agent": f"trtllm-overlay/{VERSION}", "Accept-Encoding": "identity"}
                try:
                    client = httpx.Client(verify=context, headers=headers, trust_env=not loopback)
                except (ValueError, ImportError, httpx.InvalidURL):
                    raise OverlayError(
                        "The proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY cannot be used.",
                        "Set it to an http:// or https:// URL; for SOCKS, run `pip install socksio`.",
                    ) from None
                # Harbor takes a request with its session cookie for a browser's, and then demands a CSRF token.
                client.event_hooks["request"].append(lambda request: request.headers.pop("Cookie", None))
                self._clients[loopback, secure] = client
            return self._clients[loopback, secure]


def pause(attempt: int, asked: float | None = None) -> None:
    if asked and asked > 5:
        console.say(f"The registry asks us to wait {asked:.0f} seconds")
    time.sleep(asked or FIRST_PAUSE_SECONDS * 2**attempt)


def read_body(response: httpx.Response) -> bytes:
    """A small body. Raises `Unreachable` if it is cut short."""
    body = bytearray()
    with closing(response):
        try:
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > MAX_DOCUMENT_BYTES:
                    raise oversized(f"An answer of {host_of(response.url)}")
        except httpx.TransportError as error:
            raise unreachable(response.url, error) from None
    return bytes(body)


def location_of(response: httpx.Response) -> httpx.URL:
    return resolve_url(response.url, response.headers.get("Location", ""))


def resolve_url(origin: httpx.URL, target: str) -> httpx.URL:
    """A URL that a server sent us to. Plain HTTP is for loopback alone."""
    try:
        url = origin.join(target)
    except (httpx.InvalidURL, ValueError):
        url = None
    if url and target and url.host:
        if url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host) and is_loopback(origin.host)):
            return url.copy_with(userinfo=b"")
        if url.scheme == "http" and url.netloc == origin.netloc:
            return url.copy_with(scheme="https")  # a registry that does not know of the TLS proxy before it
    raise OverlayError(
        f"{host_of(origin)} points to an address that is missing, invalid or not HTTPS.", "Check its configuration."
    )


def origin_of(url: httpx.URL) -> tuple[str, bytes]:
    return url.scheme, url.netloc


def host_of(url: httpx.URL) -> str:
    """The only part of a URL that messages show: the rest may be a signed token."""
    return url.netloc.decode()


def unreachable(url: httpx.URL, error: httpx.TransportError) -> Unreachable:
    host = host_of(url)
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Unreachable(
            f"The TLS certificate of {host} is not trusted: {str(error).partition('failed: ')[2].partition(' (')[0]}.",
            f"Put its CA's certificate in /etc/docker/certs.d/{host}/ca.crt, or name it in SSL_CERT_FILE.",
        )
    # Protocol errors quote the bytes at fault, which may be a header of ours.
    reason = "the exchange was broken off" if isinstance(error, httpx.ProtocolError) else str(error) or "timed out"
    return Unreachable(
        f"Cannot reach the registry at {host}: {reason.rstrip('.')}.",
        "Check the address, the network and HTTPS_PROXY, then run again; finished work is kept.",
        server_answered=False,
    )


def _retry_after(response: httpx.Response) -> float | None:
    value = response.headers.get("Retry-After", "").strip()
    if value.isascii() and value.isdigit():
        return float(value)
    try:
        return max(email.utils.parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None
