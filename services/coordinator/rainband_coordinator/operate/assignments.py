"""What each node should be doing, as the messages that tell it so."""

from collections import Counter, defaultdict
from collections.abc import Callable

from rainband.spec.limits import MAX_STARTED_THREADS
from rainband.v1 import node_pb2 as pb
from rainband.v1.run_pb2 import Blueprint
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.records import Intent, Node, Run

_HALTS = {Intent.PAUSE: pb.HALT_PAUSE, Intent.MOVE: pb.HALT_PAUSE, Intent.STOP: pb.HALT_STOP}


def assignments(
    cluster: Cluster, blueprint_of: Callable[[Run], Blueprint | None]
) -> defaultdict[str, pb.AttachResponse]:
    """By node id."""
    runs, nodes = [life.run for life in cluster.active], cluster.nodes
    trainers = Counter(nodes[seat.node].cpu_pool for run in runs for seat in run.seats.values())
    shards = Counter(nodes[shard.node].cpu_pool for run in runs for shard in run.shards)
    responses: defaultdict[str, pb.AttachResponse] = defaultdict(pb.AttachResponse)
    for run in (run for run in runs if run.seats or run.shards):
        blueprint = blueprint_of(run)
        addresses = [shard.address for shard in run.shards]
        shares = [shard.share for shard in run.shards]
        placement = pb.Placement(generation=run.generation, addresses=addresses, shares=shares)
        founder = None if blueprint else min(run.seats, default=None)
        for number, seat in run.seats.items():
            node = nodes[seat.node]
            threads = run.spec.threads or _threads(run, node, trainers[node.cpu_pool])
            work = pb.WorkerAssignment(
                run_id=run.id,
                seat=number,
                spec_json=run.spec_json,
                founder=number == founder,
                blueprint=blueprint,
                placement=placement if addresses else None,
                threads=min(threads, MAX_STARTED_THREADS),
                leave=seat.leaving,
            )
            responses[node.id].work.CopyFrom(work)
        for index, shard in enumerate(run.shards):
            node = nodes[shard.node]
            # While workers wait at a barrier, their CPUs are the servers' to use.
            computing = 0 if run.spec.mode.has_barriers else trainers[node.cpu_pool]
            assignment = responses[node.id].shards.add(
                run_id=run.id,
                shard=index,
                placement=placement,
                spec_json=run.spec_json,
                blueprint=blueprint,
                restore=run.restore.files if run.restore else (),
                threads=_threads(run, node, shards[node.cpu_pool] + computing),
            )
            if index == 0:
                assignment.seats.extend(run.seats)
                assignment.last_seat, assignment.saved_commit = run.last_seat, run.saved_commit
                assignment.halt = _HALTS[run.intent] if run.intent else pb.HALT_UNSPECIFIED
                assignment.save_step = cluster.runs[run.id].save_step
                assignment.saved_file = run.saved.files[0] if run.saved else ""
                assignment.last_old_seat = run.last_old_seat
    return responses


def _threads(run: Run, node: Node, rivals: int) -> int:
    # How a sum is split among threads changes its last bits, and the share-out can change.
    if getattr(run.spec.mode, "deterministic", False):
        return 1
    return max(node.cpus // rivals, 1)
