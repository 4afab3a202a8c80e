"""A series of faults in one mode, on a rig of its own."""

import shutil
import signal
import sys
import traceback
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from tests.chaos.faults import Fault, await_victims, inflict
from tests.chaos.journal import WitnessedCountingTrial
from tests.chaos.network import NetworkRig
from tests.chaos.rig import GROUP_SIZE, WORKERS, Rig

PACE, SLOWING = 0.03, 0.15
"""The seconds that a batch takes, and what is added during a fault that lasts."""
BATCHES_PER_FAULT = 200
RESERVE = 900
"""No fault starts with fewer batches left beyond its own, so that the run outlasts it."""


@dataclass
class Series:
    number: int
    mode: str
    faults: list[Fault]
    folder: Path
    """Is left only after a failure."""
    on_network: bool
    has_groups: bool = False
    pauses: list[tuple[str, float]] = field(default_factory=list)
    failure: str = ""
    latest: str = "starting"

    @property
    def title(self):
        return self.mode + ", groups" * self.has_groups

    def play(self):
        """Gives itself, with its pauses and its failure."""
        self.folder.mkdir()
        try:
            with closing(self._rig(self.folder / "state")) as rig:
                for number in count():
                    if not (left := self.faults[len(self.pauses) :]):
                        break
                    self._play_run(rig, self.folder / f"run-{number}", left)
        except Exception as error:
            self.failure = str(error) if type(error) is AssertionError else traceback.format_exc()
            self._say(f"FAILED at {self.latest}: {self.failure}")
        else:
            shutil.rmtree(self.folder)
        return self

    def _rig(self, state):
        if self.has_groups:
            return Rig(state, [f"worker-{n}" for n in range(GROUP_SIZE * len(WORKERS))])
        return NetworkRig(state) if self.on_network else Rig(state)

    def _play_run(self, rig, folder, faults):
        batches = RESERVE + BATCHES_PER_FAULT + sum(map(_batches_for, faults))
        batches *= len(rig.workers) // len(WORKERS)
        batches += -batches % len(rig.workers)  # a short last step would count each sample for more
        keys = {"pace": PACE, "slowing": SLOWING, "checkpoint": {"interval": 25}}
        keys |= {"processes_per_worker": GROUP_SIZE} if self.has_groups else {}
        trial = WitnessedCountingTrial(rig, folder, self.mode, batches, **keys).start()
        try:
            trial.advance(0)
            trial.open_gate()
            self._disturb(trial, faults)
            self.latest += ", and the end of the run"
            (folder / "hurry").touch()
            trial.finish()
            trial.check_nothing_lost()
        finally:
            (folder / "events.log").write_text(trial.story())
        self._say(f"the run met {len(trial.told('notice', 'damaged'))} damaged checkpoints")
        wrong = trial.miscounted()
        assert not wrong, f"{len(wrong)} samples are miscounted, such as {list(wrong.items())[:5]}"

    def _disturb(self, trial, faults):
        """Inflicts as many of the faults as the run has room for."""
        for fault in faults:
            names = await_victims(trial, fault)
            if not names or _is_late(trial, fault):
                return
            trial.check_nothing_lost()
            self.latest = f"{fault.kind} ({fault.describe(names)})"
            pause = inflict(trial, fault, names)
            trial.check_nothing_lost()
            self.pauses.append((fault.kind + ", groups" * self.has_groups, pause))
            self._say(f"{fault.kind:30}{fault.describe(names):32}{pause:6.2f} s")

    def _say(self, text):
        print(f"{self.number:2} {self.title:20}{text}", flush=True)


def leave_signals_to_parent():
    """At Ctrl-C the parent sends SIGTERM, on which a rig still removes its namespaces."""
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass on to the services
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))


def _batches_for(fault):
    return BATCHES_PER_FAULT + round(fault.held_seconds * len(WORKERS) / (PACE + SLOWING))


def _is_late(trial, fault):
    last = trial.batches - RESERVE - _batches_for(fault)
    return any(visit.batch > last for visit in trial.visits())
