"""The protocol as other people's tools see it. `make test-protocol` runs these."""

import json

import rainband
from tests.support.commands import write_model
from tests.support.pages import ROOT, blocks, run_shell


def test_the_protos_pass_buf_lint():
    assert run_shell("buf lint", ROOT) == ""


def test_the_grpcurl_examples_work_through_reflection(tmp_path, monkeypatch):
    with rainband.LocalCluster(workers=1) as cluster, cluster.client() as client:
        monkeypatch.setenv("RAINBAND_ADDRESS", cluster.address)
        monkeypatch.setenv("RAINBAND_TOKEN", cluster.token)
        client.add_model("digits", write_model(tmp_path))
        output = run_shell("".join(blocks("docs/protocol.md", "sh")), tmp_path)
        run = client.run("from-grpcurl").last_seen
    assert "rainband.v1.ControlService\n" in output
    assert (run.state, run.spec["epochs"]) == ("completed", 3)
    listing = json.loads(output[output.rindex('{\n  "runs"') :])
    assert [each["id"] for each in listing["runs"]] == [run.id]
