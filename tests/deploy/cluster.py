"""What a test asks of a deployed cluster, whatever deployed it."""

import re
import shlex

from tests.deploy.job import Job
from tests.deploy.shell import Shell
from tests.support.waiting import wait_for


def nodes(shell, role):
    """Those that are attached, by name."""
    found = shell.json("rainband", "nodes", "--json")
    return {node["name"]: node for node in found if node["role"] == role}


def invitation(admin, *flags):
    return shlex.split(admin("rainband", "invite", *flags))[-1]


def log_in(admin, host, home, *flags):
    """Gives the shell of a new user, Ada, who has nothing but her invitation."""
    shell = Shell(host, XDG_CONFIG_HOME=home)
    shell("rainband", "login", invitation(admin, "--user=ada", *flags))
    return shell


def await_joining(read_log):
    """Gives the machine's name, and what it has brought."""
    return wait_for(
        lambda: re.search(r"(\S+) has joined .*, with (.*)\n", read_log()), 300
    ).groups()


def find_pair(shell, folder, seen_as):
    """Gives a worker's name, and that of the one server that the coordinator sees beside it.

    A run with one worker and its optimizer there takes only servers on that worker's host, if there
    are any. Otherwise it takes as many as it asks for.
    """
    assert len(nodes(shell, "server")) > 1
    job = Job(folder, seen_as)
    job.submit(shell, "--workers=1", "--shards=2", "--set=mode.optimizer_on=workers")
    wait_for(lambda: job.info()["servers"], 180)
    info = job.info()
    job.open_gate()
    shell("rainband", "watch", info["id"], timeout=180)
    [worker], [server] = info["workers"], info["servers"]
    return worker, server
