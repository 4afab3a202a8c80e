"""Sees one run through on behalf of `train`: starts it, follows it, and fills its folder."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rainband.calls.out_folder import MODEL, Bookmark, OutFolder
from rainband.calls.submission import Submission
from rainband.client import Client
from rainband.errors import NotFoundError, RainbandError, RunFailedError, SpecError, StateError
from rainband.handle import Run
from rainband.launch import stored
from rainband.launch.resuming import LENGTH, new_length, new_workers
from rainband.local import LocalCluster
from rainband.records import Event, Listener, RunInfo
from rainband.reports.run_report import failure_report, resumption
from rainband.security import Security
from rainband.spec import RunSpec
from rainband.spec.run import split_step
from rainband.spec.unset import unset_keys

SAVE_SECONDS = 300.0


@dataclass
class Launch:
    submission: Submission
    folder: OutFolder
    bookmark: Bookmark | None
    """The run to continue, if any."""
    listener: Listener | None
    keep: bool
    """False for a folder that is temporary."""
    _sequence: int = 0
    _source: str = ""
    """The id of the run that an embedded one continues from, until it has been submitted."""
    _since: float = 0.0

    def embedded(self, tensorboard: str | os.PathLike[str] | None) -> RunInfo:
        spec, folder = self.submission.spec, self.folder
        self._since = time.time()  # the cluster shares our clock, so this is where its news starts
        old = None if self.bookmark else self._folder_to_continue()
        if self.bookmark is None:
            folder.forget()
        try:
            if old:
                self._source = stored.copy_state(old, folder.cluster_state)
            with (
                LocalCluster(
                    spec.processes,
                    spec.shards or 1,
                    folder.cluster_state,
                    gpus_per_worker=spec.gpus_per_worker,
                    tensorboard=tensorboard,
                    on_notice=self._say,
                ) as cluster,
                cluster.client() as client,
            ):
                run = self._begin(client, None)
                try:
                    self._follow(run)
                except KeyboardInterrupt:
                    if not self.keep:
                        raise
                    self._save(run)
                    if run.last_seen.state not in ("completed", "failed"):
                        self._write(run)
                        raise KeyboardInterrupt(
                            f"stopped at step {run.last_seen.steps:,}; saved in {folder.path}"
                        ) from None
                self._write(run)
        finally:
            if not folder.has_bookmark():
                folder.forget()  # no run came of this state, so there is nothing in it to keep
            elif not folder.is_resumable():
                folder.trim()  # its run is still complete
        if self.keep and run.last_seen.failure and not run.last_seen.failure.traceback:
            self._say(f"the services' logs are in {cluster.logs}")
        return self._conclude(run.last_seen)

    def on_cluster(self, address: str, security: Security | None) -> RunInfo:
        with Client(address, security=security) as client:
            run = self._begin(client, client.address)
            try:
                self._follow(run)
                self._write(run)
            except KeyboardInterrupt:
                raise KeyboardInterrupt(
                    f"detached; run {run.name} goes on at {client.address}, with the id {run.id}"
                ) from None
        return self._conclude(run.last_seen)

    def _begin(self, client: Client, address: str | None) -> Run:
        submission = self.submission
        command = json.loads(submission.spec.to_submission())
        if self.bookmark is None:
            run = self._continue(client) if self._source else client.submit(submission)
            # Only now, since the old model may be what the new run starts from.
            self.folder.clear_results()
            if address:
                self.folder.forget()
            self._note(Bookmark(run.id, address, command, submission.bundle_digest))
            return run
        run = client.run(self.bookmark.run_id)
        if self.bookmark.bundle_digest != submission.bundle_digest:
            self._say(
                f"{Path(submission.spec.code_file).name} or a neighbour has changed, but a resumed "
                "run keeps the code that it started with"
            )
        if address:  # what happened before is in `rainband logs`
            self._sequence = max((event.sequence for event in run.logs(tail=1)), default=0)
        workers = new_workers(self.bookmark, submission)
        if workers and workers > run.last_seen.spec["workers"]:
            if run.last_seen.is_active:
                self._pause(run, "to give it more workers")
            run.scale(workers)
        length = new_length(self.bookmark, submission)
        secrets = submission.spec.secrets or []
        if length and length != {k: v for k in LENGTH if (v := run.last_seen.spec.get(k))}:
            self._extend(run, partial(run.resume, secrets=secrets, **length))
        elif run.last_seen.state in ("paused", "failed") or run.last_seen.missing_secrets:
            run.resume(secrets=secrets)
        if workers and workers != run.last_seen.most_workers:
            with contextlib.suppress(StateError):  # it has ended meanwhile
                run.scale(workers)
        settled = self.bookmark.settled and run.last_seen.spec
        self._note(replace(self.bookmark, spec=command, settled=settled, is_complete=False))
        self._say(f"resuming {run.name} {resumption(run.last_seen)}")
        return run

    def _folder_to_continue(self) -> OutFolder | None:
        if not (reference := self.submission.spec.continue_from):
            return None
        if not (old := stored.folder_named(name := split_step(reference)[0])):
            raise SpecError(
                f"continue_from is {reference}; {name} is no run's --out folder, and a run on a "
                "cluster needs --address"
            )
        if old.path.samefile(self.folder.path):
            raise SpecError(f"{old.path} holds the run to continue from; choose another --out")
        return old

    def _continue(self, client: Client) -> Run:
        """The old run is in this cluster's state only for as long as that takes."""
        old, spec = stored.at_rest(client, self._source), self.submission.spec
        step = split_step(spec.continue_from or "")[1]
        keys = {"continue_from": old.id if step is None else f"{old.id}@{step}"}
        keys |= {"name": f"{old.name}-2"} if spec.name == old.name else {}
        run = client.submit(replace(self.submission, spec=spec.replace(keys)))
        old.delete()
        return run

    def _extend(self, run: Run, resume: Callable[[], object]) -> None:
        try:
            resume()
        except StateError:
            if not run.info().is_active:
                raise
            self._pause(run, "to change its length")
            resume()

    def _pause(self, run: Run, purpose: str) -> None:
        self._say(f"pausing the run, {purpose}")
        with contextlib.suppress(StateError):  # it has just ended by itself
            run.pause()
        run.wait()

    def _note(self, bookmark: Bookmark) -> None:
        self.folder.write_bookmark(bookmark)
        self.bookmark = bookmark

    def _follow(self, run: Run, timeout: float | None = None) -> None:
        with contextlib.closing(run.watch(self._sequence, timeout)) as events:
            for event in events:
                self._sequence = event.sequence
                if self.bookmark and not self.bookmark.settled and run.last_seen.total_steps:
                    self._note(replace(self.bookmark, settled=run.last_seen.spec))
                    spec = RunSpec.from_dict(run.last_seen.spec)
                    asked = -(-spec.step_batches // spec.processes_of(1))
                    is_open = "workers" in unset_keys(self.submission.spec)
                    if asked > 1 and is_open and not self.bookmark.address:
                        self._say(f"one worker computes all batches; --workers {asked} starts more")
                if self.listener and (event.run or event.time >= self._since):
                    self.listener(event)

    def _save(self, run: Run) -> None:
        doing, saved = "saving a checkpoint", "its last checkpoint"
        if run.last_seen.is_torchrun:
            doing, saved = "waiting for the script to end on SIGTERM", "the files that are stored"
        fallback = f"the run will continue from {saved}"
        try:
            self._say(f"{doing}; press Ctrl-C again to skip it")
            with contextlib.suppress(StateError):  # it has just ended by itself
                run.pause()
            self._follow(run, SAVE_SECONDS)
        except KeyboardInterrupt:
            self._say(f"not waiting; {fallback}")
        except RainbandError as error:
            self._say(f"could not save: {error}; {fallback}")

    def _write(self, run: Run) -> None:
        info = saved = run.last_seen
        if info.state == "completed" and not info.is_torchrun:
            saved = run.save_model(self.folder.path / MODEL)
        elif info.failure is None or info.failure.after_training:
            with contextlib.suppress(NotFoundError, StateError):  # it has no weights
                saved = run.save_model(self.folder.path / MODEL)
        if saved.reason:  # the weights are older, and the summary must be of those
            info = saved
        if self.keep:
            run.save_files(self.folder.path)
        self.folder.write_metrics(run.metrics())
        self.folder.write_summary(info)  # last, so that whoever sees it finds the rest

    def _conclude(self, info: RunInfo) -> RunInfo:
        if info.state == "failed":
            if info.is_torchrun and self.folder.files.path.is_dir():
                self._say(f"the script's files are in {self.folder.files.path}")
            raise RunFailedError(failure_report(info))
        if info.state == "paused":
            raise StateError(
                f"run {info.name} was paused at step {info.steps:,}; continue it with --resume"
            )
        has_history = "checkpoint.keep" not in unset_keys(self.submission.spec)
        if self.keep and self.bookmark and (_may_be_extended(info) or has_history):
            self._note(replace(self.bookmark, settled=info.spec, is_complete=True))
            self.folder.trim()
        else:
            self.folder.forget()
        return info

    def _say(self, text: str) -> None:
        if self.listener:
            self.listener(Event("notice", text, sequence=self._sequence, time=time.time()))


def _may_be_extended(run: RunInfo) -> bool:
    """Not once early stopping has ended it, or has gone back to earlier weights."""
    is_resumable = run.spec.get("checkpoint", {}).get("resumable", False)
    is_whole = run.steps == run.total_steps and run.best_step in (None, run.total_steps)
    return run.state == "completed" and is_resumable and is_whole and not run.is_torchrun
