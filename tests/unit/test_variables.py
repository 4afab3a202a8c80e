"""What a loop has changed in its variables reaches another worker, as it was."""

import textwrap

import pytest
import torch

from rainband import ModelError
from rainband.trainer.model.kept import Kept
from rainband.trainer.variables.held import Variables
from rainband.trainer.variables.parts import Anatomy
from rainband.trainer.variables.scopes import OwnCode
from rainband.trainer.variables.travelling import TravellingVariables

OPENING = """
import collections, copy, dataclasses, datetime, enum, os, pathlib, random, time, types
import numpy as np, torch

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
Pair = collections.namedtuple("Pair", "a b")
Phase = enum.Enum("Phase", "WARM COLD")

@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    score: float

class Cached(torch.utils.data.Dataset):
    def __init__(self):
        self.cache, self.level = {}, 0
        self.samples = [(torch.full([999], n), n) for n in range(300)]

class Picky:
    def __setstate__(self, state):
        self.rule = state["rule"].__name__
"""


class Worker:
    """A script that has come as far as its loop."""

    def __init__(self, folder, setup):
        self.names = {"__name__": "__main__", "folder": folder}
        self.names |= {"OwnCode": OwnCode, "Anatomy": Anatomy, "Variables": Variables}
        live = "lambda: dict([*model.named_parameters(), *model.named_buffers()])"
        self.run(f"{OPENING}\n{textwrap.dedent(setup)}")
        held = self[f"Variables(Anatomy(OwnCode(folder), model), {{}}, {live})"]
        self.travelling = TravellingVariables(held, is_replica=False)
        self.kept = Kept(torch.device("cpu"))
        self.kept.add("variables", self.travelling)

    def run(self, code):
        exec(textwrap.dedent(code), self.names)
        return self

    def __getitem__(self, expression):
        return eval(expression, self.names)


@pytest.fixture
def travel(tmp_path):
    def travel(setup, loop, joiner_did=""):
        first, joiner = Worker(tmp_path, setup), Worker(tmp_path, setup).run(joiner_did)
        first.run(loop).travelling.is_used = True
        joiner.kept.decode(first.kept.encode())
        return first, joiner

    return travel


@pytest.mark.parametrize(
    "value",
    [
        "(1, 2.5, float('inf'), 'text', None, True, b'\\xff', 1j, range(3), slice(1, None))",
        "{1: [2, {3}], (4, 5): frozenset([6])}",
        "collections.deque([1, 2], maxlen=2), collections.Counter('aab')",
        "collections.defaultdict(list, a=[1]), collections.OrderedDict(b=1, a=2)",
        "Pair(1, 2), Record(0.5), Phase.COLD, types.SimpleNamespace(a=1)",
        "pathlib.Path('best.pt'), datetime.datetime(2020, 1, 2), datetime.timedelta(3)",
        "np.float32(0.1), np.arange(3), np.bool_(True), torch.float16, torch.device('cpu')",
        "torch.ones(2, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(1)), torch.Size([2])",
    ],
)
def test_a_new_value_arrives_as_it_was(travel, value):
    first, joiner = travel("", f"value = {value}")
    assert repr(joiner["value"]) == repr(first["value"])


