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
IS_UNCOVERED = """cell => {
    const {left, right, top, height} = cell.getBoundingClientRect();
    const ends = [left + 1, right - 1].map(x => document.elementFromPoint(x, top + height / 2));
    return ends.every(end => cell.contains(end));
}"""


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
        cell = page.locator("td", has_text=str(rate)).first
        expect(cell).to_be_in_viewport(ratio=0.99)
        assert cell.evaluate(IS_UNCOVERED)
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


def test_a_late_stop_stays_on_the_sweeps_page(page, start):
    sweep = start({"space": {"seed": [1]}}, workers=3, min_workers=3)
    address = f"**/sweeps/{sweep.id}"
    page.goto(f"/sweeps/{sweep.id}")
    # The page gets no more updates, and so still has its button.
    page.route(address, lambda r: r.abort() if r.request.method == "GET" else r.continue_())
    sweep.stop()
    page.get_by_role("button", name="Stop all").click()
    expect(page.get_by_role("alert")).to_contain_text("it is over")
    expect(page.locator("#trial-1 .state")).to_have_text("stopped")


def test_trials_that_wait_say_why(page, start):
    settings = {"execution": "sequential", "space": {"seed": [1, 2]}}
    page.goto(f"/sweeps/{start(settings, workers=3, min_workers=3).id}")
    expect(page.locator("#why-1")).to_contain_text("it needs 3 and the cluster has 2")
    expect(page.locator("#why-2")).to_contain_text("the trials run one at a time")
