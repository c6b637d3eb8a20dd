"""Upload a blob to a registry as a stream.

One PATCH carries the whole blob, as with Docker: several registries refuse more than one chunk.
"""

import re
from collections.abc import Callable
from contextlib import suppress

import httpx

from ..errors import OverlayError
from .documents import Descriptor
from .session import Session
from .store import BlobSource
from .transport import ATTEMPTS, Unreachable, location_of, pause

# The registry has lost the upload, or disagrees about how much it has.
_START_AGAIN = (404, 416)


def upload_blob(session: Session, blob: Descriptor, source: BlobSource, has_arrived: Callable[[], bool]) -> None:
    location, offset = _begin(session), 0
    for attempt in range(ATTEMPTS):
        try:
            if offset < blob.size:
                location = _send(session, location, blob, source, offset)
            response, body = session.fetch("PUT", location.copy_merge_params({"digest": blob.digest}), body=b"")
            _require_success(session, blob, response, body)
        except Unreachable:
            if has_arrived():
                return  # only the answer was lost
            if attempt + 1 == ATTEMPTS:
                raise
            pause(attempt)
            location, offset = _received_so_far(session, location, blob) or (_begin(session), 0)
        else:
            return


def _begin(session: Session) -> httpx.URL:
    response, body = session.fetch("POST", session.url("blobs/uploads/"), body=b"")
    if response.status_code != 202:
        raise session.refused("begin an upload", response, body)
    return location_of(response)


def _send(session: Session, location: httpx.URL, blob: Descriptor, source: BlobSource, offset: int) -> httpx.URL:
    headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size - offset)}
    if offset:
        headers["Content-Range"] = f"{offset}-{blob.size - 1}"
    # A blind retry would append the same bytes again.
    response, body = session.fetch("PATCH", location, headers, lambda: source(offset), attempts=1)
    _require_success(session, blob, response, body)
    return location_of(response) if "Location" in response.headers else location


def _received_so_far(session: Session, location: httpx.URL, blob: Descriptor) -> tuple[httpx.URL, int] | None:
    with suppress(OverlayError):
        response, _ = session.fetch("GET", location, attempts=1)
        # "0-0" stands for nothing as well as for one byte, so it is no base to go on from.
        received = re.fullmatch(r"(?:bytes=)?0-([1-9][0-9]{0,17})", response.headers.get("Range", ""))
        if response.status_code == 204 and received and int(received[1]) < blob.size:
            return location_of(response) if "Location" in response.headers else location, int(received[1]) + 1
    return None


def _require_success(session: Session, blob: Descriptor, response: httpx.Response, body: bytes) -> None:
    if not response.is_success:
        error = session.refused(f"store the blob {blob.digest}", response, body)
        raise Unreachable(error.cause, error.remedy) if response.status_code in _START_AGAIN else error
