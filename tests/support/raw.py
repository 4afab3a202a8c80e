"""Clients that send the protocol's own messages, right or wrong, through the generated stubs."""

import contextlib
import io
import json
import tempfile
import threading
import uuid
import zipfile
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import safetensors.numpy

import rainband
from rainband.job.release import VERSION
from rainband.node.attachment import Attachment
from rainband.node.head import Head
from rainband.node.run_files import RunFiles
from rainband.rpc.address import Address
from rainband.rpc.channels import CHUNK_BYTES, open_channel
from rainband.security import Security
from rainband.tensors.layout import Layout
from rainband.v1 import control_pb2, node_pb2, run_pb2
from rainband.v1 import shard_pb2 as pb
from rainband.v1.control_pb2_grpc import ControlServiceStub
from rainband.v1.shard_pb2_grpc import ShardServiceStub
from tests.support.commands import write_model
from tests.support.waiting import wait_for

GROUP = {"lr": 1.0}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def submit_unchecked(cluster, spec, bundle_pieces):
    """Submits without the checks that the SDK makes first."""

    def requests():
        header = control_pb2.Submission(spec_json=json.dumps({"model": "model.py"} | spec))
        yield control_pb2.SubmitRunRequest(header=header)
        for piece in bundle_pieces:
            yield control_pb2.SubmitRunRequest(bundle=piece)

    with open_channel(cluster.address, Security(cluster.token)) as channel:
        return ControlServiceStub(channel).SubmitRun(requests(), timeout=60).run


class Seat:
    """A worker that trains nothing by itself.

    It claims a GPU and its run demands one, so it can share a cluster with real workers.
    """

    def __init__(self, address, security):
        self.assignment = node_pb2.WorkerAssignment()
        self._leaving, self._output = False, None
        name = f"raw-{uuid.uuid4().hex[:8]}"
        node = control_pb2.Node(
            id=name, name=name, role=control_pb2.ROLE_WORKER, device="cuda:0", version=VERSION
        )
        self._attachment = Attachment(Head(address), security, node, self._report, self._obey)
        self._thread = threading.Thread(target=self._attachment.run, daemon=True)
        self._thread.start()

    @property
    def is_approved(self):
        return self.assignment.seat and not self.assignment.held

    def print(self, lines):
        """Returns once they are on their way."""
        self._output = node_pb2.Output(run_id=self.assignment.run_id, lines=lines)
        self._attachment.report_now()
        wait_for(lambda: self._output is None)

    def leave(self):
        self._leaving = True
        self._attachment.close()
        self._thread.join()

    def _report(self, first):
        seat = self.assignment
        data = node_pb2.DataReport(run_id=seat.run_id, seat=seat.seat) if seat.held else None
        if output := self._output:
            self._output = None
        return node_pb2.AttachRequest(leaving=self._leaving, data=data, output=output)

    def _obey(self, response):
        self.assignment = response.work
        if self.assignment.held:
            self._attachment.report_now()


class Stream:
    """One `Train` call. A refusal is raised, as `grpc.RpcError`, by the read that follows it."""

    def __init__(self, channel):
        self._requests, self._chunks = SimpleQueue(), {}
        self._call = ShardServiceStub(channel).Train(iter(self._requests.get, None), timeout=90)

    def close(self):
        self._requests.put(None)
        self._call.cancel()

    def send(self, **fields):
        self._requests.put(pb.TrainRequest(**fields))

    def send_part(self, data):
        for offset in range(0, len(data), CHUNK_BYTES):
            chunk = pb.Chunk(part="gradient", offset=offset)
            self.send(chunk=chunk, data=data[offset : offset + CHUNK_BYTES])
        return pb.Part(name="gradient", size=len(data))

    def ask(self, **fields):
        self.send(**fields)
        return self.reply()

    def read(self):
        """The next reply; None if it was a chunk, which is kept for `weights`."""
        response = next(self._call)
        if response.HasField("chunk"):
            self._chunks[response.chunk.offset] = response.data
        return response.reply if response.HasField("reply") else None

    def reply(self):
        while (reply := self.read()) is None:
            pass
        return reply

    def weights(self):
        """Those that have come since the last call."""
        chunks, self._chunks = self._chunks, {}
        return np.frombuffer(b"".join(chunks[offset] for offset in sorted(chunks)), np.float32)


