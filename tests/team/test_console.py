"""The console over HTTP. `tests/browser` drives it in a browser."""

import html
import re
from functools import partial
from urllib.parse import urlsplit

import pytest
import safetensors.torch
import torch

from rainband import SpecError
from tests.support.commands import write_model
from tests.support.scripts import write_script
from tests.support.web import request

START = {"weight": torch.full((2, 4), 0.25), "bias": torch.ones(2)}
MULTIPART = "multipart/form-data; boundary=cut"
OWN_OPTIMIZER = "def build_optimizer(model): return torch.optim.SGD(model.parameters(), lr=0)"
NEVER_STARTS = {"workers": 9, "min_workers": 9}


@pytest.fixture
def stranger(rig):
    return partial(request, rig.cluster.console_link())


@pytest.fixture
def member(rig, stranger):
    return partial(stranger, Authorization=f"Bearer {rig.cluster.token}")


@pytest.fixture
def model(client, tmp_path):
    client.add_model("..", write_model(tmp_path), replace=True, lr=0)
    yield "/new?model=.."
    client.remove_model("..")


def started(client, response):
    assert response.status == 303, response.content
    return client.run(response.headers["Location"].removeprefix("/runs/"))


def upload(name, data, end=b"\r\n--cut--\r\n", fields=()):
    head = '--cut\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    parts = (f"{head.format(key, '')}{text}\r\n" for key, text in dict(fields, name=name).items())
    return ("".join(parts) + head.format("upload", '; filename="w"')).encode() + data + end


def complaints(response):
    """The first beside each field that has one."""
    found = re.findall(
        r'id="about-([^"]+)"><p class="error"[^>]*>([^<]*)', response.content.decode()
    )
    return {name: html.unescape(text) for name, text in found}


def as_shown(response):
    """The form's fields, as a browser would send them untouched."""
    page = response.content.decode()
    patterns = (
        r'<input (?!type="radio")[^>]*name="([^"]+)"[^>]* value="([^"]*)"',
        r'<input type="radio"[^>]*name="([^"]+)" value="([^"]*)" checked',
        r'<select [^>]*name="([^"]+)"(?:(?!</select>).)*?value="([^"]*)" selected',
        r'<textarea [^>]*name="([^"]+)"[^>]*>([^<]*)',
    )
    found = (pair for pattern in patterns for pair in re.findall(pattern, page, re.DOTALL))
    return {name: html.unescape(text) for name, text in found}


def test_every_page_shows_with_the_token_and_none_without(client, member, stranger, model):
    run = started(client, member(model, {"name": "<b>seen</b>", "collect_stats": "true"}))
    sweep = client.sweep({"model": "model.py", "sweep": {"space": {"seed": [1]}}})
    assert run.wait(60).state == sweep.wait(60).state == "completed"
    of_run = ["/runs", f"/runs/{run.id}", f"/compare?run={run.id}", "/model?name=..", model]
    others = ["/nodes", "/models", "/sweeps", f"/sweeps/{sweep.id}?sort=-seed"]
    for path in (*of_run, *others, f"/runs/{run.id}/log", f"/runs/{run.id}/weights"):
        shown, refused = member(path), stranger(path)
        assert (shown.status, refused.status) == (200, 401), path
        assert (b"&lt;b&gt;seen" in shown.content) == (path in of_run), path
        assert b"seen" not in refused.content
        assert "default-src 'none'" in shown.headers["Content-Security-Policy"]
    torch.testing.assert_close(safetensors.torch.load(shown.content), run.state_dict())


def test_a_session_acts_only_from_the_consoles_own_pages(rig, stranger, held):
    link, run = urlsplit(rig.cluster.console_link()), held(8).run
    assert rig.cluster.token not in link.geturl()
    cookie = stranger(f"/?{link.query}").headers["Set-Cookie"].partition(";")[0]
    pause = partial(stranger, f"/runs/{run.id}", {"verb": "pause"})
    own = f"http://{link.netloc}"
    for headers in ({}, {"Origin": "null"}, {"Origin": f"{own}0"}, {"Sec_Fetch_Site": "same-site"}):
        assert pause(Cookie=cookie, **headers).status == 403
    assert pause(Origin=own).status == 401
    assert run.info().is_active
    assert pause(Cookie=cookie, Origin=own).status == 303
    assert run.wait(60).state == "paused"
    again = pause(Cookie=cookie, Origin=own)
    assert (again.status, b"it is paused" in again.content) == (409, True)

    for wanted, led_to in (("/nodes", "/nodes"), ("//a.test", "/runs"), ("/\\a.test", "/runs")):
        signed_in = stranger("/sign-in", {"token": rig.cluster.token, "next": wanted}, Origin=own)
        assert signed_in.headers["Location"] == led_to


