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


def run_pod(docker, kubernetes, pod, network, folder, *more):
    """Starts the pod's container as its spec says, under the names that DNS would give it."""
    meta, spec = pod["metadata"], pod["spec"]
    [container] = spec["containers"]
    fields = {"metadata.name": meta["name"]}
    variables = {
        each["name"]: each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in container["env"]
    }
    flags = [f"--env={name}={value}" for name, value in variables.items()]
    flags += ["--read-only", "--cap-drop=ALL", f"--user={spec['securityContext']['runAsUser']}"]
    if service := spec.get("subdomain"):
        flags += [f"--network-alias={service}"]
        flags += [f"--network-alias={spec['hostname']}.{service}.{meta['namespace']}.svc"]
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    for mount in container["volumeMounts"]:
        source = folder / meta["name"] / mount["name"]
        source.mkdir(parents=True)
        source.chmod(0o777)
        if secret := volumes[mount["name"]].get("secret"):
            for name, data in read_secret(
                kubernetes, meta["namespace"], secret["secretName"]
            ).items():
                (source / name).write_bytes(data)
        flags += [f"--volume={source}:{mount['mountPath']}"]
    arguments = [
        re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], word) for word in container["args"]
    ]
    [program] = container["command"]
    flags += [f"--entrypoint={program}", f"--network={network}", f"--name={meta['name']}", *more]
    return docker("docker", "run", "--detach", *flags, container["image"], *arguments)


def read_secret(kubernetes, namespace, name):
    data = kubernetes.json("kubectl", "-n", namespace, "get", "secret", name, "-o", "json")["data"]
    return {key: base64.b64decode(value) for key, value in data.items()}
