"""`rainband sweep`, and `rainband sweeps` with its subcommands."""

import contextlib
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import rainband
from rainband.calls.out_folder import RUNS, OutFolder, default_folder
from rainband.cli import flags, output
from rainband.errors import RunFailedError, SpecError, StateError
from rainband.launch.interrupts import interruptible
from rainband.launch.progress import is_terminal
from rainband.records import SweepInfo
from rainband.reports import sweep_report as report
from rainband.stores import shown, url_in
from rainband.text import printable

if TYPE_CHECKING:
    from rainband.spec.sweep import SweepSpec

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the sweep that --out holds.")]
TrialNumber = Annotated[int, typer.Argument(metavar="N", min=1, help="A trial's number.")]


def sweep(
    source: Annotated[
        str, typer.Argument(metavar="SWEEP.yaml", help="A run spec with one more key, sweep.")
    ],
    *,
    out: flags.Out = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Leave it to a standing cluster, and print its id.")
    ] = False,
    overwrite: Overwrite = False,
    name: flags.Name = None,
    overrides: flags.Overrides,
    cluster: flags.Cluster,
) -> None:
    """Train a trial for each of several settings, and rank them.

    Without an address, the sweep gets an embedded cluster. Ctrl-C stops it and keeps the results.
    """
    from rainband.spec.sweep import make_sweep

    spec = make_sweep(source, overrides.keys(name))
    if detach:
        if out:
            raise SpecError("--detach returns at once; fetch results with rainband sweeps export")
        with cluster.client() as client:
            handle = client.sweep(spec)
        output.remark(f"submitted {handle.name}; follow it with: rainband sweeps watch {handle.id}")
        print(handle.id)
        return
    stem = spec.first_trial().name or Path(source).stem
    out = out or default_folder(RUNS, stem, reuse=overwrite)
    state = out / report.STATE
    with interruptible(), OutFolder(out).claim(), contextlib.ExitStack() as stack:
        _check_free(out, overwrite)
        if OutFolder(out).holds_run():
            raise SpecError(f"{out} holds a run; choose another --out")
        standing = cluster.address or os.environ.get("RAINBAND_ADDRESS")
        host = cluster if standing else stack.enter_context(_embedded_cluster(spec, state))
        handle = stack.enter_context(host.client()).sweep(spec)
        interrupted = _follow_or_stop(handle)
        info = handle.export(out, overwrite=True)
    if state.exists() and info.best is None and _has_results(info):
        output.remark(
            f"no trial is best, so all are kept; see them with: rainband up --state {state}"
        )
    else:
        shutil.rmtree(state.parent, ignore_errors=True)
    _conclude(info, out, interrupted)


def listing(context: typer.Context, *, as_json: flags.Json = False, cluster: flags.Cluster) -> None:
    """List sweeps, newest first; or look at one, or steer it."""
    if flags.is_passed_on(context, cluster, as_json):
        return
    with cluster.client() as client:
        found = client.sweeps()
    if as_json:
        output.print_json([asdict(each) for each in found])
        return
    rows = [
        [
            *(each.id, each.name, each.owner, each.state, output.moment(each.submitted_at)),
            report.tally(each),
            f"{each.metric} {each.best.score:.4g}" if each.best else "",
        ]
        for each in found
    ]
    heads = ["id", "name", "owner", "state", "submitted", "trials", "best"]
    output.print_table(heads, rows, "there are no sweeps yet")


def show(sweep: flags.Sweep, *, as_json: flags.Json = False, cluster: flags.Cluster) -> None:
    """Show a sweep's trials, best first."""
    with cluster.client() as client:
        info = client.find_sweep(sweep).info()
    if as_json:
        output.print_json(asdict(info))
    else:
        print(report.ranking(info), report.verdict(info), sep="\n\n")
        if info.owner:
            output.say(f"owner: {info.owner}")


def watch(sweep: flags.Sweep, *, cluster: flags.Cluster) -> None:
    """Follow a sweep until it is over. Ctrl-C leaves it running."""
    with cluster.client() as client:
        _conclude(_follow(client.find_sweep(sweep)))


def export(
    sweep: flags.Sweep,
    *,
    out: flags.Folder,
    overwrite: Overwrite = False,
    cluster: flags.Cluster,
) -> None:
    """Write trials.csv, and the best trial so far under best/."""
    if url := url_in(out):
        with cluster.client() as client:
            _check_free(out, overwrite)
            client.find_sweep(sweep).export(out, overwrite=True)
        output.say(f"results: {shown(url)}")
        return
    with cluster.client() as client, OutFolder(Path(out)).claim():
        _check_free(out, overwrite)
        _name_files(client.find_sweep(sweep).export(out, overwrite=True), Path(out))


def stop(
    sweep: flags.Sweep,
    *,
    trial: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only this trial.")] = None,
    cluster: flags.Cluster,
) -> None:
    """Stop a sweep's trials. Each keeps and evaluates what it has reached."""
    with cluster.client() as client:
        handle = client.find_sweep(sweep)
        handle.stop(trial)
        output.say(f"trial {trial} is stopping" if trial else report.verdict(handle.wait()))