def test_sending_the_form_twice_starts_one_run(client, member, model):
    fields = {"nonce": "once", "name": "twice"}
    assert len({started(client, member(model, fields)).id for _ in range(2)}) == 1
    taken = member(model, fields | {"seed": "1"})
    assert taken.status == 409
    assert b'about-name"><p class="error" role="alert">there is already' in taken.content


def test_weights_are_uploaded_whole_or_chosen(client, member, model, weights_folder):
    data = safetensors.torch.save(START)
    (weights_folder / "offered.safetensors").write_bytes(data)
    assert b'value="coordinator:offered.safetensors"' in member(model).content
    send = partial(member, model, Content_Type=MULTIPART)
    for body, complaint in (
        (upload("cut-short", data[:-4], end=b""), b"did not arrive whole"),
        (upload("empty", b""), b"the file is empty"),
        (upload("x" * 1_100_000, data), b"over the limit"),
        (b"not a form", b"shape that can be read"),
    ):
        assert complaint in send(body=body).content
    assert client.runs(model="..", states=["queued", "running"]) == []
    uploaded = started(client, send(body=upload("uploaded", data)))
    chosen = started(client, member(model, {"weights": "coordinator:offered.safetensors"}))
    for run in (uploaded, chosen):
        torch.testing.assert_close(run.wait(60).state_dict(), START)


def test_what_would_fail_is_refused_all_at_once(client, member, weights_folder, tmp_path):
    client.add_model("own", write_model(tmp_path, OWN_OPTIMIZER))
    client.submit("own", name="taken", **NEVER_STARTS).stop()
    (weights_folder / "notes.pt").write_text("These are not weights.")
    send = partial(member, "/new?model=own")
    wrong = {"solver.lr": "0.1", "batch_size": "many", "other": "min_workers=2"}
    found = complaints(send(body=upload("taken", b"notes", fields=wrong), Content_Type=MULTIPART))
    assert found.keys() == {*wrong, "name", "upload"}
    assert "the model file defines build_optimizer" in found["solver.lr"]
    assert found["upload"].startswith("w is neither a whole safetensors file")
    for weights, complaint in (
        ("coordinator:notes.pt", "notes.pt is neither"),
        ("coordinator:none.pt", "no such file"),
        ("run:taken", "no trained weights"),
    ):
        for more in ({"name": "free"}, {"name": "taken"}, {"seed": "x"}):
            response = send({"weights": weights} | more)
            assert (response.status, complaint in complaints(response)["weights"]) == (400, True)
            assert ("name" in complaints(response)) == ("taken" in more.values())
    with pytest.raises(SpecError, match=r"solver.lr would have no effect.*\n.*notes.pt is neither"):
        client.submit("own", name="free", lr=0.1, weights="coordinator:notes.pt")
    with pytest.raises(SpecError, match=r"notes\.pt is neither"):
        client.add_model("bad", "model.py", weights=weights_folder / "notes.pt")
    assert [run.name for run in client.runs(model="own")] == ["taken"]
    client.remove_model("own")


def test_a_run_is_run_again_from_its_own_code_and_weights(client, member, tmp_path):
    safetensors.torch.save_file(START, "start")
    client.add_model("gone", write_model(tmp_path, OWN_OPTIMIZER), weights="start", batch_size=32)
    first = client.submit("gone", name="<i>first", precision="bf16").wait(60)
    client.add_model("gone", write_model(tmp_path, "1 / 0"), replace=True)
    path = f"/new?run={first.id}"
    page = member(path)
    shown = as_shown(page)
    assert b"<i>" not in page.content
    expected = {"name": "<i>first-again", "batch_size": "32", "other": "precision=bf16"}
    expected |= {"solver.lr": "", "epochs": "", "synchronous.optimizer_on": "auto"}
    assert expected.items() <= shown.items()
    again = started(client, member(path, shown))
    client.remove_model("gone")
    assert as_shown(member(f"/new?run={again.id}"))["name"] == "<i>first-again-2"
    client.run(first.id).delete()
    torch.testing.assert_close(again.wait(60).state_dict(), START)
    assert again.info().spec == first.spec | {"name": "<i>first-again"}
    assert client.runs(model="gone") == []


