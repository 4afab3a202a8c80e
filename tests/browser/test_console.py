"""The console, as a person uses it."""

import re
import runpy
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect

import rainband
from tests.browser.conftest import LONG, OVER_TLS, SPIKE
from tests.support.commands import write_model
from tests.support.waiting import wait_for

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>\"'&amp;"
ENDLESS = """
import time

def compute_loss(model, batch):
    time.sleep(0.01)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def last_step_drawn(page):
    return int(page.locator(".line").first.get_attribute("data-readings").split()[-1].split(":")[0])


def test_a_run_is_started_watched_steered_and_downloaded(page, client, tmp_path):
    model_file = write_model(tmp_path, ENDLESS)
    client.add_model("small", model_file)
    page.get_by_role("link", name="Models").click()
    page.locator("article", has_text="small").get_by_text("New Training").click()
    page.get_by_label("Name", exact=True).fill("<script>")
    page.get_by_label("Most workers").fill("2")
    page.get_by_label("Time breakdown").select_option("true")
    page.get_by_role("radio", name="elastic").check()
    page.get_by_label("alpha").fill("0.3")
    page.get_by_label("Epochs", exact=True).fill("1e6")
    page.get_by_label("Test interval").fill("20")
    press(page, "Start training")

    expect(page.locator("h1")).to_have_text("<script> running")
    run = client.run("<script>")
    assert run.info().spec["mode"] == rainband.spec.Elastic(alpha=0.3).model_dump()
    page.evaluate("window.unreloaded = true")
    drawn = last_step_drawn(page)
    wait_for(lambda: last_step_drawn(page) > drawn)
    for title in ("Evaluation loss", "Learning rate", "Samples per second"):
        expect(page.locator("figcaption", has_text=title)).to_be_visible()
    expect(page.locator("#timeline svg")).to_have_count(2)
    expect(page.locator("#breakdown svg")).to_have_count(2)
    page.locator(".plot").first.hover()
    expect(page.locator(".reading")).to_contain_text(" at step ")

    page.locator(".log span").first.select_text()
    drawn = last_step_drawn(page)
    wait_for(lambda: last_step_drawn(page) > drawn)
    assert " samples; elastic" in page.evaluate("getSelection().toString()")

    page.get_by_label("Most workers").fill("1")
    drawn = last_step_drawn(page)
    wait_for(lambda: last_step_drawn(page) > drawn)  # what was typed outlasts an update
    assert page.evaluate("window.unreloaded")
    press(page, "Scale")
    wait_for(lambda: len(run.info().workers) == 1)
    for verb, state in (("Pause", "paused"), ("Resume", "running"), ("Stop", "stopped")):
        press(page, verb)
        expect(page.locator("h1 .state")).to_have_text(state)

    with page.expect_download() as download:
        page.get_by_text("Download weights").click()
    model = runpy.run_path(str(model_file))["build_model"]()
    safetensors.torch.load_model(model, download.value.path())
    torch.testing.assert_close(model.state_dict(), run.state_dict(), rtol=0, atol=0)
    press(page, "Delete")
    expect(page.locator("h1")).to_have_text("Runs")
    assert "<script>" not in [info.name for info in client.runs()]


def test_errors_stand_beside_their_fields_and_the_chosen_file_is_kept(page, client, tmp_path):
    client.add_model("checked", write_model(tmp_path))
    start = {"weight": torch.full((2, 4), 0.25), "bias": torch.ones(2)}
    safetensors.torch.save_file(start, tmp_path / "start.safetensors")
    earlier = client.submit("checked", name="earlier").wait(60)
    page.goto("/new?model=checked")
    page.get_by_label("Choose").select_option(label="earlier")
    client.submit("checked", name="later").wait(60)
    page.get_by_label("Or upload").set_input_files(tmp_path / "start.safetensors")
    page.get_by_label("Most workers").fill("0")
    page.get_by_label("Learning rate").fill("0,1")
    press(page, "Start training")
    for label, complaint in (("Most workers", "between 1 and"), ("Learning rate", "write 0.1")):
        expect(page.get_by_label(label)).to_have_accessible_description(re.compile(complaint))
    expect(page.get_by_label("Most workers")).to_be_focused()
    expect(page.get_by_label("Choose")).to_have_value(f"run:{earlier.id}")

    page.get_by_label("Most workers").fill("1")
    page.get_by_label("Learning rate").fill("0")
    press(page, "Start training")
    expect(page.locator("h1 .state")).to_have_text("completed")
    torch.testing.assert_close(client.run(page.url.rpartition("/")[2]).state_dict(), start)


def test_what_users_wrote_stays_text_on_every_page(page, client, tmp_path):
    prints = f"""
    def compute_metrics(model, batch):
        print({MARKUP!r})
        return {{{MARKUP!r}: 1.0}}
    """
    name = MARKUP.replace("/", "")
    spec = rainband.RunSpec(model=write_model(tmp_path, prints), params={"note": MARKUP})
    client.add_model(name, spec, description=MARKUP)
    page.goto("/runs")  # so that the run arrives by an update, and not by loading the page
    run = client.submit(name, name=MARKUP)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_have_text(f"{MARKUP} completed")
    for part in ("#log", "#curves", "#figures"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.title() == f"{MARKUP} · Rainband"
    page.get_by_role("link", name=name).click()
    expect(page.locator(".description")).to_have_text(MARKUP)
    page.get_by_text("New Training").click()
    assert "<script>" in page.get_by_label("note").input_value()
    for path in (page.url, "/models", "/runs", f"/runs/{run.id}", f"/compare?run={run.id}"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text("<script>alert(1)")
        expect(page.locator("main :is(script, img)")).to_have_count(0)


def test_a_sweeps_trials_sort_and_ticked_runs_share_a_chart(page, client, tmp_path):
    space = {"solver.lr": [0.1, 0.002, 0.03]}
    sweep = client.sweep(
        {"name": "rates", "model": str(write_model(tmp_path)), "sweep": {"space": space}}
    )
    page.goto("/sweeps")
    page.get_by_role("link", name="rates").click()
    expect(page.locator("h1 .state")).to_have_text("completed")
    rates = page.locator("tbody td:nth-child(4)")
    expect(rates).to_have_text([str(trial.values["solver.lr"]) for trial in sweep.info().trials])
    for order in (["0.002", "0.03", "0.1"], ["0.1", "0.03", "0.002"]):
        page.get_by_role("link", name="solver.lr").click()
        expect(rates).to_have_text(order)

    page.goto("/runs")
    for box in page.get_by_role("checkbox", name="rates").all():
        box.check()
    client.submit(tmp_path / "model.py", name="newcomer")
    expect(page.get_by_text("newcomer")).to_be_visible()  # the ticks outlast a new row
    press(page, "Compare ticked runs")
    expect(page.locator(".chart").first.locator(".line")).to_have_count(3)
    expect(page.locator("th.key")).to_have_text(["solver.lr"])


@pytest.mark.skipif(OVER_TLS, reason="storing the points takes long, and TLS changes nothing")
def test_a_million_points_draw_as_a_few_hundred_and_keep_their_spike(page):
    assert len(page.goto("/runs/long").body()) < 50_000
    assert 128 <= page.locator(".line").evaluate("line => line.points.length") <= 256
    outline = page.locator(".band").evaluate("band => [...band.points].map(p => [p.y, p.x])")
    top, across = min(outline)
    assert top == 0  # the axis ends at 10
    assert abs(across - 100 * SPIKE / LONG) < 0.5


def test_without_the_token_nothing_shows(stranger, cluster):
    for path in ("/", "/?key=9999999999.0", "/runs", "/nodes", "/runs/long"):
        assert stranger.goto(path).status == 401
        assert stranger.locator("body").inner_text().split()[:3] == ["Rainband", "Sign", "in"]
        assert "worker-0" not in stranger.content()
    stranger.get_by_label("token").fill("wrong")
    press(stranger, "Sign in")
    expect(stranger.get_by_role("alert")).to_contain_text("not the token of anyone")
    stranger.get_by_label("token").fill(cluster.token)
    press(stranger, "Sign in")
    expect(stranger.locator("h1")).to_have_text("long completed")
    press(stranger, "Sign out")
    assert stranger.goto("/runs").status == 401


def test_a_page_on_another_port_cannot_act_for_someone_who_has_signed_in(page, client, tmp_path):
    (tmp_path / "index.html").write_text(
        f'<form method="post" action="{page.url}/long"><button name="verb" value="delete">Go'
    )
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        press(page, "Go")
        expect(page.locator("body")).to_contain_text("did not come from the console's own pages")
        other.shutdown()
    assert client.run("long").info().state == "completed"


def test_a_page_says_when_the_coordinator_is_away_and_recovers(page, cluster, client):
    page.goto("/nodes")
    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
    client.drain("worker-1")
    page.context.set_offline(False)
    row = page.get_by_role("row", name="worker-1")
    expect(row).to_contain_text("drained")
    expect(page.locator("#offline")).to_be_hidden()
    row.get_by_role("button", name="Undrain").click()
    expect(row).to_contain_text("idle")
