"""`rainband stats`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rainband
from rainband.cli import flags
from rainband.errors import StateError
from rainband.stats import ACTIVITIES, RunStats, bottleneck
from rainband.text import printable, table

if TYPE_CHECKING:
    from collections.abc import Mapping

    from rainband.security import Security


def stats(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's name or id, or its --out folder.")
    ],
    address: flags.Coordinator = None,
    as_json: flags.Json = False,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
) -> None:
    """Show where a run's time went, and what would speed it up.

    The run needs collect_stats: true.
    """
    from rainband.service import security_from_flags

    found, spec = _find(run, address, security_from_flags(token_file, tls_ca, tls_cert, tls_key))
    if found is None:
        raise StateError(f"{run} has no statistics; train with --set collect_stats=true")
    advice = bottleneck(found, spec)
    if as_json:
        print(json.dumps(asdict(found) | {"bottleneck": advice}, indent=2))
        return
    workers = [
        [w.name, f"{w.batches:,}"]
        + [
            f"{w.seconds(a):.1f} s ({w.seconds(a) / (w.total_seconds or 1):.0%})"
            for a in ACTIVITIES
        ]
        for w in found.workers
    ]
    servers = [
        [
            s.name,
            f"{s.applying_seconds:.1f} s",
            *(f"{b / 1e6:,.1f} MB" for b in (s.bytes_in, s.bytes_out)),
        ]
        for s in found.servers
    ]
    print(table(["worker", "batches", *ACTIVITIES], workers), end="\n\n")
    print(table(["server", "applying", "received", "sent"], servers), end="\n\n")
    print(f"staleness in updates: mean {found.mean_staleness:.2f}, most {found.max_staleness}")
    print(printable(advice))


def _find(
    run: str, address: str | None, security: "Security"
) -> "tuple[RunStats | None, Mapping[str, Any]]":
    from rainband.out_folder import SUMMARY

    summary = Path(run) / SUMMARY
    if address or not summary.is_file():
        with rainband.Client(address, security=security) as client:
            info = client.run(run).last_seen
        return info.stats, info.spec
    try:
        fields = json.loads(summary.read_bytes())
        return RunStats.from_dict(fields["stats"]) if "stats" in fields else None, fields["spec"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StateError(f"cannot read {summary}: {error}") from None
