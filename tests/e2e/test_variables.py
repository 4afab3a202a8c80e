"""A script's variables, epochs, evaluations and GradScaler, when workers share its batches."""

import json
import re
import runpy

import pytest
import torch

from tests.support.scripts import as_a_trainer, write_script


@pytest.fixture
def python(tmp_path, monkeypatch):
    def python(code):
        monkeypatch.chdir(tmp_path)
        with as_a_trainer():
            return runpy.run_path(str(write_script(tmp_path, code)), run_name="__main__")

    return python


@pytest.fixture
def share(client, tmp_path):
    def share(code, workers=3, **keys):
        script = write_script(tmp_path, code)
        run = client.submit(script, script=True, workers=workers, min_workers=workers, **keys)
        return run, run.wait(timeout=60)

    return share


def printed(run, start):
    return [event.text.removeprefix(start) for event in run.logs() if event.text.startswith(start)]


SCALED = """
frozen = nn.Parameter(torch.ones(1, dtype=torch.float16), requires_grad=False)
optimizer.param_groups[0]["params"].insert(0, frozen)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**29, growth_interval=3)
def loss_of(inputs, labels):
    with torch.autocast("cpu", torch.float16):
        return F.cross_entropy(model(inputs), labels)
def update():
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""


def test_a_gradscaler_skips_and_scales_as_in_a_plain_loop(python, share):
    """Its first 12 steps overflow. A step is one batch, so two of the workers have none."""
    plain = python(
        SCALED
        + """
losses = []
for inputs, labels in [*torch.utils.data.DataLoader(data, 8)] * 3:
    scaler.scale(loss := loss_of(inputs, labels)).backward()
    losses.append(loss.item())
    update()
"""
    )
    run, result = share(
        SCALED
        + """
run = rainband.prepare(model, data, batch_size=8, batches_per_step=1, epochs=3, shuffle=False)
count = 0
for step in run.steps():
    for inputs, labels in step:
        step.backward(scaler.scale(loss_of(inputs, labels)))
        count += 1
    update()
print("ends with", scaler.get_scale(), count)
"""
    )
    assert result.state == "completed", result.failure
    assert result.skipped == 24 - plain["optimizer"].state[plain["model"].bias]["step"] > 10
    assert set(printed(run, "ends with ")) == {f"{plain['scaler'].get_scale()} 24"}
    torch.testing.assert_close(dict(run.state_dict()), dict(plain["model"].state_dict()))
    for point in run.metrics():
        assert point.values["loss"] == pytest.approx(plain["losses"][point.step - 1])


EVALUATING = """
import json

def compute_loss(model, batch):
    print("scores", epoch.index, batch[2][0].item())
    return F.cross_entropy(model(batch[0]), batch[1])

held_out = TensorDataset(*data[:60], torch.arange(60))
whole = {"predict": lambda model, batch: model(batch[0]), "score": lambda rows: {"top": rows.max()}}
keys = {"compute_loss": compute_loss, "batch_size": 4, "epochs": 2}
run = rainband.prepare(model, data, held_out, **keys, **whole)
for epoch in run.epochs():
    for step in epoch:
        for inputs, labels in step:
            step.backward(F.cross_entropy(model(inputs), labels))
        optimizer.step()
    plain = F.cross_entropy(model(held_out[:][0]), held_out[:][1]), model(held_out[:][0]).max()
    metrics = run.evaluate()
    assert torch.allclose(torch.tensor([metrics["loss"], metrics["top"]]), torch.stack(plain))
    print("has", json.dumps([epoch, len(epoch), run.steps_per_epoch, metrics]))
"""


def test_workers_share_an_evaluation_and_get_the_same_numbers(share):
    run, result = share(EVALUATING)
    assert result.state == "completed", result.failure
    assert sorted(map(int, printed(run, "scores 0 "))) == list(range(0, 60, 4))
    first, last = map(json.loads, sorted(set(printed(run, "has "))))
    assert (first[:3], len(printed(run, "has "))) == ([0, 6, 6], 6)
    curve = {point.step: point.values for point in run.metrics() if point.kind == "eval"}
    assert curve == {6: first[3], 12: pytest.approx(last[3])}


def test_replicas_go_through_epochs_and_evaluate_themselves(share):
    run, result = share(EVALUATING, mode="averaging")
    assert result.state == "completed", result.failure
    assert {json.loads(line)[0] for line in printed(run, "has ")} == {0, 1}


LOOP = """
run = rainband.prepare(model, data, data, batch_size=8)
for step in run.steps():
    for {batches}:
        loss = F.cross_entropy(model(inputs), labels)
        {batch}
        step.backward(loss)
    optimizer.step()
    {after}
