"""Small scripts, put together at random from the ways in which people write them.

Each ends by writing what its variables came to. `Idiom` has the places where one may add lines.
"""

import re
import textwrap
from dataclasses import dataclass, fields

STEPS_PER_EPOCH, EPOCHS, BATCHES_PER_STEP = 4, 4, 3


@dataclass(frozen=True)
class Idiom:
    setup: str = ""
    epoch_start: str = ""
    step_start: str = ""
    batch: str = ""
    """After the forward pass. It may change `loss`."""
    before_update: str = ""
    step_end: str = ""
    epoch_end: str = ""
    after: str = ""
    report: str = ""
    """An expression, whose value must be the same as under plain `python`."""
    refusal: str = ""
    """With several workers."""


def rate(expression):
    return f'for group in optimizer.param_groups:\n    group["lr"] = {expression}'


RATES = {
    "a rate in a variable": Idiom(
        setup="lr = 0.1", step_start=rate("lr"), epoch_end="lr /= 2", report="lr"
    ),
    "a rate in the arguments, lowered as an epoch begins": Idiom(
        setup="args = argparse.Namespace(lr=0.1)",
        epoch_start="args.lr *= 0.7\n" + rate("args.lr"),
        report="args.lr",
    ),
    "a rate by the samples seen": Idiom(
        setup="seen = 0",
        batch="seen += len(x)",
        before_update=rate("2 / (20 + seen)"),
        report="seen",
    ),
    "a rate by enumerate": Idiom(step_start=rate("0.1 / (1 + number)")),
    "a name for the group": Idiom(
        setup="only = optimizer.param_groups[0]", step_end='only["lr"] *= 0.9'
    ),
    "a scheduler for each epoch": Idiom(
        setup="decay = lr_scheduler.StepLR(optimizer, 1, 0.5)", epoch_end="decay.step()"
    ),
    "a scheduler that holds the next": Idiom(
        setup="warm = WarmThen(optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9))",
        step_end="warm.step()",
    ),
    "a plateau on run.evaluate": Idiom(
        setup="plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)",
        epoch_end='plateau.step(run.evaluate()["loss"])',
        report="plateau.best",
    ),
    "a rate by a meter's mean": Idiom(
        epoch_start="meter = Meter()",
        batch="meter.update(loss.item(), len(x))",
        epoch_end=rate("0.1 / (1 + meter.avg)"),
    ),
    "a rate from a closure": Idiom(setup="next_rate = rates()", step_start=rate("next_rate()")),
    "another optimizer from the second epoch on": Idiom(
        epoch_end="if epoch == 0:\n    optimizer = torch.optim.Adam(model.parameters(), 0.02)"
    ),
}
"""A script has one of these."""

OTHERS = {
    "a count": Idiom(
        setup="it = 0", step_end="it += 1", batch="loss = loss * (1 + it / 9)", report="it"
    ),
    "the best weights": Idiom(
        setup="best, best_weights = math.inf, None",
        epoch_end="""
            if (score := F.mse_loss(model(X), 0.5 * Y).item()) < best:
                best, best_epoch, best_weights = score, epoch, copy.deepcopy(model.state_dict())
        """,
        after="model.load_state_dict(best_weights)",
        report="[best, best_epoch]",
    ),
    "a copy of the model as a teacher": Idiom(
        setup="teacher = None",
        batch="loss = loss + (0 if teacher is None else F.mse_loss(model(x), teacher(x).detach()))",
        epoch_end="teacher = copy.deepcopy(model)",
    ),
    "an average in a dict": Idiom(
        setup="average = {k: v.clone() for k, v in model.state_dict().items()}",
        step_end="for k, v in model.state_dict().items():\n    average[k].data.lerp_(v, 0.2)",
        report='average["0.weight"].sum().item()',
    ),
    "an average in a module": Idiom(
        setup="ema = swa_utils.AveragedModel(model)",
        step_end="ema.update_parameters(model)",
        report="ema(X).sum().item()",
    ),
    "an early stopper of its own": Idiom(
        setup="stopper = Stopper()",
        epoch_end="stopper.see(F.mse_loss(model(X), 0.1 * Y).item())",
        report="[stopper.best, stopper.waited, Stopper.calls]",
    ),
    "totals of the batches": Idiom(
        setup="history, sizes = [], collections.Counter()",
        epoch_start="total, right = 0.0, torch.zeros((), dtype=torch.long)",
        batch="total += loss.item()\nright += (y > 0).sum()\nsizes[len(x)] += 1",
        epoch_end="history.append([total, right.item()])",
        report="[history, sizes[4]]",
    ),
    "a list of losses, and their moving average": Idiom(
        setup="losses, smooth = [], None",
        batch="""
            losses.append(loss.item())
            smooth = losses[-1] if smooth is None else 0.9 * smooth + 0.1 * losses[-1]
        """,
        report="[losses, smooth]",
    ),
    "a step that is skipped on the last batch's loss": Idiom(
        setup="skipped = 0",
        before_update="""
            if int(loss.item() * 1000) % 3 == 0:
                optimizer.zero_grad()
                skipped += 1
        """,
        report="skipped",
    ),
    "a look at the last batch": Idiom(step_end="shape = x.shape[1]", report="shape"),
    "a layer that is frozen for a while": Idiom(
        epoch_end="model[0].requires_grad_(epoch % 2 == 1)"
    ),
    "an attribute of the model": Idiom(
        setup="model.sharpness = np.array([1.0])",
        batch="loss = loss * model.sharpness[0]",
        step_end="model.sharpness *= 1.02",
    ),
    "a weight that is shrunk as an epoch begins": Idiom(epoch_start="model[2].weight.data *= 0.9"),
    "a dataset that the loop changes": Idiom(epoch_end="data.factor += 0.1"),
    "a list in a dataset, shuffled": Idiom(epoch_start="random.Random(1).shuffle(data.order)"),
    "a timer and a log": Idiom(
        setup="clock = time.perf_counter\nlog, since = open(os.devnull, 'w'), clock()",
        step_end="assert clock() > since\nprint(since := clock(), file=log)",
    ),
    "noise from a generator of its own": Idiom(
        setup="noise = np.random.default_rng(0)", batch="loss = loss * noise.uniform(0.5, 1.5)"
    ),
}

