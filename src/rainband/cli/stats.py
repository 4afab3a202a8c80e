"""`rainband stats`."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from rainband.calls.out_folder import SUMMARY
from rainband.cli import flags, output
from rainband.errors import StateError
from rainband.reports.run_report import link_figures
from rainband.stats import RunStats, activities_of, bottleneck, who_is_timed
from rainband.text import printable, table


def stats(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's name or id, or its --out folder.")
    ],
    *,
    as_json: flags.Json = False,
    cluster: flags.Cluster,
) -> None:
    """Show where a run's time went, and what would speed it up.

    The run needs collect_stats: true.
    """
    found, spec = _find(run, cluster)
    if found is None and spec.get("collect_stats"):
        raise StateError(f"{run} has no statistics yet; they come once it has taken a step")
    if found is None:
        raise StateError(f"{run} has no statistics; train with --set collect_stats=true")
    advice = bottleneck(found, spec)
    if as_json:
        output.print_json(asdict(found) | {"bottleneck": advice})
        return
    activities, is_torchrun = activities_of(spec), spec.get("torchrun")
    workers = [
        [w.name, f"{w.batches:,}"]
        + [
            f"{w.seconds(a):.1f} s ({w.seconds(a) / (w.total_seconds or 1):.0%})"
            for a in activities
        ]
        + link_figures(w)
        for w in found.workers
    ]
    servers = [
        [
            s.name,
            *(f"{seconds:.1f} s" for seconds in (s.applying_seconds, s.receiving_seconds)),
            *(f"{b / 1e6:,.1f} MB" for b in (s.bytes_in, s.bytes_out)),
        ]
        for s in found.servers
    ]
    heads = [
        who_is_timed(spec),
        "steps" if is_torchrun else "batches",
        *activities,
        "link rate",
        "link busy",
    ]
    print(table(heads, workers), end="\n\n")
    print(table(["server", "applying", "receiving", "received", "sent"], servers), end="\n\n")
    if not is_torchrun:
        print(f"staleness in updates: mean {found.mean_staleness:.2f}, most {found.max_staleness}")
    print(printable(advice))


def _find(run: str, cluster: flags.Cluster) -> tuple[RunStats | None, Mapping[str, Any]]:
    summary = Path(run) / SUMMARY
    if cluster.address or not os.path.isfile(summary):  # noqa: PTH113 (a name may be too long)
        with cluster.client() as client:
            info = client.run(run).last_seen
        return info.stats, info.spec
    try:
        fields = json.loads(summary.read_bytes())
        return RunStats.from_dict(fields["stats"]) if "stats" in fields else None, fields["spec"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StateError(f"cannot read {summary}: {error}") from None
