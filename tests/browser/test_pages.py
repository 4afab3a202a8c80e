"""Ticks, double clicks, phones, sessions and other people's runs."""

import pytest
from playwright.sync_api import Error, expect

import rainband
from tests.browser.conftest import OVER_TLS, SCHEME
from tests.browser.test_console import ENDLESS, press
from tests.support.commands import write_model

SIGN_IN = """async (form) => {
    await fetch("/sign-in", {method: "POST", body: new URLSearchParams(form)});
}"""


def sign_in(page, token):
    page.goto("/runs")
    page.get_by_label("token").fill(token)
    press(page, "Sign in")
    expect(page.locator("h1")).to_have_text("Runs")


def test_ticks_outlast_other_pages_of_the_list_and_a_comparison_a_deletion(page, client, tmp_path):
    waiting = {"workers": 3, "min_workers": 3}
    runs = [client.submit(write_model(tmp_path), name=f"#{n}", **waiting) for n in range(51)]
    for run in runs:
        run.stop()
    page.goto("/runs")
    page.get_by_label("Compare #50", exact=True).check()
    page.get_by_role("link", name="Older runs").click()
    expect(page.locator("#ticked")).to_have_text("1 ticked, 1 on other pages")
    page.get_by_label("Compare #0", exact=True).check()
    press(page, "Compare ticked runs")
    expect(page.locator("#compared a")).to_have_text(["#0", "#50"])
    runs.pop().delete()
    expect(page.locator("#compared a")).to_have_text(["#0"])
    expect(page.locator("#missing")).to_be_visible()

    page.go_back()
    expect(page.get_by_label("Compare #0", exact=True)).to_be_checked()
    expect(page.locator("#ticked")).to_have_text("1 ticked")
    page.goto("/runs")
    page.get_by_label("Compare #49", exact=True).check()
    expect(page.locator("#ticked")).to_contain_text("2 ticked")
    runs.pop().delete()
    expect(page.locator("#ticked")).to_have_text("1 ticked")
    press(page, "Untick all")
    expect(page.locator("input:checked")).to_have_count(0)
    for run in runs:
        run.delete()


def test_a_double_click_acts_once(page, client, tmp_path):
    run = client.submit(write_model(tmp_path), workers=3, min_workers=3)
    run.pause()
    page.goto(f"/runs/{run.id}")
    page.get_by_role("button", name="Resume").dblclick()
    expect(page.locator("h1 .state")).to_have_text("queued")
    expect(page.get_by_role("alert")).to_have_count(0)

    # The next page may be there before the second half is.
    page.get_by_role("button", name="Pause").dispatch_event("click", {"detail": 2})
    press(page, "Stop")
    expect(page.locator("h1 .state")).to_have_text("stopped")
    assert [e.text for e in run.logs() if e.kind == "state"] == ["paused", "queued", "stopped"]


def test_on_a_phone_the_logo_has_its_name_and_no_page_is_too_wide(page):
    page.set_viewport_size({"width": 360, "height": 640})
    for path in ("/runs", "/nodes", "/runs/long", "/compare?run=long"):
        page.goto(path)
        expect(page.get_by_role("link", name="Rainband")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_signing_out_ends_the_session_and_not_only_the_cookie(page):
    [cookie] = page.context.cookies()
    assert (page.url.partition(":")[0], cookie["secure"]) == (SCHEME, OVER_TLS)
    other_tab = page.context.new_page()
    other_tab.goto("/nodes")
    press(page, "Sign out")
    expect(page.locator("h1")).to_have_text("Sign in")
    assert page.context.cookies() == []
    page.context.add_cookies([cookie])
    assert page.goto("/runs").status == 401
    expect(other_tab.locator("h1")).to_have_text("Sign in")


def test_open_tabs_name_whoever_has_signed_in_since(page, client):
    tabs = {path: page.context.new_page() for path in ("/nodes", "/new?run=long")}
    for path, tab in tabs.items():
        tab.goto(path)
        expect(tab.locator("#viewer span")).to_have_text("admin")
    # The cookie is replaced at once, as by a sign-in link, so no tab sees anyone signed out.
    form = {"token": client.add_user("cy")}
    page.evaluate(SIGN_IN, form)
    for tab in tabs.values():
        expect(tab.locator("#viewer span")).to_have_text("cy")
    press(page, "Sign out")
    expect(tabs["/new?run=long"].locator("#viewer")).to_be_empty()
    expect(tabs["/new?run=long"].get_by_label("Name", exact=True)).to_have_value("long-again")


def test_a_user_sees_anothers_run_and_steers_only_their_own(stranger, cluster, client, tmp_path):
    page, token, model_file = stranger, client.add_user("bo"), write_model(tmp_path, ENDLESS)
    client.submit(model_file, name="not-bos", epochs=10**6)
    with rainband.Client(cluster.address, token=token, tls_ca=cluster.tls_ca) as bo:
        bo.submit(model_file, name="bos", epochs=10**6)
    sign_in(page, token)
    expect(page.locator("#viewer")).to_have_text("bo Sign out")
    expect(page.get_by_role("row", name="not-bos").locator(".owner")).to_have_text("admin")
    page.get_by_role("link", name="not-bos").click()
    expect(page.locator("#owner")).to_contain_text("submitted by admin")
    expect(page.locator(".actions a")).to_have_text(["Run again", "Download weights"])
    expect(page.locator("main button")).to_have_count(0)
    page.goto("/nodes")
    expect(page.get_by_role("row", name="worker-0")).to_be_visible()
    expect(page.locator("main button")).to_have_count(0)
    page.goto("/runs/bos")
    press(page, "Stop")
    expect(page.locator("h1 .state")).to_have_text("stopped")


@pytest.mark.skipif(not OVER_TLS, reason="there is no certificate")
def test_the_browser_accepts_no_other_clusters_certificate(stranger):
    with (
        rainband.LocalCluster(0, 0, listen="127.0.0.1:0", http_port=0) as other,
        pytest.raises(Error, match="ERR_CERT_AUTHORITY_INVALID"),
    ):
        stranger.goto(other.console_link())
