"""A sweep's page, as a person uses it."""

import pytest
from playwright.sync_api import expect

from tests.support.commands import write_model

RATES = [0.012345678, 0.012345679]
CHOOSY = """
def compute_loss(model, batch, params):
    if params["kind"] == "bad":
        raise ValueError("this kind of model does not train")
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.fixture
def start(client, tmp_path):
    """`start(settings, **keys)` gives a sweep, which is gone again after the test."""
    sweeps = []

    def start(settings, **keys):
        keys = {"model": str(write_model(tmp_path, CHOOSY)), "sweep": settings} | keys
        sweeps.append(client.sweep(keys))
        return sweeps[-1]

    yield start
    for sweep in sweeps:
        if sweep.info().is_active:
            sweep.stop()
        sweep.wait(60)
        sweep.delete()


def test_a_finished_sweep_is_read_sorted_and_steered_on_a_phone(page, client, start):
    sweep = start({"space": {"params.kind": ["good", "bad"], "solver.lr": RATES}})
    best = sweep.wait(90).best
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"/sweeps/{sweep.id}?rows=3")
    for rate in RATES:
        expect(page.get_by_role("cell", name=str(rate), exact=True).first).to_be_attached()
    expect(page.get_by_text("ValueError: this kind of model")).to_be_in_viewport(ratio=0.99)
    restart = page.locator("tr.best").get_by_role("button", name="Restart")
    expect(restart).to_be_in_viewport(ratio=1)
    assert page.locator("main").evaluate("main => main.scrollWidth") <= 390
    assert "the best so far, will no longer be ranked" in restart.get_attribute("data-confirm")

    page.get_by_role("link", name="Trial", exact=True).click()
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Trial")
    expect(page.locator("tr[id^=trial-]")).to_have_count(3)

    for trial in sweep.info().trials[:2]:
        client.run(trial.run_id).delete()
    expect(page.locator("#notes")).to_contain_text(f"trial {best.number} had the best loss")
    expect(page.locator("#download")).to_have_count(0)


def test_trials_that_wait_say_why(page, start):
    settings = {"execution": "sequential", "space": {"seed": [1, 2]}}
    page.goto(f"/sweeps/{start(settings, workers=3, min_workers=3).id}")
    expect(page.locator("#why-1")).to_contain_text("it needs 3 and the cluster has 2")
    expect(page.locator("#why-2")).to_contain_text("the trials run one at a time")
