"""Where a synchronous run's optimizer goes, and which servers take how much of its model."""

import pytest

from rainband.spec import RunSpec
from rainband_coordinator.decide.records import Node, Origin
from rainband_coordinator.decide.scheduler import Refusal, choose_servers, choose_side

MB = 1 << 20


def node(host, device="cpu", memory=10**12):
    return Node(host, host, is_worker=False, device=device, host=host, memory=memory)


def side(mode=None, needs="", tables=False, device="cpu", server="a", **keys):
    spec = RunSpec(model="model.py", mode=mode or {}, **keys)
    return choose_side(spec, needs, tables, [node("a", device)], [node(server)])[0]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, "servers"),
        ({"server": "b"}, "workers"),
        ({"device": "cuda:0"}, "workers"),
        ({"device": "cuda:0", "gpus_per_worker": 0}, "servers"),
        ({"device": "cuda:0", "server": "b", "mode": {"deterministic": True}}, "servers"),
        ({"device": "cuda:0", "server": "b", "tables": True}, "servers"),
        ({"needs": "has a loop", "tables": True, "mode": {"deterministic": True}}, "workers"),
        ({"mode": {"optimizer_on": "workers"}}, "workers"),
        ({"mode": {"optimizer_on": "servers"}, "device": "cuda:0"}, "servers"),
    ],
)
def test_the_optimizers_side(case, expected):
    assert side(**case) == expected


def place(workers, servers, size=100 * MB, on="workers", **keys):
    """Each letter is a host."""
    spec = RunSpec(model="model.py", mode={"optimizer_on": on}, workers=len(workers), **keys)
    origin = Origin(model_bytes=size, sha256="")
    places = choose_servers(spec, origin, list(map(node, servers)), {}, set(workers))
    return places if isinstance(places, Refusal) else {each.name: each.share for each in places}


@pytest.mark.parametrize(
    ("workers", "servers", "keys", "expected"),
    [
        ("abcd", "abcd", {}, "abcd"),
        ("ab", "abwx", {}, "wx"),
        ("ab", "uvwxyz", {}, "uvwx"),
        ("aa", "awx", {}, "a"),
        ("abcd", "wxyz", {"size": MB // 2}, "wx"),
        ("abcd", "wxyz", {"size": 1}, "w"),
        ("abcd", "wxyz", {"shards": 3}, "wxy"),
        ("abcd", "wxyz", {"size": 9 * MB, "on": "servers"}, "wx"),
    ],
)
def test_servers_of_one_kind_take_equal_shares(workers, servers, keys, expected):
    assert place(workers, servers, **keys) == dict.fromkeys(expected, 1)


@pytest.mark.parametrize("apart", ["x", "xy", "xyz"])
def test_servers_on_hosts_of_their_own_take_the_share_that_byteps_gives_them(apart):
    shares, n, k = place("abcd", "abcd" + apart), 4, len(apart)
    whole = n * n + k * n - 2 * k
    expected = dict.fromkeys("abcd", (n - k) / whole) | dict.fromkeys(apart, 2 * (n - 1) / whole)
    total = sum(shares.values())
    assert {name: share / total for name, share in shares.items()} == pytest.approx(expected)


def test_a_run_without_servers_waits():
    assert place("ab", "") == Refusal("waiting for a parameter server")
