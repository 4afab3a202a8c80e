"""The work of reading and writing a spec grows in step with its size."""

import builtins
import json
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import pytest

from rainband.convert.formats import convert
from rainband.spec import RunSpec, load_spec, parse_setting
from rainband.spec.sweep import make_sweep


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").touch()


def saved(name, text):
    Path(name).write_text(text)
    return name


def items(pattern, count):
    return ",".join(pattern.replace("#", str(n + 1)) for n in range(count))


def in_a_file(value, name="run.yaml"):
    return load_spec(saved(name, f'{{"model": "m.py", "params": {{"x": {value}}}}}'))


def in_a_flag(setting):
    return load_spec("m.py", dict([parse_setting(setting)]))


def work(action):
    """Calls made and bytes allocated. Scans by `all` and `any` count a call for each item."""
    calls = allocated = held = 0

    def count(*_):
        nonlocal calls, allocated, held
        now, peak = tracemalloc.get_traced_memory()
        calls, allocated, held = calls + 1, allocated + max(peak - held, 0), now
        tracemalloc.reset_peak()

    with pytest.MonkeyPatch.context() as patch:
        for scan in (all, any):
            patch.setattr(builtins, scan.__name__, lambda of, scan=scan: scan(each for each in of))
        tracemalloc.start()
        sys.setprofile(count)
        try:
            action()
        finally:
            sys.setprofile(None)
            tracemalloc.stop()
    return calls, allocated


SOLVER = "base_lr: 0.1 lr_policy: 'multistep' gamma: 0.1 "
OF_SIZE = {
    "list": lambda n: in_a_file(f"[{items('#', n)}]"),
    "mapping": lambda n: in_a_file(f"{{{items('k#: a', n)}}}"),
    "merges": lambda n: in_a_file(f"{{<<: [{items('{k#: a}', n)}]}}"),
    "json": lambda n: in_a_file(json.dumps([0.5] * n), "run.json"),
    "list in a flag": lambda n: in_a_flag(f"params.x=[{items('#', n)}]"),
    "mapping in a flag": lambda n: in_a_flag(f"params={{{items('k#: a', n)}}}"),
    "swept keys": lambda n: make_sweep(
        {"model": "m.py", "sweep": {"space": {f"params.k{k}": [1] for k in range(n)}}}, {}
    ),
    "prototxt": lambda n: convert(saved("s.prototxt", SOLVER + items("stepvalue: # ", n))),
    "writing": lambda n: RunSpec(model="m.py", params={"x": [1] * n}).to_yaml(),
}


@pytest.mark.long
@pytest.mark.parametrize("action", OF_SIZE.values(), ids=OF_SIZE)
def test_eight_times_the_items_take_about_eight_times_the_work(action):
    action(2)  # caches are filled once
    counts = [work(partial(action, size)) for size in (2, 52, 402)]
    for fixed, small, large in zip(*counts, strict=True):
        assert large - fixed < 11 * (small - fixed)


def test_the_largest_files_do_not_make_a_pattern_backtrack():
    """A pattern's steps cannot be counted, but a quadratic one would need hours for these."""
    assert convert(saved("s.prototxt", f"base_lr: 0.1\n{'a' * 900_000}: 1")).keys["solver"]
    assert convert(saved("mode.yaml", "type: elastic" + "\n" * 900_000)).keys["mode"]
