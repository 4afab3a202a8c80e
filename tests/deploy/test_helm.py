"""The chart, against a real API server. Its pods' containers are then run by Docker."""

import base64
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from rainband.job.release import VERSION
from rainband.rpc import tokens
from tests.deploy.cluster import await_joining, find_pair, invitation, log_in, nodes
from tests.deploy.job import Job
from tests.deploy.kubernetes import containers_of, control_plane, read_secret, run_pod
from tests.deploy.shell import Shell
from tests.support.pages import ROOT
from tests.support.waiting import wait_for

CHART = ROOT / "deploy" / "helm" / "rainband"
MUTUAL = ["tls.secret=tls", "tls.workerSecret=caller"]
INVITING = ["tls.secret=tls", "tls.clientAuth=false", "tls.caKeySecret=ca"]


@pytest.fixture(scope="module")
def kubernetes():
    with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder)) as shell:
        yield shell


def install(kubernetes, namespace, *settings, count=5):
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
        return found if len(found) == count else None

    return wait_for(pods, timeout=120)


def test_gpu_and_tls_values_are_accepted_and_an_upgrade_keeps_the_token(kubernetes):
    kubernetes("helm", "lint", "--strict", CHART)
    scrapers = "networkPolicy.scrapers[0].podSelector.matchLabels.app=prometheus"
    worker = install(kubernetes, "gpu", "workers.gpu=true", *MUTUAL, scrapers)[-1]
    [container] = worker["spec"]["containers"]
    assert "fsGroup" not in worker["spec"]["securityContext"]  # it would rewrite the data's owners
    assert container["resources"]["limits"] == {"cpu": "2", "nvidia.com/gpu": "1"}
    assert (container["image"], container["args"]) == (
        f"rainband-worker:{VERSION}-cuda",
        ["--device", "cuda"],
    )
    token = read_secret(kubernetes, "gpu", "rainband-token")
    kubernetes("helm", "upgrade", "rainband", CHART, "-n", "gpu", "--set=workers.replicas=null")
    assert read_secret(kubernetes, "gpu", "rainband-token") == token


def test_an_upgrade_can_put_servers_beside_the_workers_and_open_the_cluster(kubernetes):
    # As with --reuse-values from a chart that lacked these settings.
    absent = ["servers.besideWorkers=null", "tls.caKeySecret=null", "coordinator.serviceType=null"]
    install(kubernetes, "upgrade", *absent)
    settings = ",".join([*INVITING, "servers.besideWorkers=true,coordinator.serviceType=NodePort"])
    upgrade = ["helm", "upgrade", "rainband", CHART, "-n", "upgrade", "--reuse-values"]
    assert "rainband invite" in kubernetes(*upgrade, f"--set={settings}")

    def get(kind):
        found = kubernetes.json("kubectl", "-n", "upgrade", "get", kind, "-o", "json")["items"]
        return {each["metadata"]["name"]: each["spec"] for each in found}

    assert not get("deployments")
    wait_for(lambda: {"rainband-workers-0", "rainband-workers-1"} <= get("pods").keys())
    assert get("services")["rainband-coordinator"]["type"] == "NodePort"
    _, from_clients = get("networkpolicies")["rainband-ingress"]["ingress"]
    assert {each["port"] for each in from_clients["ports"]} == {7470, 7471, 7480}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--set=tls.caKeySecret=ca,tls.clientAuth=false", "needs tls.secret"),
        ("--set=tls.caKeySecret=ca,tls.secret=tls", "tls.clientAuth=false"),
        ("--set=tls.secret=tls", "needs a tls.workerSecret"),
        ("--set=tls.secret=tls,tls.workerSecret=tls", "other than tls.secret"),
        ("--set=coordinator.serviceType=LoadBalancer", "in the clear"),
        ("--set=servers.besideWorkers=true --kube-version=1.28.0", "Kubernetes 1.29"),
    ],
)
def test_values_that_cannot_work_are_refused(flags, complaint):
    refused = Shell()("helm", "template", CHART, *flags.split(), check=False)
    assert refused.returncode == 1
    assert complaint in refused.stderr


@pytest.mark.parametrize(
    ("settings", "more"),
    [
        ([], set()),
        (MUTUAL, {"tls/ca.crt", "caller"}),
        ([*INVITING, "servers.besideWorkers=true"], {"tls/ca.crt"}),
    ],
)
def test_a_worker_mounts_neither_the_admins_token_nor_the_coordinators_key(settings, more):
    flags = ["--kube-version=1.30.0", *(f"--set={each}" for each in settings)]
    made = list(yaml.safe_load_all(Shell()("helm", "template", "r", CHART, *flags)))
    [data] = (each["data"] for each in made if each["kind"] == "Secret")
    token, for_nodes = (base64.b64decode(data[key]).decode() for key in ("token", "node-token"))
    assert for_nodes == tokens.for_nodes(token)
    [pod] = (e["spec"]["template"]["spec"] for e in made if e["metadata"]["name"] == "r-workers")
    mounted, found = {mount["name"] for mount in pod["containers"][0]["volumeMounts"]}, set()
    for secret in (v["secret"] for v in pod["volumes"] if v["name"] in mounted and "secret" in v):
        name = secret["secretName"]
        found |= {f"{name}/{item['key']}" for item in secret.get("items", ())} or {name}
    assert found == {"r-token/node-token", *more}


