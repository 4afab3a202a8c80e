"""A trainer's process, from its settings to the word of how it ended."""

import re
import signal
from multiprocessing.connection import Connection

import torch

from rainband.errors import LimitError, ModelError, RainbandError, SpecError
from rainband.v1 import node_pb2
from rainband_worker.model.model_file import headline, users_traceback
from rainband_worker.training.assignment import SETTINGS, AssignmentFeed, Dismissed
from rainband_worker.training.trainer import Trainer


def run_trainer(control: Connection) -> None:
    """Trains until dismissed, and tells the agent how it ended."""
    settings = SETTINGS.validate_json(control.recv_bytes())
    feed = AssignmentFeed(control)
    signal.signal(signal.SIGTERM, feed.leave)
    feed.start()
    outcome = node_pb2.TrainerExit()
    try:
        Trainer(settings, feed).train()
    except Dismissed:
        pass
    except RainbandError as error:
        outcome.failure.message = str(error)
        outcome.failure.fatal = isinstance(error, ModelError | SpecError | LimitError)
    except torch.OutOfMemoryError as error:
        asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        outcome.failure.message = (
            f"{settings.device} ran out of memory{f' asking for {asked[1]}' if asked else ''}; "
            "lower batch_size, set precision to bf16, or give each worker a GPU of its own"
        )
    except BaseException as error:
        outcome.failure.message = headline(error)
        outcome.failure.traceback = users_traceback(error, settings.folder)
    control.send_bytes(outcome.SerializeToString())
