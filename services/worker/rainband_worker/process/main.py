"""A trainer's process, from its settings to the word of how it ended."""

import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from rainband.errors import DataError, LimitError, ModelError, RainbandError, SpecError
from rainband.node.gpus import only_this_gpu
from rainband.node.signals import handle
from rainband.spec import RunSpec
from rainband.text import encodable
from rainband.trainer.code import workplace
from rainband.trainer.code.tracebacks import headline, users_traceback
from rainband.trainer.randomness.seeds import own_generators
from rainband.trainer.seat import Dismissed
from rainband.v1 import node_pb2
from rainband_worker.process.assignment import AssignmentFeed
from rainband_worker.process.confinement import confine, explain
from rainband_worker.process.settings import SETTINGS, Settings
from rainband_worker.process.trainer import Trainer


def run_trainer(control: Connection) -> None:
    """Trains until dismissed, and tells the agent how it ended."""
    settings = SETTINGS.validate_python(json.loads(control.recv_bytes()))
    if settings.confinement:  # before any thread is started, since those would stay free
        confine(settings.confinement)
    feed = AssignmentFeed(control)
    handle(signal.SIGTERM, feed.leave)
    handle(signal.SIGINT, lambda: None)  # the agent gets it too, and passes the word on
    feed.start()
    outcome, has_begun = node_pb2.TrainerExit(), threading.Event()
    try:
        _train(settings, feed, has_begun.set)
    except Dismissed:
        pass
    except RainbandError as error:
        outcome.failure.message = encodable(str(error))
        # What the first worker could do and this worker cannot is this worker's fault.
        is_local = isinstance(error, DataError) or (
            feed.current.HasField("blueprint") and not has_begun.is_set()
        )
        is_refusal = isinstance(error, ModelError | SpecError | LimitError)
        outcome.failure.fatal = is_refusal and not is_local
    except torch.OutOfMemoryError as error:
        asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        outcome.failure.message = (
            f"{settings.device} ran out of memory{f' asking for {asked[1]}' if asked else ''}; "
            "lower batch_size, set precision to bf16, or give each worker a GPU of its own"
        )
    except BaseException as error:
        hint = _hint(error, settings, RunSpec.from_json(feed.current.spec_json))
        outcome.failure.message = f"{headline(error)}. {hint}" if hint else headline(error)
        outcome.failure.traceback = users_traceback(error, settings.folder)
    if outcome.HasField("failure"):
        outcome.failure.before_training = not has_begun.is_set()
    control.send_bytes(node_pb2.AttachRequest(exit=outcome).SerializeToString())


def _train(settings: Settings, feed: AssignmentFeed, on_begin: Callable[[], None]) -> None:
    try:
        handle(signal.SIGHUP, _drop_work)
        if RunSpec.from_json(feed.current.spec_json).gpus_per_worker == 0:
            os.environ.update(only_this_gpu("cpu"))  # in time, since the spawner never starts CUDA
        own_generators.begin(settings.folder)
        Trainer(settings, feed, on_begin).train()
    finally:
        handle(signal.SIGHUP, lambda: None)
        feed.leave()  # so that no thread of ours goes on waiting for the coordinator


def _hint(error: BaseException, settings: Settings, spec: RunSpec) -> str:
    for cause in workplace.causes(error):
        if isinstance(cause, PermissionError):
            return encodable(explain(cause))
    return workplace.hint(error, settings.folder, spec)


def _drop_work() -> None:
    """Nobody is left to take it. The user's `with` and `finally` blocks run, and only once."""
    if not isinstance(sys.exception(), Dismissed):
        raise Dismissed
