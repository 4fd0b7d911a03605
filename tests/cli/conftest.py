import pytest

import jaxlm
from tests.models import TEXT, TOKENIZER, build


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with the files `text` and `model`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    jaxlm.TextModel(build("kneser-ney"), TOKENIZER).save("model")
    return tmp_path