def test_a_trial_and_a_script_that_never_began_are_run_again(client, member, tmp_path):
    space = {"sweep": {"space": {"seed": [7]}}}
    sweep = client.sweep({"model": str(write_model(tmp_path)), "name": "tried"} | space)
    [trial] = sweep.wait(60).trials
    (tmp_path / "fit.py").write_text("import rainband\nrainband.prepare()")
    script = client.submit("fit.py", script=True, project=".", args=["a b"], **NEVER_STARTS)
    for run, own in ((client.run(trial.run_name), {"seed": "7"}), (script, {"seed": ""})):
        shown = as_shown(member(path := f"/new?run={run.id}"))
        assert own.items() <= shown.items()
        again = started(client, member(path, shown))
        differences = as_shown(member(f"/new?run={again.id}")).items() ^ shown.items()
        assert dict(differences).keys() == {"name", "nonce"}
    assert len(sweep.info().trials) == 1
    with pytest.raises(SpecError, match="a script steps its own optimizer"):
        client.submit("fit.py", script=True, mode="downpour")


KEEPS_SGD = """
sgd = torch.optim.SGD(model.parameters(), 0.1)
{}
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    sgd.step()
"""


@pytest.mark.parametrize(
    "keeping",
    [
        "run = rainband.prepare(model, data, keep={'sgd': sgd})",
        "run = rainband.prepare(model, data)\nrun.keep(sgd=sgd)",
    ],
)
def test_a_scripts_own_optimizer_is_not_shown_as_the_specs(client, member, tmp_path, keeping):
    own = client.submit(write_script(tmp_path, KEEPS_SGD.format(keeping)), script=True).wait(60)
    assert own.state == "completed"
    assert {key for key, value in own.spec["solver"].items() if value} == set()
    usual = client.submit(write_model(tmp_path)).wait(60)
    compared = member(f"/compare?run={own.id}&run={usual.id}").content.decode()
    cells = " ".join(html.unescape(re.sub("<.*?>", " ", compared)).split())
    assert "solver.type the code's own adam solver.lr the code's own 0.001" in cells
    for rate in ("0.5", "0.001"):
        refused = complaints(member(f"/new?run={own.id}", {"solver.lr": rate}))
        assert "the loop keeps its own optimizer as sgd" in refused["solver.lr"]


def test_a_model_has_none_of_the_runs_of_a_removed_namesake(client, member, tmp_path):
    client.add_model("twin", write_model(tmp_path))
    old = client.submit("twin", name="of-the-first").wait(60)
    client.add_model("twin", "model.py", replace=True)
    pages = "/model?name=twin", "/new?model=twin"
    assert all(b"of-the-first" in member(path).content for path in pages)
    client.remove_model("twin")
    client.add_model("twin", "model.py")
    assert not any(b"of-the-first" in member(path).content for path in pages)
    assert b"<span>twin, since removed" in member(f"/runs/{old.id}").content
    started(client, member(f"/new?run={old.id}", {})).wait(60)
    new = client.submit("twin").wait(60)
    assert [run.id for run in client.runs(model="twin")] == [new.id]
    client.remove_model("twin")


def test_an_error_keeps_the_spelling_of_a_name(client, member, tmp_path):
    run = client.submit(write_model(tmp_path), name="iPhone", **NEVER_STARTS)
    assert b">iPhone has no" in member(f"/runs/{run.id}/weights").content


@pytest.mark.parametrize(
    ("path", "form", "status", "complaint"),
    [
        ("/nowhere", None, 404, "no such page"),
        ("/runs/nothing", None, 404, "no run"),
        ("/runs?page=x", None, 400, "earlier page"),
        ("/compare", None, 400, "from 1 to 8 runs"),
        ("/sweeps?rows=many", None, 400, "whole number"),
        ("/new?model=none", {}, 404, "no registered model"),
        ("/new?run=none", None, 404, "no run"),
        ("/nodes", {"node": "none"}, 404, "no node"),
    ],
)
def test_a_bad_request_gets_a_page_that_names_the_cause(member, path, form, status, complaint):
    response = member(path, form)
    assert (response.status, complaint.encode() in response.content) == (status, True)
