"""What must hold of a world once it has been played."""

from rainband_coordinator.decide.records import State
from tests.simulation.world import EVAL_BATCHES

MIDDLE = (EVAL_BATCHES - 1) / 2


def check_steps(world):
    """Each step of the result holds its own batches once, all computed on the step before."""
    for step, mean in enumerate(world.history):
        wanted = list(world.plan.batches_of(step))
        batches = sorted(batch for push in mean.pushes for batch in push.batches)
        assert batches == (wanted if world.poisoned.isdisjoint(wanted) else []), "wrong batches"
        for push in mean.pushes:
            assert push.based_on == world.history[:step], "a batch was computed on other weights"


def check_completed(world):
    check_steps(world)
    plan, position = world.plan, world.position
    assert world.run.state == State.COMPLETED
    assert len(world.history) == plan.total_steps
    applied = [batch for mean in world.history for push in mean.pushes for batch in push.batches]
    assert position.samples == sum(len(plan.positions(batch)) for batch in applied)
    assert position.skipped == plan.total_batches - len(applied)
    assert (position.eval, position.eval_step) == ({"id": MIDDLE}, plan.total_steps)


def check_best_weights(world):
    check_steps(world)
    position, updates = world.position, len(world.history)
    loss = abs(updates - world.best_updates)
    assert world.run.state == State.COMPLETED
    assert position.reverted == (position.best_step != world.plan.total_steps)
    assert (position.best, position.best_step) == (loss, updates), "these are not the best weights"
    assert position.eval == {"id": MIDDLE, "updates": updates, "loss": loss}


def check_nothing_held_is_lost(world):
    for beginning in world.audit.beginnings:
        assert beginning.step >= beginning.held, "a step that a live worker held was recomputed"


def check_nothing_is_lost(world):
    if world.fired["halted_without_servers"]:  # a pause or stop does not wait for one to come
        return
    for beginning in world.audit.beginnings:
        assert beginning.step >= beginning.applied, "a step that had been applied was recomputed"
    saved = world.checkpoints[world.run.saved.files[0]]
    assert saved.steps == world.audit.furthest, "the last steps were not saved"
