"""Shared memory, compression, overlap and loaders: each changes the cost and not the model."""

import json
import os
import subprocess

import pytest
import torch

from tests.support.commands import SCRIPTS, write_model

MODES = ["synchronous", "downpour", "elastic", "averaging"]
# The middle matrix is 2.4 MB, so it takes several chunks, encoded or not, on each of two shards.
WIDE = """
def build_model():
    layers = nn.Linear(4, 768), nn.Tanh(), nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 2)
    return nn.Sequential(*layers)
"""
MODEL_BYTES = 4 * 768 * 768


@pytest.fixture
def train_wide(train, tmp_path):
    def train_wide(changes="", **spec):
        defaults = {"shards": 2, "batch_size": 4, "solver": {"type": "sgd", "lr": 0.02}}
        return train(write_model(tmp_path, WIDE + changes), collect_stats=True, **defaults | spec)

    return train_wide


def weights(run):
    return torch.cat([tensor.flatten() for _, tensor in sorted(run.state_dict().items())])


def traffic(run):
    servers = run.info().stats.servers
    return sum(s.bytes_in for s in servers), sum(s.bytes_out for s in servers)


@pytest.mark.parametrize("mode", MODES)
def test_shared_memory_gives_the_same_bits_without_the_traffic(train_wide, mode):
    shared, streamed = (train_wide(mode=mode, transport=way) for way in ("auto", "grpc"))
    assert torch.equal(weights(shared), weights(streamed))
    assert max(traffic(shared)) < MODEL_BYTES / 10
    assert min(traffic(streamed)) > 2 * MODEL_BYTES


