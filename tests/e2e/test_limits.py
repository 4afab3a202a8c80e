"""The coordinator holds to the stated limits, whatever the client has or has not checked."""

import itertools

import grpc
import pytest
from grpc import StatusCode

from rainband.spec import limits
from tests.support.raw import RawRun, submit_unchecked, zipped

BUNDLE = [zipped({"model.py": ""})]
MEGABYTE = bytes(1_000_000)


def refusal(cluster, client, spec, bundle):
    """Checks that the submission leaves no run and no file."""
    before = [run.id for run in client.runs(limit=1)]
    with pytest.raises(grpc.RpcError) as caught:
        submit_unchecked(cluster, spec, bundle)
    assert [run.id for run in client.runs(limit=1)] == before
    assert not list((cluster.state / "incoming").iterdir())
    return caught.value.code(), caught.value.details()


def test_a_spec_over_1_mb(cluster, client):
    spec = {"params": {"text": "x" * limits.MAX_SPEC_BYTES}}
    code, details = refusal(cluster, client, spec, BUNDLE)
    assert code == StatusCode.RESOURCE_EXHAUSTED
    assert "over the limit of 1,000,000" in details


def test_a_bundle_over_100_mb_is_refused_before_it_ends(cluster, client):
    assert refusal(cluster, client, {}, itertools.repeat(MEGABYTE)) == (
        StatusCode.RESOURCE_EXHAUSTED,
        "the bundle is over the limit of 100,000,000 bytes",
    )


def test_a_small_bundle_that_unpacks_to_over_100_mb(cluster, client):
    bundle = zipped({f"{number}.py": MEGABYTE for number in range(101)})
    assert refusal(cluster, client, {}, [bundle]) == (
        StatusCode.RESOURCE_EXHAUSTED,
        "the bundle unpacks to 101.0 MB; the limit is 100.0 MB",
    )


@pytest.mark.parametrize(
    ("key", "limit"), [("workers", 1024), ("shards", 64), ("threads", 65_536), ("epochs", 10**12)]
)
def test_a_number_past_its_bound(cluster, client, key, limit):
    code, message = refusal(cluster, client, {key: limit + 1}, BUNDLE)
    assert code == StatusCode.INVALID_ARGUMENT
    assert message.startswith(key)
    assert str(limit) in message.replace(",", "")


def test_a_run_at_the_limits_is_queued_and_says_why(cluster, client):
    spec = {"workers": 1024, "min_workers": 1024, "shards": 64, "params": {"text": "x" * 990_000}}
    info = client.run(submit_unchecked(cluster, spec, BUNDLE).id).info()
    assert info.state == "queued"
    assert info.reason.startswith("waiting for workers: it needs 1024 and the cluster has")


def test_a_shard_that_no_server_has_the_memory_for(cluster, client):
    memory = max(node.memory for node in client.nodes())
    with RawRun(cluster.address, cluster.token, claimed=memory) as raw:
        result = raw.settle()
    assert result.state == "failed"
    assert result.failure.message.startswith("the model does not fit: cut into 2, a shard needs ")
    assert result.failure.message.endswith("add servers and raise shards")
