"""Fetches the files that a run has sent back."""

import contextlib
import warnings
from pathlib import Path

import grpc

from rainband.calls.connection import Connection, unless_stalled
from rainband.calls.out_files import OutFiles
from rainband.disk.writing import write_atomically
from rainband.job.returned import ReturnedFile
from rainband.rpc.decode import copied
from rainband.text import printable
from rainband.v1 import control_pb2 as pb

_LISTING_SECONDS = 120.0
_CHECKING_SECONDS = 900.0
"""The coordinator reads all of a file for its checksum before it sends any of it."""


def download_files(connection: Connection, run_id: str, target: OutFiles) -> None:
    """A file that is damaged, or whose name is refused, is left out with a warning."""

    def download(name: str, path: Path) -> ReturnedFile | None:
        stream = connection.stub.ReadFile(pb.ReadFileRequest(run=run_id, name=name))
        try:
            with contextlib.closing(unless_stalled(stream, _CHECKING_SECONDS)) as replies:
                file = copied(ReturnedFile, next(replies).file)
                write_atomically(path, (reply.data for reply in replies))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                _warn(error.details() or "")
            elif error.code() != grpc.StatusCode.NOT_FOUND:  # the run has deleted it meanwhile
                raise
            return None
        return file

    def fetch(name: str, path: Path) -> ReturnedFile | None:
        return connection.retry(lambda: download(name, path), connection.patience)

    def list_files() -> pb.ListFilesResponse:
        return connection.stub.ListFiles(pb.ListFilesRequest(run=run_id), timeout=_LISTING_SECONDS)

    listing = connection.retry(list_files, connection.patience)
    for damage in listing.damage:
        _warn(damage)
    files = (copied(ReturnedFile, file) for file in listing.files)
    target.replace(files, fetch, _warn, is_complete=not listing.damage)


def _warn(text: str) -> None:
    warnings.warn(printable(text), RuntimeWarning, stacklevel=2)
