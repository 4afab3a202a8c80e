"""A Docker engine of our own, and the CPU images, built without any registry."""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import links
from rainband.job.release import VERSION
from tests.deploy.shell import Shell
from tests.support.pages import ROOT, page
from tests.support.waiting import wait_for

_CACHE = ROOT / "build" / "deploy"
"""The base image's files and the engine's layers, which take minutes to make."""


class Docker(Shell):
    host: links.Host
    neighbour: links.Host
    """Another machine on the network that the engine's `host` is on."""

    @classmethod
    @contextmanager
    def start(cls):
        with ExitStack() as stack:
            host, neighbour = stack.enter_context(links.network(2, name="docker"))
            run = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rb-")))
            # The engine leaves this mounted once a container has had the host's network.
            stack.callback(Shell(), "umount", run / "netns" / "default", check=False)
            socket = f"unix://{run}/docker.sock"
            docker = cls(
                host, DOCKER_HOST=socket, DOCKER_BUILDKIT="1", DOCKER_CONFIG=run / "config"
            )
            docker.host, docker.neighbour = host, neighbour
            # The engine's own client, since another that is on PATH may lack BuildKit.
            (run / "docker").symlink_to(Path(shutil.which("dockerd")).parents[1] / "bin" / "docker")
            docker.variables["PATH"] = f"{run}{os.pathsep}{docker.variables['PATH']}"
            _CACHE.mkdir(parents=True, exist_ok=True)
            places = [
                "--data-root",
                _CACHE / "engine",
                "--exec-root",
                run,
                "--pidfile",
                run / "pid",
            ]
            stack.enter_context(
                docker.daemon(run / "dockerd.log", "dockerd", "-H", socket, *places)
            )
            wait_for(lambda: docker.succeeds("docker", "info"))
            yield docker

    @contextmanager
    def container(self, *words):
        """Gives the id of one that `docker run` has started with these."""
        container = self("docker", "run", "--detach", *words)
        try:
            yield container
        finally:
            print(self.logs(container)[-3000:])
            self("docker", "rm", "--force", container)

    def logs(self, container):
        done = self("docker", "logs", container, check=False)
        return f"{done.stdout}{done.stderr}"

    def exit_codes(self, *containers):
        return [each["State"]["ExitCode"] for each in self.json("docker", "inspect", *containers)]

    def build_images(self):
        if not self.succeeds("docker", "image", "inspect", "rainband-base"):
            self._make_base()
        self._download_wheels()
        for target in ("coordinator", "ps", "worker", "join", "client"):
            tags = ["-t", f"rainband-{target}", "-t", f"rainband-{target}:{VERSION}"]
            arguments = ["--build-arg", "BASE=rainband-base", "--build-arg", "OFFLINE=1"]
            file = ROOT / "deploy" / "Dockerfile"
            self("docker", "build", "-f", file, "--target", target, *tags, *arguments, ROOT)

    def _download_wheels(self):
        """Unless they were downloaded for the same requirements."""
        folder, stamp = ROOT / "deploy" / "wheels", _CACHE / "requirements"
        requirements = page("pyproject.toml") + page("constraints.txt")
        if any(folder.glob("*.whl")) and stamp.exists() and stamp.read_text() == requirements:
            return
        # For the base's Python, which need not be ours.
        python = self("docker", "run", "--rm", "rainband-base", "python3", "-V").split()[1]
        wheels = ["--dest", folder, "--only-binary=:all:"]
        download = [sys.executable, "-m", "pip", "download", "--python-version", python, *wheels]
        wanted = ["hatchling", f"{ROOT}[bayesian,tensorboard]"]
        Shell()(*download, "-c", ROOT / "constraints.txt", *wanted)
        stamp.write_text(requirements)

    def _make_base(self):
        tree = _CACHE / "base"
        shutil.rmtree(tree, ignore_errors=True)
        Shell()("debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", tree)
        self("bash", "-c", f"tar -C '{tree}' -c . | docker import - rainband-base")
        shutil.rmtree(tree)
