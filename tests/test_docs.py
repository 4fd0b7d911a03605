"""The examples in the docs run, in order, in an empty folder, and print what they show."""

import doctest
import re
import shlex
import shutil
from pathlib import Path

import pytest

import jaxlm
from tests import needs_subwords
from tests.cli.running import run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(pycon|console)\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch):
    if re.search("bpe|load_tokenizer", str(BLOCK.findall(page.read_text()))):
        needs_subwords()
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(jaxlm.__file__).parent / "data/names.txt", tmp_path)
    names = {}
    for language, block in BLOCK.findall(page.read_text()):
        if language == "pycon":
            test = doctest.DocTestParser().get_doctest(block, names, page.name, str(page), 0)
            result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(
                test, clear_globs=False
            )
            assert result.attempted
            assert not result.failed
            names = test.globs
            continue
        for command, shown in re.findall(r"^\$ jaxlm (.*)\n((?:[^$].*\n)*)", block, re.M):
            done = run(*shlex.split(command))
            assert done.status == 0, done.err
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown or "...", done.out, flags), done.out


def test_every_public_name_is_mentioned_outside_the_api_reference():
    manual = "".join(page.read_text() for page in PAGES if not page.name.startswith("api"))
    packages = jaxlm, jaxlm.ngram, jaxlm.neural, jaxlm.mixtures, jaxlm.suffixes, jaxlm.bench
    for name in (name for package in packages for name in package.__all__):
        assert re.search(rf"[`.]{name}\b", manual), name