def restart(sweep: flags.Sweep, trial: TrialNumber, *, cluster: flags.Cluster) -> None:
    """Run one trial again, from the beginning. Its result leaves the ranking; its run stays."""
    with cluster.client() as client:
        handle = client.find_sweep(sweep)
        warning = report.restart_warning(handle.info(), trial)
        handle.restart(trial)
    if warning:
        output.remark(warning)
    output.say(f"trial {trial} is queued")


def delete(sweep: flags.Sweep, *, cluster: flags.Cluster) -> None:
    """Remove a sweep that is not running, with all its runs."""
    with cluster.client() as client:
        handle = client.find_sweep(sweep)
        handle.delete()
    output.say(f"{handle.name} deleted")


def _embedded_cluster(spec: "SweepSpec", state: Path) -> "rainband.LocalCluster":
    from rainband.calls.submission import Submission, check_installed_here
    from rainband.node.gpus import find_gpus
    from rainband.node.machine import available_cpus

    settings, trials = spec.settings, [candidate.spec for candidate in spec.candidates()]
    Submission.prepare(trials[0])  # a bad model file is reported before any process starts
    for trial in {tuple(trial.requires or ()): trial for trial in trials}.values():
        check_installed_here(trial)
    largest = max(trial.processes for trial in trials)
    at_once = 1 if settings.execution == "sequential" else settings.trials or len(trials)
    workers = min(settings.pool_size or max(largest, available_cpus()), largest * at_once)
    servers, gpus = max(trial.shards or 1 for trial in trials), {t.gpus_per_worker for t in trials}
    # The most demanding trial decides, and trials that each need GPUs of their own take turns.
    gpus_per_worker = (
        0 if gpus == {0} else max(filter(None, gpus), key=lambda n: n != 1, default=None)
    )
    if gpus_per_worker not in (None, 0, 1):
        workers = min(workers, max(largest, find_gpus()[0]))
    shutil.rmtree(state, ignore_errors=True)
    return rainband.LocalCluster(
        workers, servers, state, gpus_per_worker=gpus_per_worker, on_notice=output.remark
    )


def _follow(sweep: "rainband.Sweep") -> SweepInfo:
    """A live table on a terminal, and otherwise a line for each change."""
    return _as_table(sweep) if is_terminal(sys.stderr) else _as_lines(sweep)


def _as_table(sweep: "rainband.Sweep") -> SweepInfo:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        console.show_cursor()
        for info in sweep.watch():
            most = max(console.height - 5 - len(info.notes), 1)
            text = f"{report.ranking(info, most)}\n\n{report.tally(info)}"
            text = "\n".join([text, *map(printable, info.notes)])
            live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
    return info


def _as_lines(sweep: "rainband.Sweep") -> SweepInfo:
    states: dict[int, str] = {}
    for info in sweep.watch():
        for trial in sorted(info.trials, key=lambda trial: trial.number):
            if trial.state != states.get(trial.number, "queued"):
                states[trial.number] = trial.state
                scored = trial.score is not None and trial.state != "running"
                result = f"{info.metric} {trial.score:.4g}" if scored else trial.failure
                result = result or ("" if trial.state == "running" else trial.reason)
                news = f"trial {trial.number} {trial.state} ({report.describe(trial)})"
                output.remark(f"{news}: {result}" if result else news)
    return info


def _follow_or_stop(handle: "rainband.Sweep") -> bool:
    """True if it was interrupted."""
    try:
        _follow(handle)
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # the same Ctrl-C may have ended our reader
            output.remark("stopping the trials; press Ctrl-C again not to wait for them")
        with contextlib.suppress(StateError, KeyboardInterrupt):
            handle.stop()
            handle.wait()
        return True
    return False


def _has_results(sweep: SweepInfo) -> bool:
    """A torchrun script may have written files without taking a step."""
    over = (trial for trial in sweep.trials if trial.state in ("completed", "stopped"))
    return any(trial.steps or (trial.run_id and sweep.spec.get("torchrun")) for trial in over)


def _check_free(out: str | Path, overwrite: bool) -> None:
    if report.holds_sweep(out) and not overwrite:
        raise SpecError(f"{out} already holds a sweep; add --overwrite, or choose another --out")


def _conclude(info: SweepInfo, out: Path | None = None, interrupted: bool = False) -> None:
    print(report.ranking(info, most=20), report.verdict(info), sep="\n\n")
    if out:
        _name_files(info, out)
    if interrupted:
        raise typer.Exit(130)
    if info.state == "paused":
        raise StateError(
            f"{info.name} has trials that are paused; it goes on when they are resumed"
        )
    if info.state == "failed":
        raise RunFailedError(f"every trial failed; the first with: {info.trials[0].failure}")


def _name_files(info: SweepInfo, out: Path) -> None:
    output.say(f"trials: {out / report.TRIALS}")
    if info.best:
        result = "files" if info.spec.get("torchrun") else "model"
        output.say(f"best {result} and spec: {out / report.BEST}")
