import re
from contextlib import closing

import pytest

from rainband.cli import main
from tests.support.stage import Stage


@pytest.fixture
def stage(tmp_path, monkeypatch):
    with closing(Stage(tmp_path / "state")) as stage:
        monkeypatch.setenv("RAINBAND_ADDRESS", stage.address)
        monkeypatch.setenv("RAINBAND_TOKEN", "token")
        yield stage


@pytest.fixture
def cli(capsys):
    def cli(arguments):
        with pytest.raises(SystemExit) as exit_:
            main(arguments.split())
        out, err = capsys.readouterr()
        assert exit_.value.code == 0, err
        assert not re.search("[\x07\x1b]", out)
        return out

    return cli
