"""Tests of single modules, with no cluster."""
