"""Keeps web pages out. A browser lets any page send requests to loopback, where there may be no token to ask for."""

import ipaddress
import re

from starlette.datastructures import Headers

from .errors import ErrorCode, HttpRefusal


def check_origin(headers: Headers, *, any_host: bool, public: bool) -> None:
    """A link on another site may lead to a `public` page, such as the dashboard."""
    host = headers.get("host", "").lower()
    origin = headers.get("origin")
    foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
    # Images, scripts and frames carry no Origin.
    embedded = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if foreign or (embedded and not (public and headers.get("sec-fetch-dest") == "document")):
        cure = "call the API from a server, or serve the page and the API from one origin through a proxy"
        raise HttpRefusal(ErrorCode.FORBIDDEN, f"requests from web pages of other origins are refused: {cure}")
    # A page whose own name has been pointed at 127.0.0.1 is of the same origin, and only that name gives it away.
    if not any_host and not _is_local(host):
        cure = "use localhost or an IP address, or start the server with --insecure"
        raise HttpRefusal(ErrorCode.FORBIDDEN, f"requests for the host {host!r:.100} are refused: {cure}")


def _is_local(host: str) -> bool:
    name = re.sub(r":[0-9]*\Z", "", host).strip("[]")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("", "localhost")  # HTTP/1.0 may name none, and a browser always does
    return True