def make_secrets(kubernetes, namespace, folder):
    """Those that `MUTUAL` and `INVITING` name. Gives a client's variables for them."""
    hosts = ["rainband-coordinator", f"*.rainband-servers.{namespace}.svc", "127.0.0.1"]
    kubernetes("rainband", "certs", "--out", folder, *hosts)
    files = {"ca.crt": "ca.pem", "tls.crt": "node.pem", "tls.key": "node.key"}
    create = ["kubectl", "-n", namespace, "create", "secret", "generic"]
    kubernetes(*create, "tls", *(f"--from-file={key}={folder / n}" for key, n in files.items()))
    kubernetes(*create, "ca", f"--from-file={folder / 'ca.key'}")
    kubernetes("rainband", "certs", "--out", folder, "--name=caller")
    own = f"--from-file=tls.crt={folder}/caller.pem", f"--from-file=tls.key={folder}/caller.key"
    kubernetes(*create, "caller", *own)
    variables = ("RAINBAND_TLS_CA", "RAINBAND_TLS_CERT", "RAINBAND_TLS_KEY")
    return {key: folder / name for key, name in zip(variables, files.values(), strict=True)}


@contextmanager
def running(docker, kubernetes, pods, folder, **variables):
    """Gives an admin's shell, once every container would pass its readiness probe."""
    namespace = pods[0]["metadata"]["namespace"]
    with ExitStack() as stack:
        docker("docker", "network", "create", namespace)
        stack.callback(docker, "docker", "network", "rm", namespace)
        probes = []
        for pod in pods:
            more = f"--volume={folder}:/data"
            if "coordinator" in pod["metadata"]["name"]:
                more = "--publish=127.0.0.1:7470:7470"  # as kubectl port-forward does
            ids = stack.enter_context(run_pod(docker, kubernetes, pod, namespace, folder, more))
            for container, spec in zip(ids, containers_of(pod), strict=True):
                probe = spec["readinessProbe"]["grpc"]
                assert probe["service"] == "ready"  # which is what our own probe asks for
                probes.append([f"--env=RAINBAND_HEALTH=:{probe['port']}", container])
        for probe in probes:
            command = ["docker", "exec", *probe, "python", "-m", "rainband.probe"]
            wait_for(lambda command=command: docker.succeeds(*command), 180)
        token = read_secret(kubernetes, namespace, "rainband-token")["token"].decode()
        yield Shell(docker.host, RAINBAND_TOKEN=token, **variables)


@pytest.mark.parametrize("namespace", ["plain", "secure"])
def test_the_pods_commands_and_variables_make_a_cluster_that_trains(
    kubernetes, docker, folder, undisturbed, namespace
):
    pods = install(kubernetes, namespace, *(MUTUAL if namespace == "secure" else []))
    tls = make_secrets(kubernetes, namespace, folder) if namespace == "secure" else {}
    with running(docker, kubernetes, pods, folder, **tls) as admin:
        names = {pod["metadata"]["name"] for pod in pods} - {"rainband-coordinator-0"}
        assert {node["name"] for node in admin.json("rainband", "nodes", "--json")} == names
        job = Job(folder, seen_as="/data")
        job.submit(admin, "--shards", 2)
        assert len(job.advance(2, workers=2)["servers"]) == 2
        job.finish(undisturbed)


def test_workers_with_a_server_each_and_a_joined_machine_train_for_an_invited_user(
    kubernetes, docker, folder, undisturbed
):
    beside = ["servers.besideWorkers=true", "servers.replicas=0"]
    pods = install(kubernetes, "team", *INVITING, *beside, count=3)
    assert ["ca" in {v["name"] for v in pod["spec"]["volumes"]} for pod in pods] == [
        True,
        False,
        False,
    ]
    tls = make_secrets(kubernetes, "team", folder)
    with running(docker, kubernetes, pods, folder, **tls) as admin:
        assert nodes(admin, "server").keys() == {f"rainband-workers-{n}-server" for n in (0, 1)}
        worker, server = find_pair(admin, folder, "/data")
        assert server == f"{worker}-server"

        ada = log_in(admin, docker.host, folder / "ada", "--advertise=127.0.0.1")
        join = ["--network=team", f"--volume={folder}:/data", "rainband-join", invitation(admin)]
        with docker.container(*join) as container:
            assert await_joining(lambda: docker.logs(container))[1] == "1 worker and a server"
            job = Job(folder, seen_as="/data")
            job.submit(ada, "--shards", 3)
            assert len(job.advance(2, workers=3)["servers"]) == 3
            job.finish(undisturbed)
            assert job.info()["owner"] == "ada"
