"""A torchrun script, from the form to its run's page."""

from playwright.sync_api import expect

from tests.torchrun.support import SCRIPTS


def test_a_torchrun_script_is_started_followed_and_compared(page, client, tmp_path):
    gate = tmp_path / "gate"
    client.add_model("descent", SCRIPTS / "quadratic.py", torchrun=True)
    page.goto("/new?model=descent")
    expect(page.locator("#new h2")).to_have_text(["Run", "Anything else"])
    page.get_by_label("Workers", exact=True).fill("2")
    page.get_by_label("Most restarts").fill("0")
    page.get_by_label("Arguments").fill(f"--gate {gate} --fail")
    page.get_by_role("button", name="Start training").click()

    expect(page.locator("#ranks tbody tr")).to_have_count(2)
    expect(page.locator("#starts dd")).to_have_text("1")
    expect(page.locator("#log")).to_contain_text("[rank0] rank 0 has saved")
    page.get_by_role("link", name="rank 1").click()
    expect(page.locator("#log")).not_to_contain_text("[rank0]")
    expect(page.locator("#log")).to_contain_text("[rank1] rank 1 has saved")
    expect(page.locator("#scale, #download")).to_have_count(0)

    gate.touch()
    expect(page.locator("#failure")).to_contain_text("rank 1: ValueError: no good")
    expect(page.locator("#failure")).not_to_contain_text("weights")
    expect(page.locator("#curves figcaption")).to_contain_text(["Training loss", "distance"])
    expect(page.locator("#files")).to_contain_text("place.txt")

    other = client.submit("descent")
    assert other.wait(60).state == "completed"
    page.goto("/compare?" + "&".join(f"run={run.id}" for run in client.runs(model="descent")))
    expect(page.locator("#keys .key")).to_have_text(["workers", "max_restarts", "args"])
    expect(page.locator("#curves polyline")).to_have_count(4)
    client.remove_model("descent")
