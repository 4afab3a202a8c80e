"""A real API server and controller manager, and a stand-in for the kubelet that they lack."""

import base64
import re
from contextlib import ExitStack, contextmanager

from benchmarks import links
from rainband.rpc.certificates import issue
from tests.deploy.shell import Shell
from tests.support.waiting import wait_for


@contextmanager
def control_plane(folder):
    """Gives a shell whose `kubectl` and `helm` reach it."""
    with ExitStack() as stack:
        [host] = stack.enter_context(links.network(1, name="kubernetes"))
        shell = Shell(host, KUBECONFIG=folder / "kubeconfig", HOME=folder)
        ca, _, certificate, key = issue(folder / "api", "api", ["127.0.0.1"])
        (folder / "users.csv").write_text("secret,admin,1,system:masters\n")
        shell(
            "kubectl",
            "config",
            "set-cluster",
            "test",
            "--server=https://127.0.0.1:6443",
            f"--certificate-authority={ca}",
        )
        shell("kubectl", "config", "set-credentials", "admin", "--token=secret")
        shell("kubectl", "config", "set-context", "test", "--cluster=test", "--user=admin")
        shell("kubectl", "config", "use-context", "test")

        def start(program, **flags):
            words = (f"--{name.replace('_', '-')}={value}" for name, value in flags.items())
            stack.enter_context(shell.daemon(folder / f"{program}.log", program, *words))

        start("etcd", data_dir=folder / "etcd")
        start(
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            advertise_address=host.address,
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "users.csv",
            service_account_issuer="test",
            service_account_key_file=certificate,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
        )
        wait_for(lambda: shell.succeeds("kubectl", "get", "--raw", "/readyz"), timeout=120)
        start(
            "kube-controller-manager",
            kubeconfig=folder / "kubeconfig",
            leader_elect="false",
            secure_port=0,
        )
        yield shell


def containers_of(pod):
    """Sidecars first, as a kubelet starts them."""
    sidecars = pod["spec"].get("initContainers", [])
    assert all(each["restartPolicy"] == "Always" for each in sidecars)
    return [*sidecars, *pod["spec"]["containers"]]


@contextmanager
def run_pod(docker, kubernetes, pod, network, folder, *more):
    """Starts the pod's containers as its spec says, under the names that DNS would give it.

    Gives their ids, in the order of `containers_of`.
    """
    meta, spec = pod["metadata"], pod["spec"]
    place = [f"--network={network}", *(f"--network-alias={n}" for n in _names(kubernetes, pod))]
    volumes = {}
    for volume in spec["volumes"]:
        volumes[volume["name"]] = source = folder / meta["name"] / volume["name"]
        source.mkdir(parents=True)
        source.chmod(0o777)
        if secret := volume.get("secret"):
            files = read_secret(kubernetes, meta["namespace"], secret["secretName"])
            for item in secret.get("items") or ({"key": key, "path": key} for key in files):
                (source / item["path"]).write_bytes(files[item["key"]])
    limits = ["--read-only", "--cap-drop=ALL", f"--user={spec['securityContext']['runAsUser']}"]
    with ExitStack() as stack:
        started = []
        for container in containers_of(pod):
            words = _command(container, {"metadata.name": meta["name"]}, volumes)
            started.append(stack.enter_context(docker.container(*limits, *place, *more, *words)))
            place = [f"--network=container:{started[0]}"]
            if spec["shareProcessNamespace"]:
                place += [f"--pid=container:{started[0]}"]
        yield started


def _names(kubernetes, pod):
    """A pod has a name in a Service's domain only if that Service selects it."""
    meta, spec = pod["metadata"], pod["spec"]
    if not (service := spec.get("subdomain")):
        return []
    get = ["kubectl", "-n", meta["namespace"], "get", "service", service, "-o", "json"]
    assert kubernetes.json(*get)["spec"]["selector"].items() <= meta["labels"].items()
    return [service, f"{spec['hostname']}.{service}.{meta['namespace']}.svc"]


def _command(container, fields, volumes):
    variables = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)

    for each in container["env"]:
        text = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        variables[each["name"]] = expand(text)
    [program] = container["command"]
    return [
        *(f"--env={name}={value}" for name, value in variables.items()),
        *(f"--volume={volumes[m['name']]}:{m['mountPath']}" for m in container["volumeMounts"]),
        f"--entrypoint={program}",
        container["image"],
        *map(expand, container["args"]),
    ]


def read_secret(kubernetes, namespace, name):
    data = kubernetes.json("kubectl", "-n", namespace, "get", "secret", name, "-o", "json")["data"]
    return {key: base64.b64decode(value) for key, value in data.items()}
