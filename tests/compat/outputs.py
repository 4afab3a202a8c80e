"""The part of the public surface that only a running cluster shows, as `surface.py`'s lines."""

import csv
import json
import re

import yaml

# Their keys are the user's, or else `surface.py` has them.
_OPEN_ENDED = {"counts", "eval", "spec", "values"}


def describe(cluster, reported):
    """`cluster` has its nodes, and `reported` is the folder of its report."""
    answers = json.loads((reported / "answers.json").read_text())
    answers["nodes"] = json.loads(cluster.command("nodes", "--json"))
    lines = set()
    for command, answer in answers.items():
        if not command.startswith("logs "):
            name = command.rpartition(" ")[0] or command
            lines |= {f"$ rainband {name} --json gives {field}" for field in fields(answer)}
    for folder in reported.glob("runs/*"):
        lines |= exported_fields(folder)
    for path in reported.glob("sweeps/*/trials.csv"):
        lines |= {f"trials.csv has {column}" for column in read(path)[0]}
    for name, kind in re.findall(r"^# TYPE (rainband_\w+) (\w+)", cluster.scrape(), re.MULTILINE):
        lines.add(f"Prometheus {kind} {name}")
    return sorted(lines)


def exported_fields(folder):
    lines = {f"summary.json has {field}" for field in fields(read(folder / "summary.json"))}
    for point in read(folder / "metrics.jsonl"):
        names = [*fields(point), *fields(point["values"], ".values")]
        lines |= {f"metrics.jsonl has {name} for {point['kind']}" for name in names}
    return lines


def read(path):
    text = path.read_text()
    if path.suffix == ".csv":
        return list(csv.DictReader(text.splitlines()))
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    return yaml.safe_load(text) if path.suffix == ".yaml" else json.loads(text)


def fields(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (inner := f"{path}.{key}")
            if key not in _OPEN_ENDED:
                yield from fields(item, inner)