REFUSED = {
    "a hidden state": Idiom(
        setup="hidden = torch.zeros(1, dtype=X.dtype)",
        batch="loss = loss * (1 + hidden.mean())\nhidden = model(x).detach().abs().mean(0)",
        refusal="carries over from batch to batch, such as .*hidden",
    ),
    "a stream": Idiom(
        setup="stream = itertools.count(1)",
        batch="loss = loss / next(stream)",
        refusal="carries over from batch to batch, such as .*stream",
    ),
    "a scheduler among the batches": Idiom(
        setup="eager = lr_scheduler.ExponentialLR(optimizer, 0.99)",
        batch="eager.step()",
        refusal="eager changes inside `for batch in step`",
    ),
}

OPENING = """\
import argparse, collections, copy, itertools, json, math, os, random, sys, time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import rainband

torch.manual_seed(0)
X = torch.randn({samples}, 4, dtype=torch.float64)
Y = X @ torch.randn(4, 1, dtype=X.dtype)


class Data(torch.utils.data.Dataset):
    factor = 1.0
    def __init__(self):
        self.order = list(range(len(X)))
    def __len__(self):
        return len(X)
    def __getitem__(self, index):
        return X[self.order[index]], self.factor * Y[self.order[index]]

class Meter:
    def __init__(self):
        self.val = self.avg = self.sum = self.count = 0
    def update(self, val, n):
        self.val, self.sum, self.count = val, self.sum + val * n, self.count + n
        self.avg = self.sum / self.count

class Stopper:
    calls = 0
    def __init__(self):
        self.best, self.waited = math.inf, 0
    def see(self, score):
        Stopper.calls += 1
        self.best, self.waited = (score, 0) if score < self.best else (self.best, self.waited + 1)

class WarmThen(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)
    def get_lr(self):
        if self.last_epoch < 4:
            return [rate * (self.last_epoch + 1) / 4 for rate in self.base_lrs]
        self.later.step()
        return self.later.get_last_lr()

def rates():
    rate = 0.1
    def next_rate():
        nonlocal rate
        rate *= 0.95
        return rate
    return next_rate

def passed_on(steps):
    for step in steps:
        yield step

def loss_of(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])

def maybe_die(run, step):
    # Once for each of the steps in the params: the lead at an even one, or else anyone.
    if step.index in run.params.get("deaths", ()) and (step.index % 2 or run.is_lead):
        try:
            os.mkdir(os.path.join(run.params["folder"], f"died-{{step.index}}"))
        except FileExistsError:
            return
        os.kill(os.getpid(), 9)
"""

PREPARE = f"""
data, model = Data(), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
{{setup}}
run = rainband.prepare(
    model, data, data, compute_loss=loss_of, batch_size=4, batches_per_step={BATCHES_PER_STEP},
    epochs={EPOCHS},
)
"""
STEPS = """
{epoch_start}
for number, step in enumerate(passed_on(epoch)):
    {step_start}
    for x, y in step:
        loss = loss_of(model, (x, y))
        {batch}
        step.backward(loss)
    {before_update}
    optimizer.step()
    optimizer.zero_grad()
    {step_end}
    maybe_die(run, step)
{epoch_end}
"""
ENDING = """
{after}
if run.is_lead:
    (run.files / "report.json").write_text(json.dumps({report}))
    torch.save(model.state_dict(), run.files / "model.pt")
"""
SHAPES = ("at the top", "in main", "in train")


def compose(idioms, shape):
    """`idioms` is by name."""
    parts = {
        field.name: "\n".join(
            textwrap.dedent(getattr(each, field.name)) for each in idioms.values()
        )
        for field in fields(Idiom)
    }
    reports = [f"{name!r}: {each.report}" for name, each in idioms.items() if each.report]
    parts["report"] = "{" + ", ".join(reports) + "}"
    prepare, steps, ending = (filled(each, parts) for each in (PREPARE, STEPS, ENDING))
    loop = "for epoch in run.epochs():\n" + indented(steps)
    if shape == "in train":  # whose own variables are those that nothing outside it mentions
        names = set(re.findall(r"\w+", prepare + ending))
        shared = sorted(names & set(compile(steps, "", "exec").co_names) - {"epoch", "x", "y"})
        declared = f"global {', '.join(shared)}\n"
        loop = f"def train(epoch):\n{indented(declared + steps)}\n"
        loop += "for epoch in run.epochs():\n    train(epoch)"
    body = f"{prepare}\n{loop}\n{ending}"
    if shape == "in main":
        body = f"def main():\n{indented(body)}\nmain()\n"
    return OPENING.format(samples=4 * BATCHES_PER_STEP * STEPS_PER_EPOCH - 4) + body


def filled(template, parts):
    def lines(match):
        return textwrap.indent(parts[match[2]], match[1])

    text = re.sub(r"(?m)^( *)\{(\w+)\}$", lines, template)
    return text.replace("{report}", parts["report"])


def indented(text):
    return textwrap.indent(text, "    ")
