"""Trains a model file in one plain PyTorch process, whatever kind of loop and hooks it has."""

import runpy

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

RATE = 0.1


class PlainRun:
    """What a model file sees as `run`."""

    def __init__(self, path, batch_size, epochs):
        self.file = file = runpy.run_path(str(path))
        self._path = path
        torch.manual_seed(0)
        self.model = file["build_model"]()
        self._loader = DataLoader(file["train_data"](), batch_size)
        self._epochs, self.epoch, self.step_index = epochs, 0, 0
        build = file.get("build_optimizer", lambda m: torch.optim.SGD(m.parameters(), RATE))
        self.optimizer = build(self.model)
        self.scheduler = file.get("build_scheduler", lambda _: None)(self.optimizer)
        self._hooks = file.get("build_hooks", list)()
        for hook in self._hooks:
            hook.run = self

    def loss(self, model, batch):
        own = self.file.get("compute_loss")
        return own(model, batch) if own else F.cross_entropy(model(batch[0]), batch[1])

    def train(self):
        if "train_loop" in self.file:
            self.file["train_loop"](self)
            return self
        for batch in self.batches():
            self.loss(self.model, batch).backward()
            self.step(None)
        return self

    def batches(self):
        for epoch in range(self._epochs):
            self.epoch = epoch
            for batch in self._loader:
                for hook in self._hooks:
                    hook.before_batch(batch, self.model)
                yield batch
                self.step_index += 1

    def step(self, _):
        self.optimizer.step()
        self.model.zero_grad()
        if self.scheduler:
            self.scheduler.step()
        for hook in self._hooks:
            hook.after_step(self.model)

    def steps(self):
        return (_Step([batch]) for batch in self.batches())

    @torch.no_grad()
    def loss_of(self, state):
        """On the held-out set, for a new model that has loaded this state dict."""
        torch.manual_seed(0)
        model = runpy.run_path(str(self._path))["build_model"]()
        for name in state.keys() - model.state_dict().keys():
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, state[name])
        for name, buffer in model.named_buffers():
            buffer.resize_(state.get(name, buffer).shape)
        model.load_state_dict(state)
        loader = DataLoader(self.file["eval_data"](), self._loader.batch_size)
        return sum(float(self.loss(model.eval(), batch)) for batch in loader) / len(loader)


class _Step(list):
    backward = staticmethod(torch.Tensor.backward)
