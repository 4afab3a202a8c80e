"""The group of all ranks, where each worker has several. A node's link carries one large sum.

Its ranks add up among themselves, its first takes part in the sum of all nodes, and the others get
the result from that one. Each of the three stages works on another bucket at the same time.

The ranks meet on the host before each of NCCL's two stages. A kernel that waited there instead
would hold up whatever synchronizes its GPU, and so could deadlock with one of the other stage.
"""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor
from torch.futures import Future

from rainband.trainer.link.collectives import Collectives
from rainband.trainer.link.crew import Crew
from rainband.trainer.torchrun.calls import Calls, Part, device_of, name_of
from rainband.trainer.torchrun.group import Group
from rainband.trainer.torchrun.link import resolve

_LARGE_BYTES = 64 << 10
"""Less is sooner sent by each rank itself."""


class NodesGroup(Group):
    def __init__(self, name: str, calls: Calls, meeting: Path) -> None:
        link = calls.link
        super().__init__(name, link.rank, link.spec.processes, calls)
        self.node_size, self._meeting = link.spec.processes_of(1), meeting
        self._stages: dict[str, tuple[Collectives, Collectives]] = {}
        self._seen: set[str] = set()
        self.firsts: Group | None = None
        """Of the nodes' first ranks, for those."""
        if link.process == 0:
            own = calls.between("firsts", range(0, self._size, self.node_size))
            self.firsts = Group(own.name, link.rank // self.node_size, link.spec.workers, own)

    def sum_by_nodes(
        self, signature: str, tensor: Tensor, across: Callable[[], Future[Tensor]]
    ) -> Future[None]:
        """On a node's first rank, `across` starts to combine the nodes' sums, and gives that."""
        # Shard 0 compares the ranks' calls. Its word is worth a wait only for a new kind of call.
        compared, is_new = (
            self.calls.start(signature, 0, Part(), Part()),
            signature not in self._seen,
        )
        self._seen.add(signature)
        (up, down), values, done = self._stages_for(tensor), tensor.data, Future[None]()
        is_ready = up.device.mark()

        def add_up() -> None:
            with self.calls.link.giving_up():
                if is_new:
                    compared.wait()
                is_ready()
                up.meet()
                with up.device.apart():
                    up.add_up(values, is_for_all=False)
                    combined = across() if self.firsts else None
                down.start(lambda: hand_out(combined))

        def hand_out(combined: Future[Tensor] | None) -> None:
            with self.calls.link.giving_up(), down.device.apart():
                if combined and (result := combined.wait()) is not tensor:
                    values.copy_(result)
                down.meet()
                down.broadcast(values)
            resolve(done)

        up.start(add_up)
        return done

    def _all_reduce(self, tensor: Tensor, reduction: str) -> Future[None]:
        is_plain = tensor.is_floating_point() and not tensor.is_sparse and tensor.is_contiguous()
        if not (is_plain and reduction == "SUM" and tensor.nbytes >= _LARGE_BYTES):
            return super()._all_reduce(tensor, reduction)

        def across() -> Future[Tensor]:
            assert self.firsts is not None
            return self.firsts._all_reduce(tensor, reduction).then(lambda _: tensor)

        signature = f"all_reduce (SUM) of {tensor.numel():,} {name_of(tensor.dtype)}"
        return self.sum_by_nodes(signature, tensor, across)

    def _stages_for(self, tensor: Tensor) -> tuple[Collectives, Collectives]:
        if (kind := tensor.device.type) not in self._stages:
            files = (Path(f"{self._meeting}-{kind}-{way}") for way in ("up", "down"))
            crews = (Crew(self.calls.link.process, self.node_size, (), file) for file in files)
            up, down = (Collectives(crew, device_of(tensor)) for crew in crews)
            self._stages[kind] = up, down
        return self._stages[kind]
