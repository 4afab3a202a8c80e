"""A run's code in this process: a few steps for `rainband check`, or only its evaluation."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from torch.optim.lr_scheduler import LRScheduler

from rainband.calls.submission import Submission
from rainband.errors import ModelError, RainbandError
from rainband.job import bundle
from rainband.spec import Averaging, Diloco, Downpour, Elastic, Mode, Synchronous
from rainband.text import counted, printable, table
from rainband.trainer.advice import LINKS, advise
from rainband.trainer.code import workplace
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.tracebacks import users_traceback
from rainband.trainer.data.batches import Batches
from rainband.trainer.ending import NoResult
from rainband.trainer.local import drive_locally
from rainband.trainer.loop import LoopRun
from rainband.trainer.model.starting_weights import load_starting_weights
from rainband.trainer.optim.loop_schedulers import check_follows_steps
from rainband.trainer.randomness.seeds import own_generators
from rainband.trainer.script import run_code
from rainband.trainer.setup import Setup
from rainband.v1 import shard_pb2 as pb

_ON_WORKERS = Synchronous(optimizer_on="workers")
_MODES: dict[str, Mode] = {
    "synchronous, optimizer on the workers": _ON_WORKERS,
    "synchronous, optimizer on the servers": Synchronous(optimizer_on="servers"),
    "downpour": Downpour(),
    "elastic": Elastic(),
    "averaging": Averaging(),
    "diloco": Diloco(),
}


def check_run(submission: Submission, steps: int) -> None:
    with _unpacked(submission) as (path, folder):
        trial = _Check(submission, folder, steps)
        run_code(path, submission.spec, trial.begin)
        trial.run.finish()
        trial.report()


def evaluate_alone(submission: Submission) -> dict[str, float]:
    """The final evaluation, of the starting weights. A script ends where its loop would begin."""
    scores: dict[str, float] = {}

    def score(recipe: Recipe) -> NoReturn:
        setup = _set_up(recipe, submission)
        if not setup.plan.eval_samples:
            raise ModelError(f"{recipe.name} has no eval_data to evaluate on")
        scores.update(
            drive_locally(setup, lambda: folder.parent / "files").evaluator.score_as_left()
        )
        raise NoResult

    with _unpacked(submission) as (path, folder):
        run_code(path, submission.spec, score)
    return scores


@contextlib.contextmanager
def _unpacked(submission: Submission) -> Iterator[tuple[Path, Path]]:
    """Gives the code's file and its folder. It lies as on a worker, to miss what a worker would."""
    spec = submission.spec
    os.environ.update(spec.env or {})
    with tempfile.TemporaryDirectory(prefix="rainband-check-") as name, contextlib.chdir("."):
        folder = Path(name).resolve() / "code"
        bundle.unpack(submission.bundle, folder)
        try:
            own_generators.begin(folder)
            yield workplace.enter(folder, spec), folder
        except RainbandError:
            raise
        except Exception as error:
            report = f"{users_traceback(error, folder)}{workplace.hint(error, folder, spec)}"
            raise RainbandError(f"the code raised an error:\n{report.rstrip()}") from None


def _set_up(recipe: Recipe, submission: Submission) -> Setup:
    spec = submission.spec
    setup = Setup(recipe, Batches(recipe, spec), torch.cuda.is_available())
    if path := submission.weights:
        load_starting_weights(setup.model, path.read_bytes(), path.name)
    elif elsewhere := spec.continue_from or spec.weights:
        _say(f"{elsewhere} is on a cluster, so the check starts without those weights")
    return setup


class _Check:
    run: LoopRun

    def __init__(self, submission: Submission, folder: Path, steps: int) -> None:
        self._submission, self._steps = submission, steps
        self._files, self._steps_taken = folder.parent / "files", 0
        self._batch_seconds = math.inf
        """The quickest, since the first is slow and another may have sat at a breakpoint."""

    def begin(self, recipe: Recipe) -> LoopRun:
        setup = _set_up(recipe, self._submission)
        plan, self._mode = setup.plan, setup.plan.mode
        self._workers_step = setup.workers_step()
        setup.check(plan.mode, self._workers_step)
        keys, self._refusals = recipe.keys, dict[str, str]()
        for name, mode in _MODES.items():
            recipe.keys = dict(keys)  # to which a check may add
            self._refusals[name] = _refusal(partial(setup.check, mode, mode.workers_step))
            if plan.spec.group_size != 1 and mode.sends_gradients and not mode.workers_step:
                self._refusals[name] = "a group steps its own optimizer"
        recipe.keys = keys
        held_out = f"{plan.eval_samples:,} held out" if plan.eval_samples else "none held out"
        data = counted(plan.train_samples, "sample") if plan.has_dataset else "drawn by the script"
        _say(*setup.describe(), f"data: {data}, and {held_out}")
        _say(f"run: {plan.describe()}")
        self._driver = drive_locally(setup, lambda: self._files, self._steps, self._stepped)
        self.run = LoopRun(self._driver, setup, recipe.path.stem, "check")
        return self.run

    def report(self) -> None:
        replica, seconds = self._driver.replica, self._batch_seconds
        for name, mode in _MODES.items():
            self._refusals[name] = self._refusals[name] or _refusal(partial(self._check_loop, mode))
        size = sum(parameter.nbytes for parameter in replica.trained)
        frozen = sum(tensor.nbytes for tensor in replica.inventory.frozen.values())
        _say(f"a push: {_size(size)}" + (f"; {_size(frozen)} more is frozen" if frozen else ""))
        _say(f"a batch: {seconds * 1000:,.1f} ms on {replica.device.torch}")
        if files := sorted(path for path in self._files.rglob("*") if path.is_file()):
            _say(f"files: {', '.join(path.relative_to(self._files).as_posix() for path in files)}")
        rows = [[name, f"no: {why}" if why else "yes"] for name, why in self._refusals.items()]
        _say("", table(["mode", "can train it"], rows))
        able = [name for name, why in self._refusals.items() if not why]
        rows = [[link, advise(size, seconds, rate, able)] for link, rate in LINKS.items()]
        _say("", table(["link", "suits it, by an estimate for workers as fast as this one"], rows))
        self._check_loop(_ON_WORKERS if self._workers_step else self._mode)

    def _stepped(self, push: pb.Push, step: pb.SealedStep) -> None:
        self._steps_taken += 1
        self._batch_seconds = min(self._batch_seconds, push.compute_seconds / len(push.batches))
        _say(f"step {self._steps_taken}: loss {step.point.values.get('loss', math.nan):.4g}")

    def _check_loop(self, mode: Mode) -> None:
        """By what the loop has been seen to do."""
        if mode.sends_gradients and not mode.workers_step and self.run.needs_optimizer:
            raise ModelError(
                "the loop steps the optimizer or keeps state, so the servers cannot step for it; "
                "use mode synchronous with optimizer_on workers, or mode diloco, elastic or "
                "averaging"
            )
        for kept in self.run.kept if self._driver.loop_steps and not mode.sends_gradients else ():
            if isinstance(kept, LRScheduler):
                check_follows_steps(type(kept).__name__, kept, self._steps_taken)


def _refusal(check: Callable[[], None]) -> str:
    try:
        check()
    except ModelError as error:
        return str(error).partition(";")[0]
    return ""


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count:,} bytes"


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)), file=sys.stdout, flush=True)