class Session:
    """A seat's streams to every shard, with a lease in hand."""

    def __init__(self, raw, seat):
        count = len(seat.assignment.placement.addresses)
        self.sizes = [raw.layout.shard(shard, count).size for shard in range(count)]
        self.streams, self.number, self._sequence = [], 0, 0
        for shard in range(count):
            self.streams.append(raw.stream(shard))
            hello = raw.hello(seat, shard=shard, session=self.number)
            self.number = self.streams[-1].ask(hello=hello).session or self.number
        self.leased = self.streams[0].ask(turn=pb.Turn(want=pb.WANT_WORK)).work.train.batches

    def gradient(self, shard):
        return np.full(self.sizes[shard] // 4, -1, np.float32).tobytes()

    def next_push(self):
        """For the batches in hand."""
        self._sequence += 1
        return pb.Push(
            sequence=self._sequence,
            parts=[pb.Part(name="gradient", size=self.sizes[0])],
            batches=[pb.BatchResult(batch=batch, weight=1) for batch in self.leased],
            groups_json=json.dumps([GROUP]),
        )

    def stage(self, push):
        for shard, stream in enumerate(self.streams[1:], start=1):
            part = stream.send_part(self.gradient(shard))
            stream.send(stage=pb.Stage(sequence=push.sequence, parts=[part]))

    def push(self, push=None):
        """A whole turn, which adds 1 to every weight if it counts. Gives the verdict."""
        push = push or self.next_push()
        self.stage(push)
        self.streams[0].send_part(self.gradient(0))
        reply = self.streams[0].ask(turn=pb.Turn(push=push, want=pb.WANT_WORK, with_stages=True))
        for stream in self.streams[1:]:
            stream.reply()
        self.leased = reply.work.train.batches
        return reply.verdict

    def values(self):
        """The distinct values among the weights of all shards."""
        first, *others = self.streams
        first.ask(turn=pb.Turn(fetch=pb.Fetch(), with_stages=True))
        for stream in others:
            stream.ask(stage=pb.Stage(fetch=pb.Fetch()))
        return np.unique(np.concatenate([stream.weights() for stream in self.streams])).tolist()


class RawRun(contextlib.ExitStack):
    """A run of seats, whose model is one float32 vector of zeros under plain SGD at rate 1.

    `claimed` is the length that the blueprint gives, if that is not to be the true one.
    """

    def __init__(self, address, token, elements=1024, claimed=None, **spec):
        super().__init__()
        self._security = Security(token)
        tensor = run_pb2.TensorSpec(name="w", dtype="F32", shape=[claimed or elements])
        self.layout = Layout([tensor])
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(rainband.Client(address, token=token))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            spec = rainband.RunSpec(
                model=write_model(folder), gpus_per_worker=1, solver={"type": "sgd"}, **spec
            )
            if getattr(spec.mode, "optimizer_on", None) == "auto":  # a seat has no optimizer
                spec = spec.replace({"mode.optimizer_on": "servers"})
            self.run = client.submit(spec)
            self.seats = [Seat(Address.parse(address), self._security) for _ in range(spec.workers)]
            for seat in self.seats:
                stack.callback(seat.leave)
            stack.callback(self._end)
            wait_for(lambda: all(seat.is_approved for seat in self.seats))
            self.seats.sort(key=lambda seat: seat.assignment.seat)
            self._found(Address.parse(address), tensor, elements)
            self.push(stack.pop_all())

    def session(self, seat=0):
        wait_for(lambda: self.seats[seat].assignment.HasField("placement"))
        return Session(self, self.seats[seat])

    def channel(self, shard):
        placement = wait_for(lambda: self.seats[0].assignment.placement.addresses)
        return self.enter_context(open_channel(placement[shard], self._security))

    def stream(self, shard):
        return self.enter_context(contextlib.closing(Stream(self.channel(shard))))

    def hello(self, seat, /, **changes):
        fields = {
            "run_id": self.run.id,
            "generation": seat.assignment.placement.generation,
            "seat": seat.assignment.seat,
            "layout_checksum": self.layout.checksum,
        }
        return pb.Hello(**fields | changes)

    def step_and_pause(self, steps=1):
        session = self.session()
        for _ in range(steps):
            session.push()
        self.run.pause()
        assert self.settle().state == "paused"

    def settle(self):
        """Waits until the run is at rest and its seats know it. Gives the result."""
        result = self.run.wait(timeout=60)
        wait_for(lambda: not any(seat.assignment.seat for seat in self.seats))
        return result

    def _found(self, address, tensor, elements):
        group = run_pb2.ParameterGroup(parameters=[0], values_json=json.dumps(GROUP))
        blueprint = run_pb2.Blueprint(
            parameters=[tensor],
            optimizers=[run_pb2.OptimizerSpec(name="SGD", groups=[group])],
            train_samples=10**9,
        )
        [founder] = wait_for(
            lambda: [s.assignment for s in self.seats if s.assignment.describes_run]
        )
        founding = node_pb2.RunDescription(seat=founder.seat, blueprint=blueprint)
        origin = safetensors.numpy.save({"weights/w": np.zeros(elements, np.float32)})
        chunks = [origin[at : at + CHUNK_BYTES] for at in range(0, len(origin), CHUNK_BYTES)]
        files = RunFiles(lambda: address, self._security, self.run.id, lambda: True)
        with contextlib.closing(files):
            files.upload(node_pb2.UploadHeader(description=founding), lambda: chunks)

    def _end(self):
        if self.run.info().is_active:
            self.run.pause()
            self.run.wait(timeout=60)
