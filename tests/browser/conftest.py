"""A cluster with its console, and a browser that has signed in. `make test-console` runs these.

With TEST_CONSOLE=https, the console serves TLS and the browser pins its certificate.
"""

import os
from contextlib import closing
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

import rainband
from rainband.records import Point
from rainband_coordinator.decide.records import Run, State
from rainband_coordinator.store.database.connection import Database
from tests.browser.chromium import chromium

expect.set_options(timeout=60_000)
LONG, SPIKE = 1_000_000, 654_321
SCHEME = os.environ.get("TEST_CONSOLE", "http")
OVER_TLS = {"http": False, "https": True}[SCHEME]
_LOCAL = ("http://127.0.0.1:", "https://127.0.0.1:")


def pytest_terminal_summary(terminalreporter):
    """`make test-console` runs both ways at once."""
    terminalreporter.write_line(f"The console was served over {SCHEME}.")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """It remembers a run named `long`. Without TLS, its loss leaps at one step in a million."""
    state = tmp_path_factory.mktemp("state")
    spec = rainband.RunSpec(model="model.py").with_defaults().to_json()
    run = Run(id="0" * 12, name="long", spec_json=spec, submitted_at=0, state=State.COMPLETED)
    with closing(Database(state / "rainband.db")) as database, database.transaction():
        database.runs.add(run, "")
        for step in () if OVER_TLS else range(1, LONG + 1):
            loss = 10.0 if step == SPIKE else 2 - step / LONG
            database.history.add_point(run.id, Point("train", step, {"loss": loss}))
    listen = "127.0.0.1:0" if OVER_TLS else None
    with rainband.LocalCluster(2, 1, state, listen=listen, http_port=0) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def browser(cluster):
    with chromium(cluster.state / "tls" / "head.pem" if OVER_TLS else None) as browser:
        yield browser


@pytest.fixture
def stranger(browser, cluster):
    """A page that has not signed in. It agrees to what it is asked, and may raise no alert."""
    origin, faults = urljoin(cluster.console_link(), "/"), []

    def answer(dialog):
        if dialog.type != "confirm":
            faults.append(dialog.message)
        dialog.accept()

    with closing(browser.new_context(base_url=origin)) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("dialog", answer)
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(_LOCAL) or faults.append(r.url))
        yield page
    assert not faults


@pytest.fixture
def page(stranger, cluster):
    stranger.goto(cluster.console_link())
    return stranger
