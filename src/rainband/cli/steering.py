"""The commands that start and change runs on a cluster."""

from typing import Annotated

import typer

import rainband
from rainband.cli import flags, output
from rainband.errors import RunFailedError
from rainband.reports.run_report import failure_report, most_text, outcome, resumption
from rainband.text import listed


def submit(
    source: flags.Runnable,
    *,
    name: flags.Name = None,
    overrides: flags.Overrides,
    dry_run: flags.DryRun = False,
    cluster: flags.Cluster,
) -> None:
    """Queue a run on a cluster, print its id, and return."""
    from rainband.calls.submission import Submission
    from rainband.cli.dry_run import preview

    with cluster.client() as client:  # which connects at its first call
        submission = Submission.of(source, overrides.keys(name), lambda it: client.model(it).spec)
        if dry_run:
            output.say(preview(submission))
            return
        run = client.submit(submission)
    output.remark(f"submitted {run.name}; follow it with: rainband watch {run.id}")
    print(run.id)


def pause(run: flags.Run, *, wait: flags.Wait = True, cluster: flags.Cluster) -> None:
    """Save a run and let go of its workers and servers, until it is resumed."""
    with cluster.client() as client:
        handle = client.run(run)
        handle.pause()
        _report_rest(handle, wait, "pausing")


def resume(
    run: flags.Run,
    *,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Extend it to this many in all.")
    ] = None,
    max_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Extend it to this many steps in all.")
    ] = None,
    secrets: flags.Secrets = None,
    cluster: flags.Cluster,
) -> None:
    """Continue a paused or failed run from its last checkpoint, or extend a completed one.

    It keeps its code and its spec. To change those, submit a new run with --from.
    """
    with cluster.client() as client:
        handle = client.run(run)
        was_active = handle.last_seen.is_active
        info = handle.resume(epochs=epochs, max_steps=max_steps, secrets=secrets or ())
    if secrets and was_active:
        output.say(f"{info.name} has {listed(secrets)}")
    else:
        output.say(f"{info.name} resumed {resumption(info)}")
    if info.missing_secrets:
        output.remark(f"it needs the value of {listed(info.missing_secrets)} again; add --secret")


def stop(run: flags.Run, *, wait: flags.Wait = True, cluster: flags.Cluster) -> None:
    """End a run for good, keeping the weights that it has reached."""
    with cluster.client() as client:
        handle = client.run(run)
        if handle.stop().state == "queued" and handle.last_seen.sweep_id:
            output.remark("it is queued to be evaluated for its sweep; stop it again to skip that")
        _report_rest(handle, wait, "stopping")


def scale(
    run: flags.Run,
    workers: Annotated[
        int, typer.Argument(metavar="N", help="To go above the run's workers, pause it first.")
    ],
    *,
    cluster: flags.Cluster,
) -> None:
    """Set the most workers that a run may hold. Only its speed changes."""
    with cluster.client() as client:
        info = client.run(run).scale(workers)
    output.say(f"{info.name} may hold {most_text(info)}")


def delete(run: flags.Run, *, cluster: flags.Cluster) -> None:
    """Remove a run that is paused or over, with its weights, logs and metrics."""
    with cluster.client() as client:
        handle = client.run(run)
        handle.delete()
    output.say(f"{handle.name} deleted")


def _report_rest(run: "rainband.Run", wait: bool, doing: str) -> None:
    info = run.wait() if wait else run.last_seen
    if info.state == "failed":
        raise RunFailedError(failure_report(info))
    output.say(f"{info.name} is {doing}" if info.is_active else outcome(info))
