"""What each node should be doing, as the messages that tell it so."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from rainband.job.release import VERSION
from rainband.spec.limits import MAX_STARTED_THREADS
from rainband.v1 import node_pb2 as pb
from rainband.v1.run_pb2 import Blueprint
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.reach import probes
from rainband_coordinator.decide.records import Intent, Run
from rainband_coordinator.operate.credentials import admitted_to
from rainband_coordinator.store.database.accounts import Machine


def nothing_to_do() -> pb.AttachResponse:
    return pb.AttachResponse(version=VERSION)


def assignments(
    cluster: Cluster,
    blueprint_of: Callable[[Run], Blueprint | None],
    token: str,
    machines: Sequence[Machine] = (),
) -> defaultdict[str, pb.AttachResponse]:
    """By node id. `token` is the cluster's. Each node's stream adds its credentials."""
    runs, nodes = [life.run for life in cluster.active], cluster.nodes
    seats = ((run, seat) for run in runs for seat in run.all_seats.values())
    workers = [(run, nodes[place.node]) for run, seat in seats for place in seat.places]
    trainers = Counter(node.cpu_pool for _, node in workers)
    on_gpus = Counter(node.cpu_pool for run, node in workers if run.uses_gpu_of(node))
    shards = Counter(nodes[shard.node].cpu_pool for run in runs for shard in run.shards)
    responses: defaultdict[str, pb.AttachResponse] = defaultdict(nothing_to_do)
    for life in (life for life in cluster.active if life.run.nodes):
        run, blueprint = life.run, blueprint_of(life.run)
        for number, seat in run.all_seats.items():
            node = nodes[seat.node]
            threads = run.spec.threads or _threads(run, node.cpus, trainers[node.cpu_pool])
            responses[node.id].work.CopyFrom(_work(life, number, blueprint, threads))
        for index, shard in enumerate(run.shards):
            node = nodes[shard.node]
            cpus, rivals = node.cpus, shards[node.cpu_pool]
            # While workers wait at a barrier, their CPUs are the servers' to use. But a sum is
            # taken while they are still computing and sending, for which one on a GPU needs a CPU.
            if run.spec.mode.workers_step or not run.spec.mode.has_barriers:
                cpus -= on_gpus[node.cpu_pool]
                rivals += trainers[node.cpu_pool] - on_gpus[node.cpu_pool]
            threads = _threads(run, cpus, rivals)
            responses[node.id].shards.append(_shard(life, index, blueprint, threads))
            responses[node.id].shards[-1].hurry = any(nodes[s.node].leaving for s in run.shards)
            responses[node.id].shards[-1].admitted.extend(admitted_to(run, token, machines))
    for node_id, addresses in probes(runs, nodes).items():
        responses[node_id].probes.extend(addresses)
    return responses


def _work(
    life: Lifecycle, number: int, blueprint: Blueprint | None, threads: int
) -> pb.WorkerAssignment:
    run, seat = life.run, life.run.all_seats[number]
    return pb.WorkerAssignment(
        run_id=run.id,
        run_name=run.name,
        seat=number,
        spec_json=run.spec_json,
        describes_run=number == life.describing_seat,
        blueprint=blueprint,
        placement=_placement(run) if run.shards else None,
        threads=min(threads, MAX_STARTED_THREADS),
        leave=seat.leaving,
        held=seat.held,
        hand_in=bool(run.intent),
        is_trusted=run.is_trusted,
        owner=run.owner,
        devices=seat.devices,
        rank=_rank(run, number),
    )


def _rank(run: Run, seat: int) -> pb.Rank | None:
    if not (run.gang and seat in (start := run.gang.start).seats):
        return None
    is_short = not run.all_seats.keys() >= set(start.seats)
    is_abandoned = start.is_closing and (is_short or start.is_broken)
    return pb.Rank(number=start.seats.index(seat), start=run.gang.starts, is_abandoned=is_abandoned)


def _shard(
    life: Lifecycle, index: int, blueprint: Blueprint | None, threads: int
) -> pb.ShardAssignment:
    run = life.run
    assignment = pb.ShardAssignment(
        run_id=run.id,
        shard=index,
        placement=_placement(run),
        spec_json=run.spec_json,
        blueprint=blueprint,
        restore=run.restore.files if run.restore else (),
        threads=threads,
    )
    if run.gang:
        each = range(run.spec.processes_of(1))
        assignment.ranks.extend(seat for seat in run.gang.start.seats for _ in each)
        assignment.ended_ranks.extend(sorted(run.gang.start.ended))
    if index == 0:
        assignment.seats.extend(run.all_seats)
        assignment.away.extend([*run.away, *life.reach.cut_off])
        assignment.is_healing = life.absences.is_healing
        # The last step that shard 0 reported may never have reached a worker.
        assignment.reached = max(run.progress.frontier - run.spec.step_batches, 0)
        assignment.last_seat, assignment.saved_commit = run.last_seat, run.saved_commit
        if run.intent:
            assignment.halt = pb.HALT_STOP if run.intent == Intent.STOP else pb.HALT_PAUSE
        elif run.awaits_evaluation:
            assignment.halt, assignment.awaits_evaluation = pb.HALT_STOP, True
        assignment.save_step = life.save_step
        assignment.saved_file = run.saved.files[0] if run.saved else ""
        assignment.last_old_seat = run.last_old_seat
        assignment.has_spare, assignment.failing_step = life.has_spare, run.failing_step
    return assignment


def _placement(run: Run) -> pb.Placement:
    addresses = [shard.address for shard in run.shards]
    shares = [shard.share for shard in run.shards]
    return pb.Placement(generation=run.generation, addresses=addresses, shares=shares)


def _threads(run: Run, cpus: int, rivals: int) -> int:
    # How a sum is split among threads changes its last bits, and the share-out can change.
    if getattr(run.spec.mode, "deterministic", False):
        return 1
    return max(cpus // rivals, 1)
