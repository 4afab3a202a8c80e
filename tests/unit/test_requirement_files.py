"""`requires` from a project's files, and the forms of `env` and `secrets`."""

import pytest

from rainband import RunSpec, SpecError
from rainband.job.requirements import to_install
from rainband.job.secrets import Mask
from rainband.spec import load_spec
from rainband.v1.run_pb2 import Failure

FROZEN = """\
# made by pip-compile
--extra-index-url https://download.example/cu121
-r more/base.txt
peft==0.17.0 \\
    --hash=sha256:00 \\
    --hash=sha256:11
    # via -r requirements.in
torch==2.4.0+cu121
torchvision==0.19.0
nvidia-cudnn-cu12==9.1.0.70
nvidia-cublas==13.1.0.3
-e .
-e git+https://git.example/tool.git@v1#egg=tool
tomli; python_version < "3.11"  # a remark
"""


@pytest.fixture
def requires(tmp_path):
    (tmp_path / "model.py").touch()
    return lambda **keys: load_spec(tmp_path / "model.py", {"project": tmp_path} | keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_frozen_list_leaves_the_workers_torch_alone(requires, tmp_path, encoding, newline):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/base.txt").write_text("einops\n-r ../requirements.txt")
    (tmp_path / "requirements.txt").write_text(FROZEN, encoding, newline=newline)
    assert requires().requires == [
        *("einops", "peft==0.17.0", "torchvision", "tool @ git+https://git.example/tool.git@v1"),
        'tomli; python_version < "3.11"',
    ]
    assert requires().env == {"UV_EXTRA_INDEX_URL": "https://download.example/cu121"}


def test_the_specs_own_list_goes_first_and_may_name_files(requires, tmp_path):
    assert requires().requires is None
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["timm>=1", "torch"]')
    assert requires().requires == ["timm>=1"]
    assert requires(requires=[]).requires == []
    assert requires(requires=["peft", tmp_path / "pyproject.toml"]).requires == ["peft", "timm>=1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("peft=0.17", "requirements.txt: 'peft=0.17' is not a requirement"),
        ("-r absent.txt", "absent.txt: there is no such file"),
        ("-i https://ada:hunter2@index.example", "has a password"),
        ("tool @ git+https://hunter2@git.example/tool.git@v1", "has a password or a token"),
        ("tool @ https://${USER}:hunter2@host.example/tool.whl", "has a password"),
        ("-f wheels", "-f wheels is a path on this machine"),
    ],
)
def test_a_mistake_names_its_file(requires, tmp_path, line, message):
    (tmp_path / "requirements.txt").write_text(line)
    with pytest.raises(SpecError) as refusal:
        requires()
    assert message in str(refusal.value).replace('"', "'")
    assert "hunter2" not in str(refusal.value)


def test_a_url_may_hold_only_the_name_of_a_secret(requires):
    urls = ["a @ https://${TOKEN}@host.example/a.whl", "b @ git+ssh://git@host.example/b.git"]
    assert requires(requires=urls).requires == urls
    with pytest.raises(SpecError, match="a URL in requires has a password or a token"):
        requires(requires=["a @ https://hunter2@host.example/a.whl"])


def test_a_package_from_a_url_is_installed_even_over_the_workers_own():
    wanted = ["peft @ https://host.example/peft.whl"]
    assert to_install(wanted, {"peft": "0.17"}, "3.12.0") == wanted
    assert to_install(["peft"], {"peft": "0.17"}, "3.12.0") == []


def test_variables_become_text():
    spec = RunSpec(model="model.py", env={"A": 1, "B": True, "C": "", "D": None})
    assert spec.replace({"env.E": "x"}).env == {"A": "1", "B": "true", "C": "", "E": "x"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": {"A": 1.1}}, "A must be text"),
        ({"env": {"A B": "x"}}, "not a variable's name"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "Rainband sets CUDA_VISIBLE_DEVICES"),
        ({"secrets": ["RAINBAND_TOKEN"]}, "Rainband sets RAINBAND_TOKEN"),
        ({"secrets": {"A": "hunter2"}}, "takes only names"),
        ({"secrets": ["A"], "env": {"A": "x"}}, "both in env and in secrets"),
    ],
)
def test_a_variable_that_cannot_be_meant_is_refused(keys, message):
    with pytest.raises(SpecError, match=message) as refusal:
        RunSpec(model="model.py", **keys)
    assert "hunter2" not in str(refusal.value)


def test_each_line_of_a_secret_is_hidden():
    mask = Mask({"KEY": '{\n  "private": "0123456789"\n}'})
    assert mask.over('  "private": "0123456789"') == "  [secret KEY]"
    assert mask.over("{ }") == "{ }"


@pytest.mark.parametrize("value", ["QQQQQQQQZZZZZZZZ", "QQQQ QQQQ ZZZZ ZZZZ"])
def test_a_long_error_is_never_cut_within_a_secret(value):
    for shift in range(len(value) + 1):
        text = "x" * shift + value * 5_000
        Mask({"KEY": value}).hide_in(failure := Failure(message=text, traceback=text))
        for shown in (failure.message, failure.traceback):
            assert "[secret KEY]" in shown
            assert len(shown) < 25_000
            assert not {"Q", "Z"} & set(shown)
