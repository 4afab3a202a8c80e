"""Whatever befalls a lane, a deterministic run ends with the bits of an undisturbed one.

The tests are in one file so that they share a cluster, also when two processes run them.
"""

from types import SimpleNamespace

import pytest
import torch

from tests.support.normed_loop import MODEL_BYTES, assert_equals_plain_pytorch
from tests.support.plain_run import train_plainly
from tests.support.proxy import DOWN, SIZES, UP, Fault, flipped
from tests.support.reference import TOLERANCE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

STEPS, MIDDLE = 8, 4
PAIR = {"workers": 2, "min_workers": 2, "deterministic": True}
NEW_GENERATION = "the workers hold the model, and will go on"


def pair(rig, folder, **spec):
    return rig.trial(folder / "trial", 2 * STEPS, **PAIR | spec)


def carried(count):
    """The bytes of the emptier and of the fuller direction."""
    return sorted(count(direction) for direction in (UP, DOWN))


@pytest.fixture(scope="module")
def calm(proxied_rig, tmp_path_factory):
    trial, proxy = pair(proxied_rig, tmp_path_factory.mktemp("calm")).start(), proxied_rig.proxy
    trial.finish()
    return SimpleNamespace(
        run=trial.run, on_lanes=carried(proxy.lane_bytes), on_grpc=carried(proxy.grpc_bytes)
    )


def assert_ends_like(calm, trial):
    trial.finish()
    torch.testing.assert_close(trial.run.state_dict(), calm.run.state_dict(), rtol=0, atol=0)
    assert not notices(trial, "rolling back")


def notices(trial, text):
    return [event.text for event in trial.run.logs() if text in event.text]


def suffer(rig, folder, fault, calm):
    """The fault strikes in mid-run, and a lane has to be dialled again."""
    trial = pair(rig, folder).start()
    trial.advance(2 * MIDDLE, trainers=2)
    rig.proxy.fault = fault
    assert_ends_like(calm, trial)
    assert fault.has_struck
    assert len(rig.proxy.lanes) > fault.lanes_before
    return trial


def test_the_tensors_travel_on_lanes_and_not_on_grpc(calm):
    assert min(calm.on_lanes) > 2 * STEPS * MODEL_BYTES
    assert 0 < max(calm.on_grpc) < MODEL_BYTES / 4
    assert_equals_plain_pytorch(calm.run, STEPS, workers=2)


def test_with_transport_grpc_no_lane_is_dialled(rig, calm, tmp_path):
    assert_ends_like(calm, pair(rig, tmp_path, transport="grpc").start())
    assert not rig.proxy.lanes
    assert min(carried(rig.proxy.grpc_bytes)) > 2 * STEPS * MODEL_BYTES


def test_behind_a_proxy_that_lets_only_grpc_through_the_stream_carries_all(rig, calm, tmp_path):
    trial = pair(rig, tmp_path)
    rig.proxy.admits_lanes = False
    assert_ends_like(calm, trial.start())
    assert rig.proxy.lanes
    assert max(carried(rig.proxy.lane_bytes)) == 0
    assert min(carried(rig.proxy.grpc_bytes)) > 2 * STEPS * MODEL_BYTES
    assert not notices(trial, NEW_GENERATION)


