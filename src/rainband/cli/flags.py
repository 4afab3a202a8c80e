"""The arguments and flags that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import rainband
from rainband.node.flags import CallerFlags


def _flag(metavar: str, text: str, *names: str) -> Any:
    """Without `names`, it is named after its parameter; but typer would make `mode` `--MODE`."""
    return typer.Option(*names, metavar=metavar, help=text)


@dataclass(frozen=True)
class Cluster(CallerFlags):
    address: Annotated[
        str | None,
        _flag("HOST:PORT", "The coordinator. Default: RAINBAND_ADDRESS, or the login's."),
    ] = None

    def client(self) -> "rainband.Client":
        return rainband.Client(self.address, security=self.security())

    @contextmanager
    def run(self, reference: str) -> Iterator["rainband.Run"]:
        """One of its runs, or the one that an `--out` folder has kept."""
        from rainband.launch import stored

        # A bare name is a run's, whatever folders there are. `./first` is a folder.
        if Path(reference).name != reference and (folder := stored.folder_named(reference)):
            with stored.opened(folder) as run:
                yield run
        else:
            with self.client() as client:
                yield client.run(reference)


def _after_the_dashes(context: typer.Context, words: list[str] | None) -> list[str] | None:
    """A stray word among the flags would otherwise replace the arguments that a spec gives."""
    line = context.obj or []
    if words and "--" not in line[: -len(words)]:
        context.fail(f"Got unexpected extra argument ({words[0]}); a script's go after --")
    return words


Secrets = Annotated[
    list[str] | None,
    _flag("NAME", "Pass this variable of yours on, and show it nowhere. Repeatable.", "--secret"),
]


@dataclass(frozen=True)
class Overrides:
    """Changes to a spec."""

    script: Annotated[
        bool, typer.Option("--script", help="The file is a script that calls rainband.prepare.")
    ] = False
    torchrun: Annotated[
        bool, typer.Option("--torchrun", help="The file is a script for torchrun. Run it as it is.")
    ] = False
    args: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- ARGS", help="A script's own arguments.", callback=_after_the_dashes
        ),
    ] = None
    project: Annotated[
        str | None, _flag("DIR", "Send this whole folder, less what git ignores, and work in it.")
    ] = None
    mode: Annotated[
        str | None,
        _flag("MODE", "synchronous (default), downpour, elastic, averaging or diloco.", "--mode"),
    ] = None
    alpha: Annotated[
        float | None,
        _flag("A", "Elastic: the pull between replica and centre, 0 to 1. 0 is automatic."),
    ] = None
    sync_freq: Annotated[
        int | None,
        _flag(
            "N", "Between exchanges: epochs if synchronous, batches if elastic, otherwise steps."
        ),
    ] = None
    workers: Annotated[int | None, _flag("N", "The most workers, or ranks. Default: 1.")] = None
    gpus_per_worker: Annotated[
        str | None,
        _flag(
            "N|auto", "So many GPUs of a machine are one worker. With auto, --workers counts GPUs."
        ),
    ] = None
    processes_per_worker: Annotated[
        str | None, _flag("N|auto", "The same for any devices, such as CPUs.")
    ] = None
    shards: Annotated[int | None, _flag("N", "Parameter servers to spread the model on.")] = None
    batch_size: Annotated[int | None, _flag("N", "Samples in one worker's batch. Default: 64.")] = (
        None
    )
    batches_per_step: Annotated[
        int | None,
        _flag("N", "The batches in a step. Default: the script's, or one for each process."),
    ] = None
    epochs: Annotated[int | None, _flag("N", "Passes over the data. Default: 1.")] = None
    max_steps: Annotated[int | None, _flag("N", "End after this many steps.")] = None
    lr: Annotated[float | None, _flag("RATE", "The learning rate.")] = None
    seed: Annotated[int | None, _flag("N", "Seeds the weights and the order. Default: 0.")] = None
    weights: Annotated[
        str | None, _flag("FILE", "Starting weights: a file, a URL, run:RUN or coordinator:PATH.")
    ] = None
    continue_from: Annotated[
        str | None,
        _flag("RUN[@STEP]", "Go on from a run's checkpoint, with this code and spec.", "--from"),
    ] = None
    variables: Annotated[
        list[str] | None, _flag("NAME=VALUE", "A variable for the run's code. Repeatable.", "--env")
    ] = None
    secrets: Secrets = None
    priority: Annotated[
        int | None, _flag("N", "Higher ones get their workers first. Default: 0.")
    ] = None
    settings: Annotated[
        list[str] | None,
        _flag("KEY=VALUE", "Set any key of the spec, as in params.width=512. Repeatable.", "--set"),
    ] = None

    def keys(self, name: str | None = None) -> dict[str, Any]:
        from rainband.spec.files import SHORTCUTS, parse_setting, parse_variable

        given = vars(self) | {"name": name, "settings": None, "variables": None}
        given |= {"script": self.script or None, "torchrun": self.torchrun or None}
        given |= {"args": self.args or None, "secrets": self.secrets or None}
        flags = {
            SHORTCUTS.get(key, key): value for key, value in given.items() if value is not None
        }
        flags |= dict(map(parse_variable, self.variables or ()))
        return flags | dict(map(parse_setting, self.settings or ()))


def _names(listing: str) -> Any:
    """Completes a word from the cluster, if that answers at once."""

    def complete(context: typer.Context, incomplete: str) -> list[str]:
        address = context.params.get("address")
        with suppress(rainband.RainbandError), rainband.Client(address, patience=0) as client:
            found = client.runs(limit=200) if listing == "runs" else getattr(client, listing)()
            return [each.name for each in found if each.name.startswith(incomplete)]
        return []

    return complete


def _named(metavar: str, text: str, listing: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, autocompletion=_names(listing))


Run = Annotated[str, _named("RUN", "A run's name, its id, or the start of its id.", "runs")]
RunOrFolder = Annotated[
    str, _named("RUN", "A run's name or id, or the --out folder of an embedded one.", "runs")
]
Node = Annotated[str, _named("NODE", "A node's name, its id, or the start of its id.", "nodes")]
Model = Annotated[str, _named("NAME", "A registered model's name.", "models")]
Sweep = Annotated[str, _named("SWEEP", "A sweep's name, its id, or the start of its id.", "sweeps")]
Source = Annotated[
    str,
    typer.Argument(metavar="MODEL.py|SPEC.yaml", help="A model file, a script, or a spec."),
]
Runnable = Annotated[
    str,
    typer.Argument(
        metavar="MODEL.py|SPEC.yaml|NAME",
        help="A model file, a script, a spec that names one, or a registered model.",
    ),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only print the spec, and the files that would travel.")
]
Name = Annotated[str | None, _flag("NAME", "A name for it, shown in listings.", "--name")]
Out = Annotated[Path | None, _flag("DIR", "Where the results go. Default: runs/NAME.")]
Folder = Annotated[str, _flag("DIR|URL", "Where the files go.")]
TensorBoard = Annotated[Path | None, _flag("DIR", "Write TensorBoard event files there.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run that --out holds.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Wait = Annotated[bool, typer.Option("--wait/--no-wait", help="Return only once it has happened.")]


def is_passed_on(context: typer.Context, cluster: Cluster, as_json: bool) -> bool:
    """For a group that is also a listing: whether a subcommand follows, which gets its flags."""
    if name := context.invoked_subcommand:
        given = {key: value for key, value in vars(cluster).items() if value}
        context.default_map = {name: given | {"as_json": as_json}}
    return bool(name)
