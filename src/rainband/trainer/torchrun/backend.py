"""Puts Rainband in the place of whichever backend and rendezvous a script asks for."""

import functools
import inspect
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store
from torch.distributed import distributed_c10d as c10d

from rainband.errors import ModelError
from rainband.tensors.codecs import push_codec
from rainband.trainer.torchrun.calls import Calls
from rainband.trainer.torchrun.gradients import compress_with
from rainband.trainer.torchrun.group import BACKEND, Group
from rainband.trainer.torchrun.hook_order import keep_hooks_in_order
from rainband.trainer.torchrun.link import Link
from rainband.trainer.torchrun.nodes import NodesGroup
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import WorkerAssignment


def set_variables(assignment: WorkerAssignment, link: Link) -> None:
    """As torchrun does. Each of the run's workers is a node."""
    spec = link.spec
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), link.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), spec.processes),
        "GROUP_RANK": assignment.rank.number,
        "GROUP_WORLD_SIZE": spec.workers,
        "LOCAL_RANK": link.process,
        "LOCAL_WORLD_SIZE": spec.processes_of(1),
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",  # nothing listens there
        "MASTER_PORT": 29500,
        "OMP_NUM_THREADS": assignment.threads,
        "TORCHELASTIC_RUN_ID": assignment.run_id,
        "TORCHELASTIC_RESTART_COUNT": assignment.rank.start - 1,
        "TORCHELASTIC_MAX_RESTARTS": link.spec.max_restarts,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


def install(link: Link, folder: Path) -> None:
    """Before the script, which lies in `folder`, is run."""
    size, store, meetings = link.spec.processes, _NoStore(), _meetings(folder)
    if size > link.spec.workers == 1:
        _leave_to_pytorch(link, meetings)
        return

    def make_group(options: Any, _: object) -> Group:
        ranks = options.global_ranks_in_group or range(size)
        own = options.group_rank, options.group_size
        if not options.global_ranks_in_group and own != (link.rank, size):
            raise ModelError(
                f"init_process_group was told that this is rank {own[0]} of {own[1]}, but it is "
                f"rank {link.rank} of {size}; take both from the variables RANK and WORLD_SIZE"
            )
        link.connect()
        channel = pb.Channel(name=options.group_id, ranks=ranks)
        calls = Calls(link, channel, options.timeout, folder)
        if size > link.spec.workers and list(ranks) == list(range(size)):
            return NodesGroup(options.group_id, calls, next(meetings))
        return Group(options.group_id, *own, calls)

    def rendezvous(url: str, rank: int, world_size: int, **_: object) -> Iterator[Any]:
        yield store, link.rank if rank < 0 else rank, size if world_size < 0 else world_size

    dist.Backend.register_backend(BACKEND, make_group, extended_api=True, devices=["cpu", "cuda"])
    c10d.rendezvous = rendezvous  # type: ignore[attr-defined,assignment]
    c10d._new_process_group_helper = _with_backend(c10d._new_process_group_helper, BACKEND)
    _hide_from_compiler()
    keep_hooks_in_order()
    if codec := push_codec(link.spec):
        compress_with(codec)


def _meetings(folder: Path) -> Iterator[Path]:
    """Files for a node's processes to find each other by. All of them make groups in one order."""
    return (folder.with_name(f"meeting-{number}") for number in itertools.count())


def _leave_to_pytorch(link: Link, meetings: Iterator[Path]) -> None:
    """A script on one machine needs no server, and so keeps its own backend if it can."""
    size = link.spec.processes

    def rendezvous(*_: object, **__: object) -> Iterator[Any]:
        yield FileStore(str(next(meetings)), size), link.rank, size

    c10d.rendezvous = rendezvous  # type: ignore[attr-defined]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if not (os.environ["CUDA_VISIBLE_DEVICES"] and dist.is_nccl_available()):
        c10d._new_process_group_helper = _with_backend(c10d._new_process_group_helper, "gloo")


def _hide_from_compiler() -> None:
    """DDP's C++ calls the group from inside a compiled model, whose compiler would follow it."""
    for name, method in list(vars(Group).items()):
        if inspect.isfunction(method) and not name.startswith("__"):
            setattr(Group, name, torch.compiler.disable(method))


def _with_backend(new_group: Any, backend: str) -> Any:
    """`get_backend` still gives what the script asked for, since frameworks decide by that."""
    signature = inspect.signature(new_group)

    @functools.wraps(new_group)
    def ours(*args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords).arguments
        group, store = new_group(**given | {"backend": dist.Backend(backend), "device_id": None})
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = given["backend"], store
        return group, store

    return ours


class _NoStore(Store):
    """A script that waited for another rank's key would hang."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ModelError(
            "Rainband's process group has no key-value store; pass the values with "
            "broadcast_object_list or all_gather_object"
        )

    set = get = add = wait = check = compare_set = _refuse  # type: ignore[assignment]
