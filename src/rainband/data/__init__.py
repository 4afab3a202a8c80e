"""Datasets for model files."""

from rainband.data.files import Files

__all__ = ["Files"]
