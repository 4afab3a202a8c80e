"""The commands that train in front of the user: `train` and `check`."""

import contextlib
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import rainband
from rainband.calls.out_folder import MODEL, RUNS, OutFolder, default_folder
from rainband.cli import flags, output
from rainband.errors import SpecError
from rainband.reports.run_report import outcome


def train(
    context: typer.Context,
    source: flags.Runnable,
    *,
    out: flags.Out = None,
    name: flags.Name = None,
    overrides: flags.Overrides,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Continue the run in --out, or extend it to more epochs."),
    ] = False,
    overwrite: flags.Overwrite = False,
    tensorboard: flags.TensorBoard = None,
    dry_run: flags.DryRun = False,
    cluster: flags.Cluster,
) -> None:
    """Train a model, and write its weights, metrics and summary to a folder.

    Flags override the spec file. Without an address, the run gets an embedded cluster, and Ctrl-C
    saves it. With one, Ctrl-C leaves it running.
    """
    from rainband.cli.dry_run import preview
    from rainband.training import make_submission

    submission = make_submission(source, overrides.keys(name), cluster.address, cluster.security())
    if dry_run:
        output.say(preview(submission))
        return
    stem = submission.spec.name or submission.model_name or Path(source).stem
    folder = out or default_folder(RUNS, stem, resume, overwrite)
    try:
        result = rainband.train(
            submission,
            out=folder,
            address=cluster.address,
            security=cluster.security(),
            resume=resume,
            overwrite=overwrite,
            tensorboard=tensorboard,
        )
    except KeyboardInterrupt as interrupt:
        report = str(interrupt) or "interrupted"
        if OutFolder(folder).is_resumable():
            command = resume_command(context.obj, None if out else folder, overrides.args or ())
            report += f"\ncontinue with: {command}"
        with contextlib.suppress(OSError):  # the same Ctrl-C may have ended our reader
            output.remark(report)
        raise typer.Exit(130) from None
    print(outcome(result))
    if (folder / MODEL).exists():
        output.say(f"model: {folder / MODEL}")
    output.name_files(OutFolder(folder), result)


def resume_command(
    arguments: list[str], chosen_out: Path | None, script_args: Sequence[str] = ()
) -> str:
    """`arguments` are the whole command's, which end with the script's."""
    ours = arguments[: len(arguments) - len(script_args)]
    kept = [word for word in ours if word not in ("--resume", "--overwrite", "--")]
    theirs = ["--", *script_args] if script_args else []
    out = ["--out", str(chosen_out)] if chosen_out else []
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["rainband", *kept, *out, "--resume", *theirs])


def check(
    source: flags.Source,
    *,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many steps to take.")] = 3,
    overrides: flags.Overrides,
) -> None:
    """Take a few steps and evaluate, here in the terminal, and report what a run would do.

    It starts no services, so breakpoint() works, and it keeps nothing that it trains.
    """
    from rainband.calls.submission import Submission
    from rainband.spec import load_spec

    submission = Submission.prepare(load_spec(source, overrides.keys()))
    if submission.spec.torchrun:
        raise SpecError(
            "check cannot end a torchrun script after a few steps; to try it on this machine, run "
            "the same command with train in place of check"
        )
    from rainband.trainer.check import check_run

    check_run(submission, steps)
