"""The embedded cluster's handling of processes, with stand-ins for the three services."""

import queue

import psutil
import pytest

from rainband import LocalCluster, RainbandError

# Its last words give its working directory and the variables that reached it.
DYING = """
import json, os
names = sorted(name for name in os.environ if name.startswith("RAINBAND_"))
print("an earlier line")
print(json.dumps({"event": os.getcwd(), "exception": f"Traceback\\nOSError: {names}"}))
raise SystemExit(1)
"""
STEADY = "import os; os.read(0, 1)"


@pytest.fixture
def services(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name in ("coordinator", "ps", "worker"):
        (tmp_path / f"rainband_{name}.py").write_text(STEADY)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.mark.usefixtures("services")
def test_a_child_that_cannot_start_is_reported_in_its_own_words(tmp_path, monkeypatch):
    monkeypatch.setenv("RAINBAND_TLS_CA", "not-for-the-children.pem")
    (tmp_path / "rainband_ps.py").write_text(DYING)
    with pytest.raises(RainbandError) as caught:
        LocalCluster()
    assert str(caught.value) == f"server-0 did not start: {tmp_path}: OSError: ['RAINBAND_TOKEN']"


@pytest.mark.usefixtures("services")
def test_a_start_that_takes_too_long_names_who_is_missing():
    with pytest.raises(RainbandError, match="coordinator, worker-0 did not start within"):
        LocalCluster(servers=0, start_timeout=0.1)


@pytest.mark.usefixtures("services")
def test_a_child_that_dies_is_started_again(monkeypatch):
    monkeypatch.setattr(LocalCluster, "_list_ready", lambda cluster, _: cluster.pids)
    notices = queue.SimpleQueue()
    with LocalCluster(on_notice=notices.put) as cluster:
        first = cluster.pids
        for name in ("server-0", "worker-0"):  # by the second notice, the first is back
            psutil.Process(first[name]).kill()
            assert notices.get(timeout=30).startswith(f"{name} died: killed by signal 9")
        assert cluster.pids["server-0"] != first["server-0"]
        assert cluster.pids["coordinator"] == first["coordinator"]
