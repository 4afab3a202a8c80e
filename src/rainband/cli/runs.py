"""The commands that look at runs: `runs`, `show`, `watch` and `logs`."""

import sys
from datetime import datetime
from typing import Annotated, Any

import typer

from rainband.cli import flags, output
from rainband.errors import RunFailedError
from rainband.records import RunInfo
from rainband.reports.run_report import (
    bench_report,
    ended_early,
    failure_report,
    log_line,
    mode_of,
    outcome,
    scores,
    weights_step,
    workers_text,
)
from rainband.text import duration


def runs(
    *,
    state: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="STATE", help="Only runs in this state. Repeatable."),
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many to list.")
    ] = 20,
    everything: Annotated[bool, typer.Option("--all", help="List them all.")] = False,
    as_json: flags.Json = False,
    cluster: flags.Cluster,
) -> None:
    """List runs, newest first."""
    states: list[Any] = [word.lower() for word in state or ()]
    with cluster.client() as client:
        found = client.runs(None if everything else limit + 1, states=states)
    shown = found if everything else found[:limit]
    if as_json:
        output.print_json([output.run_json(run) for run in shown])
    else:
        output.print_runs(shown, "there are no such runs" if states else "there are no runs yet")
    if len(found) > len(shown):
        output.remark(f"these are the newest {limit:,}; --all or --limit lists more")


def show(
    run: flags.Run,
    *,
    spec: Annotated[bool, typer.Option("--spec", help="Print its spec, as YAML.")] = False,
    as_json: flags.Json = False,
    cluster: flags.Cluster,
) -> None:
    """Show a run's state, and why it is waiting or has failed."""
    with cluster.client() as client:
        info = client.run(run).last_seen
    if as_json:
        output.print_json(info.spec if spec else output.run_json(info))
    elif spec:
        from rainband.spec import RunSpec

        output.say(RunSpec.from_dict(info.spec).to_yaml().rstrip())
    else:
        speed = f"{info.samples_per_second:,.0f} a second on average"
        total = f" of {info.total_steps:,}" if info.total_steps else ""
        early = " (ended early)" * ended_early(info)
        code = info.spec["model"] or info.spec["script"] or info.spec["torchrun"]
        output.print_fields(
            {
                "name": info.name,
                "id": info.id,
                "owner": info.owner,
                "state": info.state,
                "reason": info.reason,
                "submitted": output.moment(info.submitted_at),
                "model": info.model or code,
                "mode": mode_of(info),
                "priority": info.spec.get("priority"),
                "workers": workers_text(info),
                "ranks": ", ".join(f"{rank} on {name}" for rank, name in enumerate(info.ranks)),
                "starts": info.starts,
                "servers": ", ".join(info.servers),
                "steps": (info.steps or total) and f"{info.steps:,}{total}{early}",
                "samples": info.samples
                and f"{info.samples:,} in {duration(info.seconds)}, {speed}",
                "skipped": info.skipped,
                "loss": info.loss is not None and f"{info.loss:.4g}",
                "logged" if info.is_torchrun else "eval": scores(info),
                "best step": info.best_step,
                "continues": info.spec.get("continue_from"),
                "missing secrets": ", ".join(info.missing_secrets),
            }
        )
        if info.benched:
            output.say(f"\n{bench_report(info)}")
        if info.failure:
            output.say(f"\n{failure_report(info)}\n\n{_ways_on(info)}")


def _ways_on(failed: RunInfo) -> str:
    resume = f"if the cause was outside its code, continue with: rainband resume {failed.id}"
    export = f"rainband export {failed.id} --out DIR"
    if failed.is_torchrun:
        return f"get its files with: {export}\n{resume}"
    if not failed.steps:
        return resume
    mended = f"with mended code or another spec: rainband submit FILE --from {failed.id}"
    return f"get its weights of step {weights_step(failed):,} with: {export}\n{resume}\n{mended}"


def watch(run: flags.Run, *, cluster: flags.Cluster) -> None:
    """Follow a run until it is paused or over. Ctrl-C leaves it running."""
    from rainband.launch.progress import display

    with cluster.client() as client, display(sys.stderr) as show_event:
        handle = client.run(run)
        recent = next(handle.logs(tail=10), None)
        for event in handle.watch(recent.sequence - 1 if recent else 0):
            show_event(event)
    if handle.last_seen.state == "failed":
        raise RunFailedError(failure_report(handle.last_seen))
    print(outcome(handle.last_seen))


def logs(
    run: flags.Run,
    *,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the run is paused or over.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, metavar="N", help="Only the last N lines.")
    ] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", "-t", help="Start each line with its time.")
    ] = False,
    rank: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Of a torchrun script: leave out the other ranks."),
    ] = None,
    cluster: flags.Cluster,
) -> None:
    """Print what a run's code printed, and what Rainband said about it."""
    with cluster.client() as client:
        handle = client.run(run)
        for event in handle.logs(tail=tail, follow=follow, rank=rank):
            when = datetime.fromtimestamp(event.time).astimezone().isoformat(timespec="seconds")
            output.say(f"{when} {log_line(event)}" if timestamps else log_line(event))
        if (info := handle.info()).failure:
            output.say(failure_report(info))
