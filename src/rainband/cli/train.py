"""`rainband train`."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import rainband
from rainband.cli import flags
from rainband.out_folder import MODEL, OutFolder, default_folder
from rainband.text import outcome, printable

_RUNS = Path("runs")


def train(
    context: typer.Context,
    source: flags.Source,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the results go. Default: runs/NAME."),
    ] = None,
    address: flags.Address = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    mode: flags.Mode = None,
    alpha: flags.Alpha = None,
    sync_freq: flags.SyncFreq = None,
    workers: flags.Workers = None,
    shards: flags.Shards = None,
    batch_size: flags.BatchSize = None,
    epochs: flags.Epochs = None,
    max_steps: flags.MaxSteps = None,
    lr: flags.Lr = None,
    seed: flags.Seed = None,
    weights: flags.Weights = None,
    name: flags.Name = None,
    settings: flags.Settings = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the unfinished run in --out.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run that --out holds.")
    ] = False,
) -> None:
    """Train a model, and write its weights, metrics and summary to a folder.

    Flags override the spec file. Ctrl-C saves an embedded run, and detaches from any other.
    """
    from rainband.service import security_from_flags
    from rainband.spec import load_spec, parse_setting

    given = {
        "mode": mode,
        "mode.alpha": alpha,
        "mode.sync_freq": sync_freq,
        "workers": workers,
        "shards": shards,
        "batch_size": batch_size,
        "epochs": epochs,
        "max_steps": max_steps,
        "solver.lr": lr,
        "seed": seed,
        "weights": weights,
        "name": name,
    }
    overrides = {key: value for key, value in given.items() if value is not None}
    spec = load_spec(source, {**overrides, **dict(map(parse_setting, settings or ()))})
    security = security_from_flags(token_file, tls_ca, tls_cert, tls_key)
    folder = out or default_folder(_RUNS, spec.name or Path(source).stem, resume, overwrite)
    try:
        result = rainband.train(
            spec, out=folder, address=address, security=security, resume=resume, overwrite=overwrite
        )
    except KeyboardInterrupt as interrupt:
        report = str(interrupt) or "interrupted"
        if OutFolder(folder).is_resumable():
            command = resume_command(context.obj, None if out else folder)
            report += f"\ncontinue with: {command}"
        with contextlib.suppress(OSError):  # the same Ctrl-C may have ended our reader
            print(printable(report), file=sys.stderr)
        raise typer.Exit(130) from None
    print(outcome(result))
    if (folder / MODEL).exists():
        print(printable(f"model: {folder / MODEL}"))


def resume_command(arguments: list[str], chosen_out: Path | None) -> str:
    kept = [word for word in arguments if word not in ("--resume", "--overwrite", "--")]
    out = ["--out", str(chosen_out)] if chosen_out else []
    return shlex.join(["rainband", *kept, *out, "--resume"])
