"""Keeps trying the servers that the coordinator names, which cannot see those links itself."""

import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import grpc

from rainband.errors import UnreachableError
from rainband.rpc.address import Address
from rainband.rpc.channels import HEALTH_CHECK, error_of, open_channel
from rainband.security import Security

_INTERVAL_SECONDS = 1.5
_ANSWER_SECONDS, _FIRST_ANSWER_SECONDS, _RETRY_SECONDS = 5.0, 12.0, 0.5
"""A connection's first call takes several round trips, each of which may wait in a queue."""
_CALLS_PER_CONNECTION = 20
"""A firewall that begins to refuse connections usually lets the open ones be."""


class Probes:
    def __init__(self, security: Security, on_change: Callable[[], None]) -> None:
        # A health check needs no token, and another machine's server must not see the node's.
        self._security = replace(security.for_run("none"), insecure=True)
        self._on_change = on_change
        self._lock = threading.Lock()
        self._stops: dict[str, threading.Event] = {}
        self._faults: dict[str, str] = {}

    @property
    def links(self) -> dict[str, str]:
        """By address, for each that has been tried: why it cannot be reached, or nothing."""
        with self._lock:
            return dict(self._faults)

    def aim_at(self, addresses: Collection[str]) -> None:
        with self._lock:
            for address in self._stops.keys() - addresses:
                self._stops.pop(address).set()
                self._faults.pop(address, None)
            for address in set(addresses) - self._stops.keys():
                stop = self._stops[address] = threading.Event()
                threading.Thread(target=self._probe, args=(address, stop), daemon=True).start()

    def _probe(self, address: str, stop: threading.Event) -> None:
        while not stop.is_set():
            with open_channel(address, self._security) as channel:
                for count in range(_CALLS_PER_CONNECTION):
                    timeout = _ANSWER_SECONDS if count else _FIRST_ANSWER_SECONDS
                    fault = _fault_of(channel, address, timeout)
                    self._note(address, fault, stop)
                    # A new connection gets through as soon as a cut ends; an old one backs off.
                    if stop.wait(_INTERVAL_SECONDS) or fault:
                        break

    def _note(self, address: str, fault: str, stop: threading.Event) -> None:
        """The first wording of a fault stands for as long as it lasts."""
        with self._lock:
            known = self._faults.get(address)
            if stop.is_set() or (known is not None and bool(known) == bool(fault)):
                return
            self._faults[address] = fault
        self._on_change()


def _fault_of(channel: grpc.Channel, address: str, timeout: float) -> str:
    """One broken connection is no fault, if the next one works."""
    check: Any = channel.unary_unary(HEALTH_CHECK)
    peer, fault = f"the server at {Address.parse(address)}", ""
    for seconds, is_retry in ((timeout, False), (_RETRY_SECONDS, True)):
        try:
            check(b"", timeout=seconds, wait_for_ready=is_retry)
        except grpc.RpcError as failure:
            if isinstance(error := error_of(failure, peer), UnreachableError):
                fault = fault or str(error)
                continue
        return ""
    return fault
