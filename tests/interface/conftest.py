import sys
from pathlib import Path

import pytest

from loopwright.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", None)  # which `main` replaces
    Path("größe 1.py").write_text(
        "print('loading')\ndef squares(x):\n    return (x * x).sum(0)\nbad = lambda x: x.sort()"
    )

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["loopwright", *arguments])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run
