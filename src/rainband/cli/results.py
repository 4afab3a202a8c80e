"""The commands for what a run has made: `checkpoints`, `export` and `evaluate`."""

import contextlib
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from rainband.calls.out_folder import MODEL, OutFolder, holds_run
from rainband.cli import flags, output
from rainband.errors import SpecError
from rainband.records import Checkpoint
from rainband.reports.run_report import weights_step
from rainband.stores import shown, url_in
from rainband.text import measurements


def checkpoints(
    run: flags.RunOrFolder, *, as_json: flags.Json = False, cluster: flags.Cluster
) -> None:
    """List the checkpoints that a run has kept, for `export --step` and `--from`."""
    with cluster.run(run) as handle:
        found = handle.checkpoints()
    if as_json:
        output.print_json(list(map(asdict, found)))
        return
    heads = ["step", "epoch", "saved", "size", "holds", "loss", "latest evaluation"]
    output.print_table(heads, list(map(_row, found)), f"{handle.name} has no checkpoint yet")


def _row(checkpoint: Checkpoint) -> list[str]:
    from rainband.job.bundle import size_text

    is_older = checkpoint.eval_step not in (None, checkpoint.step)
    return [
        str(checkpoint.step),
        str(checkpoint.epoch),
        output.moment(checkpoint.saved_at),
        size_text(checkpoint.size),
        "all state" if checkpoint.is_continuable else "weights",
        "" if checkpoint.loss is None else f"{checkpoint.loss:.4g}",
        measurements(checkpoint.eval) + f" (step {checkpoint.eval_step})" * is_older,
    ]


def export(
    run: flags.RunOrFolder,
    *,
    out: flags.Folder,
    step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="That checkpoint, and not the newest.")
    ] = None,
    overwrite: flags.Overwrite = False,
    cluster: flags.Cluster,
) -> None:
    """Write a run's weights, metrics, summary and files to a folder. It may still be training."""
    folder = None if (url := url_in(out)) else OutFolder(Path(out))
    with folder.claim() if folder else contextlib.nullcontext():
        if holds_run(out) and not overwrite:
            raise SpecError(f"{out} already holds a run; add --overwrite, or choose another --out")
        with cluster.run(run) as handle:
            path, info = handle.export(out, overwrite=True, step=step), handle.last_seen
        if url:
            output.say(f"{'files' if info.is_torchrun else 'model'}: {shown(url_in(path) or url)}")
        elif not info.is_torchrun:
            output.say(f"model: {path}")
        if step is None and (kept := weights_step(info)) != info.steps:
            output.remark(f"early stopping kept the weights of step {kept:,}")
        if folder:
            output.name_files(folder, info)


def evaluate(
    source: flags.Source,
    *,
    as_json: flags.Json = False,
    overrides: flags.Overrides,
    cluster: flags.Cluster,
) -> None:
    """Score --weights on all of a model file's or a script's held-out data, on this machine.

    It trains nothing. The weights may also be run:RUN or run:RUN@STEP, which are fetched.
    """
    from rainband.calls.submission import Submission
    from rainband.spec import load_spec
    from rainband.spec.run import FROM_RUN, split_step

    spec = load_spec(source, overrides.keys())
    if spec.torchrun:
        raise SpecError("a torchrun script does its own evaluation; run it with train or submit")
    if not (spec.weights_file or (spec.weights or "").startswith(FROM_RUN)) or spec.continue_from:
        raise SpecError("evaluate needs --weights: a file, a URL, run:RUN or run:RUN@STEP")
    submission = Submission.prepare(spec)
    with tempfile.TemporaryDirectory(prefix="rainband-") as folder:
        if not submission.weights:
            reference, step = split_step((spec.weights or "").removeprefix(FROM_RUN))
            with cluster.run(reference) as run:
                run.save_model(weights := Path(folder, MODEL), step=step)
            submission = replace(submission, weights=weights)
        from rainband.trainer.check import evaluate_alone

        with contextlib.redirect_stdout(sys.stderr):  # what the code prints
            scores = evaluate_alone(submission)
    if as_json:
        output.print_json(scores)
    else:
        output.say(measurements(scores))
