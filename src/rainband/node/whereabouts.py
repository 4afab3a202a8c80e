"""Notices when this machine loses the address by which a node is known."""

from collections.abc import Callable

from rainband.rpc.address import Address


class Whereabouts:
    """`find` gives the host's address as it is now, or "" for none. `on_move` gets each new one."""

    def __init__(
        self, find: Callable[[], str], on_move: Callable[[str], None] = lambda host: None
    ) -> None:
        self._find, self._on_move = find, on_move
        self._host = ""
        self.update()

    def update(self) -> bool:
        """True if the address has changed."""
        if (host := self._find()) in ("", self._host):
            return False
        self._host = host
        self._on_move(host)
        return True

    def is_outdated(self) -> bool:
        return self._find() not in ("", self._host)

    def is_lost(self) -> bool:
        """For asking all the time: `find` may need DNS, so it waits for the address to be gone."""
        return not Address(self._host, 0).is_this_host and self.is_outdated()
