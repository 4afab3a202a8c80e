"""What the console says of real runs."""

from tests.support.commands import write_model
from tests.support.web import request


def test_weights_that_early_stopping_kept_are_named_for_their_own_step(rig, client, cli, tmp_path):
    keys = {"epochs": 100, "lr": 0, "eval": {"interval": 2}, "early_stopping": {"patience": 1}}
    run = client.submit(write_model(tmp_path), name="early", **keys).wait(60)
    assert run.best_step == 2 < run.steps < 100
    admin = {"Authorization": f"Bearer {rig.cluster.token}"}
    response = request(rig.cluster.console_link(), f"/runs/{run.id}/weights", **admin)
    assert response.headers["Content-Disposition"].endswith("early-step-2.safetensors")
    assert cli("export early --out out").err == "early stopping kept the weights of step 2\n"
