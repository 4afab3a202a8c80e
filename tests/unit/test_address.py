import socket
from types import SimpleNamespace

import psutil
import pytest

from rainband import SpecError
from rainband.rpc.address import Address, reachable_host


@pytest.mark.parametrize(
    ("text", "host", "port", "shown"),
    [
        ("node", "node", 7470, "node:7470"),
        (" node:80\n", "node", 80, "node:80"),
        ("127.0.0.1:65535", "127.0.0.1", 65535, "127.0.0.1:65535"),
        ("[::1]:80", "::1", 80, "[::1]:80"),
        ("[::1]", "::1", 7470, "[::1]:7470"),
        (":0", "0.0.0.0", 0, "0.0.0.0:0"),
    ],
)
def test_an_address_is_read_and_shown(text, host, port, shown):
    assert Address.parse(text) == Address.parse(shown) == Address(host, port)
    assert str(Address(host, port)) == shown


@pytest.mark.parametrize(
    "text", ["", " ", "node:", "node:http", "node:-1", "node:65536", "node:²", "::1", "http://a:1"]
)
def test_anything_else_is_refused_with_the_form_to_use(text):
    with pytest.raises(SpecError, match="is not an address; write HOST:PORT") as caught:
        Address.parse(text)
    assert repr(text) in str(caught.value)


def test_loopback_and_wildcard_hosts():
    hosts = ["localhost", "127.0.0.2", "::1", "0.0.0.0", "::", "192.0.2.1", "localhost.example"]
    assert [host for host in hosts if Address(host, 1).is_loopback] == hosts[:3]
    assert [host for host in hosts if Address(host, 1).is_wildcard] == hosts[3:5]


@pytest.mark.parametrize(
    ("up", "expected"), [({"lo", "eth1"}, "192.0.2.11"), ({"lo"}, "127.0.0.1")]
)
def test_beside_the_coordinator_a_server_advertises_a_live_interface(monkeypatch, up, expected):
    hosts = {"lo": "127.0.0.1", "eth0": "192.0.2.10", "eth1": "192.0.2.11"}
    stats = {name: SimpleNamespace(isup=name in up) for name in hosts}
    addresses = {
        name: [
            SimpleNamespace(family=socket.AF_INET6, address="fe80::1"),
            SimpleNamespace(family=socket.AF_INET, address=host),
        ]
        for name, host in hosts.items()
    }
    monkeypatch.setattr(psutil, "net_if_stats", lambda: stats)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    with socket.socket(type=socket.SOCK_DGRAM) as coordinator:
        coordinator.bind(("127.0.0.1", 0))
        assert reachable_host(Address(*coordinator.getsockname())) == expected
        with pytest.raises(BlockingIOError):  # nothing was sent
            coordinator.recv(1, socket.MSG_DONTWAIT)
