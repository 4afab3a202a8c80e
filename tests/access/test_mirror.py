"""`--mirror` and `--restore`, with a folder for the bucket."""

import shutil

import pytest
import torch

import rainband
from tests.support.commands import write_model
from tests.support.lost_head import SIZES, lose_the_head
from tests.support.shards import write_shards
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]


def contents(folder):
    """Of a mirror that may be changing."""
    while True:
        try:
            return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        except FileNotFoundError:
            continue


def test_the_machines_follow_a_restored_head_with_their_steps(tmp_path, monkeypatch):
    data, mirror = f"file://{write_shards(tmp_path / 'shards', 'tar', SIZES)}", tmp_path / "mirror"
    secrets = {"HF_TOKEN": "hf_0123456789"}
    lose_the_head(
        tmp_path, monkeypatch, data, f"file://{mirror}", {}, secrets, lambda: contents(mirror)
    )


def test_a_mirror_that_is_absent_holds_nothing_up_and_catches_up(tmp_path):
    (bucket := tmp_path / "bucket").write_text("not a folder")
    with (
        rainband.LocalCluster(1, 1, mirror=bucket / "mirror") as cluster,
        cluster.client() as client,
    ):
        first, second = (client.submit(write_model(tmp_path), seed=seed) for seed in (1, 2))
        assert first.wait(60).state == second.wait(60).state == "completed"
        assert (client.mirror().lag_seconds, "cannot" in client.mirror().fault) == (None, True)
        bucket.unlink()
        wait_for(lambda: not client.mirror().is_behind)
        weights = first.state_dict()
        second.delete()
        wait_for(lambda: not client.mirror().is_behind)
        assert (client.mirror().lag_seconds, client.mirror().fault) == (0, "")
        assert not any(path.is_file() for path in bucket.glob(f"mirror/runs/{second.id}/**/*"))
    shutil.copytree(bucket, tmp_path / "before")

    with (
        rainband.LocalCluster(0, 0, mirror=bucket / "mirror") as stranger,
        stranger.client() as client,
    ):
        assert "the mirror of another head" in wait_for(lambda: client.mirror().fault)
    assert sorted(contents(bucket)) == sorted(contents(tmp_path / "before"))

    for _ in range(2):  # as a service's command is run again
        with (
            rainband.LocalCluster(0, 0, tmp_path / "state", restore=bucket / "mirror") as cluster,
            cluster.client() as client,
        ):
            assert [run.id for run in client.runs()] == [first.id]
            torch.testing.assert_close(client.run(first.id).state_dict(), weights, rtol=0, atol=0)
            wait_for(lambda: not client.mirror().is_behind)


def test_a_folder_with_other_files_is_neither_a_mirror_nor_restored_into(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/precious").touch()
    with rainband.LocalCluster(0, 0, mirror=tmp_path) as cluster, cluster.client() as client:
        assert "it holds other files" in wait_for(lambda: client.mirror().fault)
        client.backup(f"file://{tmp_path}/backup")
    assert (tmp_path / "runs/precious").exists()
    with pytest.raises(rainband.SpecError, match="--restore needs a new or an empty --state"):
        rainband.LocalCluster(0, 0, tmp_path / "runs", restore=tmp_path / "backup")
    with pytest.raises(rainband.SpecError, match="no mirror or whole backup"):
        rainband.LocalCluster(0, 0, restore=tmp_path / "runs")
