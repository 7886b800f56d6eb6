"""A network that can be cut, for a real job: the controller and each node in a namespace.

    with Network() as network:
        job = subprocess.Popen([*network.program(), "run", "job.yaml"])
        network.cut("node-2", "peers")
        network.heal()

Each has one link, to a router in a namespace of its own, and a cut is a rule there. On an end's
own routes the same rule would fail its `send`, and so tell it of the fault. A namespace is held
only by a descriptor of this process and by what runs in it, so there is nothing to unmount.
"""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

CONTROLLER = "controller"
INTERFACE = "eth0"
_LAUNCHER = Path(__file__).resolve().parent / "scripts" / "namespaced.py"
_ROUTER = "router"
_EVERYTHING = IPv4Network("10.77.0.0/16")
_GATEWAY, _CONTROLLER_ADDRESS = _EVERYTHING[1], _EVERYTHING[2]
_NODES = IPv4Network("10.77.128.0/17")
_SIDES = {
    "peers": [_NODES],
    CONTROLLER: [_CONTROLLER_ADDRESS],
    "all": [_NODES, _CONTROLLER_ADDRESS],
}
_CLONE_NEWNET = 0x40000000
_TCP_ESTABLISHED = 1
_DELIVERY_SECONDS = 0.5


def enter(namespace):
    """Moves the calling thread, and whatever it starts from then on."""
    with Path(namespace).open("rb") as file:
        _call_libc("setns", file.fileno(), _CLONE_NEWNET)


def _call_libc(name, *args):
    """`os` has these only from Python 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _in_new_thread(function):
    """The thread ends with the call, so no other work can find itself in the wrong namespace."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _new_namespace():
    _call_libc("unshare", _CLONE_NEWNET)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextlib.contextmanager
def visit(namespace):
    """As `enter`, for a while."""
    with Path("/proc/thread-self/ns/net").open("rb") as before:
        enter(namespace)
        try:
            yield
        finally:
            _call_libc("setns", before.fileno(), _CLONE_NEWNET)


@contextlib.contextmanager
def loopback_only():
    """Yields a namespace for servers that cannot be kept from listening on every interface."""
    with os.fdopen(_in_new_thread(_new_namespace), "rb") as held:
        namespace = f"/proc/{os.getpid()}/fd/{held.fileno()}"
        # With no address but 127.0.0.1, getaddrinfo takes IPv4 for switched off.
        commands = "link set dev lo up\naddress add 127.0.0.2/8 dev lo\n"
        with visit(namespace):
            subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
        yield namespace


@functools.cache
def why_unavailable():
    """None if this machine can make such a network and cut it."""
    if missing := [program for program in ("ip", "nsenter") if not shutil.which(program)]:
        return f"needs {' and '.join(missing)}"
    try:
        with Network(nodes=1) as network:
            network.cut("node-1", "all")
    except OSError as error:
        return f"cannot make network namespaces ({error})"
    return None


