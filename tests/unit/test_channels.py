import subprocess
import sys

CALL_AFTER_CLOSE = """
from rainband.rpc.channels import open_channel
from rainband.security import Security
from rainband.v1.node_pb2 import DownloadRequest
from rainband.v1.node_pb2_grpc import NodeServiceStub

with open_channel("127.0.0.1:1", Security("token")) as channel:
    stub = NodeServiceStub(channel)
next(stub.Download(DownloadRequest()))
"""


def test_a_first_call_on_a_closed_channel_raises_and_does_not_crash():
    done = subprocess.run([sys.executable, "-c", CALL_AFTER_CLOSE], capture_output=True, text=True)
    assert (done.returncode, "ValueError" in done.stderr) == (1, True)
