"""What the console and the gauges say of checkpoints, missing secrets, variables and the mirror."""

import pytest

from rainband import RunSpec
from rainband.records import Mirror
from rainband_coordinator.console import checkpoint_lists
from rainband_coordinator.console.form import Form
from rainband_coordinator.decide.records import Failure, Progress, State
from rainband_coordinator.operate.checkpoints import Listed
from rainband_coordinator.serve import metrics
from tests.support.pages import page
from tests.unit.test_form import filled, sent
from tests.unit.test_run_pages import queued, saved, text


def test_only_its_owner_supplies_the_secrets_that_a_run_lacks(stage):
    stage.run.spec_json = queued(secrets=["ONE", "TWO"]).spec_json
    vars(stage.run).pop("spec", None)
    stage.run.owner, stage.run.missing_secrets = "ada", ["ONE", "TWO"]
    ada, bo = stage.add_user("ada"), stage.add_user("bo")
    for token, fields in ((ada, 2), (bo, 0)):
        html = stage.page("/runs/abc", token)
        assert "without the secrets ONE, TWO" in html
        assert html.count('type="password"') == fields

    form = {"verb": "supply", "secret:ONE": "hush-1", "secret:TWO": "hush-2"}
    for token, changes, status in (
        (bo, {}, 403),
        (ada, {"secret:THREE": "hush-3"}, 400),
        (ada, {"secret:ONE": "", "secret:TWO": ""}, 400),
    ):
        refused = stage.request("/runs/abc", form | changes, token)
        assert (refused.status, b"hush" in refused.content) == (status, False)
    stage.run.state = State.PAUSED
    assert stage.request("/runs/abc", form, ada).status == 409
    assert (stage.run.state, stage.coordinator.secrets.of("abc")) == (State.PAUSED, {})

    stage.run.state = State.RUNNING
    assert stage.request("/runs/abc", form, ada).status == 303
    assert stage.coordinator.secrets.of("abc") == {"ONE": "hush-1", "TWO": "hush-2"}
    assert 'id="secrets"' not in stage.page("/runs/abc", ada)


def test_a_failed_run_says_that_resuming_keeps_its_code(stage):
    stage.run.state, stage.run.failure = State.FAILED, Failure(message="ValueError")
    shown = text(stage.page("/runs/abc"))
    assert "resumed, with the same code and settings" in shown
    assert "Mended code must be submitted as a new run" in shown


def test_a_failed_run_points_to_the_checkpoints_that_can_be_continued(stage, monkeypatch):
    kept = [
        Listed("", Progress(steps=n), 1, 0, "it has no state" * (n == 12)) for n in range(1, 13)
    ]
    monkeypatch.setattr(checkpoint_lists, "checkpoints_of", lambda *_: kept)
    stage.run.state, stage.run.failure = State.FAILED, Failure(message="ValueError")
    stage.run.saved = saved(12)
    html = stage.page("/runs/abc")
    assert "go on from a checkpoint . For mended code, add --from abc" in text(html)
    assert (html.count("Go on from here"), html.count("weights only")) == (9, 1)
    assert 'href="/runs/abc/checkpoints">all 12' in html
    assert stage.page("/runs/abc/checkpoints").count(">Download<") == 12


def test_variables_and_packages_pass_through_the_form():
    env = {"EMPTY": "", "VERSION": "1.10", "LINES": "a\nb", "WORD": "true", "lower": "a=b "}
    spec = RunSpec(model="m.py", env=env, requires=["peft>=0.17,<1", 'a; os_name == "posix"'])
    assert sent(spec) == spec
    other = Form(spec).other.replace('env.EMPTY=""', "env.NEW=007")
    changed = sent(spec, other=other)
    assert changed.env == {name: env[name] for name in env.keys() - {"EMPTY"}} | {"NEW": "007"}
    assert changed.requires == spec.requires


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ("secrets=[A]", ["A"]),
        ("secrets=[A, B]\nseed=x", ["A", "B"]),
        ("secrets=[1]", ["A"]),
        ("", []),
    ],
)
def test_the_form_asks_for_the_secrets_that_the_run_would_have(other, names):
    form = Form(RunSpec(model="m.py", secrets=["A"]))
    assert form.secrets(form.read(filled(form, other=other))[0]) == names


def test_the_mirror_is_on_the_nodes_page_and_among_the_gauges(stage):
    def gauges():
        families = stage.call(lambda: list(metrics.collect(stage.coordinator)))
        found = {each.name: each.samples[0].value for each in families if "mirror" in each.name}
        assert all(f"`{name}`" in page("docs/monitoring.md") for name in found)
        return {name.removeprefix("rainband_mirror_"): value for name, value in found.items()}

    assert (gauges(), "mirror" in stage.page("/nodes")) == ({}, False)
    for lag, fault, words, expected in (
        (None, "", "has no whole copy yet", {"healthy": 0}),
        (0.0, "", "is current", {"healthy": 1, "lag_seconds": 0}),
        (
            12.5,
            "<b>denied",
            "is 12.5 s behind; &lt;b&gt;denied",
            {"healthy": 0, "lag_seconds": 12.5},
        ),
    ):
        mirror = Mirror("s3://bucket/cluster", lag, fault, is_behind=False)
        stage.coordinator.mirror_status = lambda mirror=mirror: mirror
        assert f"The mirror s3://bucket/cluster {words}" in stage.page("/nodes")
        assert gauges() == expected
