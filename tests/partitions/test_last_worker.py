import time
from contextlib import closing

import pytest

from benchmarks import links
from tests.chaos.network import NetworkRig
from tests.partitions.trials import conclude, new_trial, train_on, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# With its momentum that is 20 MB, which take 80 s on this link.
BALLAST, SLOW_LINK = 2_500_000, "rate 2mbit burst 16kb latency 200ms"
HAND_OVER_SECONDS = 60


@pytest.mark.usefixtures("namespaces")
def test_a_run_keeps_its_steps_when_its_only_worker_is_taken_and_saves_slowly(training, tmp_path):
    with closing(NetworkRig(tmp_path / "state", workers=["worker-0"], servers=["server-0"])) as rig:
        trial = training(rig, "script", workers=1, shards=1, params={"ballast": BALLAST})
        links.shape(rig.hosts["worker-0"], SLOW_LINK)
        began = time.monotonic()
        urgent = new_trial(rig, tmp_path / "urgent", "script", workers=1, shards=1, priority=1)
        urgent.start()
        until(trial, lambda: urgent.run.info().workers, timeout=300)
        assert time.monotonic() - began > HAND_OVER_SECONDS, "the upload was meant to take longer"

        links.shape(rig.hosts["worker-0"], links.GIGABIT)
        urgent.open_gate()
        conclude(urgent)
        train_on(trial)
        conclude(trial)
