"""Model files whose code changes the model or the optimizer, as changes to `write_model`'s."""

MLP = """
import copy
import rainband
import torch.nn.functional as F
def build_model():
    return nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 2))
def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
"""

# These give one result however a step is cut into batches.
ANY_WORKERS = {
    "rebinding and clamping in the forward pass": """
def compute_loss(model, batch):
    if model.training:
        model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3).t().contiguous().t()
        model[2].weight.data.clamp_(min=0)
    return loss_of(model, batch)
""",
    "max_norm": """
def build_model():
    return nn.Sequential(nn.Embedding(300, 6, max_norm=1.0), nn.Linear(6, 2))
def train_data():
    words = torch.randint(40, (64,), generator=torch.Generator().manual_seed(0)) * 7
    return TensorDataset(words, words % 2)
eval_data = train_data
""",
    "a large teacher, moved through NumPy": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 2))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
    def forward(self, x):
        if not self.training:
            return self.teacher(x)
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters()):
            values = student.detach().numpy()
            values.clip(-0.1, 0.1, out=values)
            teacher.numpy()[:] = 0.5 * (teacher.numpy() + values)
        return self.student(x) / 20
build_model = lambda: Net()
""",
    "a target network that is replaced, and a flag": """
def build_model():
    model = nn.ModuleDict({"net": nn.Sequential(nn.Linear(4, 2))})
    model["target"] = copy.deepcopy(model["net"]).requires_grad_(False)
    model.register_buffer("is_early", torch.tensor(True))
    return model
class Replace(rainband.Hook):
    def before_batch(self, batch, model):
        model.is_early.fill_(self.run.epoch == 0)
        if self.run.step_index % 3 == 0:
            model["target"] = copy.deepcopy(model["net"]).requires_grad_(False)
build_hooks = lambda: [Replace()]
def compute_loss(model, batch):
    return F.cross_entropy(model["net"](batch[0]) + model["target"](batch[0]), batch[1])
""",
    "buffers that appear and grow, and extra state": """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.calls = 0
        self.register_buffer("first", None)
        self.register_buffer("sizes", torch.zeros(0))
    def get_extra_state(self):
        return torch.tensor(self.calls)
    def set_extra_state(self, state):
        self.calls = int(state)
    def forward(self, x):
        if self.training:
            self.calls += 1
            self.sizes = torch.cat([self.sizes, self.weight.detach().norm()[None]])
            if self.first is None:
                self.first = self.bias.detach().clone()
        return super().forward(x) * (1 + self.calls / 10) + self.first + self.sizes.sum()
build_model = lambda: Net()
""",
    "pruning, prepared in build_model": """
from torch.nn.utils import prune
def build_model():
    return prune.identity(nn.Linear(4, 2), "weight")
class Prune(rainband.Hook):
    def before_batch(self, batch, model):
        if self.run.epoch == 1 and model.weight_mask.all():
            prune.l1_unstructured(model, "weight", 4, importance_scores=model.weight_orig)
build_hooks = lambda: [Prune()]
""",
    "a rate set by hand, and a late gradient hook": """
made = []
def build_optimizer(model):
    made.append(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    return made[-1]
def keep_a_row(parameter):
    parameter.grad[0] = 0
class ByHand(rainband.Hook):
    handle = None
    def before_batch(self, batch, model):
        made[-1].param_groups[0]["lr"] = 0.2 / (1 + self.run.step_index)
        self.handle = self.handle or model[2].weight.register_post_accumulate_grad_hook(keep_a_row)
build_hooks = lambda: [ByHand()]
""",
    "layers that merge for evaluation, or stay in eval mode": """
class Merging(nn.Linear):
    is_merged = False
    def __init__(self):
        super().__init__(4, 8)
        self.weight.requires_grad_(False)
        self.change = nn.Parameter(torch.zeros(8, 4))
    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += self.change.data * (-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)
    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else F.linear(x, self.change))
def build_model():
    return nn.Sequential(Merging(), nn.BatchNorm1d(8).eval(), nn.Linear(8, 2))
