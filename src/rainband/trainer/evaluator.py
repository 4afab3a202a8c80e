"""Scores evaluation batches on one fixed version of the weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rainband.errors import ModelError
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.flat import Flat
from rainband.trainer.changes.untrained import install
from rainband.trainer.code.model_file import headline
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.session import Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.model.signs import data_of, set_data
from rainband.trainer.model.train_mode import in_eval_mode
from rainband.trainer.randomness.seeds import derive, seed_all
from rainband.trainer.setup import Setup
from rainband.v1 import shard_pb2 as pb


class Evaluator:
    """Its caller sets the model's changes aside. What an evaluation itself changes is undone."""

    def __init__(self, setup: Setup, replica: Replica) -> None:
        self._build: Callable[[], nn.Module] | None = setup.build_another
        self._outputs: list[bytes] = []
        self._new_model: nn.Module | None = None
        self._untrained = Amendments()
        self._replica, self._batches, self._objective = replica, setup.batches, setup.objective
        self._snapshot = Destination(
            {wire.BUFFERS: DeviceFlat(replica.buffer_span, replica.device)}, replica.new_flat
        )
        self._held: int | None = None

    def start_afresh(self) -> None:
        """For a new session, which may be of another generation."""
        self._held = None

    def take_outputs(self) -> bytes:
        """What `predict` gave for the latest scores."""
        outputs, self._outputs = self._outputs, []
        return b"".join(outputs)

    def score_outputs(self, lease: pb.Work.Evaluate, outputs: bytes | None) -> list[pb.Score]:
        if outputs is None:
            return []
        assert self._objective.whole_set is not None
        seed_all(derive(self._batches.plan.spec.seed, "score"))
        scores = self._objective.whole_set.scores(outputs)
        values = {name: pb.WeightedMean(mean=value, weight=1) for name, value in scores.items()}
        return [pb.Score(snapshot=lease.snapshot, batch=lease.batches[0], values=values)]

    def pull_and_score(self, session: Session, lease: pb.Work.Evaluate) -> list[pb.Score]:
        """On the servers' snapshot."""
        weights, buffers = map(self._snapshot.flat, (wire.WEIGHTS, wire.BUFFERS))
        if self._held != lease.snapshot:
            self._held = None
            self._snapshot.blobs.clear()
            if not session.pull_snapshot(lease.snapshot, self._snapshot):
                return []
            self._held = lease.snapshot
            self._untrained = self._snapshot.take_amendments() or Amendments()
        untrained = self._replica.changes.untrained
        own = dict(untrained.moved)
        untrained.adopt(self._untrained.untrained)
        try:
            return self.score(lease, (weights, buffers))
        finally:
            untrained.adopt(own)

    def score(
        self, lease: pb.Work.Evaluate, other: tuple[Flat, Flat] | None = None
    ) -> list[pb.Score]:
        """On the model as it is, or on other weights and buffers."""
        replica = self._replica
        if lease.is_final and self._build:
            try:
                with self._putting_back(audit=True), replica.holding(other):
                    return self._score_new_model(self._build, lease)
            except Exception as error:  # failing the run now would only withhold the model
                self._build = self._new_model = None
                print(
                    "the result could not be evaluated in a newly built model, so the trained one "
                    f"was used: {headline(error)}",
                    flush=True,
                )
        if not other:
            replica.changes.resume()
        with (
            self._putting_back(),
            replica.holding(other),
            in_eval_mode(replica.module),
            replica.tables.at(lease.snapshot),
        ):
            return self._score(replica.module, lease.snapshot, lease.batches)

    def _score_new_model(
        self, build: Callable[[], nn.Module], lease: pb.Work.Evaluate
    ) -> list[pb.Score]:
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
                set_data(parameter, data_of(state[name]).clone() if is_trained else state[name])
        model.to(replica.device.torch)
        buffers = replica.changes.untrained.moved.keys() - dict(model.named_parameters())
        install(model, ((name, state[name]) for name in buffers), inventory)
        for name in tables:  # their rows are pulled as they are used
            del state[name]
        loaded = model.load_state_dict(state, strict=False)
        if odd := {*loaded.missing_keys, *loaded.unexpected_keys} - tables:
            raise ModelError(f"only one of the two has {min(odd)}")
        with in_eval_mode(model), replica.tables.at(lease.snapshot):
            return self._score(model, lease.snapshot, lease.batches)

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
            self._replica.changes.take_back(audit)


def combine(scored: list[dict[str, tuple[float, float]]]) -> dict[str, pb.WeightedMean]:
    means: defaultdict[str, pb.WeightedMean] = defaultdict(pb.WeightedMean)
    for micro_batch in scored:
        for name, (mean, weight) in micro_batch.items():
            if weight:
                total = means[name]
                total.weight += weight
                total.mean += (mean - total.mean) * (weight / total.weight)
    return means
