"""A user's own loop in a group, against the same loop in one process."""

import pytest
import torch

import rainband
from tests.e2e.test_idioms import spec_for
from tests.groups.test_one_machine import ONE_GROUP_OF_TWO
from tests.support.commands import write_model
from tests.support.idioms import MLP

pytestmark = pytest.mark.slow

LOOPS = {
    "an iterator that is left unfinished": """
import itertools
def train_loop(run):
    global steps
    for step in itertools.islice(steps := run.steps(), 4):
        for batch in step:
            step.backward(loss_of(run.model, batch))
        run.optimizer.step()
""",
    "a backward pass that runs out of memory halfway": """
import os
def run_out(_):
    raise torch.OutOfMemoryError
def train_loop(run):
    model = run.model
    for step in run.steps():
        for batch in step:
            hidden = model[:2](batch[0])
            if step.index == (2 if run.is_lead else 4) and not os.path.exists(__file__ + ".failed"):
                os.mkdir(__file__ + ".failed")
                hidden.register_hook(run_out)
            try:
                step.backward(F.cross_entropy(model[2](hidden), batch[1]))
            except torch.OutOfMemoryError:
                model.zero_grad()
                step.backward(loss_of(model, batch))
        run.optimizer.step()
""",
    "changes to the rate and the weights ahead of a batch": """
def train_loop(run):
    for epoch in run.epochs():
        run.optimizer.param_groups[0]["lr"] *= 0.5
        for step in epoch:
            run.model[2].weight.data.mul_(0.9)
            for batch in step:
                step.backward(loss_of(run.model, batch))
            run.optimizer.step()
""",
}
FOLLOWER_STOPS = """
def train_loop(run):
    for step in run.steps():
        for batch in step:
            step.backward(loss_of(run.model, batch))
        run.optimizer.step()
        if step.index == 2 and not run.is_lead:
            run.stop()
"""
by_mode = pytest.mark.parametrize("mode", ["workers", "averaging"])


@by_mode
def test_a_follower_can_stop_the_run(client, tmp_path, mode):
    keys = spec_for("", mode, 2) | ONE_GROUP_OF_TWO
    run = client.submit(rainband.RunSpec(model=write_model(tmp_path, MLP + FOLLOWER_STOPS), **keys))
    result = run.wait(timeout=60)
    assert (result.state, result.steps) == ("stopped", 3)


@by_mode
@pytest.mark.parametrize("loop", LOOPS)
def test_it_equals_one_process_with_batches_twice_as_large(client, tmp_path, loop, mode):
    def weights(**keys):
        run = client.submit(rainband.RunSpec(model=path, **keys))
        assert (result := run.wait(timeout=60)).state in ("completed", "stopped"), result.failure
        assert not [event.text for event in run.logs() if "a new trainer" in event.text]
        return run.state_dict()

    path = write_model(tmp_path, MLP + LOOPS[loop])
    grouped = weights(**spec_for("", mode, 2) | ONE_GROUP_OF_TWO)
    torch.testing.assert_close(grouped, weights(**spec_for("", mode, 1)), rtol=0, atol=1e-5)