"""


def loop(batch="", after="", batches="inputs, labels in step"):
    return LOOP.format(batch=batch, after=after, batches=batches)


def test_the_run_says_once_which_variables_travel(share):
    setup = "import time\ndel inputs\nseen, best, since, stream = 0, 9, time.time(), iter('ab')\n"
    run, _ = share(setup + loop("seen += 1", "best, since = step.loss, time.time()"))
    saved = "these variables are saved with the run, and reach any worker that joins: "
    assert printed(run, saved) == ["best, optimizer and seen"]
    assert [line.rpartition(": ")[2] for line in printed(run, "these cannot be saved")] == [
        "stream"
    ]


TRAINER = """
import collections, json

class Meter:
    def __init__(self):
        self.avg = self.sum = self.count = 0
    def update(self, value):
        self.sum, self.count = self.sum + value, self.count + 1
        self.avg = self.sum / self.count

class Trainer:
    def __init__(self):
        self.seen, self.means, self.total, self.shown = 0, [], 0.0, 0.0

    def train_step(self, step, lists, meters):
        total = 0.0
        for x, y in step:
            self.outputs = model(x).repeat(1, 2000)
            loss = F.cross_entropy(self.outputs, y)
            step.backward(loss)
            total, self.seen = total + loss.item(), self.seen + len(x)
            self.total += loss.item()
            self.shown = self.total / (step.index + 1)
            lists["loss"].append(loss.item())
            meters["loss"].update(loss.item())
            every_output.append(self.outputs.detach())
            every_label.append(y)
        assert self.outputs.argmax(1).shape == y.shape
        assert 0 <= self.shown < 40
        optimizer.step()
        return total

    def fit(self, run):
        for epoch in run.epochs():
            lists, meters = collections.defaultdict(list), collections.defaultdict(Meter)
            totals = [self.train_step(step, lists, meters) for step in epoch]
            self.means += [*totals, *lists["loss"], meters["loss"].avg, self.seen]
            assert sum(map(len, every_output)) == sum(map(len, every_label))
            print("has", json.dumps(self.means))

every_output, every_label = [], []
trainer = Trainer()
trainer.fit(rainband.prepare(model, data, batch_size=6, batches_per_step=3, epochs=2))
"""


def test_a_trainer_class_with_a_method_for_each_step_counts_all_batches(python, share):
    expected = python(TRAINER)["trainer"].means
    run, result = share(TRAINER)
    assert result.state == "completed", result.failure
    found = [*map(json.loads, printed(run, "has "))]  # a slow worker may miss the last epoch's end
    assert max(map(len, found)) == len(expected)
    assert found == [pytest.approx(expected[: len(each)], rel=1e-4) for each in found]
    assert not [event.text for event in run.logs() if "Error" in event.text]


ACTIVATIONS = """
import weakref

graphs = weakref.WeakSet()
class Saved:
    def __init__(self, tensor):
        self.tensor = tensor.detach()
        graphs.add(self)

run = rainband.prepare(model, data, batch_size=8, micro_batch_size=4)
for step in run.steps():
    for inputs, labels in step:
        assert not graphs
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            outputs = model(inputs).repeat(1, 50)
        step.backward(F.cross_entropy(outputs, labels))
    optimizer.step()
"""


def test_trials_hold_the_activations_of_one_micro_batch_at_most(share):
    _, result = share(ACTIVATIONS, workers=2)
    assert result.state == "completed", result.failure


BATCHES = """
run, hidden = rainband.prepare(model, data, batch_size=8), torch.zeros(2)
for inputs, labels in run.batches():
    outputs = model(inputs) + hidden
    hidden = outputs.detach().mean(0)
    (loss := F.cross_entropy(outputs, labels)).backward()
    run.step(loss)
"""
BANK = "loss = loss + (bank.clone() @ model.weight.T).mean(); bank[: len(inputs)] = inputs"
OUTSIDE = "shift = torch.zeros((), requires_grad=True)\nother = torch.optim.SGD([shift])\n"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (BATCHES, "carries over from batch to batch, such as .*hidden.* with --torchrun"),
        ("bank = torch.zeros(100, 4)\n" + loop(BANK), "carries over .* such as .*bank"),
        (loop(batches="(inputs, labels), _ in zip(step, 'abc')"), r"inside zip\(\)"),
        (OUTSIDE + loop("loss = loss + shift", "other.step()"), "steps a tensor outside the model"),
        (loop("run.evaluate()"), "was called among a step's batches"),
    ],
    ids=["run.batches()", "a bank", "zip", "a tensor outside the model", "evaluate"],
)
def test_what_would_come_out_differently_is_refused(share, code, message):
    _, result = share(code, workers=2)
    assert re.search(message, result.failure.message)
