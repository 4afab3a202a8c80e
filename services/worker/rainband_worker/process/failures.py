"""Puts what a trainer has raised into words, with a way out where one is known."""

import re

import torch

from rainband.errors import RainbandError
from rainband.spec import RunSpec
from rainband.text import encodable
from rainband.trainer.code import workplace
from rainband.trainer.code.tracebacks import headline, users_traceback
from rainband.v1.node_pb2 import WorkerAssignment
from rainband.v1.run_pb2 import Failure
from rainband_worker.process.confinement import explain
from rainband_worker.process.settings import Settings


def failure_of(error: BaseException, settings: Settings, assignment: WorkerAssignment) -> Failure:
    if isinstance(error, RainbandError):
        return Failure(message=encodable(str(error)))
    spec = RunSpec.from_json(assignment.spec_json)
    if isinstance(error, torch.OutOfMemoryError):
        return Failure(message=_out_of_memory(error, settings.device, spec))
    hint = _hint(error, settings, spec)
    return Failure(
        message=f"{headline(error)}. {hint}" if hint else headline(error),
        traceback=users_traceback(error, settings.folder),
    )


def _out_of_memory(error: Exception, device: str, spec: RunSpec) -> str:
    asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
    size = "micro_batch_size" if spec.micro_batch_size else "batch_size"
    size = "the script's batch size" if spec.torchrun else size
    precision = "" if spec.precision == "bf16" or not spec.model else " set precision to bf16,"
    return (
        f"{device} ran out of memory{f' asking for {asked[1]}' if asked else ''}; "
        f"lower {size},{precision} or give each worker a GPU of its own"
    )


def _hint(error: BaseException, settings: Settings, spec: RunSpec) -> str:
    for cause in workplace.causes(error):
        if isinstance(cause, PermissionError):
            return encodable(explain(cause))
    return workplace.hint(error, settings.folder, spec)