CHUNK_FAULTS = {
    "altered": {"spoil": lambda raw: flipped(raw, len(raw) // 2)},
    "replayed": {"spoil": lambda raw: 2 * raw},
    "cut in the middle": {"spoil": lambda raw: raw[: len(raw) // 2], "cuts": True},
}


@pytest.mark.parametrize("direction", [UP, DOWN])
@pytest.mark.parametrize("harm", CHUNK_FAULTS.values(), ids=CHUNK_FAULTS)
def test_a_spoiled_chunk_costs_only_its_workers_session(rig, calm, tmp_path, harm, direction):
    def suits(frame):
        return frame.direction == direction and frame.data_size > MODEL_BYTES / 8

    trial = suffer(rig, tmp_path, Fault(suits, spares=1, **harm), calm)
    assert not notices(trial, NEW_GENERATION)


LOG_FAULTS = {
    "altered": {"spoil": lambda raw: flipped(raw, SIZES.size)},
    "made to look longer": {"spoil": lambda raw: flipped(raw, 3, bit=1)},
    "cut": {"spoil": lambda raw: b"", "cuts": True},
}


@pytest.mark.parametrize("direction", [UP, DOWN])
@pytest.mark.parametrize("harm", LOG_FAULTS.values(), ids=LOG_FAULTS)
def test_a_spoiled_lane_between_servers_is_dialled_again(rig, calm, tmp_path, harm, direction):
    def suits(frame):
        return frame.direction == direction and rig.is_from_a_server(frame.connection)

    trial = suffer(rig, tmp_path, Fault(suits, **harm), calm)
    assert not notices(trial, "continuing from")


def alone(rig, folder, batches, **spec):
    rig.client.drain(rig.workers[1])
    return rig.trial(folder / "trial", batches, **spec).start()


def test_one_worker_that_stands_for_three_sends_no_tensors(rig, tmp_path):
    trial = alone(rig, tmp_path, 3 * STEPS, workers=3)
    trial.finish()
    assert 0 < rig.proxy.lane_bytes(UP) + rig.proxy.grpc_bytes(UP) < MODEL_BYTES / 10
    assert_equals_plain_pytorch(trial.run, STEPS, workers=3)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_frame_that_is_dropped_with_none_behind_it_is_noticed(rig, tmp_path, direction):
    def suits(frame):
        return frame.direction == direction and not rig.is_from_a_server(frame.connection)

    trial = alone(rig, tmp_path, STEPS, workers=1)
    trial.advance(MIDDLE)
    rig.proxy.fault = fault = Fault(suits, lambda raw: b"")
    trial.finish()
    assert len(rig.proxy.lanes) > fault.lanes_before
    assert_equals_plain_pytorch(trial.run, STEPS, workers=1)


@pytest.mark.parametrize(("workers", "step"), [(1, MIDDLE), (3, MIDDLE), (1, STEPS - 1)])
def test_a_lone_workers_step_counts_once_if_its_reply_is_lost(rig, tmp_path, workers, step):
    trial = alone(rig, tmp_path, workers * STEPS, workers=workers)
    trial.advance(workers * step)
    accepted = []

    def is_reply(frame):
        return frame.direction == DOWN and not rig.is_from_a_server(frame.connection)

    def withhold(_):
        accepted.append(wait_for(lambda: trial.run.info().steps == step + 1))
        return b""

    rig.proxy.fault = fault = Fault(is_reply, withhold, cuts=True)
    trial.finish()
    assert accepted
    assert len(rig.proxy.lanes) > fault.lanes_before
    assert not notices(trial, "rolling back")
    assert [visit.batch for visit in trial.visits()] == list(range(workers * STEPS))
    assert rig.proxy.lane_bytes(UP) < MODEL_BYTES / 10
    assert_equals_plain_pytorch(trial.run, STEPS, workers)


def test_a_second_worker_joins_one_that_has_been_alone(rig, tmp_path):
    params = {"recipe": "own class", "pace": 0.05}
    trial = alone(rig, tmp_path, 600, model="recipes.py", params=params)
    rig.proxy.fault = chunk = Fault(lambda frame: frame.data_size > 0, lambda raw: raw)
    trial.advance(3 * MIDDLE)
    assert not chunk.has_struck
    rig.client.undrain(rig.workers[1])
    trial.open_gate()
    wait_for(lambda: len({visit.pid for visit in trial.visits()}) == 2)
    (trial.folder / "hurry").touch()
    trial.finish()
    assert chunk.has_struck
    assert not notices(trial, "rolling back")
    expected = train_plainly("recipes.py", {"recipe": "own class", "samples": trial.samples})
    torch.testing.assert_close(trial.run.state_dict(), expected, rtol=0, atol=TOLERANCE)
