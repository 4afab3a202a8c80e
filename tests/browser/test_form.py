"""New Training, as a person uses it."""

import re

from playwright.sync_api import expect

from tests.support.commands import write_model

OWN_OPTIMIZER = """
def build_optimizer(model, params):
    return torch.optim.SGD(model.parameters(), lr=params["rate"])
"""


def start(page):
    page.get_by_role("button", name="Start training").click()


def test_a_failed_run_is_mended_and_run_again(page, client, tmp_path):
    model = write_model(tmp_path, OWN_OPTIMIZER)
    failed = client.submit(model, name="uphill", params={"rate": -1}, precision="bf16")
    assert failed.wait(60).state == "failed"
    (notes := tmp_path / "notes.txt").write_text("These are not weights.")
    page.goto(f"/new?run={failed.id}")
    field = page.get_by_label
    expect(field("Name", exact=True)).to_have_value("uphill-again")
    expect(field("Other keys")).to_have_value("precision=bf16")

    field("Name", exact=True).fill("uphill")
    field("rate", exact=True).fill("0.1")
    field("Learning rate").fill("0.1")
    page.get_by_role("radio", name="diloco").check()
    field("fragments", exact=True).fill("100")
    field("Or upload").set_input_files(notes)
    start(page)
    for label, complaint in (
        ("Name", "already a run"),
        ("Learning rate", "defines build_optimizer"),
        ("fragments", "between 0 and 64"),
        ("Or upload", "notes.txt is neither"),
    ):
        expect(field(label, exact=True)).to_have_accessible_description(re.compile(complaint))
    expect(field("Name", exact=True)).to_be_focused()
    expect(page.locator("#complaints")).to_contain_text("4 fields")

    field("Name", exact=True).fill("downhill")
    field("Learning rate").fill("")
    field("fragments", exact=True).fill("2")
    field("Or upload").set_input_files([])
    start(page)
    expect(page.locator("h1 .state")).to_have_text("completed")
    spec = client.run("downhill").info().spec
    assert (spec["mode"]["type"], spec["mode"]["fragments"]) == ("diloco", 2)
    assert (spec["params"], spec["precision"]) == ({"rate": 0.1}, "bf16")


def test_a_run_goes_on_from_a_checkpoint_and_a_secret_is_typed_once(page, client, tmp_path):
    client.add_model("onward", write_model(tmp_path), batch_size=8)
    old = client.submit("onward", name="short").wait(60)
    client.add_model("onward", write_model(tmp_path, "# newer"), replace=True, secrets=["HF_TOKEN"])
    page.goto(f"/runs/{old.id}")
    page.locator("#checkpoint-8").get_by_role("link", name="Go on from here").click()
    expect(page.locator("#code")).to_contain_text("gets the model's newer code")
    field = page.get_by_label
    expect(field("Continue from")).to_have_value("short@8")
    field("HF_TOKEN").fill("hf_typed-once")
    start(page)
    expect(field("Epochs")).to_have_accessible_description(re.compile("make epochs larger"))
    assert "hf_typed-once" not in page.content()

    field("Epochs").fill("2")
    start(page)
    expect(page.locator("h1 .state")).to_have_text("completed")
    expect(page.locator("#continues")).to_have_text("continues short@8")
    expect(page.locator("#steps")).to_have_text("16")
    client.remove_model("onward")
