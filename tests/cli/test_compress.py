import gzip
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from jaxlm.io import outputs
from tests.cli.running import run
from tests.models import TEXT


@pytest.fixture(autouse=True)
def byte_model(folder):
    shutil.copyfile(Path(__file__).parent.parent / "stored/bytes-v1.jaxlm", "bytes")


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbfa cat\r\nsat", gzip.compress(b"a", mtime=0)])
def test_bytes_are_taken_as_they_are(data):
    Path("in.gz").write_bytes(data)
    [packed] = run("compress", "bytes", "in.gz", "--out", "packed", "--json").rows
    [restored] = run("decompress", "bytes", "packed", "--out", "out.gz", "--json").rows
    assert Path("out.gz").read_bytes() == data
    size = Path("packed").stat().st_size
    assert restored == packed | {"file": "out.gz"}
    assert (packed["bytes"], packed["compressed_bytes"]) == (len(data), size)
    assert packed["bits_per_byte"] == (8 * size / len(data) if data else None)


def test_stdin_and_force():
    Path("packed").write_text("old")
    assert run("compress", "bytes", "-", "--out", "packed", "--force", stdin="a cat").status == 0
    assert run("decompress", "bytes", "packed", "--out", "text", "--force").status == 0
    assert Path("text").read_text() == "a cat"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compress bytes model --out text", "--force"),
        ("compress bytes text --out text --force", "would overwrite text"),
        ("compress bytes text --out bytes --force", "would overwrite bytes"),
        ("compress bytes text --out no/packed", "Cannot write"),
        ("compress bytes missing --out packed", "Cannot read missing"),
        ("compress bytes . --out packed", "Cannot read ."),
        ("compress model text --out packed", "--unit byte"),
        ("decompress bytes model --out text --force", "not compressed by jaxlm"),
    ],
)
def test_refusals_lose_nothing(command, message, folder):
    done = run(*command.split())
    assert (done.status, done.out) == (1, "")
    assert message in done.err
    assert sorted(path.name for path in folder.iterdir()) == ["bytes", "model", "text"]
    assert Path("text").read_text() == TEXT


@pytest.mark.parametrize(
    ("given", "old", "expected"),
    [(0o600, None, 0o600), (0o440, None, 0o640), (0o777, None, 0o644), (0o600, 0o666, 0o600),
     (0o644, 0o600, 0o600)],
)  # fmt: skip
def test_the_output_is_no_more_readable_than_the_input(given, old, expected, request):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    for command, source, out in ("compress", "text", "packed"), ("decompress", "packed", "back"):
        os.chmod(source, given)
        if old:
            Path(out).touch()
            os.chmod(out, old)
        assert run(command, "bytes", source, "--out", out, "--force").status == 0
        assert os.stat(out).st_mode & 0o777 == expected


def test_another_group_gets_no_access_and_nobody_sees_an_unfinished_file():
    os.chmod("text", 0o640)
    mode, inode, device, links, user, group, *rest = os.stat("text")
    source = os.stat_result((mode, inode, device, links, user, group + 1, *rest))
    with outputs.replacing("packed", outputs.BYTES, source) as scratch:
        assert scratch.parent.stat().st_mode & 0o077 == 0
    assert os.stat("packed").st_mode & 0o077 == 0
