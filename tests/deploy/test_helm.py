"""The chart, against a real API server. Its pods' containers are then run by Docker."""

import json
import tempfile
from pathlib import Path

import pytest

from tests.deploy.job import Job
from tests.deploy.kubernetes import control_plane, read_secret, run_pod
from tests.support.pages import ROOT
from tests.support.waiting import wait_for

CHART = ROOT / "deploy" / "helm" / "rainband"


@pytest.fixture(scope="module")
def kubernetes():
    with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder)) as shell:
        yield shell


def install(kubernetes, namespace, *settings):
    """Gives the pods, which have passed the strictest level of Pod Security."""
    values = ["rainband", CHART, "-n", namespace, *(f"--set={each}" for each in settings)]
    kubectl = ["kubectl", "-n", namespace]
    kubernetes("kubectl", "create", "namespace", namespace)
    kubernetes(
        "kubectl", "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    manifests = kubernetes("helm", "template", *values)
    check = [*kubectl, "apply", "--validate=strict", "--dry-run=server", "-f", "-"]
    assert kubernetes(*check, input=manifests).count("created") == 7
    misspelt = kubernetes(
        *check, input=manifests.replace("readinessProbe", "readyProbe"), check=False
    )
    assert "unknown field" in misspelt.stderr
    kubernetes("helm", "install", *values)

    def pods():
        found = kubernetes.json(*kubectl, "get", "pods", "-o", "json")["items"]
        return found if len(found) == 5 else None

    return wait_for(pods, timeout=120)


def test_gpu_and_tls_values_are_accepted_and_an_upgrade_keeps_the_token(kubernetes):
    kubernetes("helm", "lint", "--strict", CHART)
    scrapers = "networkPolicy.scrapers[0].podSelector.matchLabels.app=prometheus"
    worker = install(kubernetes, "gpu", "workers.gpu=true", "tls.secret=tls", scrapers)[-1]
    [container] = worker["spec"]["containers"]
    assert "fsGroup" not in worker["spec"]["securityContext"]  # it would rewrite the data's owners
    assert container["resources"]["limits"] == {"cpu": "2", "nvidia.com/gpu": "1"}
    assert (container["image"], container["args"]) == (
        "rainband-worker:0.2.0-cuda",
        ["--device", "cuda"],
    )
    token = read_secret(kubernetes, "gpu", "rainband-token")
    kubernetes("helm", "upgrade", "rainband", CHART, "-n", "gpu", "--set=workers.replicas=null")
    assert read_secret(kubernetes, "gpu", "rainband-token") == token


@pytest.mark.parametrize("namespace", ["plain", "secure"])
def test_the_pods_commands_and_variables_make_a_cluster_that_trains(
    kubernetes, docker, folder, undisturbed, monkeypatch, request, namespace
):
    pods = install(kubernetes, namespace, *(["tls.secret=tls"] if namespace == "secure" else []))
    client = {
        "RAINBAND_TOKEN": read_secret(kubernetes, namespace, "rainband-token")["token"].decode()
    }
    if namespace == "secure":
        hosts = ["rainband-coordinator", "*.rainband-servers.secure.svc", "127.0.0.1"]
        kubernetes("rainband", "certs", "--out", folder, *hosts)
        files = {"ca.crt": "ca.pem", "tls.crt": "node.pem", "tls.key": "node.key"}
        sources = (f"--from-file={key}={folder / name}" for key, name in files.items())
        kubernetes("kubectl", "-n", namespace, "create", "secret", "generic", "tls", *sources)
        for variable, name in zip(("CA", "CERT", "KEY"), files.values(), strict=True):
            client[f"RAINBAND_TLS_{variable}"] = folder / name
    monkeypatch.setattr(docker, "variables", docker.variables | client)

    docker("docker", "network", "create", namespace)
    request.addfinalizer(lambda: docker("docker", "network", "rm", namespace))
    for pod in pods:
        is_coordinator = "coordinator" in pod["metadata"]["name"]
        more = ["--publish=127.0.0.1:7470:7470"] if is_coordinator else [f"--volume={folder}:/data"]
        name = run_pod(docker, kubernetes, pod, namespace, folder, *more)
        request.addfinalizer(lambda name=name: docker("docker", "rm", "--force", name))
        request.addfinalizer(
            lambda name=name: print(docker("docker", "logs", name, check=False).stderr)
        )
    names = {pod["metadata"]["name"] for pod in pods}
    for name in names:  # it asks on the port, and for the service, that the readiness probe names
        wait_for(
            lambda n=name: docker.succeeds("docker", "exec", n, "python", "-m", "rainband.probe"),
            180,
        )
    assert {json.dumps(pod["spec"]["containers"][0]["readinessProbe"]["grpc"]) for pod in pods} == {
        '{"port": 7472, "service": "ready"}'
    }
    nodes = docker.json("rainband", "nodes", "--json")
    assert {node["name"] for node in nodes} == names - {"rainband-coordinator-0"}

    job = Job(folder, seen_as="/data")
    job.submit(docker, "--shards", 2)
    assert len(job.advance(2, workers=2)["servers"]) == 2
    job.finish(undisturbed)