@pytest.mark.parametrize("call", ["memfd_create", "posix_fallocate"], ids=["missing", "small"])
def test_without_shared_memory_it_falls_back_to_the_stream(train_wide, call):
    sabotage = f"import os\ndef refuse(*_): raise OSError(28, 'No space')\nos.{call} = refuse\n"
    run = train_wide(sabotage, transport="auto", max_steps=3)
    assert traffic(run)[0] > 3 * MODEL_BYTES
    assert torch.equal(weights(run), weights(train_wide(transport="auto", max_steps=3)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.long
def test_compression_shrinks_the_traffic_and_keeps_the_model(train_wide, mode):
    spec = {"mode": mode, "transport": "grpc", "epochs": 2}
    plain, start = train_wide(**spec), weights(train_wide(max_steps=1, solver={"lr": 1e-12}))
    expected, (pushed, pulled) = weights(plain), traffic(plain)
    # The first, and the final evaluation's. After an evaluation, averaging pulls afresh.
    whole_pulls = (3 if mode == "averaging" else 2) * 1.02 * MODEL_BYTES
    for codec, up, down, error in (
        ("bf16", 0.51, 0.51, 0.01),
        ("int8", 0.26, 0.26, 0.02),
        ("int4", 0.13, 0.13, 0.1),
        ("topk", 0.035, 0.11, 0.7),
    ):
        keys = {"topk_fraction": 0.08} if codec == "topk" else {}
        run = train_wide(compression=codec, **keys, **spec)
        assert 0 < (weights(run) - expected).norm() < error * (expected - start).norm(), codec
        assert traffic(run)[0] < up * pushed, codec
        assert traffic(run)[1] < down * pulled + whole_pulls, codec


@pytest.mark.parametrize(
    ("mode", "codec"),
    [*((mode, "int8") for mode in MODES), ("averaging", "int4"), ("elastic", "topk")],
)
def test_several_workers_learn_through_a_codec(train_wide, mode, codec):
    solver = {"type": "adam", "lr": 1e-3}
    run = train_wide(mode=mode, workers=3, compression=codec, epochs=16, solver=solver)
    assert run.info().eval["accuracy"] > 0.9


def test_an_evaluation_is_of_the_servers_weights_however_far_the_pulls_lag(train_wide):
    metric = """
def compute_metrics(model, batch):
    return {"total": sum(p.double().abs().sum() for p in model.parameters()).item()}
"""
    run = train_wide(metric, mode="downpour", compression="topk", topk_fraction=1e-4, max_steps=4)
    total = weights(run).double().abs().sum().item()
    assert run.info().eval["total"] == pytest.approx(total, rel=1e-10)


def test_a_nan_that_was_half_sent_spoils_nothing_later(train_wide):
    poison = """
calls = iter(range(100))
def compute_loss(model, batch):
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    return loss * float("nan") if next(calls) == 5 else loss
"""
    run = train_wide(poison, compression="int8")
    assert (run.info().skipped, run.info().steps) == (0, 16)  # an idle worker computed it again
    assert weights(run).isfinite().all()


@pytest.mark.parametrize("first", [0, 5], ids=["from the start", "later"])
def test_a_gradient_that_arrives_in_two_parts_is_pushed_whole(train_wide, first):
    """Under reentrant checkpointing, a shared layer's gradient looks final after its first use."""
    twice = """
from torch.utils.checkpoint import checkpoint
calls = iter(range(100))
def compute_loss(model, batch):
    hidden, reentrant = model[:2](batch[0]), next(calls) >= {first}
    for _ in range(2):
        hidden = checkpoint(model[2:4], hidden, use_reentrant=reentrant)
    return nn.functional.cross_entropy(model[4](hidden), batch[1])
"""
    runs = [train_wide(twice.format(first=n), transport="grpc") for n in (first, 100)]
    torch.testing.assert_close(*map(weights, runs), rtol=0, atol=1e-6)


def test_loaders_and_prefetching_leave_the_augmentation_as_it_is(train_wide, tmp_path):
    augmented = f"""
import os, random
class Noisy:
    def __len__(self): return 64
    def __getitem__(self, index):
        open({str(tmp_path)!r} + f"/loaded-by-{{os.getpid()}}", "w").close()
        return torch.randn(4) + random.random(), index % 2
def train_data(): return Noisy()
"""
    beside = weights(train_wide(augmented, loader_workers=2, prefetch=4))
    assert len(list(tmp_path.glob("loaded-by-*"))) == 3  # one of them read the data view
    for prefetch in (0, 2):
        assert torch.equal(weights(train_wide(augmented, prefetch=prefetch)), beside)


def test_a_fast_worker_takes_over_from_one_that_never_finishes(train_wide, tmp_path):
    stall = f"""
import os, time
calls = iter(range(100))
def compute_loss(model, batch):
    if next(calls) == 2:
        try:
            os.mkdir({str(tmp_path / "stalled")!r})
            while os.path.exists({str(tmp_path / "stalled")!r}):
                time.sleep(0.02)
        except FileExistsError:
            pass
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
    run = train_wide(stall, workers=2, deterministic=True)
    assert (tmp_path / "stalled").exists()
    (tmp_path / "stalled").rmdir()  # or the next run would wait for its trainer to be killed
    assert torch.equal(weights(run), weights(train_wide(workers=2, deterministic=True)))


def test_stats_blames_slow_data_for_a_run_and_for_its_folder(train_wide, cluster, tmp_path):
    slow = """
import time
def collate(samples):
    time.sleep(0.2)
    return torch.utils.data.default_collate(samples)
del eval_data
"""
    run = train_wide(slow, mode="downpour", workers=2)
    run.export(tmp_path / "out")

    def stats(*arguments):
        environment = os.environ | {"RAINBAND_TOKEN": cluster.token}
        command = [SCRIPTS / "rainband", "stats", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    text = stats(run.id, "--address", cluster.address)
    assert text.rstrip().endswith("loading data; raise loader_workers.")
    assert text == stats(tmp_path / "out")
    report = json.loads(stats(tmp_path / "out", "--json"))
    assert sum(worker["batches"] for worker in report["workers"]) >= 16
    assert all(server["applying_seconds"] > 0 for server in report["servers"])
    assert (len(report["workers"]), len(report["servers"])) == (2, 2)
    assert report["max_staleness"] >= 1
