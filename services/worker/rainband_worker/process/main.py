"""A trainer's process, from its settings to the word of how it ended."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

from rainband.errors import DataError, LimitError, ModelError, SpecError
from rainband.node.gpus import only_this_gpu
from rainband.node.signals import handle
from rainband.spec import RunSpec
from rainband.trainer.link.crew import Crew
from rainband.trainer.randomness.seeds import own_generators
from rainband.trainer.seat import Dismissed
from rainband.v1 import node_pb2
from rainband.v1.run_pb2 import Failure
from rainband_worker.process.assignment import AssignmentFeed
from rainband_worker.process.failures import failure_of
from rainband_worker.process.followers import Followers
from rainband_worker.process.rank import serve_rank
from rainband_worker.process.script import fork_scripts
from rainband_worker.process.settings import Settings
from rainband_worker.process.trainer import Trainer

_POLL_SECONDS = 0.05


def run_trainer(settings: Settings, control: Connection) -> None:
    """Trains until dismissed, and tells the agent how it ended. Or it only installs packages."""
    feed = AssignmentFeed(control)
    spec = RunSpec.from_json(feed.current.spec_json)
    os.environ.update(feed.current.secrets)
    if spec.gpus_per_worker == 0:
        os.environ.update(only_this_gpu("cpu"))  # in time, since the spawner never starts CUDA
    if not set(spec.secrets or ()) <= set(feed.current.secrets):  # it was seated before a restore
        outcome = node_pb2.TrainerExit()
    elif settings.installs and (environment := settings.environment):
        pause = partial(feed.wait, lambda _: False, _POLL_SECONDS)
        outcome = _see_through(settings, feed, lambda _: environment.install(pause))
    elif spec.torchrun:
        scripts = fork_scripts(settings, feed)
        outcome = _see_through(settings, feed, lambda _: serve_rank(settings, feed, scripts))
    elif feed.current.devices[1:]:
        followers = Followers(settings, feed, _follow)
        outcome = _see_through(settings, feed, partial(_train, settings, feed, followers.crew))
        followers.end()
        if followers.failure and not outcome.HasField("failure"):
            outcome = node_pb2.TrainerExit(failure=followers.failure, process=followers.culprit)
    else:
        outcome = _see_through(settings, feed, partial(_train, settings, feed, None))
    feed.say(node_pb2.AttachRequest(exit=outcome))


def _follow(settings: Settings, feed: AssignmentFeed, crew: Crew) -> None:
    outcome = _see_through(settings, feed, partial(_train, settings, feed, crew))
    with suppress(ConnectionError):  # the head has died, and its agent says so
        feed.say(node_pb2.AttachRequest(exit=outcome))


def _see_through(
    settings: Settings, feed: AssignmentFeed, work: Callable[[Callable[[], None]], Failure | None]
) -> node_pb2.TrainerExit:
    """`work` is given what to call once its training begins."""
    handle(signal.SIGTERM, feed.leave)
    handle(signal.SIGINT, lambda: None)  # the agent gets it too, and passes the word on
    feed.start()
    failure, has_begun = None, threading.Event()
    try:
        with _until_dismissed(feed):
            failure = work(has_begun.set)
    except Dismissed:
        pass
    except BaseException as error:
        failure = failure_of(error, settings, feed.current)
        failure.before_training = not has_begun.is_set()
        # What the first worker could do and this worker cannot is this worker's fault.
        is_local = feed.current.HasField("blueprint") and not has_begun.is_set()
        is_refusal = isinstance(error, ModelError | SpecError | LimitError)
        failure.fatal = is_refusal and not (is_local or isinstance(error, DataError))
    return node_pb2.TrainerExit(failure=failure)


def _train(
    settings: Settings, feed: AssignmentFeed, crew: Crew | None, on_begin: Callable[[], None]
) -> NoReturn:
    own_generators.begin(settings.folder)
    Trainer(settings, feed, crew, on_begin).train()


@contextmanager
def _until_dismissed(feed: AssignmentFeed) -> Iterator[None]:
    try:
        handle(signal.SIGHUP, _drop_work)
        yield
    finally:
        handle(signal.SIGHUP, lambda: None)
        feed.leave()  # so that no thread of ours goes on waiting for the coordinator


def _drop_work() -> None:
    """Nobody is left to take it. The user's `with` and `finally` blocks run, and only once."""
    if not isinstance(sys.exception(), Dismissed):
        raise Dismissed
