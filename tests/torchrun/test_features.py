"""What else of `torch.distributed` scripts use, against torchrun itself."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.torchrun.support import assert_same_weights, ended, returned, submit, under_torchrun

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
OWN_HOOKS = ["fp16_hook", "power_sgd"]
FEATURES = [
    *("plain", "loader_processes", "shared_statistics", "unused_parameters", "uneven_inputs"),
    *(*OWN_HOOKS, "zero", "fsdp2", "distributed_checkpoint", "compiled"),
]
COMPRESSED = [*OWN_HOOKS, "plain", "unused_parameters", "uneven_inputs", "zero", "compiled"]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return under_torchrun("features.py", 2, tmp_path_factory.mktemp("torchrun"), *FEATURES)


def files_of(client, folder, features, **keys):
    ended(run := submit(client, "features.py", 2, *features, max_restarts=0, **keys), timeout=300)
    return returned(run, folder)


def test_each_gives_torchruns_weights(client, theirs, tmp_path):
    ours = files_of(client, tmp_path, FEATURES)
    for name in FEATURES:
        assert_same_weights(ours / f"{name}1.pt", theirs / f"{name}1.pt")
    for name, folder in (("ours", ours), ("theirs", theirs)):  # it has a part from each rank
        dcp_to_torch_save(folder / "sharded", tmp_path / name)
    assert_same_weights(tmp_path / "ours", tmp_path / "theirs")


def test_compression_gives_way_to_the_scripts_own_hook_alone(client, theirs, tmp_path):
    ours = files_of(client, tmp_path, COMPRESSED, compression="int8")
    for name in COMPRESSED:
        assert_same_weights(ours / f"{name}0.pt", ours / f"{name}1.pt", tolerance=0)
        pairs = zip(*(torch.load(folder / f"{name}0.pt") for folder in (ours, theirs)), strict=True)
        gap = max((one - other).abs().max() for one, other in pairs)
        assert gap < 1e-6 if name in OWN_HOOKS else 1e-6 < gap < 2e-3, name