""",
}

# These depend on who has which batch, so only one worker equals the plain loop.
ONE_WORKER = {
    "clamping and an average after the step": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 2))
        self.average = copy.deepcopy(self.net).requires_grad_(False)
    def forward(self, x):
        return (self.net if self.training else self.average)(x)
build_model = lambda: Net()
def train_loop(run):
    for batch in run.batches():
        loss_of(run.model, batch).backward()
        run.step(0.0)
        with torch.no_grad():
            for own, mean in zip(run.model.net.parameters(), run.model.average.parameters()):
                mean.lerp_(own.clamp_(-0.2, 0.2), 0.4)
""",
    "a start from the first batch, and a queue": """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.shift = nn.Parameter(torch.zeros(4))
        self.register_buffer("keys", torch.zeros(40, 4))
        self.register_buffer("at", torch.tensor(0))
    def forward(self, x):
        if self.training:
            if not self.keys.any():
                self.shift.data.copy_(5 - x.mean(0))
            self.keys[(self.at + torch.arange(len(x))) % 40] = F.normalize(x)
            self.at.copy_((self.at + len(x)) % 40)
        return super().forward(x + self.shift - self.keys.mean(0))
build_model = lambda: Net()
""",
    "a second optimizer, and weights that are perturbed and restored": """
def build_optimizer(model):
    return torch.optim.SGD(model[2].parameters(), 0.1)
def train_loop(run):
    model, second = run.model, torch.optim.SGD(run.model[0].parameters(), 0.3)
    for batch in run.batches():
        loss_of(model, batch).backward()
        second.step()
        noise = 0.5 * model[2].weight.grad
        model.zero_grad()
        model[2].weight.data.add_(noise)
        loss_of(model, batch).backward()
        model[2].weight.data.sub_(noise)
        run.step(0.0)
""",
    "quantization-aware training": """
from torch.ao import quantization
def build_model():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 2), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return quantization.prepare_qat(model)
""",
    "gradients with other strides": """
def train_loop(run):
    for batch in run.batches():
        loss_of(run.model, batch).backward()
        run.model[0].weight.grad = run.model[0].weight.grad.t().contiguous().t()
        run.step(0.0)
""",
}

# The servers cannot run these optimizers.
OWN_OPTIMIZER = {
    "state in its groups, no rate, and a step hook": """
class Counting(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": None, "count": 0})
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter.data = parameter - 0.3 / group["count"] * parameter.grad
def build_optimizer(model):
    optimizer = Counting(model.parameters())
    optimizer.register_step_post_hook(lambda *_: model[2].weight.data.clamp_(min=0))
    return optimizer
""",
    "state in its groups beside a schedule": """
class Growing(torch.optim.SGD):
    def step(self):
        group = self.param_groups[0]
        group["weight_decay"] += 0.05
        super().step()
build_optimizer = lambda model: Growing(model.parameters(), 0.1)
build_scheduler = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
""",
}

_ON_STEPS = """
def train_loop(run):
    model, optimizer = run.model, run.optimizer
    for step in run.steps():
        for batch in step:
            step.backward(loss_of(model, batch))
            {in_batch}
        {before_optimizer}
        optimizer.step()
        optimizer.zero_grad()
        {after_optimizer}
"""
_ON_BATCHES = """
def train_loop(run):
    model = run.model
    for batch in run.batches():
        loss = loss_of(model, batch)
        loss.backward()
        run.step({loss})
        {after_step}
"""
_CLAMP = "model[2].weight.data.clamp_(-0.02, 0.02)"


def _on_steps(in_batch="", before_optimizer="", after_optimizer=""):
    return _ON_STEPS.format(**locals())


def _on_batches(loss="loss", after_step=""):
    return _ON_BATCHES.format(**locals())


# The shapes that a loop may have. These too give one result however a step is cut into batches.
LOOPS = {
    "a clamp after the optimizer": _on_steps(after_optimizer=_CLAMP),
    "its own clipping": _on_steps(
        before_optimizer="nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
    ),
    "a rate from the step": _on_steps(
        before_optimizer='optimizer.param_groups[0]["lr"] = 0.2 / (1 + run.step_index)'
    ),
    "an infinite loss with a finite gradient": _on_batches(loss="loss + torch.inf"),
    "a break after the optimizer": _on_steps(after_optimizer="if run.step_index == 4: break"),
}

# With several workers, it would matter which of them gets there.
LOOPS_OF_ONE_WORKER = {
    "a clamp after run.step": _on_batches(after_step=_CLAMP),
    "a break after run.step": _on_batches(after_step="if run.step_index == 4: break"),
    "a return before the optimizer": _on_steps(in_batch="if run.step_index == 4: return"),
}


def at_second_epoch(statement):
    return f"""
from torch.nn.utils import prune
class Late(rainband.Hook):
    is_done = False
    def before_batch(self, batch, model):
        if self.run.epoch == 1 and not self.is_done:
            self.is_done = True
            {statement}
build_hooks = lambda: [Late()]
"""
