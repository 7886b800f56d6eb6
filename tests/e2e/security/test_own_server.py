"""Regrow's Prefect server answers its own user, with no password, and nobody else."""

import contextlib
import errno
import http.client
import os
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from harness import wait_for
from other_user import STRANGER, as_stranger, by_stranger, needs_root
from regrow.infra.system import loopback, processes

WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Protocol": "prefect",
}
DOORS = [
    ("GET", "/api/health", {}),
    ("POST", "/api/flow_runs/filter", {}),
    ("GET", "/v2/runs", {"Accept": "text/html"}),
    ("GET", "/api/events/out", WEBSOCKET),
]
OPEN, SHUT = [200, 200, 200, 101], [403] * 4


def knock(api, headers=None):
    statuses = []
    for method, path, own in DOORS:
        with contextlib.closing(http.client.HTTPConnection(urlsplit(api).netloc)) as link:
            link.request(method, path, headers=own | (headers or {}))
            statuses.append(link.getresponse().status)
    return statuses


def take(port):
    """With every option that could make a bind succeed."""
    socket.create_server((loopback.HOST, port), reuse_port=True).close()


@needs_root
def test_another_user_is_refused_at_every_door(prefect_api):
    assert knock(prefect_api) == OPEN
    assert by_stranger(knock, prefect_api) == SHUT
    assert knock(prefect_api) == OPEN


def test_a_page_from_elsewhere_cannot_use_the_owner_s_browser(prefect_api):
    port = urlsplit(prefect_api).port
    assert knock(prefect_api, {"Origin": f"http://localhost:{port}"}) == OPEN
    assert knock(prefect_api, {"Host": "localhost:9", "Origin": "http://localhost:9"}) == OPEN
    for origin in ("http://localhost:9", f"http://example.invalid:{port}", "null", "http://["):
        assert knock(prefect_api, {"Origin": origin}) == SHUT
    assert knock(prefect_api, {"Host": f"example.invalid:{port}"}) == SHUT


@needs_root
@pytest.mark.parametrize("has_sock_diag", [True, False])
def test_a_connection_s_owner_is_known_until_it_is_closed(has_sock_diag, monkeypatch):
    if has_sock_diag:
        monkeypatch.setattr(loopback, "_search_tables", lambda *_: (0, 0))
    else:
        monkeypatch.setattr(loopback, "_NETLINK_SOCK_DIAG", 999)
    with loopback.listen(0) as listener:
        address = listener.getsockname()

        def call():
            with socket.create_connection(address):
                yield

        with as_stranger(call):
            connection, peer = listener.accept()
            assert loopback.owner(peer, address) == STRANGER
        with connection:
            assert loopback.owner(peer, address) is None
        assert loopback.owner(address, (loopback.HOST, 1)) is None


@needs_root
def test_a_listener_of_a_plain_user_accepts_that_user_and_root():
    def serve():
        with loopback.OwnListener(fileno=loopback.listen(0).detach()) as listener:
            if not (child := os.fork()):
                for _ in range(3):
                    with contextlib.suppress(ConnectionAbortedError), listener.accept()[0] as link:
                        link.sendall(b"welcome")
                os._exit(0)
            yield listener.getsockname()
            os.waitpid(child, 0)

    def call():
        with socket.create_connection(address) as link:
            return link.recv(7)

    with as_stranger(serve) as address:
        heard = [by_stranger(call, uid=uid) for uid in (STRANGER + 1, STRANGER, 0)]
    assert heard == [b"", b"welcome", b"welcome"]


def test_two_servers_of_one_user_do_not_share_a_port():
    with loopback.listen(0) as first, pytest.raises(OSError, match="in use"):
        loopback.listen(first.getsockname()[1])


@needs_root
@pytest.mark.extended
def test_another_user_s_server_is_not_taken_for_ours_nor_can_it_follow_ours(bare_site):
    def squat():
        with socket.create_server((loopback.HOST, 0), reuse_port=True) as listener:
            yield listener.getsockname()[1]
            listener.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    assert listener.accept()[0].recv(1) == b""

    (folder := bare_site.home / "prefect").mkdir(parents=True)
    script = (
        "from regrow.infra.prefect.local_server import connect; "
        "print(connect(), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with as_stranger(squat) as recorded:
        (folder / "port").write_text(str(recorded))
        client = subprocess.Popen([sys.executable, "-c", script], env=bare_site.env, **pipes)
        port = urlsplit(client.stdout.readline()).port
    with client:
        assert port not in (None, recorded)
        links = (link for one in bare_site.processes() for link in one.net_connections())
        assert {link.laddr for link in links if link.status == "LISTEN"} == {(loopback.HOST, port)}
        keeper = processes.read_pid_file(folder / "keeper.pid")
        processes.read_pid_file(folder / "server.pid").kill()
        wait_for(lambda: not processes.is_alive(keeper))
        assert by_stranger(take, port).errno == errno.EADDRINUSE
        loopback.listen(port).close()  # as the next server does
        client.communicate("\n")
