"""CPU and memory limits, read from made-up cgroup trees."""

from pathlib import Path

import psutil
import pytest

from rainband.node import machine

V1 = "5:memory:/pod/job\n3:cpu,cpuacct:/pod/job\n2:cpuset:/other\n0::/"
V2 = "0::/pod/job"
MIB = 2**20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Puts this process in the given cgroups, on a machine with 8 CPUs."""

    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    read, moved = machine._text, {Path("/proc/self/cgroup"): tmp_path / "membership"}
    monkeypatch.setattr(machine, "_text", lambda path: read(moved.get(path, path)))
    monkeypatch.setattr(machine, "_affinity", lambda: list(range(8)))
    return make


def v1_quota(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        pytest.param("", {}, 8, id="no cgroups"),
        pytest.param(V2, {"pod/job/cpu.max": "max 100000"}, 8, id="v2 unlimited"),
        pytest.param(V2, {"pod/job/cpu.max": "125000 50000"}, 2, id="v2 rounds down"),
        pytest.param(V2, {"pod/job/cpu.max": "10000 100000"}, 1, id="v2 at least one"),
        pytest.param(V2, {"pod/job/cpu.max": "6400000 100000"}, 8, id="v2 above the machine"),
        pytest.param(V2, {"pod/job/cpu.max": "6 1", "pod/cpu.max": "3 1"}, 3, id="v2 parent"),
        pytest.param(V2, {"pod/other/cpu.max": "1 1"}, 8, id="v2 sibling"),
        pytest.param("0::/", {"cpu.max": "200000 100000"}, 2, id="v2 container"),
        pytest.param(V1, v1_quota("pod/job", -1), 8, id="v1 unlimited"),
        pytest.param(V1, v1_quota("pod/job", 400_000), 4, id="v1"),
        pytest.param(V1, v1_quota("other", 100_000), 8, id="v1 cpuset is not cpu"),
        pytest.param(V1, v1_quota(".", 300_000), 3, id="v1 container"),
    ],
)
def test_cpus(cgroups, membership, files, cpus):
    assert machine.available_cpus(cgroups(membership, files)) == cpus


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("", {}, None),
        (V2, {"pod/job/memory.max": "max"}, None),
        (V2, {"pod/job/memory.max": 64 * MIB, "pod/memory.max": 32 * MIB}, 32 * MIB),
        (V1, {"memory/pod/job/memory.limit_in_bytes": 2**63 - 4096}, None),
        (V1, {"memory/pod/job/memory.limit_in_bytes": 64 * MIB}, 64 * MIB),
    ],
)
def test_memory(cgroups, membership, files, limit):
    expected = limit or psutil.virtual_memory().total
    assert machine.available_memory(cgroups(membership, files)) == expected
