"""Keeps other web pages and other users of the computer away from the server."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK_NAMES = ("127.0.0.1", "localhost")
MAX_BODY_BYTES = 20_000_000
RESPONSE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",  # the address holds the token
    "x-content-type-options": "nosniff",
}


class Guard:
    """ASGI middleware that requires a loopback Host, the same Origin, and the token as the first step of the path.

    The Host check stops DNS rebinding. It allows any port, so that the page can be reached through an SSH tunnel.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(RESPONSE_HEADERS)
                headers.setdefault("cache-control", "no-cache")
            await send(message)

        if scope["type"] == "http":
            await (self._refusal(scope) or self.app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        host, length = headers.get("host", ""), headers.get("content-length", "0")
        if host.partition(":")[0] not in LOOPBACK_NAMES:
            return PlainTextResponse("This server answers only at 127.0.0.1 and localhost.", 403)
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return PlainTextResponse("This server answers only its own page.", 403)
        if not secrets.compare_digest(scope["path"].lstrip("/").partition("/")[0].encode(), self._token):
            return PlainTextResponse(
                "Open the whole address that `rarebox label` printed. It is new at every start.", 403
            )
        if "transfer-encoding" in headers or not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            return PlainTextResponse(f"A request needs a Content-Length of at most {MAX_BODY_BYTES:,} bytes.", 413)
        return None
