"""Which of a project's files travel, and how they arrive."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rainband import LimitError, RunInfo, RunSpec, SpecError
from rainband.calls.out_folder import OutFolder
from rainband.calls.submission import Submission
from rainband.job import bundle
from rainband.spec import limits
from rainband.spec.code import Project, place_in_bundle
from rainband.trainer.code import workplace

pytestmark = pytest.mark.filterwarnings("ignore:left out as")
SCRIPT = "scripts/fit.py"
PRIVATE = "-----BEGIN " + "PRIVATE KEY-----\\nMIIEvQIBADANBg"


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "project", {SCRIPT: "import rainband\nrainband.prepare()\n"})
    return tmp_path / "project"


def write(folder, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "x")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def submission(root, **keys):
    return Submission.prepare(RunSpec(script=root / SCRIPT, project={"root": root, **keys}))


def travelling(root, **keys):
    return set(bundle.sizes(submission(root, **keys).bundle)) - {SCRIPT}


def test_git_rules_come_from_the_repositorys_top_down_and_the_nearest_wins(root):
    write(root.parent, {".git/info/exclude": "*.tmp", ".gitignore": "*.log\n/project/out\n/a.txt"})
    write(root, {".gitignore": "data/*\n!data/small\nscripts/", "b/.gitignore": "!*.log\n!c/"})
    write(
        root, ["a.txt", "a.log", "a.tmp", "out/a", "b/b.log", "b/c/c.tmp", "data/a", "data/small"]
    )
    write(root, ["module/.git", "module/m.log"])
    assert travelling(root) == {"a.txt", "b/b.log", "data/small", "module/m.log"}


@pytest.mark.parametrize("above", [{".gitignore": "*"}, {".gitignore": "*", ".git/HEAD": ""}])
def test_rules_above_count_only_in_a_repository_that_the_project_is_part_of(root, above):
    write(root.parent, above)
    write(root, ["a.txt"])
    assert travelling(root) == {"a.txt"}


def test_a_project_in_an_ignored_folder_keeps_the_other_rules(root):
    write(root.parent, {".gitignore": "project/\nnotes.txt", ".git/HEAD": ""})
    write(root, ["a.txt", "notes.txt"])
    assert travelling(root) == {"a.txt"}


def test_a_link_does_not_carry_a_secret(root):
    write(root, [".env", ".aws/credentials", "hf.token", "secrets/db"])
    links = {"env": ".env", "aws": ".aws", "plain.txt": "hf.token", "db": "secrets/db"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert travelling(root) == set()


def test_a_worktree_has_its_repositorys_rules(root):
    git = {"main/.git/info/exclude": "a", "main/.git/worktrees/w/commondir": "../..\n"}
    write(root.parent, git)
    write(root, {".git": "gitdir: ../main/.git/worktrees/w\n", "a": "", "b": ""})
    assert travelling(root) == {"b"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ignore_file_from_windows_reads_like_a_clean_one(root, encoding):
    write(root, {".gitignore": "é.txt\r\n[z-a]\r\ndata/ \r\n".encode(encoding)})
    write(root, ["é.txt", "data/a", "kept"])
    assert travelling(root) == {"kept"}


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("a[[:punct:]]b", "a-b"), ("caf?", "café"), ("[éè]", "è"), ("a\t", "a"), ("\\#a\\ ", "#a ")],
)
def test_a_pattern_means_the_same_to_git_and_to_exclude(root, pattern, name):
    write(root, [name, "kept"])
    assert travelling(root, exclude=pattern) == {"kept"}
    write(root, {".gitignore": f"[unclosed\n{pattern}\n"})
    assert travelling(root) == {"kept"}


@pytest.mark.parametrize(("typed", "stored"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_an_accent_matches_however_it_is_stored(root, typed, stored):
    write(root, {".gitignore": typed, f"{stored}/a": "", f"{stored}/b": ""})
    assert travelling(root) == set()
    assert travelling(root, include=f"{typed}/a") == {f"{stored}/a"}


def test_the_repositorys_own_excludes_beat_a_global_file_that_is_only_for_it(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent))
    settings = {".gitconfig": '[includeIf "gitdir:project/"]\npath = more'}
    write(root.parent, settings | {"more": "[core]\nexcludesFile = ~/mine", "mine": "a\n!b"})
    subprocess.run(["git", "init", "-q", root], check=True)
    write(root, {".git/info/exclude": "b", "a": "", "b": "", "kept": ""})
    assert travelling(root) == {"kept"}


def test_secrets_and_environments_stay_unless_they_are_named(root):
    write(root, [".env", "id_rsa", "a.key", "token", "env/pyvenv.cfg", "__pycache__/a.pyc"])
    write(root, {"account.json": f'{{"key": "{PRIVATE}"}}', "ca.pem": "public", "out/.gitkeep": ""})
    harmless = {"ca.pem", "out/.gitkeep"}
    assert travelling(root) == travelling(root, include=["*", "**/*"]) == harmless
    assert travelling(root, include=[".env", "a.key"]) == harmless | {".env", "a.key"}


def test_secrets_are_told_from_a_models_files_by_name_or_by_content(root):
    secrets = [
        *("prod.env", "secrets.yaml", "credentials", "credentials.json", "kaggle.json"),
        *("hf_token.txt", "kubeconfig", "Secrets.prod.yml", "client_secret_12-ab.apps.json"),
        *("service-account.json", "ada_accessKeys.csv", "credentials (1).json", "api_key.txt"),
        *("secrets.toml.bak", "terraform.tfstate", "kubeconfig-dev.yaml", "secrets/db", "_netrc"),
    ]
    harmless = {
        *("tokenizer.json", "tokens.txt", "special_tokens_map.json", "token_counts.csv"),
        *("secret_santa.csv", "env.yaml", "environment.yml", "kaggle.csv", "token_01.npy"),
        *("credentials.py", "credentials.md", "lib/credentials/__init__.py", "envs/prod.yaml"),
    }
    write(root, [*secrets, *harmless])
    write(root, {"run.sh": f"export HF=hf_{'a' * 34}", "k.yaml": f"client-key-data: {'A' * 60}"})
    assert travelling(root) == harmless


def test_the_user_hears_of_a_secret_that_stays_and_can_send_or_silence_it(root):
    write(root, {".gitignore": "b.env", "a.env": "", "b.env": "", "c.env": "", "d.env": ""})
    with pytest.warns(UserWarning, match=r"left out as secrets: a\.env\. Name .*project\.include"):
        assert travelling(root, include="c.env", exclude="d.env") == {"c.env"}


def test_gits_global_file_counts_wherever_the_settings_put_it(root, tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    write(tmp_path, {"git/ignore": "*.txt", "elsewhere": "/b[[:digit:]].md"})
    write(root, {"a.txt": "", "b1.md": "", "kept.txt": "", ".gitignore": "!kept.txt"})
    assert travelling(root) == {"b1.md", "kept.txt"}
    subprocess.run(["git", "init", "-q", root], check=True)
    assert travelling(root) == {"b1.md", "kept.txt"}
    write(
        tmp_path,
        {".gitconfig": "[include]\npath = more", "more": "[core]\nexcludesFile = ~/elsewhere"},
    )
    assert travelling(root) == {"a.txt", "kept.txt"}
    monkeypatch.setenv("PATH", "")
    assert travelling(root) == {"b1.md", "kept.txt"}


def test_without_a_project_private_code_travels_only_if_the_imports_lead_to_it(tmp_path):
    wanted = {
        "fit.py": "import rainband, nets\nfrom generated import tables\nrainband.prepare()",
        "deploy.py": "import local_settings",
        "nets/__init__.py": "from ._version import VERSION",
        "nets/_version.py": "import credentials",
        "nets/by_name.py": "",
        "credentials.py": "",
        "generated/tables.py": "",
    }
    ignored = ["generated/other.py", "local_settings.py", "nets/mine.py"]
    secret = {"my_secrets.py": "", "upload.py": f"login('hf_{'a' * 34}')"}
    write(tmp_path, wanted | secret | dict.fromkeys(ignored, "import tools") | {"tools/a.py": ""})
    write(
        tmp_path, {".gitignore": "local_*\ngenerated/\n_version.py", "nets/.gitignore": "mine.py"}
    )
    with pytest.warns(UserWarning, match=r"local_settings\.py.*import it by name in fit\.py"):
        packed = Submission.prepare(RunSpec(script=tmp_path / "fit.py"))
    assert set(bundle.sizes(packed.bundle)) == set(wanted)
    reasons = dict.fromkeys(ignored, "git ignores it")
    assert packed.left_out == reasons | dict.fromkeys(secret, "it looks like a secret")


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"include": "data/"}, {"a.csv", "data/a.csv", "data/deep/b.csv"}),
        ({"include": "./data/*.csv"}, {"a.csv", "data/a.csv"}),
        ({"include": "**/b.csv"}, {"a.csv", "data/deep/b.csv"}),
        ({"include": "data", "exclude": "deep"}, {"a.csv", "data/a.csv"}),
        ({"include": "data/deep/b.csv", "exclude": ["*.csv", "data/"]}, {"data/deep/b.csv"}),
        ({"exclude": "*"}, set()),
    ],
)
def test_include_and_exclude_override(root, keys, names):
    write(root, {".gitignore": "data/"})
    write(root, ["a.csv", "data/a.csv", "data/deep/b.csv", "data/id_rsa", ".cache/b.csv"])
    assert travelling(root, **keys) == names


def test_an_ignored_folder_is_not_entered_and_a_vain_include_is_remarked(root, monkeypatch):
    write(root, {".gitignore": "data/", "data/a.csv": "x"})
    entered, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: entered.append(path) or scandir(path))
    with pytest.warns(UserWarning, match=r"include has \*.csv, which matches nothing"):
        assert submission(root, include="*.csv").left_out["data/"] == "git ignores it"
    assert entered == [root, root / "scripts"]


@pytest.mark.parametrize("out", ["runs/first", "."])
def test_earlier_results_do_not_change_the_bundle(root, out):
    write(root, {"report/summary.json": '{"mine": 1}'})
    before = submission(root).bundle
    write(root / out, ["model.safetensors", "metrics.jsonl", "files/sample.txt"])
    OutFolder(root / out).write_summary(RunInfo(id="a", name="a", state="completed"))
    write(root, ["runs/fit/files/sample.txt"])
    write(root, {"state/rainband.db": "", "search/trials.csv": "rank,trial,state,seed"})
    assert submission(root).bundle == before
    assert travelling(root) == {"report/summary.json"}


def test_links_arrive_as_copies_and_programs_as_programs(root, tmp_path):
    write(tmp_path, ["outside/a", "project/tool.sh"])
    (root / "tool.sh").chmod(0o755)
    for name, target in {"copy": SCRIPT, "out": "../outside", "up": ".", "no": "no"}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    assert travelling(root) == {"copy", "tool.sh"}
    assert "out/a" in travelling(root, include="out")
    bundle.unpack(submission(root).bundle, there := tmp_path / "there")
    assert (there / "copy").read_text() == (root / SCRIPT).read_text()
    assert [os.access(there / name, os.X_OK) for name in ("tool.sh", "copy")] == [True, False]


@pytest.mark.parametrize("name", ["a\\b", os.fsdecode(b"\xff")])
def test_a_name_that_cannot_travel_is_an_error_with_a_way_out(root, name):
    write(root, [f"odd/{name}"])
    with pytest.raises(SpecError, match=r"rename it, or list it in project\.exclude"):
        submission(root)
    assert travelling(root, exclude="odd") == set()


def test_over_the_limit_the_largest_files_are_named(root, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUNDLE_BYTES", 1_000)
    write(root, {"data/a.bin": "x" * 600, "data/b.bin": "x" * 700})
    with pytest.raises(LimitError, match=r"data/b.bin \(700 bytes\), data/a.bin .*project.exclude"):
        submission(root)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"include": "!a"}, "list it in project.exclude"),
        ({"exclude": "data\\raw"}, "forward slashes"),
        ({"python_path": "../lib"}, "folders inside the project"),
        ({"root": "/nowhere"}, "there is no folder"),
        ({"root": Path(__file__).parent}, "does not hold"),
    ],
)
def test_a_bad_project_is_refused(root, keys, message):
    with pytest.raises(SpecError, match=message):
        Submission.prepare(RunSpec(script=root / SCRIPT, project={"root": root} | keys))


@pytest.mark.parametrize("root", ["C:/", "C:/my work", "//host/share/work", "/"])
def test_the_codes_place_follows_from_any_clients_paths(root):
    code = f"{root.removesuffix('/')}/{SCRIPT}"
    assert str(place_in_bundle(code, Project(root=root))) == SCRIPT
    assert str(place_in_bundle(code, None)) == "fit.py"


def test_a_trainer_works_and_imports_in_a_project_only(root, monkeypatch):
    write(root, ["src/a.py"])
    monkeypatch.chdir(root.parent)
    monkeypatch.setenv("PWD", str(root.parent))
    monkeypatch.setattr(sys, "path", [])
    assert workplace.enter(root, RunSpec(script=f"/home/{SCRIPT}")) == root / "fit.py"
    assert (Path.cwd(), sys.path) == (root.parent, [])
    assert workplace.enter(root, RunSpec(script=f"/home/{SCRIPT}", project="/home")).is_file()
    assert (Path.cwd(), sys.path) == (root, [str(root), str(root / "src")])


@pytest.mark.parametrize(
    ("error", "project", "advice"),
    [
        (ModuleNotFoundError(name="absent"), None, "list it in requires"),
        (ModuleNotFoundError(name="json.absent"), None, "json has no json.absent"),
        (ModuleNotFoundError(name="fit"), "/home", "folder scripts; list that in project.python"),
        (FileNotFoundError(2, "", "a.yaml"), None, "a.yaml did not travel: only Python files"),
        (FileNotFoundError(2, "", "fit.py"), "/home", "fit.py did travel, but the trainer's work"),
        (FileNotFoundError("No 'fit.py'."), "/home", "fit.py did travel"),
        (FileNotFoundError(2, "", "data/a"), "/home", "list it in project.include"),
        (FileNotFoundError(2, "", "../a"), "/home", "outside the project"),
        (FileNotFoundError(2, "", "."), "/home", "did not travel"),
        (FileNotFoundError("a.txt not found."), "/home", "did not travel"),
        (FileNotFoundError(2, "", "/mnt/a"), "/home", ""),
        (KeyError("a"), "/home", ""),
    ],
)
def test_what_did_not_travel_comes_with_advice(root, error, project, advice):
    hint = workplace.hint(error, root, RunSpec(script=f"/home/{SCRIPT}", project=project))
    assert advice in hint
    assert bool(hint) == bool(advice)
