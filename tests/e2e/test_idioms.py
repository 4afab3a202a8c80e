"""Code that changes the model itself trains as in a plain loop, or is refused by name."""

import pytest
import torch

import rainband
from tests.support import idioms
from tests.support.commands import write_model
from tests.support.idioms import MLP, at_second_epoch
from tests.support.plain_loop import RATE, PlainRun
from tests.support.waiting import wait_for

MODES = {
    "servers": {"type": "synchronous", "optimizer_on": "servers"},
    "workers": {"type": "synchronous", "optimizer_on": "workers"},
    "averaging": {"type": "averaging", "sync_freq": 2},
    "downpour": {"type": "downpour"},
    "elastic": {"type": "elastic", "sync_freq": 2},
    "diloco": {"type": "diloco", "sync_freq": 2},
}
GLOBAL_BATCH, EPOCHS = 16, 2
by_side = pytest.mark.parametrize("mode", ["servers", "workers", "averaging"])
EXACT = idioms.ANY_WORKERS | idioms.ONE_WORKER
TAKING_TURNS = """
import pathlib, time

class Absent(rainband.Hook):
    "The first worker to reach step 1 or 4 stays there until the other is two steps further."
    def before_batch(self, batch, model):
        step, folder = self.run.step_index, pathlib.Path(self.run.params["folder"])
        try:
            (folder / f"step-{step}").touch(exist_ok=False)
        except FileExistsError:
            return
        while step in (1, 4) and not (folder / f"step-{step + 3}").exists():
            time.sleep(0.01)

build_hooks = lambda: [ByHand(), Absent()]
"""


