import io
import stat
import struct
import zipfile

import pytest

from rainband.errors import LimitError, SpecError
from rainband.job import bundle
from rainband.spec import limits


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root / "model.py"


def packed(root, files):
    return set(zipfile.ZipFile(io.BytesIO(bundle.pack(write(root, files)))).namelist())


def zipped(*entries, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in entries:
            archive.writestr(name, content)
    return buffer.getvalue()


def test_neighbours_and_the_folders_they_import_travel(tmp_path):
    wanted = {
        "model.py": "import torch\ndef build_model():\n    from nets.small import Net",
        "broken.py": "def (",
        "loading.py": "import importlib\nimportlib.import_module(f'plugins.{1}')",
        "plugins/one.py": "",
        "nets/__init__.py": "from . import sibling",
        "nets/small.py": "import layers.norm",
        "nets/deep/unused.py": "",
        "layers/norm.py": "",
    }
    unwanted = ["notes.txt", ".secret.py", "nets/table.csv", "tools/a.py", "sibling/a.py"]
    assert packed(tmp_path, wanted | dict.fromkeys(unwanted, "")) == set(wanted)


def test_environments_and_hidden_folders_never_travel(tmp_path):
    files = dict.fromkeys(
        ["env/pyvenv.cfg", "env/a.py", "lib/.git/a.py", "lib/v/pyvenv.cfg", "lib/v/a.py"], ""
    )
    files |= {"model.py": "import env, lib", "lib/code.py": ""}
    assert packed(tmp_path, files) == {"model.py", "lib/code.py"}


def test_a_module_hides_a_plain_folder_of_its_name(tmp_path):
    files = {"model.py": "import data", "data.py": "", "data/download.py": ""}
    assert packed(tmp_path, files) == {"model.py", "data.py"}


def test_a_linked_package_travels_as_files_and_a_loop_ends(tmp_path):
    write(tmp_path, {"shared/net.py": "WIDTH = 3", "project/model.py": "import nets"})
    (tmp_path / "project/nets").symlink_to(tmp_path / "shared")
    (tmp_path / "shared/again").symlink_to(tmp_path / "shared")
    bundle.unpack(bundle.pack(tmp_path / "project/model.py"), tmp_path / "out")
    assert [path.name for path in (tmp_path / "out/nets").iterdir()] == ["net.py"]
    assert (tmp_path / "out/nets/net.py").read_text() == "WIDTH = 3"


def test_the_same_sources_give_the_same_bytes(tmp_path):
    files = {"model.py": "import a", "a/b.py": "x = 1", "empty.py": ""}
    data = bundle.pack(write(tmp_path / "one", files))
    bundle.check(data)
    bundle.unpack(data, tmp_path / "two")
    assert bundle.pack(tmp_path / "two/model.py") == data


def test_a_limit_names_the_biggest_contributors(tmp_path, monkeypatch):
    model = write(
        tmp_path, {"model.py": "import big", "big/a.py": "#" * 700, "big/b.py": "#" * 500}
    )
    monkeypatch.setattr(limits, "MAX_BUNDLE_BYTES", 1_000)
    with pytest.raises(LimitError, match=r"limit is 1,000 bytes; the biggest are big/ \(1,200 b"):
        bundle.pack(model)
    monkeypatch.setattr(limits, "MAX_BUNDLE_FILES", 2)
    with pytest.raises(LimitError, match=r"3 files, and the limit is 2; the biggest are big/ \(2"):
        bundle.pack(model)


@pytest.mark.parametrize(
    "name", ["../x.py", "a/../../x.py", "{root}/x.py", "C:/x.py", "a\\..\\x.py", ".", "x" * 300]
)
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, name):
    data = zipped(("model.py", ""), (name.format(root=tmp_path), "x"))
    with pytest.raises(SpecError, match="the bundle's entry"):
        bundle.check(data)
    with pytest.raises(SpecError, match="the bundle's entry"):
        bundle.unpack(data, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_link_in_the_bundle_is_refused():
    link = zipfile.ZipInfo("up")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(SpecError, match="'up' is a link"):
        bundle.check(zipped((link, "..")))


def test_a_link_already_in_the_folder_is_not_followed(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/up").symlink_to(tmp_path)
    with pytest.raises(SpecError, match="through the link"):
        bundle.unpack(zipped(("up/x.py", "")), tmp_path / "out")
    assert not (tmp_path / "x.py").exists()


def test_one_name_cannot_be_both_file_and_folder():
    with pytest.raises(SpecError, match="the name 'a' twice"):
        bundle.check(zipped(("a", ""), ("a.py", ""), ("a/b.py", "")))


def test_zip_bombs_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUNDLE_BYTES", 10_000)
    monkeypatch.setattr(limits, "MAX_BUNDLE_FILES", 3)
    honest = zipped(("a.py", bytes(1_000_000)))
    with pytest.raises(LimitError, match=r"unpacks to 1\.0 MB"):
        bundle.check(honest)
    with pytest.raises(SpecError, match="not a valid zip"):
        bundle.check(honest.replace(struct.pack("<I", 1_000_000), struct.pack("<I", 10)))
    with pytest.raises(SpecError, match="other than deflate"):
        bundle.check(zipped(("a.py", "x"), method=zipfile.ZIP_BZIP2))
    with pytest.raises(LimitError, match="more than 3 files"):
        bundle.check(zipped(*((name, "") for name in "abcd")))


def test_damage_anywhere_is_refused_in_our_own_terms():
    data = zipped(("model.py", "width = 128\n" * 4))
    refused = 0
    for index in range(len(data)):
        try:
            bundle.check(data[:index] + bytes([data[index] ^ 0xFF]) + data[index + 1 :])
        except (SpecError, LimitError):
            refused += 1
    assert refused > len(data) / 2
