"""A worker that speaks the real protocol and computes nothing, to measure everything else."""

import tempfile
import threading
from functools import partial
from pathlib import Path

import torch

import rainband
from rainband.node.attachment import Attachment
from rainband.node.head import Head
from rainband.node.machine import describe_node
from rainband.node.run_files import RunFiles
from rainband.rpc import decode
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.tensors import wire
from rainband.tensors.flat import stream_file
from rainband.tensors.layout import Layout
from rainband.trainer.device.device import Device
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.session import Session
from rainband.trainer.link.streams import Streams
from rainband.v1 import node_pb2, run_pb2
from rainband.v1 import shard_pb2 as pb
from rainband.v1.control_pb2 import ROLE_WORKER

GROUPS = '[{"lr": 0.01}]'
SAMPLES = 10**12


def submit(client: rainband.Client, **spec: object) -> rainband.TrainingRun:
    """A run for light workers, which never read its model file."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "light.py"
        model.write_text("def build_model(): ...\ndef train_data(): ...\n")
        run = rainband.RunSpec(model=model, solver={"type": "sgd"}, **spec)
        is_open = run.mode.type == "synchronous"  # and a light worker has no optimizer
        return client.submit(run.replace({"mode.optimizer_on": "servers"}) if is_open else run)


class LightWorker:
    """Its model is one float32 vector of `elements` zeros, trained by plain SGD."""

    def __init__(self, address: str, token: str, name: str, elements: int) -> None:
        self._address, self._security = Address.parse(address), Security(token, insecure=True)
        self._name, self._elements = name, elements
        self._assignment = node_pb2.WorkerAssignment()
        self._changed = threading.Condition()
        node = describe_node(ROLE_WORKER, name)
        self._attachment = Attachment(
            Head(self._address), self._security, node, self._report, self._obey
        )
        threading.Thread(target=self._attachment.run, daemon=True).start()

    def join(self) -> None:
        """Waits for a run, and takes the first lease."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._assignment.describes_run or self._assignment.HasField("blueprint")
            )
        if self._assignment.describes_run:
            self._found()
        with self._changed:
            self._changed.wait_for(
                lambda: self._assignment.HasField("placement") and not self._assignment.held
            )
        assignment = self._assignment
        layout = Layout(decode.blueprint(assignment.blueprint).parameters)
        self._gradient = DeviceFlat(layout.whole, Device())
        self._into = Destination({wire.WEIGHTS: DeviceFlat(layout.whole, Device())})
        spec = rainband.RunSpec.from_json(assignment.spec_json)
        streams = Streams.dial(assignment.placement, layout, spec, self._security)
        streams.greet(pb.Hello(run_id=assignment.run_id, seat=assignment.seat, worker=self._name))
        self.session = Session(spec, streams.main[0], streams)
        self.lease = self.session.turn(pb.Turn(want=pb.WANT_WORK), self._into).work

    def step(self) -> None:
        """Pushes a gradient for the leased batch, and pulls the weights that follow."""
        results = [pb.BatchResult(batch=batch, weight=1) for batch in self.lease.train.batches]
        self.lease = self._turn(pb.Push(batches=results, groups_json=GROUPS), pb.WANT_WORK).work

    def transfer(self) -> None:
        """The same bytes as `step`, for no batch, so that the server has no update to do."""
        self.session.forget_weights()
        self._turn(pb.Push(groups_json=GROUPS), pb.WANT_UNSPECIFIED)

    def push(self) -> None:
        """The first half of `transfer`."""
        self.session.uplink.send(wire.GRADIENT, self._gradient)
        self.session.turn(pb.Turn(push=pb.Push(groups_json=GROUPS)))

    def pull(self) -> None:
        """The second half."""
        self.session.forget_weights()
        self.session.turn(pb.Turn(), self._into)

    def close(self) -> None:
        self.session.close()
        self._attachment.close()

    def _turn(self, push: pb.Push, want: pb.Want.ValueType) -> pb.Reply:
        self.session.uplink.send(wire.GRADIENT, self._gradient)
        return self.session.turn(pb.Turn(push=push, want=want), self._into)

    def _report(self, first: bool) -> node_pb2.AttachRequest:
        """The coordinator holds a worker back until it has said what data it sees."""
        assignment = self._assignment
        if not assignment.held:
            return node_pb2.AttachRequest()
        train = node_pb2.DataView(samples=SAMPLES)
        data = node_pb2.DataReport(run_id=assignment.run_id, seat=assignment.seat, train=train)
        return node_pb2.AttachRequest(data=data)

    def _obey(self, response: node_pb2.AttachResponse) -> None:
        with self._changed:
            self._assignment = response.work
            self._changed.notify_all()
        if response.work.held:
            self._attachment.report_now()

    def _found(self) -> None:
        group = run_pb2.ParameterGroup(parameters=[0], values_json='{"lr": 0.01}')
        blueprint = run_pb2.Blueprint(
            parameters=[run_pb2.TensorSpec(name="w", dtype="F32", shape=[self._elements])],
            optimizers=[run_pb2.OptimizerSpec(name="SGD", groups=[group])],
            train_samples=SAMPLES,
        )
        founding = node_pb2.RunDescription(seat=self._assignment.seat, blueprint=blueprint)
        files = RunFiles(
            lambda: self._address, self._security, self._assignment.run_id, lambda: False
        )
        origin = {f"{wire.WEIGHTS}/w": torch.zeros(self._elements)}
        files.upload(node_pb2.UploadHeader(description=founding), partial(stream_file, origin, {}))
        files.close()
