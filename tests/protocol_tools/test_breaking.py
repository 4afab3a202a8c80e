"""Clients generated from a release's protos still work. `make test-protocol` runs these."""

import shutil
import subprocess

import pytest

from tests.compat.recorded import RELEASES
from tests.support.pages import ROOT

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def buf_breaking(folder, release):
    """Against a stored image, since a shallow clone or an archive does not have the commit."""
    command = ["buf", "breaking", "--against", release / "protos.binpb"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=110)


def edited(folder, old, new, name="control"):
    shutil.copy(ROOT / "buf.yaml", folder)
    proto = shutil.copytree(ROOT / "protos", folder / "protos") / f"rainband/v1/{name}.proto"
    text = proto.read_text()
    assert old in text
    proto.write_text(text.replace(old, new))
    return folder


def test_the_protos_have_only_gained_since_the_release(release):
    done = buf_breaking(ROOT, release)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_renamed_call_is_caught(release, tmp_path):
    done = buf_breaking(edited(tmp_path, "rpc PauseRun(", "rpc SuspendRun("), release)
    assert done.returncode != 0
    assert '"PauseRun"' in done.stdout


@pytest.mark.parametrize("name", ["node", "shard"])
def test_the_internal_protos_are_free_to_change(release, tmp_path, name):
    done = buf_breaking(edited(tmp_path, "\nservice ", "\nservice Other", name), release)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_new_field_passes(release, tmp_path):
    message = "message PauseRunRequest {"
    done = buf_breaking(edited(tmp_path, message, f"{message} string why = 999;"), release)
    assert done.returncode == 0, done.stdout + done.stderr
