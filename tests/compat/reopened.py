"""A cluster on an old state folder, driven in the same way for a release and for today's code."""

import io
import json
import os
import urllib.request
from contextlib import ExitStack, redirect_stdout, suppress
from unittest import mock

import pytest

import rainband
from rainband.cli import main
from tests.support.by_hand import Services
from tests.support.waiting import wait_for

TOKEN = "for-this-test-only"


class Reopened(ExitStack):
    """The coordinator of `folder/state`. Until `start_nodes`, nothing in it can move."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def __enter__(self):
        services = Services(self._folder, RAINBAND_TOKEN=TOKEN, RAINBAND_METRICS="127.0.0.1:0")
        self._services = services
        with ExitStack() as stack:
            stack.enter_context(services)
            self.coordinator = services.coordinator("--http", "127.0.0.1:0")
            self.address = self.coordinator.address
            self.client = stack.enter_context(rainband.Client(self.address, token=TOKEN))
            self.push(stack.pop_all())
        return self

    def start_nodes(self):
        """One worker, so that no mode's result depends on timing."""
        attach = "--coordinator", self.address
        self._services.start("worker", *attach, "--work-dir", self._folder)
        self._services.start("ps", *attach)
        self._services.start("ps", *attach)
        wait_for(lambda: len(self.client.nodes()) == 3)

    def command(self, *words):
        """Runs `rainband` in this process, and gives what it printed."""
        variables = {"RAINBAND_ADDRESS": self.address, "RAINBAND_TOKEN": TOKEN}
        with mock.patch.dict(os.environ, variables), redirect_stdout(io.StringIO()) as printed:
            with pytest.raises(SystemExit) as exit_:
                main(words)
            assert exit_.value.code == 0, words
        return printed.getvalue()

    def console_link(self):
        records = map(json.loads, self.coordinator.log.read_text().split("\n")[:-1])
        return next(record["link"] for record in records if "link" in record)

    def scrape(self):
        """The Prometheus pages of all its services."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        addresses = [each.address_for("serving metrics") for each in self._services.started]
        return "".join(opener.open(f"http://{at}/metrics").read().decode() for at in addresses)

    def report(self, folder):
        """Writes all that can be asked of the stored state. `answers.json` has it by command."""
        client = self.client
        commands = ["runs", "models", "sweeps", "users", "machines"]
        commands += [f"models show {model.name}" for model in client.models()]
        answers = {}
        for info in client.runs():
            run = client.run(info.id)
            commands += [f"show {run.name}", *[f"stats {run.name}"] * bool(info.stats)]
            answers[f"logs {run.name}"] = [vars(event) for event in run.logs()]
            with suppress(rainband.StateError, rainband.NotFoundError):  # it has no weights
                run.export(folder / "runs" / run.name)
        for sweep in client.sweeps():
            commands.append(f"sweeps show {sweep.name}")
            client.find_sweep(sweep.id).export(folder / "sweeps" / sweep.name)
        answers |= {line: json.loads(self.command(*line.split(), "--json")) for line in commands}
        (folder / "answers.json").write_text(json.dumps(answers, indent=1))

    def finish(self, name):
        run = self.client.run(name)
        if run.last_seen.state == "paused":
            run.resume()
        result = run.wait(timeout=90)
        assert result.state == "completed", result.failure
        return run

    def finish_sweep(self, name):
        sweep = self.client.find_sweep(name)
        for trial in sweep.info().trials:
            if trial.state == "paused":
                self.client.run(trial.run_id).resume()
        return sweep.wait(timeout=90)
