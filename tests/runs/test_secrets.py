"""No secret leaves the file, the variable or the setting that holds it."""

import contextlib
import functools
import hashlib
import http.server
import os
import shutil
import subprocess
import sys
import threading

import pytest
from helpers import assert_same_losses, cli

import workbench as wb
from workbench import urls

SECRET = "hunter2SECRET4567890abcdef"
CORPUS = b"to be or not to be, that is the question. " * 400
LOSS = """
import os
import my_keys
from workbench.lm.losses import cross_entropy

def loss(logits, targets):
    assert my_keys.KEY == os.environ["MY_TOKEN"]
    return cross_entropy(logits, targets)
"""
REPORT = """
import workbench as wb
config = wb.load_config("tiny", {"train.loss": "my_loss.py:loss", "data.url": URL, "data.sha256": "0" * 64})
report = wb.audit(*wb.train_step(config, "fsdp=1"))
report.save("written/report.json")
report.save("written/report.html")
run = wb.Run.open("written/fork")
run.export("written/export")
print(config, report, run, run.config, run.events().to_string())
"""


@contextlib.contextmanager
def serving(folder):
    """Yields the URL of a corpus on loopback, with a password and a signature."""
    folder.mkdir()
    (folder / "corpus.txt").write_bytes(CORPUS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://reader:{SECRET}@127.0.0.1:{server.server_port}/corpus.txt?signature={SECRET}"
        server.shutdown()


def files_with(secret, folder):
    paths = list(folder.rglob("*"))
    assert paths
    return [path for path in paths if secret in str(path) or path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.thorough
def test_a_planted_secret_is_in_no_byte_that_is_written_or_printed(tmp_path):
    (tmp_path / "my_keys.py").write_text(f"KEY = {SECRET!r}")
    (tmp_path / "my_loss.py").write_text(LOSS)
    written = tmp_path / "written"
    environment = os.environ | {"MY_TOKEN": SECRET, "WORKBENCH_CACHE": str(written / "cache")}
    printed = []

    def command(*arguments, code=0):
        result = cli(*arguments, check=False, cwd=tmp_path, env=environment)
        printed.append(result.stdout + result.stderr)
        assert result.returncode == code, printed[-1]
        return printed[-1]

    with serving(tmp_path / "served") as url:
        data = [f"data.url={url}", f"data.sha256={hashlib.sha256(CORPUS).hexdigest()}"]
        settings = [*data, "train.loss=my_loss.py:loss", "train.steps=4", "checkpoint.every=2"]
        command("train", "tiny", "written/run", *settings, f"checkpoint.remote={written}/mirror", "--processes=1")
        command("fork", "written/run", "written/fork", "train.steps=6")
        command("resume", "written/fork", "--devices=1")
        same_file = url.replace("/corpus", "/./corpus")
        command("sweep", "tiny", "written/sweep", *settings[1:], f"data.url={url},{same_file}", "--devices=1")

        (tmp_path / "my_keys.py").rename(tmp_path / "elsewhere")
        lacks = command("fetch", written / "mirror", "written/fetched", "--step=2")
        assert "my_keys.py, which is not on this machine" in lacks and "data.url" in lacks
        (tmp_path / "elsewhere").rename(tmp_path / "my_keys.py")
        assert "data.url" in command("resume", "written/fetched", "--devices=1", code=1)
        command("train", "written/fetched/config.yaml", "written/fetched", data[0], "--devices=1")

        command("train", "tiny", "written/no", data[0], f"data.sha256={'0' * 64}", code=1)
        command("train", "tiny", "written/no", f"data.url={url.replace('corpus', 'absent')}", data[1], code=1)
        for key in ("data.path", "data.tokenizer", "model.pretrained", "checkpoint.remote", "train.options.source"):
            command("train", "tiny", "written/no", f"{key}={url}", code=1)
        command("fetch", url, "written/no", code=1)

    script = [sys.executable, "-c", f"URL = {url!r}{REPORT}"]
    printed.append(subprocess.check_output(script, cwd=tmp_path, env=environment, stderr=subprocess.STDOUT, text=True))
    assert [text for text in printed if SECRET in text] == [] and files_with(SECRET, written) == []
    assert files_with("assert my_keys.KEY", written / "mirror"), "the file that the config names is mirrored"
    assert_same_losses(wb.Run.open(written / "fetched"), wb.Run.open(written / "run"))


def test_an_imported_file_is_checked_for_edits_but_only_by_the_task_that_imports_it(tmp_path):
    import bowl

    (tmp_path / "my_keys.py").write_text(f"KEY = {SECRET!r}")
    shutil.copy(bowl.__file__, tmp_path / "second.py")
    (tmp_path / "first.py").write_text((tmp_path / "second.py").read_text() + "\nimport my_keys\n")
    runs = {}
    for name in ("first", "second"):
        config = wb.load_config("tiny", {"train.task": f"{tmp_path / name}.py:build", "train.steps": 4})
        runs[name] = wb.Run.create(tmp_path / "runs" / name, config)
        runs[name].train(until=2, devices=1, progress=False)
    assert not files_with(SECRET, tmp_path / "runs") and not files_with("my_keys", tmp_path / "runs/second")
    (tmp_path / "my_keys.py").write_text("KEY = 'another'")
    with pytest.warns(UserWarning, match="my_keys.py changed since the run last trained"):
        runs["first"].train(devices=1, progress=False)


@pytest.mark.parametrize(
    "text, shown",
    [
        ("https://me:pa/ss@host/a.txt", "https://***@host/a.txt"),
        ("see https://token@host:8080/a, then", "see https://***@host:8080/a, then"),
        ("('s3://bucket/a?X-Amz-Signature=abc&b=c')", "('s3://bucket/a?***')"),
        ("/home/me/https:/me:pass@host/a", "/home/me/https:/***@host/a"),
        ("https://host:8080/@scope/a.txt", "https://host:8080/@scope/a.txt"),
        ("file:///data/what?.txt", "file:///data/what?.txt"),
    ],
)
def test_urls_are_shown_without_their_secrets(text, shown):
    assert urls.hide_secrets(text) == shown and urls.holds_secret(text) == (text != shown)
