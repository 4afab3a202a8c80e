"""The `rainband` command."""

from rainband.cli.app import main

__all__ = ["main"]
