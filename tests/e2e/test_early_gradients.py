"""Gradients leave during the backward pass, and the model is PyTorch's whatever the code does."""

import runpy

import pytest
import torch

from tests.support.commands import AS_IF_IN_COMPANY, write_model

SAMPLES, STEPS, RATE = 8, 8, 0.05
MODEL = """
from rainband.trainer.link.stream import ShardStream
sent = []

def build_model():
    hidden = (layer for _ in range(2) for layer in (nn.Linear(300, 300), nn.Tanh()))
    return nn.Sequential(nn.Linear(4, 300), nn.Tanh(), *hidden, nn.Linear(300, 2))

def forward(model, inputs):
    return model(inputs)

def compute_loss(model, batch):
    return nn.functional.cross_entropy(forward(model, batch[0]), batch[1])

def edit(model, step):
    return None
"""
OWN_LOOP = """
def train_loop(run):
    for batch in run.batches():
        (loss := compute_loss(run.model, batch)).backward()
        run.step(loss, edit(run.model, run.step_index))
"""
WATCHING = """
def send_bucket(self, *arguments, send=ShardStream.send_bucket):
    sent.append(1)
    send(self, *arguments)

def build_hooks(build=build_hooks):
    ShardStream.send_bucket = send_bucket
    return build()

def forward(model, inputs):
    before, hidden = len(sent), model[:2](inputs)
    if hidden.requires_grad:
        hidden.register_hook(lambda _: print("sent early:", len(sent) - before))
    return model[2:](hidden)
"""


def plain(file, micro_batch_size):
    """Each step is the weighted mean of its batches' gradients, each as the code left it."""
    code = runpy.run_path(str(file))
    torch.manual_seed(0)
    model = code["build_model"]()
    parameters = list(model.parameters())
    pieces = (each.split(micro_batch_size) for each in code["train_data"]().tensors)
    batches = list(zip(*pieces, strict=True))
    for step in range(STEPS):
        sums, total, count = [torch.zeros_like(p) for p in parameters], 0, len(batches) // STEPS
        for batch in batches[step * count : (step + 1) * count]:
            model.zero_grad()
            code["compute_loss"](model, batch).backward()
            weight = code["edit"](model, step)
            total += (weight := micro_batch_size if weight is None else weight)
            for own, parameter in zip(sums, parameters, strict=True):
                own += 0 if parameter.grad is None else weight * parameter.grad
        for own, parameter in zip(sums, parameters, strict=True):
            parameter.data -= RATE * own / (total or 1)
    return dict(model.state_dict())


@pytest.fixture
def check(train, tmp_path):
    def check(code, side="workers", micro_batch_size=None, workers=2):
        file = write_model(tmp_path, MODEL + code)
        keys = {"workers": workers, "shards": 2, "batch_size": SAMPLES // workers, "shuffle": False}
        keys |= {"solver": {"type": "sgd", "lr": RATE, "momentum": 0}, "transport": "network"}
        mode = {"type": "synchronous", "optimizer_on": side}
        run = train(file, mode=mode, micro_batch_size=micro_batch_size, **keys)
        with torch.random.fork_rng():
            expected = plain(file, micro_batch_size or SAMPLES // workers)
        torch.testing.assert_close(run.state_dict(), expected, rtol=0, atol=1e-5)
        return run

    return check


@pytest.mark.parametrize("side", ["workers", "servers"])
@pytest.mark.parametrize(
    ("loop", "micro_batch_size"),
    [("", None), ("", 2), (OWN_LOOP, None)],
    ids=["built in", "micro-batches", "own backward"],
)
def test_both_shards_get_the_last_layers_before_the_first_is_reached(
    check, side, loop, micro_batch_size
):
    run = check(AS_IF_IN_COMPANY + WATCHING + loop, side, micro_batch_size, workers=1)
    early = [event.text for event in run.logs()].count("sent early: 4")  # two bands
    assert early == STEPS - 1  # the first push shows which gradients come in several parts


EDITS = {
    "late clipping": "nn.utils.clip_grad_norm_(model.parameters(), 99 - 98.9 * (step > 4))",
    "through data": "step > 3 and model[4].weight.grad.data.neg_()",
    "through NumPy": "model[4].weight.grad.numpy()[0, :9] += step > 3",
    "a layer left out": "model[4].weight.grad = None if step % 3 == 2 else model[4].weight.grad",
    "another tensor": "model[4].weight.grad = model[4].weight.grad * (1 + (step > 3))",
    "weights that change": "return 1 + (step > 3) * int(model[6].bias.grad[0] > 0)",
    "a batch with nothing in it": "return int(step != 4)",
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_what_a_loop_does_after_its_own_backward_pass_counts(check, edit):
    check(f"{OWN_LOOP}\ndef edit(model, step):\n    {edit}\n")


NESTED = """
class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context, layer, inputs, *parameters):
        context.layer, context.inputs = layer, inputs
        return layer(inputs)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            output = context.layer(inputs := context.inputs.detach().requires_grad_())
        wanted = inputs, context.layer.weight
        return None, *torch.autograd.grad(output, wanted, gradient), None  # none for the bias

def forward(model, inputs):
    return model[5:](Recomputed.apply(model[4], model[:4](inputs), *model[4].parameters()))
"""
HOOKED = """
def halve(parameter):
    parameter.grad.mul_(0.5)

def build_model(build=build_model):
    (model := build())[4].weight.register_post_accumulate_grad_hook(halve)
    return model
"""


@pytest.mark.parametrize("code", [NESTED, HOOKED], ids=["nested autograd.grad", "the user's hook"])
def test_each_micro_batch_is_weighted_once(check, code):
    check(code, micro_batch_size=1)


RUNS_OUT_OF_MEMORY = """
def fail(_):
    raise torch.OutOfMemoryError

def loss_of(model, batch, fails=False):
    hidden = model[:4](batch[0])
    if fails:
        hidden.register_hook(fail)
    return nn.functional.cross_entropy(model[4:](hidden), batch[1])

def is_large(batch):
    return torch.equal(batch[0][-1], train_data().tensors[0][4 * {samples} - 1])

def edit(model, step, seen=[]):
    seen.append(step)
    return 0 if {skips} and len(seen) == 4 * {samples} // {rows} else None

def train_loop(run):
    for step in run.steps():
        for batch in step:
            try:
                step.backward(loss_of(run.model, batch, is_large(batch)))
            except torch.OutOfMemoryError:
                print("out of memory")
                run.model.zero_grad()
                step.backward(0, weight=0) if {skips} else step.backward(loss_of(run.model, batch))
        run.optimizer.step()
"""


@pytest.mark.parametrize(
    ("company", "micro_batch_size", "skips"),
    [("", 4, True), (AS_IF_IN_COMPANY, 4, True), (AS_IF_IN_COMPANY, None, False)],
    ids=["alone", "left out", "tried again"],
)
def test_a_backward_pass_that_raises_halfway_leaves_no_trace(
    check, company, micro_batch_size, skips
):
    sizes = {"samples": SAMPLES, "rows": micro_batch_size or SAMPLES}
    code = RUNS_OUT_OF_MEMORY.format(skips=skips, **sizes)
    run = check(company + code, micro_batch_size=micro_batch_size, workers=1)
    assert "out of memory" in [event.text for event in run.logs()]
