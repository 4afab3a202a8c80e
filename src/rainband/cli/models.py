"""`rainband models` and its subcommands."""

from dataclasses import asdict
from typing import Annotated

import typer

from rainband.cli import flags, output
from rainband.records import ModelInfo


def listing(context: typer.Context, *, as_json: flags.Json = False, cluster: flags.Cluster) -> None:
    """List the registered models; or add, show or remove one."""
    if flags.is_passed_on(context, cluster, as_json):
        return
    with cluster.client() as client:
        found = client.models()
    if as_json:
        output.print_json([asdict(model) for model in found])
        return
    rows = [
        [model.name, model.owner, _mode(model), output.moment(model.added_at), model.description]
        for model in found
    ]
    advice = "no model is registered; add one with: rainband models add NAME MODEL.py"
    output.print_table(["name", "owner", "mode", "added", "description"], rows, advice)


def add(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What `submit` will call it.")],
    source: flags.Source,
    *,
    description: Annotated[str, typer.Option(metavar="TEXT", help="Shown in listings.")] = "",
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the model of this name.")
    ] = False,
    overrides: flags.Overrides,
    cluster: flags.Cluster,
) -> None:
    """Store a model's code with its default spec, so that anyone can submit it by name."""
    from rainband.spec import load_spec

    spec = load_spec(source, overrides.keys())
    with cluster.client() as client:
        client.add_model(name, spec, description=description, replace=replace)
    output.say(f"{name} added")


def show(name: flags.Model, *, as_json: flags.Json = False, cluster: flags.Cluster) -> None:
    """Show a model's default spec, and its runs."""
    from rainband.spec import RunSpec
    from rainband.spec.unset import describe

    with cluster.client() as client:
        model, runs = client.model(name), client.runs(model=name)
    if as_json:
        output.print_json(asdict(model) | {"runs": [output.run_json(run) for run in runs]})
        return
    added = output.moment(model.added_at)
    about = {"description": model.description, "owner": model.owner, "added": added}
    output.print_fields({"name": model.name} | about)
    output.say(f"\n{describe(RunSpec.from_dict(model.spec))}")
    output.print_runs(runs, "it has no runs yet")


def remove(name: flags.Model, *, cluster: flags.Cluster) -> None:
    """Remove a registered model. Its runs stay."""
    with cluster.client() as client:
        client.remove_model(name)
    output.say(f"{name} removed")


def _mode(model: ModelInfo) -> str:
    if model.spec.get("torchrun"):
        return "torchrun"
    is_open = model.spec.get("script") and "mode.type" in model.spec.get("defaulted", ())
    return "the script's" if is_open else str(model.spec["mode"]["type"])
