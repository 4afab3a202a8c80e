"""A cluster's mirror, backups, exports and starting weights, on a real S3 server."""

import psutil
import pytest
import torch

import rainband
from tests.chaos.rig import frozen
from tests.support.commands import write_model
from tests.support.lost_head import SIZES, lose_the_head
from tests.support.shards import write_shards
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(400)


def contents(s3, url):
    found = s3.store.cat(s3.store.find(url), on_error="omit")
    return b"".join(found.values())


def test_a_machine_with_no_credentials_follows_a_restored_head(s3, tmp_path, monkeypatch):
    write_shards(tmp_path / "shards", "tar", SIZES)
    data, mirror = s3.folder(), s3.folder()
    for path in (tmp_path / "shards").iterdir():
        s3.store.pipe_file(f"{data}/{path.name}", path.read_bytes())
        path.unlink()
    variables = s3.address | s3.credentials
    secrets = {"AWS_SECRET_ACCESS_KEY": variables.pop("AWS_SECRET_ACCESS_KEY")}
    data += "/*.tar"
    lose_the_head(
        tmp_path, monkeypatch, data, mirror, variables, secrets, lambda: contents(s3, mirror)
    )


def test_exports_and_backups_go_there_and_a_frozen_bucket_holds_nothing_up(s3, folder, tmp_path):
    model, options = write_model(tmp_path), {"listen": "127.0.0.1:0", "token": "ours"}
    with (
        rainband.LocalCluster(mirror=f"{folder}/mirror", **options) as cluster,
        cluster.client() as client,
    ):
        wait_for(lambda: not client.mirror().is_behind)
        with frozen([psutil.Process(s3.process.pid)]):
            run = client.submit(model, epochs=20, **{"checkpoint.interval": 2})
            assert run.wait(30).state == "completed"
            assert client.mirror().is_behind
            assert client.mirror().lag_seconds > 0
        wait_for(lambda: not client.mirror().is_behind)
        weights, exported = run.state_dict(), f"{folder}/out/model.safetensors"
        run.export(f"{folder}/out")
        with pytest.raises(rainband.StateError, match="already holds a run"):
            run.export(f"{folder}/out")
        still = client.submit(model, weights=exported, lr=1e-30, solver="sgd")
        torch.testing.assert_close(still.wait(60).state_dict(), weights)
        assert client.backup(f"{folder}/backup") == []
        key = (cluster.state / "tls/ca.key").read_bytes()
    assert key.splitlines()[1] not in contents(s3, folder)
    with (
        rainband.LocalCluster(0, 0, restore=f"{folder}/backup", **options) as cluster,
        cluster.client() as client,
    ):
        torch.testing.assert_close(client.run(run.id).state_dict(), weights)
        assert (cluster.state / "tls/ca.key").read_bytes() == key
        assert client.mirror() is None
