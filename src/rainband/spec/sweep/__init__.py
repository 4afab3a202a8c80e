"""A sweep's spec: a run spec with one more key, and the trials that come of it."""

from rainband.spec.sweep.trials import Candidate, Goal, Settings, SweepSource, SweepSpec, make_sweep

__all__ = ["Candidate", "Goal", "Settings", "SweepSource", "SweepSpec", "make_sweep"]
