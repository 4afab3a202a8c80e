"""`rainband convert`."""

from typing import Annotated

import typer

from rainband.cli import output


def convert(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A SAS mode, a Deeplearning4j training master or a Caffe solver."
        ),
    ],
    model: Annotated[
        str | None, typer.Option(metavar="MODEL.py", help="Name the model file, for a whole spec.")
    ] = None,
) -> None:
    """Print another system's configuration as a spec, and name what could not be carried over."""
    from rainband.convert.formats import convert as read
    from rainband.spec.yaml_text import format_yaml

    conversion = read(file)
    print(format_yaml(({"model": model} if model else {}) | conversion.keys), end="")
    for remark in conversion.remarks:
        output.remark(remark)