@pytest.mark.parametrize(
    ("setup", "loop", "holds"),
    [
        ("a = []; b = {'a': a}", "a.append(1)", "a == [1] and b['a'] is a"),
        ("", "a = [1]; b = [a, a]; a.append(b)", "b[0] is b[1] is a and a[1] is b"),
        (
            "a = {'x': 1, 'y': 2}; gone = 1",
            "del a['x'], gone",
            "a == {'y': 2} and 'gone' not in dir()",
        ),
        ("a = [0, 0]; b = {1}", "a[1] += 2; b.add(2)", "a == [0, 2] and b == {1, 2}"),
        ("a = torch.zeros(10**6); b = a", "a.data += 1", "b is a and a.sum() == 10**6"),
        ("a = torch.zeros(10**6)", "a[5] = 1", "a.sum() == 1"),
        ("a = np.zeros(9)", "a[5] = 1", "a.sum() == 1"),
        ("a = {p: 0 for p in model.parameters()}", "a[model[0].bias] = 1", "a[model[0].bias] == 1"),
        ("", "a = model.state_dict()", "a['0.bias'].data_ptr() == model[0].bias.data_ptr()"),
        (
            "",
            "a = copy.deepcopy(model); a[0].bias.data.fill_(7)",
            "a.eval()[0](torch.zeros(2)).sum() == 14",
        ),
        (
            "",
            "model.eval(); model[0].requires_grad_(False)",
            "not (model[1].training or model[0].bias.requires_grad)",
        ),
        ("def f(seen=[]): return seen", "f().append(1); f.calls = 2", "(f(), f.calls) == ([1], 2)"),
        ("", "a = random.Random(1); a.random(); b = copy.copy(a).random()", "a.random() == b"),
        (
            "data = Cached()",
            "data.cache[0] = 1; data.level = 2",
            "(data.cache, data.level) == ({}, 2)",
        ),
        (
            "data = Cached()",
            "data.samples.reverse(); data.samples[0] = None, -1",
            "[label for _, label in data.samples[:2]] == [-1, 298]",
        ),
        ("", "a = Picky(); a.rule = lambda: 1; b = 2", "b == 2 and 'stayed' in repr(a)"),
        ("", "__compiled_fn = {}", "'__compiled_fn' not in dir()"),
        ("log = None", "log = open(os.devnull); log.close()", "log is None"),
    ],
)
def test_a_change_is_made_in_place(travel, setup, loop, holds):
    assert travel(setup, loop)[1][holds]


def test_what_a_worker_has_changed_itself_is_put_back(travel):
    _, joiner = travel("waited, seen = 0, []", "pass", joiner_did="waited = 2; seen.append(1)")
    assert joiner["waited, seen"] == (0, [])


def test_what_has_not_changed_does_not_travel(travel):
    first, _ = travel("data = torch.ones(10**6), [0.5] * 10**5, np.ones(10**6)", "part = data[0]")
    assert len(first.kept.encode()) < 1_000


def test_samples_that_are_shuffled_do_not_travel(travel):
    first, _ = travel("data = Cached()", "random.shuffle(data.samples)")
    assert len(first.kept.encode()) < 3_000


def test_a_small_change_to_a_large_tensor_is_passed_on_by_a_worker_that_joined(travel, tmp_path):
    _, joiner = travel(setup := "a = torch.zeros(10**6)", "a[5] = 1")
    (third := Worker(tmp_path, setup)).kept.decode(joiner.kept.encode())
    assert third["a.sum()"] == 1


def test_a_timer_of_another_machine_stays_there(travel, tmp_path):
    first, joiner = (Worker(tmp_path, "since = time.perf_counter()") for _ in range(2))
    own, state = joiner["since"], first.run("since = time.time()").travelling.state_dict()
    state["changes"] = state["changes"].replace(repr(first["since"]), "-1.5")
    joiner.travelling.load_state_dict(state)
    assert joiner["since"] == own


def test_a_score_that_looks_like_a_timer_travels(travel):
    first, joiner = travel("best = time.monotonic()", "best -= 1e-3")
    assert joiner["best"] == first["best"]


@pytest.mark.parametrize(
    ("setup", "loop", "use", "kind"),
    [
        ("stream = iter(range(9))", "next(stream)", "next(stream)", "range_iterator"),
        ("stream = None", "stream = lambda: 1", "stream()", "function"),
        (
            "stream = []",
            "stream.append(np.random.default_rng())",
            "stream[0].random()",
            "Generator",
        ),
    ],
)
def test_what_cannot_travel_is_refused_by_name_if_it_is_used(travel, setup, loop, use, kind):
    first, joiner = travel(f"{setup}; count = 0", f"{loop}; count = 1")
    assert first.travelling.names() == ({"count"}, {"stream"})
    assert joiner["count"] == 1
    with pytest.raises(ModelError, match=f"stream holds a {kind}, which cannot travel"):
        joiner[use]


def test_a_state_can_call_nothing_of_its_own_choice(tmp_path):
    worker = Worker(tmp_path, "import argparse; reader = argparse.FileType('w')")
    made = '["made", 0, "%s", false, ["%s"], [], [], null]'
    for name in ("builtins:open", "argparse:FileType"):
        changes = f'[[["__main__"], ["x"], {made % (name, tmp_path / "made")}, true, false]]'
        worker.travelling.load_state_dict({"epoch": None, "changes": changes, "arrays": []})
        assert "stayed on another worker" in repr(worker["x"])