def spec_for(source, mode, workers=1):
    keys = {"mode": MODES[mode], "workers": workers, "min_workers": workers, "shards": 2}
    keys |= {"batch_size": GLOBAL_BATCH // workers, "epochs": EPOCHS, "shuffle": False}
    solver = {} if "build_optimizer" in source else {"solver": {"type": "sgd", "lr": RATE}}
    return keys | solver | {"eval": {"interval": 2}}


def assert_reports_what_it_saved(run, path):
    saved = PlainRun(path, GLOBAL_BATCH, EPOCHS).loss_of(run.state_dict())
    assert run.info().eval["loss"] == pytest.approx(saved, abs=1e-5)


def assert_is_plain(run, path):
    expected = PlainRun(path, GLOBAL_BATCH, EPOCHS).train().model.state_dict()
    torch.testing.assert_close(run.state_dict(), expected, rtol=0, atol=1e-5)
    assert_reports_what_it_saved(run, path)


@pytest.fixture
def refusal(client, tmp_path):
    def refusal(source, mode, workers=1):
        path = write_model(tmp_path, MLP + source)
        spec = rainband.RunSpec(model=path, **spec_for(source, mode, workers))
        result = client.submit(spec).wait(timeout=60)
        assert result.state == "failed"
        return result.failure.message

    return refusal


@by_side
@pytest.mark.filterwarnings("ignore:torch.ao.quantization", "ignore:Please use quant_min")
@pytest.mark.parametrize("idiom", EXACT)
def test_it_equals_the_plain_loop(train, tmp_path, idiom, mode):
    workers = 2 if idiom in idioms.ANY_WORKERS and mode != "averaging" else 1
    path = write_model(tmp_path, MLP + EXACT[idiom])
    assert_is_plain(train(path, **spec_for(EXACT[idiom], mode, workers)), path)


def test_a_rate_set_by_hand_reaches_a_worker_that_sat_the_step_out(train, tmp_path):
    source = EXACT["a rate set by hand, and a late gradient hook"]
    expected = PlainRun(write_model(tmp_path, MLP + source), GLOBAL_BATCH, EPOCHS).train().model
    path = write_model(tmp_path, MLP + source + TAKING_TURNS)
    run = train(path, params={"folder": str(tmp_path)}, **spec_for(source, "workers", 2))
    torch.testing.assert_close(run.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("mode", ["workers", "averaging"])
@pytest.mark.parametrize("idiom", idioms.OWN_OPTIMIZER)
def test_an_optimizer_keeps_what_it_puts_in_its_groups(train, tmp_path, idiom, mode):
    path = write_model(tmp_path, MLP + (source := idioms.OWN_OPTIMIZER[idiom]))
    assert_is_plain(train(path, **spec_for(source, mode)), path)


@pytest.mark.parametrize("mode", MODES)
def test_a_queue_is_one_workers_whole_copy(train, tmp_path, mode):
    source = EXACT["a start from the first batch, and a queue"]
    run = train(path := write_model(tmp_path, MLP + source), **spec_for(source, mode, workers=2))
    state = run.state_dict()
    filled = state["keys"].any(1)
    torch.testing.assert_close(state["keys"][filled].norm(dim=1), torch.ones(int(filled.sum())))
    assert filled.all() or filled.sum() == state["at"]
    assert ((state["shift"] > 2) & (state["shift"] < 7)).all()  # neither lost nor doubled
    assert_reports_what_it_saved(run, path)
    assert any("keys changes in training, and gets one worker's" in e.text for e in run.watch())


OUTER_STEPS = {
    "isotropic": {"type": "diloco", "outer_step": "isotropic", "outer_lr": 1.8},
    "nesterov": {"type": "diloco", "outer_lr": 1.4},
    "averaging": {"type": "averaging", "outer_lr": 1.4},
}


def with_outer_step(source, name):
    mode = OUTER_STEPS[name] | {"sync_freq": 2, "outer_momentum": 0.5}
    return spec_for(source, "diloco") | {"mode": mode, "epochs": 6}


@pytest.mark.parametrize("step", OUTER_STEPS)
def test_an_outer_step_enlarges_training_but_not_an_edit(train, tmp_path, step):
    trained, edited = ["plain", "read", "clamped_in_vain"], ["in_place", "by_data", "in_a_hook"]
    source = f"""
def build_model():
    return nn.ParameterDict({{name: torch.zeros(3, 3) for name in {trained + edited}}})

def build_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.09)
    optimizer.register_step_post_hook(lambda *_: model.in_a_hook.data[0].fill_(5))
    return optimizer

def compute_loss(model, batch):
    model.read.data.norm()
    if model.training:
        model.by_data.data[0] = 5
        with torch.no_grad():
            model.in_place[0] = 5
            model.clamped_in_vain.clamp_(-100, 100)
    return sum(model[name].mean() for name in {trained})
"""
    run = train(write_model(tmp_path, MLP + source), **with_outer_step(source, step))
    state, plainly = run.state_dict(), -0.01 * run.info().steps
    for name in edited:
        torch.testing.assert_close(state[name], torch.tensor([[5.0], [0], [0]]).expand(3, 3))
    assert max(state[name].max() for name in trained) < 1.8 * plainly
    torch.testing.assert_close(state["read"], state["plain"], rtol=0.1, atol=0)


@pytest.mark.parametrize("step", ["nesterov", "averaging"])
def test_it_does_not_enlarge_the_part_of_an_edit_that_a_codec_holds_back(train, tmp_path, step):
    source = """
build_model = lambda: nn.ParameterDict({"w": torch.zeros(64, 64)})
first = [True]

def compute_loss(model, batch):
    if first and model.training:
        model.w.data.fill_(5 * first.pop())
    return 0 * model.w.sum()
"""
    spec = with_outer_step(source, step) | {"compression": "topk", "topk_fraction": 0.25}
    weights = train(write_model(tmp_path, MLP + source), **spec).state_dict()["w"]
    torch.testing.assert_close(weights, torch.full_like(weights, 5), rtol=0.02, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_two_workers_report_the_average_that_they_save(train, tmp_path, mode):
    path = write_model(tmp_path, MLP + (source := EXACT["clamping and an average after the step"]))
    run = train(path, **spec_for(source, mode, workers=2))
    assert run.state_dict()["average.0.weight"].abs().max() < 0.25
    assert_reports_what_it_saved(run, path)


def test_a_change_after_step_backward_belongs_to_its_batch(train, tmp_path):
    source = """
def build_model():
    model = nn.Linear(4, 2)
    model.register_buffer("size", torch.tensor(0.0))
    return model
def train_loop(run):
    run.model.bias.data.zero_()
    for step in run.steps():
        for batch in step:
            step.backward(loss_of(run.model, batch))
            run.model.size += run.model.weight.detach().norm()
        run.optimizer.step()
        run.optimizer.zero_grad()
        run.model.weight.data.clamp_(-0.3, 0.3)
"""
    path = write_model(tmp_path, MLP + source)
    assert_is_plain(train(path, **spec_for(source, "workers", workers=2)), path)


@pytest.mark.long  # a pause waits for a replica's batch, until the gate has made it late
@by_side
def test_changed_tensors_outlast_a_pause(client, tmp_path, mode):
    gate = f"""
import os, time
def compute_loss(model, batch):
    while model.training and model.calls == 4 and not os.path.exists({str(tmp_path / "open")!r}):
        time.sleep(0.01)
    return loss_of(model, batch)
"""
    source = EXACT["buffers that appear and grow, and extra state"] + gate
    path = write_model(tmp_path, MLP + source)
    run = client.submit(rainband.RunSpec(model=path, **spec_for(source, mode)))
    wait_for(lambda: run.info().steps == 4)
    run.pause()
    if mode == "workers":  # the checkpoint is the worker's to take
        wait_for(lambda: "save the checkpoint" in run.info().reason)
        (tmp_path / "open").touch()
    assert run.wait(timeout=60).state == "paused"
    (tmp_path / "open").touch()
    run.resume()
    assert run.wait(timeout=60).state == "completed"
    assert_is_plain(run, path)


@pytest.mark.parametrize("mode", ["servers", "workers"])
def test_early_stopping_goes_back_on_every_tensor(train, tmp_path, mode):
    source = EXACT["buffers that appear and grow, and extra state"]
    source += "compute_metrics = lambda model, batch: {'gap': abs(model.calls - 4)}"
    stopping = {"metric": "gap", "direction": "min", "patience": 1}
    path = write_model(tmp_path, MLP + source)
    run = train(path, early_stopping=stopping, **spec_for(source, mode))
    assert len(run.state_dict()["sizes"]) == run.state_dict()["_extra_state"] == 4
    assert_reports_what_it_saved(run, path)


@by_side
def test_the_final_evaluation_knows_only_the_state_dict(train, tmp_path, mode):
    source = """
own = torch.Generator().manual_seed(3)
class Net(nn.Linear):
    def forward(self, x):
        self.unsaved += self.training
        return super().forward(x) * self.unsaved
def build_model():
    model = Net(4, 2)
    model.unsaved = float(torch.rand((), generator=own))
    return model
"""
    path = write_model(tmp_path, MLP + source)
    assert_is_plain(train(path, **spec_for(source, mode)), path)


def test_the_model_file_chooses_which_buffers_are_averaged(train, tmp_path):
    source = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("centre", torch.zeros(4))
    def forward(self, x):
        self.centre.lerp_(x.mean(0), 0.5 * self.training)
        return super().forward(x)
build_model = lambda: Net()
averaged_buffers = lambda model: ["cent*"]
"""
    path = write_model(tmp_path, MLP + source)
    assert_is_plain(train(path, **spec_for(source, "servers", workers=2)), path)


def test_a_schedule_does_not_repeat_warnings(train, tmp_path):
    source = """
import warnings
build_scheduler = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2)
def compute_loss(model, batch):
    warnings.warn("said once")
    return loss_of(model, batch)
"""
    run = train(write_model(tmp_path, MLP + source), **spec_for(source, "servers"))
    assert sum("Warning: said once" in event.text for event in run.watch()) == 1


@by_side
def test_a_parameter_that_is_unfrozen_is_refused(refusal, mode):
    source = """
def build_model():
    return nn.Sequential(nn.Linear(4, 3).requires_grad_(False), nn.Linear(3, 2))
def compute_loss(model, batch):
    return loss_of(model.requires_grad_(), batch)
"""
    assert "0.weight was frozen when the run began" in refusal(source, mode)


@by_side
def test_pruning_that_renames_a_parameter_is_refused(refusal, mode):
    message = refusal(at_second_epoch('prune.l1_unstructured(model[2], "weight", 0.5)'), mode)
    assert "2.weight was removed or replaced" in message
    assert "prune.identity" in message


OPTIMIZER = """
made = []
def build_optimizer(model):
    made.append(torch.optim.SGD(model[2].parameters(), 0.1))
    return made[-1]
"""
SET_RATE = at_second_epoch('made[0].param_groups[0]["lr"] = 0.5')
REFUSED = {
    "_extra_state is a dict": """
class Net(nn.Linear):
    get_extra_state = lambda self: {"version": 1}
build_model = lambda: Net(4, 2)
""",
    "2.bias has become torch.float32 of shape (1,)": at_second_epoch(
        "model[2].bias.data = torch.zeros(1)"
    ),
    "the parameter more was added": at_second_epoch("model.more = nn.Parameter(torch.ones(1))"),
    "as add_param_group does": OPTIMIZER
    + at_second_epoch('made[0].add_param_group({"params": model[0].parameters()})'),
    "step hooks, which the servers cannot call": OPTIMIZER
    + at_second_epoch("made[0].register_step_pre_hook(print)"),
    "lr was set by hand, but build_scheduler": OPTIMIZER
    + SET_RATE
    + "build_scheduler = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2)",
    "train_loop changed 2.bias before its first batch": """
def train_loop(run):
    nn.init.zeros_(run.model[2].bias)
    next(run.batches())
""",
    "2.bias was changed outside the optimizer by means that PyTorch does not record": """
class Late(rainband.Hook):
    def before_batch(self, batch, model):
        model[2].bias.detach().numpy()[0] *= self.run.step_index < 6
build_hooks = lambda: [Late()]
""",
    "0.weight was changed outside the optimizer, but it is a sparse table": """
build_model = lambda: nn.Sequential(nn.Embedding(2, 2, sparse=True), nn.Linear(2, 2))
def compute_loss(model, batch):
    model[0].weight.data.mul_(0.9)
    return F.cross_entropy(model(batch[1]), batch[1])
""",
    "averaged_buffers has 'mean', which names no buffer": "averaged_buffers = lambda m: ['mean']",
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_followed_is_refused_by_name(refusal, words):
    assert words in refusal(REFUSED[words], "servers")


def test_workers_that_set_different_rates_are_refused(refusal):
    source = """
def compute_loss(model, batch):
    made[0].param_groups[0]["lr"] = float(batch[0].abs().mean())
    return loss_of(model, batch)
"""
    for side, way_out in (("servers", "optimizer_on to workers"), ("workers", "on every worker")):
        message = refusal(OPTIMIZER + source, side, 2)
        assert "two workers set different rates for step 0" in message
        assert way_out in message


def test_a_parameter_that_only_the_loop_steps_is_refused(refusal):
    source = """
def train_loop(run):
    listed = {id(p) for group in run.optimizer.param_groups for p in group["params"]}
    optimizer = torch.optim.SGD([p for p in run.model.parameters() if id(p) not in listed], 0.1)
    for step in run.steps():
        for batch in step:
            step.backward(loss_of(run.model, batch))
        optimizer.step()
        optimizer.zero_grad()
"""
    assert "is stepped on one worker's gradient" in refusal(OPTIMIZER + source, "workers")
