"""Holds a run's weights against those that a framework's own loop reaches."""

import torch


def assert_trained_alike(run, before, after, tolerance=1e-4):
    """`before` and `after` are the framework's own state dicts."""
    trained = run.state_dict()
    moved = max((after[name] - before[name]).abs().max().item() for name in trained)
    apart = max((after[name] - trained[name]).abs().max().item() for name in trained)
    print(f"the weights moved by {moved:.2g}, and differ by {apart:.2g}")
    assert moved > 100 * tolerance
    torch.testing.assert_close(
        trained, {name: after[name] for name in trained}, atol=tolerance, rtol=0
    )


def notices_of(run):
    return "\n".join(event.text for event in run.watch() if event.kind == "notice")


def points_of(run, kind):
    return {point.step: point.values for point in run.metrics() if point.kind == kind}
