"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _flag(name: str, metavar: str, text: str, variable: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False, envvar=variable)


Source = Annotated[
    str,
    typer.Argument(metavar="MODEL.py|SPEC.yaml", help="A model file, or a spec that names one."),
]
Address = Annotated[
    str | None,
    _flag(
        "--address",
        "HOST:PORT",
        "The coordinator of a running cluster. Default: RAINBAND_ADDRESS, or else an embedded "
        "cluster on this machine.",
    ),
]
TokenFile = Annotated[
    Path | None,
    _flag("--token-file", "FILE", "The token for --address.", "RAINBAND_TOKEN_FILE"),
]
TlsCa = Annotated[
    Path | None, _flag("--tls-ca", "PEM", "The CA to trust at --address.", "RAINBAND_TLS_CA")
]
TlsCert = Annotated[
    Path | None, _flag("--tls-cert", "PEM", "Our certificate, if it asks.", "RAINBAND_TLS_CERT")
]
TlsKey = Annotated[
    Path | None, _flag("--tls-key", "PEM", "That certificate's private key.", "RAINBAND_TLS_KEY")
]
Coordinator = Annotated[
    str | None,
    _flag("--address", "HOST:PORT", "The coordinator. Default: RAINBAND_ADDRESS, or this machine."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Mode = Annotated[
    str | None, _flag("--mode", "MODE", "synchronous (default), downpour, elastic or averaging.")
]
Alpha = Annotated[
    float | None,
    _flag("--alpha", "A", "Elastic: the pull between replica and centre, 0 to 1. 0 is automatic."),
]
SyncFreq = Annotated[
    int | None,
    _flag(
        "--sync-freq",
        "N",
        "Time between exchanges: epochs if synchronous, batches if elastic, steps if averaging.",
    ),
]
Workers = Annotated[int | None, _flag("--workers", "N", "The most workers to use. Default: 1.")]
Shards = Annotated[int | None, _flag("--shards", "N", "Parameter servers to spread the model on.")]
BatchSize = Annotated[
    int | None, _flag("--batch-size", "N", "Samples in one worker's batch. Default: 64.")
]
Epochs = Annotated[int | None, _flag("--epochs", "N", "Passes over the data. Default: 1.")]
MaxSteps = Annotated[
    int | None, _flag("--max-steps", "N", "End after this many steps, each of --workers batches.")
]
Lr = Annotated[float | None, _flag("--lr", "RATE", "The learning rate.")]
Seed = Annotated[int | None, _flag("--seed", "N", "Seeds the weights and the order. Default: 0.")]
Weights = Annotated[
    str | None, _flag("--weights", "FILE", "Starting weights: safetensors or a PyTorch state dict.")
]
Name = Annotated[str | None, _flag("--name", "NAME", "A name for the run.")]
Settings = Annotated[
    list[str] | None,
    _flag("--set", "KEY=VALUE", "Set any key of the spec, as in params.width=512. Repeatable."),
]
