"""Pictures of every page of the console: empty and busy, wide and narrow, light and dark.

    python -m tests.browser.gallery FOLDER

The README's picture is `run-top.png`.
"""

import os
import signal
import sys
from pathlib import Path
from urllib.parse import urljoin

import rainband
from tests.browser.chromium import chromium
from tests.support.pages import ROOT
from tests.support.waiting import wait_for

DIGITS = ROOT / "examples" / "digits.py"
SCREENS = {
    "wide": (1280, "light"),
    "narrow": (390, "light"),
    "dark": (1280, "dark"),
    "narrow-dark": (390, "dark"),
}


class Camera:
    def __init__(self, browser, link, folder):
        self.page, self._link, self._folder = browser.new_page(), link, folder

    def take(self, name, path=None):
        if path:
            self.page.goto(urljoin(self._link, path))
        for screen, (width, scheme) in SCREENS.items():
            self.page.set_viewport_size({"width": width, "height": 500})
            self.page.emulate_media(color_scheme=scheme)
            self.page.screenshot(path=self._folder / f"{name}-{screen}.png", full_page=True)
            if self.page.evaluate("document.documentElement.scrollWidth") > width:
                print(f"{name} is too wide for a {screen} screen")


def make_history(cluster, client):
    """Gives the pages that there now are, by name."""
    spec = rainband.RunSpec(
        model=DIGITS,
        workers=3,
        batch_size=16,
        epochs=10,
        params={"width": 128},
        solver={"type": "sgd", "lr": 0.05, "momentum": 0.9, "lr_policy": "cosine"},
        eval={"interval": 25},
        collect_stats=True,
    )
    client.add_model("digits", spec, description="Reads handwritten digits of 8×8 pixels.")
    client.add_model("digits-wide", spec.replace({"params.width": 1024}), description="Larger.")
    modes = ("synchronous", "downpour", "elastic", "averaging")
    runs = [client.submit("digits", name=f"digits-{mode}", mode=mode) for mode in modes]
    broken = client.submit("digits", name="too-narrow", params={"width": "narrow"})
    with rainband.Client(cluster.address, token=client.add_user("ada")) as ada:
        early = ada.submit(
            "digits",
            name="digits-early",
            epochs=300,
            early_stopping={"patience": 2},
            transport="grpc",
        )
        early.wait()
    other = client.submit(ROOT / "tests/support/models/counting.py", workers=9, min_workers=9)
    other.pause()
    sweep = client.sweep(ROOT / "examples" / "digits_sweep.yaml")
    for each in (*runs, broken, sweep):
        each.wait()

    changes = {"epochs": 200, "solver": {"lr": 0.005}, "eval": {"interval": 100}}
    run = client.submit("digits", name="digits-on-three", **changes)
    wait_for(lambda: len((info := run.info()).workers) == 3 and info.steps > 600, 120)
    os.kill(cluster.pids["worker-1"], signal.SIGSTOP)
    step = wait_for(lambda: len((info := run.info()).workers) == 2 and info.steps)
    wait_for(lambda: run.info().steps > step + 500)
    os.kill(cluster.pids["worker-1"], signal.SIGKILL)  # and another takes its place
    wait_for(lambda: len((info := run.info()).workers) == 3 and info.steps > step + 1_500, 180)
    return {
        "run": f"/runs/{run.id}",
        "nodes": "/nodes",
        "runs": "/runs",
        "run-failed": f"/runs/{broken.id}",
        "run-early": f"/runs/{early.id}",
        "compare-unlike": f"/compare?run={early.id}&run={other.id}&run={broken.id}&run=gone",
        "compare": "/compare?" + "&".join(f"run={each.id}" for each in runs),
        "sweeps": "/sweeps",
        "sweep": f"/sweeps/{sweep.id}",
        "models": "/models",
        "model": "/model?name=digits",
        "model-empty": "/model?name=digits-wide",
        "missing": "/runs/nothing",
        "new-continued": f"/new?run={runs[0].id}&step={runs[0].checkpoints()[0].step}",
        "new": "/new?model=digits",
    }


def main(folder):
    with chromium() as browser:
        with rainband.LocalCluster(0, 0, http_port=0) as cluster, cluster.client() as client:
            camera = Camera(browser, cluster.console_link(), folder)
            camera.take("sign-in", "/")
            camera.page.goto(cluster.console_link())
            for name in ("runs", "sweeps", "models", "nodes"):
                camera.take(f"{name}-empty", f"/{name}")
            camera.take("run-queued", f"/runs/{client.submit(DIGITS).id}")

        with rainband.LocalCluster(3, 1, http_port=0) as cluster, cluster.client() as client:
            camera = Camera(browser, cluster.console_link(), folder)
            page, paths = camera.page, make_history(cluster, client)
            page.goto(cluster.console_link())
            page.goto(urljoin(page.url, paths["run"]))
            machines = page.locator("#machines").bounding_box()
            top = {"x": 0, "y": 0, "width": 1280, "height": machines["y"] + machines["height"] + 14}
            page.screenshot(path=folder / "run-top.png", full_page=True, clip=top)
            for name, path in paths.items():
                camera.take(name, path)
            page.get_by_label("Most workers").fill("many")
            page.get_by_label("Learning rate").fill("0,05")
            page.get_by_text("Start training").click()
            page.wait_for_selector(".error")
            camera.take("new-refused")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
