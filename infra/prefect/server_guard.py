"""Runs Prefect's server so that only its own user can reach it.

Run it as a module, with the descriptor of a listening socket. Prefect's own password would shut out
the user's scripts and browser too, until each was given it.
"""

import socket
import sys
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from regrow.infra.system import imports, loopback

_LOCAL_NAMES = (loopback.HOST, "localhost", "::1")
_NOT_YOURS = b"This Prefect server is another user's. `regrow ui` starts your own.\n"
_NOT_FROM_HERE = "This Prefect server answers only at localhost, and only to its own pages.\n"


class _Listener(loopback.OwnListener):
    refusal = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (
        len(_NOT_YOURS),
        _NOT_YOURS,
    )


def _is_from_here(headers: Headers) -> bool:
    """Reject other sites' pages, which run as the user in a browser. Prefect allows any origin."""
    try:
        host = urlsplit(f"//{headers.get('host', loopback.HOST)}")
        page = urlsplit(headers["origin"]) if "origin" in headers else host
        return all(one.hostname in _LOCAL_NAMES for one in (host, page)) and page.port == host.port
    except ValueError:
        return False


def _for_own_pages(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_from_here(Headers(scope=scope)):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse(_NOT_FROM_HERE, 403)(scope, receive, send)

    return guarded


def _serve(listener: _Listener) -> None:
    with socket.create_connection(listener.getsockname()) as own:
        if loopback.owner(own.getsockname(), own.getpeername()) is None:
            sys.exit(
                "This kernel does not tell whose a connection is, so other users could not be "
                "kept out. Start a Prefect server yourself, and set PREFECT_API_URL."
            )
    with imports.gc_frozen():
        from prefect.server.api.server import create_app
        from prefect.settings import get_current_settings

        app = create_app(final=True)
    settings = get_current_settings().server
    config = uvicorn.Config(
        _for_own_pages(app),
        loop="asyncio",  # uvloop would accept by itself, past the listener's check
        timeout_keep_alive=settings.api.keepalive_timeout,
        log_level=settings.logging_level.lower(),
    )
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    _serve(_Listener(fileno=int(sys.argv[1])))
