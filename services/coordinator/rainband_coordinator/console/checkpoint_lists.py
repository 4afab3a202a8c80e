"""The checkpoints that a run's page lists, read from the disk only when they have changed."""

from rainband.errors import RainbandError
from rainband_coordinator.decide.records import Run
from rainband_coordinator.operate.checkpoints import Listed, checkpoints_of
from rainband_coordinator.operate.coordinator import Coordinator

_MOST_RUNS = 32


class CheckpointLists:
    """An open page is asked for every second, and a run may keep thousands."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._read: dict[str, tuple[object, list[Listed]]] = {}

    def of(self, run: Run) -> list[Listed]:
        """Newest first."""
        if run.gang or not (names := self._coordinator.folder.files(run).restorable()):
            return []
        version = names, run.progress.total_steps
        known, found = self._read.pop(run.id, (None, []))
        if known != version:
            try:
                found = checkpoints_of(self._coordinator, run)[::-1]
            except RainbandError:  # its files are damaged, which must not hide the rest of the page
                return []
        self._read[run.id] = version, found
        if len(self._read) > _MOST_RUNS:
            del self._read[next(iter(self._read))]
        return found
