"""The dashboard's files. The page is a client of the API like any other, and may load nothing from elsewhere."""

from functools import partial
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types makes the browser refuse any string as markup, should a script ever offer one.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # an upgrade must not mix old scripts with new
}


def routes() -> list[Route]:
    """A route for each file, so that no request names a path on the disk."""
    return [
        Route("/" if file.name == "index.html" else f"/dashboard/{file.name}", partial(_send, file.read_bytes(), kind))
        for file in (files(__package__) / "static").iterdir()
        if (kind := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


async def _send(body: bytes, media_type: str, _: Request) -> Response:
    return Response(body, headers=_HEADERS, media_type=media_type)
