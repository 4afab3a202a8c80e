"""Scripts for Accelerate, the Trainer and Lightning, which know nothing of Rainband."""

import pytest

from tests.torchrun.support import assert_same_weights, ended, reference, returned, submit

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def files_of(client, folder, script, ranks, *args):
    ended(run := submit(client, script, ranks, *args, max_restarts=0), timeout=300)
    return returned(run, folder)


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("script", ["with_accelerate.py", "with_trainer.py", "with_lightning.py"])
def test_it_gives_torchruns_weights_and_files(client, tmp_path, script, ranks):
    args = ("--devices", ranks) if "lightning" in script else ()
    ours, theirs = files_of(client, tmp_path, script, ranks, *args), reference(script, ranks)
    assert_same_weights(ours / "weights0.pt", theirs / "weights0.pt")
    for best in theirs.glob("best*.pt"):  # which each rank has loaded from rank 0's checkpoint
        assert_same_weights(ours / best.name, best)
    # Rank 0 may remove a folder before any capture has shown that it knew of it.
    assert names_in(theirs) <= names_in(ours)
    assert all("rng_state" in name for name in names_in(ours) - names_in(theirs))


@pytest.mark.parametrize("args", [("--devices", "auto"), ("--devices", 1, "--nodes", 2)], ids=str)
def test_lightning_takes_the_ranks_for_its_devices_however_they_are_given(client, tmp_path, args):
    ours = files_of(client, tmp_path, "with_lightning.py", 2, *args)
    assert_same_weights(ours / "weights0.pt", reference("with_lightning.py", 2) / "weights0.pt")
