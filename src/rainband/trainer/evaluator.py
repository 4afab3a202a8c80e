"""Scores evaluation batches on one fixed version of the weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rainband.errors import ModelError
from rainband.job.means import Term, weighted_means
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.flat import Flat
from rainband.trainer.changes.tracker import Changes
from rainband.trainer.code.tracebacks import headline
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.outputs import read_outputs, send_outputs
from rainband.trainer.link.pulls import pull_snapshot
from rainband.trainer.link.session import Session
from rainband.trainer.model.installing import install
from rainband.trainer.model.replica import Replica
from rainband.trainer.model.signs import data_of, set_data
from rainband.trainer.model.train_mode import in_eval_mode
from rainband.trainer.randomness.seeds import derive, seed_all
from rainband.trainer.setup import Setup
from rainband.v1 import shard_pb2 as pb


class Evaluator:
    """It sees the run's model, without what this worker has changed since its last step or push.

    What an evaluation itself changes is undone.
    """

    def __init__(self, setup: Setup, replica: Replica, changes: Changes) -> None:
        self._replica, self._changes = replica, changes
        self._batches, self._objective = setup.batches, setup.objective
        self._build: Callable[[], nn.Module] | None = setup.build_another
        self._new_model: nn.Module | None = None
        self._outputs: list[bytes] = []
        """What `predict` gave for the latest scores."""
        self._pulls = not setup.plan.mode.workers_step
        self._snapshot = Destination({wire.BUFFERS: replica.buffers.new_flat()}, replica.new_flat)
        self._untrained = Amendments()
        self._held: int | None = None
        """The number of the snapshot that has been pulled."""

    @property
    def has_outputs(self) -> bool:
        """Whether scores come with what `predict` gave."""
        return self._objective.whole_set is not None

    def start_afresh(self) -> None:
        """For a new session, which may be of another generation."""
        self._held = None

    def score(self, session: Session, task: pb.Work.Evaluate) -> list[pb.Score]:
        """Gives none if others have finished the evaluation in the meantime."""
        if task.joins_outputs:
            return self._score_outputs(task, read_outputs(session, task.snapshot))
        if not self._pulls:
            with self._changes.set_aside():
                scores = self._score_weights(task)
        elif self._pull(session, task.snapshot):
            scores = self._score_snapshot(task)
        else:
            return []
        self._send_outputs(session)
        return scores

    def score_as_is(self, session: Session, task: pb.Work.Evaluate) -> list[pb.Score]:
        """For `run.evaluate()`: the model as the user's code has it at this moment."""
        if task.joins_outputs:
            return self.score(session, task)
        with in_eval_mode(model := self._replica.module):
            scores = self._score(model, task.snapshot, task.batches)
        self._send_outputs(session)
        return scores

    def metrics_as_is(self) -> dict[str, float]:
        """Likewise, but all of the evaluation, by this worker alone."""
        return self._score_alone(self._replica.module, range(self._batches.plan.eval_batches))

    def score_as_left(self) -> dict[str, float]:
        """The final evaluation again, by this worker alone, once the code has changed the model."""
        if not (batches := range(self._batches.plan.eval_batches)):
            return {}
        if self._build:
            with self._falling_back():
                return self._score_alone(self._loaded_anew(self._build), batches)
        return self._score_alone(self._replica.module, batches)

    def _score_alone(self, model: nn.Module, batches: range) -> dict[str, float]:
        with in_eval_mode(model):
            scores = self._score(model, 0, batches)
        metrics = means_of(scores)
        if outputs := b"".join(self._outputs):
            metrics |= means_of(self._score_outputs(pb.Work.Evaluate(batches=[0]), outputs))
        return metrics

    def _send_outputs(self, session: Session) -> None:
        outputs, self._outputs = self._outputs, []
        send_outputs(session, b"".join(outputs))

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        """Around the use of a new model. Failing the run would only withhold the result."""
        try:
            yield
        except Exception as error:
            self._build = self._new_model = None
            print(
                "the result could not be evaluated in a newly built model, so the trained one "
                f"was used: {headline(error)}",
                flush=True,
            )

    def _score_outputs(self, task: pb.Work.Evaluate, outputs: bytes | None) -> list[pb.Score]:
        if outputs is None:
            return []
        assert self._objective.whole_set is not None
        seed_all(derive(self._batches.plan.spec.seed, "score"))
        scores = self._objective.whole_set.scores(outputs)
        values = {name: pb.WeightedMean(mean=value, weight=1) for name, value in scores.items()}
        return [pb.Score(snapshot=task.snapshot, batch=task.batches[0], values=values)]

    def _pull(self, session: Session, snapshot: int) -> bool:
        if self._held != snapshot:
            self._held = None
            self._snapshot.flat(wire.WEIGHTS)  # made now, so that a server can write to it
            self._snapshot.blobs.clear()
            if pull_snapshot(session, snapshot, self._snapshot):
                self._held = snapshot
                self._untrained = self._snapshot.take_amendments() or Amendments()
        return self._held is not None

    def _score_snapshot(self, task: pb.Work.Evaluate) -> list[pb.Score]:
        """The model's changes are set aside already, for the pull that follows."""
        weights, buffers = map(self._snapshot.flat, (wire.WEIGHTS, wire.BUFFERS))
        untrained = self._changes.untrained
        own = dict(untrained.moved)
        untrained.adopt(self._untrained.untrained)
        try:
            return self._score_weights(task, (weights, buffers))
        finally:
            untrained.adopt(own)

    def _score_weights(
        self, task: pb.Work.Evaluate, other: tuple[Flat, Flat] | None = None
    ) -> list[pb.Score]:
        """The model's own, or other weights and buffers."""
        replica = self._replica
        if task.is_final and self._build:
            with self._falling_back(), self._putting_back(audit=True), replica.holding(other):
                return self._score_new_model(self._build, task)
        if not other:
            self._changes.resume()
        with (
            self._putting_back(),
            replica.holding(other),
            in_eval_mode(replica.module),
            replica.tables.at(task.snapshot),
        ):
            return self._score(replica.module, task.snapshot, task.batches)

    def _score_new_model(
        self, build: Callable[[], nn.Module], task: pb.Work.Evaluate
    ) -> list[pb.Score]:
        model = self._loaded_anew(build)
        with in_eval_mode(model), self._replica.tables.at(task.snapshot):
            return self._score(model, task.snapshot, task.batches)

    def _loaded_anew(self, build: Callable[[], nn.Module]) -> nn.Module:
        """It gets the state dict and nothing else, as a model does that loads the exported file."""
        replica, model = self._replica, self._new_model or build()
        inventory = replica.inventory
        if model is not self._new_model:
            self._new_model = model
            replica.tables.share_with(model)
        state = replica.module.state_dict()
        tables = {name for name in state if inventory.aliases.get(name, name) in inventory.tables}
        own = set(map(id, chain(replica.module.parameters(), replica.module.buffers())))
        for name, parameter in model.named_parameters():
            # The frozen ones are shared, as there may be no room for two of them.
            if name in state and id(parameter) not in own:
                is_trained = name in inventory.parameters
                set_data(parameter, data_of(state[name]).to(parameter.dtype, copy=is_trained))
        model.to(replica.device.torch)
        buffers = self._changes.untrained.moved.keys() - dict(model.named_parameters())
        install(model, ((name, state[name]) for name in buffers), inventory)
        for name in tables:  # their rows are pulled as they are used
            del state[name]
        loaded = model.load_state_dict(state, strict=False)
        if odd := {*loaded.missing_keys, *loaded.unexpected_keys} - tables:
            raise ModelError(f"only one of the two has {min(odd)}")
        return model

    def _score(self, model: nn.Module, snapshot: int, batches: Sequence[int]) -> list[pb.Score]:
        scores, place = [], self._replica.device.place
        whole_set, total = self._objective.whole_set, self._batches.plan.eval_samples
        self._outputs = []
        for batch in batches:
            scored, size = [], 0
            for micro_batch, samples in self._batches.take_eval(batch):
                placed = place(micro_batch)
                if whole_set:  # on a copy, since either function may change its batch
                    copy = tree_map_only(Tensor, Tensor.clone, placed)
                    self._outputs.append(whole_set.outputs(model, copy, samples, total))
                    size += len(self._outputs[-1])
                scored.append(self._objective.score(model, placed, samples))
            values = combine(scored)
            scores.append(
                pb.Score(snapshot=snapshot, batch=batch, values=values, outputs_size=size)
            )
        return scores

    @contextmanager
    def _putting_back(self, audit: bool = False) -> Iterator[None]:
        try:
            yield
        finally:
            self._changes.take_back(audit)


def means_of(scores: Sequence[pb.Score]) -> dict[str, float]:
    """As shard 0 works them out."""
    terms: defaultdict[str, list[Term]] = defaultdict(list)
    for score in scores:
        for name, value in sorted(score.values.items()):
            terms[name].append((value.mean, value.weight))
    return weighted_means(terms)


def combine(scored: list[dict[str, tuple[float, float]]]) -> dict[str, pb.WeightedMean]:
    means: defaultdict[str, pb.WeightedMean] = defaultdict(pb.WeightedMean)
    for micro_batch in scored:
        for name, (mean, weight) in micro_batch.items():
            if weight:
                total = means[name]
                total.weight += weight
                total.mean += (mean - total.mean) * (weight / total.weight)
    return means
