"""The console over HTTP. `tests/browser` drives it in a browser."""

from functools import partial
from urllib.parse import urlsplit

import pytest
import safetensors.torch
import torch

from tests.support.commands import write_model
from tests.support.web import request

START = {"weight": torch.full((2, 4), 0.25), "bias": torch.ones(2)}
MULTIPART = "multipart/form-data; boundary=cut"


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


def upload(name, data, end=b"\r\n--cut--\r\n"):
    head = '--cut\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    text = head.format("name", "") + f"{name}\r\n" + head.format("upload", '; filename="w"')
    return text.encode() + data + end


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


@pytest.mark.parametrize(
    ("path", "form", "status", "complaint"),
    [
        ("/nowhere", None, 404, "no such page"),
        ("/runs/nothing", None, 404, "no run"),
        ("/runs?page=x", None, 400, "earlier page"),
        ("/compare", None, 400, "from 1 to 8 runs"),
        ("/sweeps?rows=many", None, 400, "whole number"),
        ("/new?model=none", {}, 404, "no registered model"),
        ("/nodes", {"node": "none"}, 404, "no node"),
    ],
)
def test_a_bad_request_gets_a_page_that_names_the_cause(member, path, form, status, complaint):
    response = member(path, form)
    assert (response.status, complaint.encode() in response.content) == (status, True)