class Network:
    """For one job at a time. A *place* is `CONTROLLER` or the name of a node.

    `nodes` is how many the job may ask for in all, replacements included.
    """

    def __init__(self, nodes=8):
        named = {f"node-{number}": _NODES[number] for number in range(1, nodes + 1)}
        self.addresses = {CONTROLLER: _CONTROLLER_ADDRESS, **named}
        self._namespaces = {}
        self._rules = set()

    def __enter__(self):
        with contextlib.ExitStack() as held:
            for place in (_ROUTER, *self.addresses):
                descriptor = _in_new_thread(_new_namespace)
                held.callback(os.close, descriptor)
                self._namespaces[place] = f"/proc/{os.getpid()}/fd/{descriptor}"
            self._inside(_ROUTER, Path("/proc/sys/net/ipv4/ip_forward").write_text, "1")
            for place in self.addresses:
                self._plug_in(place)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_):
        self._namespaces.clear()  # a descriptor's number is soon another file's
        self._held.close()

    def program(self, *, release_kills=True):
        """What to run in place of `regrow`. Its Prefect server is on the controller's loopback.

        Without `release_kills` a released node lives until the job ends, as a machine does that
        its provider cannot reach.
        """
        plan = {
            "addresses": {place: str(address) for place, address in self.addresses.items()},
            "namespaces": {place: self._namespaces[place] for place in self.addresses},
            "release_kills": release_kills,
        }
        return [*self.prefix(CONTROLLER), sys.executable, "-P", str(_LAUNCHER), json.dumps(plan)]

    def prefix(self, place):
        """Runs any command there."""
        return ["nsenter", f"--net={self._namespaces[place]}"]

    def cut(self, place, side="all"):
        """From its "peers", the "controller" or "all". `cut(CONTROLLER)` is from every node."""
        self._set_rules(self._rules | self._rules_for(place, side))

    def heal(self, place=None, side="all"):
        """Undoes that cut, or with no place every cut."""
        self._set_rules(self._rules - self._rules_for(place, side) if place else set())

    def place_of(self, pid):
        here = Path(f"/proc/{pid}/ns/net")
        return next((one for one in self.addresses if here.samefile(self._namespaces[one])), None)

    def dropped(self):
        """Sends a datagram from every place to every other, and returns the pairs that lost it.

        Raises OSError if a sender was told of a loss, by its own kernel or by ICMP.
        """
        with contextlib.ExitStack() as held:
            ends = {
                pair: held.enter_context(self._socket(pair[0]))
                for pair in itertools.permutations(self.addresses, 2)
            }
            for (here, there), end in ends.items():
                end.connect(ends[there, here].getsockname())  # or ICMP would go unreported
            for end in ends.values():
                end.send(b"?")
            deadline = time.monotonic() + _DELIVERY_SECONDS
            return {
                (sender, receiver)
                for (receiver, sender), end in ends.items()
                if not _receives(end, deadline)
            }

    def connected(self):
        """The pairs of places of which the first believes that it has a TCP connection."""
        return {pair for pair, _ in self._connections()}

    def stalled(self):
        """The pairs of places with a TCP connection on which the first is sending data again.

        It outlasts a cut, as TCP waits twice as long before each try.
        """
        return {pair for pair, tries in self._connections() if tries}

    def _connections(self):
        places = {address: place for place, address in self.addresses.items()}
        for place in self.addresses:
            table = self._inside(place, Path("/proc/thread-self/net/tcp").read_text)
            for row in table.splitlines()[1:]:
                _, _, remote, state, _, _, tries, *_ = row.split()
                address = IPv4Address(socket.ntohl(int(remote.partition(":")[0], 16)))
                if int(state, 16) == _TCP_ESTABLISHED and address in places:
                    yield (place, places[address]), int(tries, 16)

    def _plug_in(self, place):
        address, namespace = self.addresses[place], self._namespaces[place]
        self._ip(
            _ROUTER,
            f"link add name {place} type veth peer name {INTERFACE} netns {namespace}",
            f"address add {_GATEWAY}/32 dev {place}",
            f"link set dev {place} up",
            f"route add {address}/32 dev {place}",
        )
        # With no default route, a name lookup fails at once and does not wait for a server.
        self._ip(
            place,
            "link set dev lo up",
            f"address add {address}/32 dev {INTERFACE}",
            f"link set dev {INTERFACE} up",
            f"route add {_EVERYTHING} via {_GATEWAY} dev {INTERFACE} onlink",
        )

    def _rules_for(self, place, side):
        """None covers the gateway: with ARP unanswered, a sender would see an error."""
        own = self.addresses[place]
        pairs = [pair for other in _SIDES[side] for pair in ((own, other), (other, own))]
        return {f"from {source} to {target} blackhole" for source, target in pairs}

    def _set_rules(self, rules):
        added = [f"rule add priority 1 {rule}" for rule in rules - self._rules]
        self._ip(_ROUTER, *added, *(f"rule delete {rule}" for rule in self._rules - rules))
        self._rules = rules

    def _ip(self, place, *commands):
        words, text = [*self.prefix(place), "ip", "-batch", "-"], "\n".join([*commands, ""])
        result = subprocess.run(words, input=text, capture_output=True, text=True)
        if result.returncode:
            raise OSError(f"ip failed in the namespace of the {place}: {result.stderr.strip()}")

    def _socket(self, place):
        end = self._inside(place, socket.socket, socket.AF_INET, socket.SOCK_DGRAM)
        end.bind((str(self.addresses[place]), 0))
        return end

    def _inside(self, place, function, *args):
        def call():
            enter(self._namespaces[place])
            return function(*args)

        return _in_new_thread(call)


def _receives(end, deadline):
    end.settimeout(max(deadline - time.monotonic(), 0))
    try:
        return bool(end.recv(1))
    except (TimeoutError, BlockingIOError):
        return False
