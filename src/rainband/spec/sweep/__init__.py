"""A sweep's spec: a run spec with one more key, and the trials that come of it."""

from rainband.spec.sweep.files import SweepSource, make_sweep
from rainband.spec.sweep.settings import Goal, Settings
from rainband.spec.sweep.trials import Candidate, SweepSpec

__all__ = ["Candidate", "Goal", "Settings", "SweepSource", "SweepSpec", "make_sweep"]
