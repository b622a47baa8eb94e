"""The mirror on a real S3 server. The server and every client are on a host that has no route to anywhere."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import assert_same_losses, eventually, tool, uninterrupted
from hosts import Host, require

import workbench as wb
from workbench.runs.mirror.uploads import describe_mirror, mirrored_step

pytestmark = pytest.mark.system

URL = "s3://bucket/run"
KEY = "dummy-access-key"
SECRET = "dummy-secret-key"
# Not the usual ports, since the server also makes sockets in /tmp that are named after them.
PORTS = {"master": 8701, "volume": 8702, "filer": 8703, "s3": 8704}
WORKBENCH = (sys.executable, "-m", "workbench")

MAKE_BUCKET = """
import s3fs, time
for _ in range(100):
    try:
        store = s3fs.S3FileSystem(skip_instance_cache=True)
        store.mkdirs("bucket", exist_ok=True)
        store.pipe_file("bucket/probe", b"ready")
        break
    except Exception:
        time.sleep(0.3)
"""
KILLED_WHILE_UPLOADING = """
import os, pathlib, signal
from workbench import cli
from workbench.runs.mirror.layout import Mirror
put = Mirror.put
def put_and_die(self, upload, source, shared=False):
    piece = put(self, upload, source, shared)
    if isinstance(source, pathlib.Path) and "checkpoints" in source.parts:
        os.kill(os.getpid(), signal.SIGKILL)
    return piece
Mirror.put = put_and_die
cli.main()
"""
FLIP_A_BIT = """
import s3fs
store = s3fs.S3FileSystem()
path = max((path for path in store.find("bucket/run/uploads") if "step20-" in path), key=store.size)
good = store.cat_file(path)
store.pipe_file(path, good[:-1] + bytes([good[-1] ^ 1]))
"""
CLAIM_TWICE = """
from workbench.runs.mirror.layout import Claim
from workbench.runs.mirror.layout import Mirror
mirror = Mirror("s3://bucket/contested")
print(mirror.take(Claim(1, "run", "first")), mirror.take(Claim(1, "run", "second")), mirror.claim().token)
"""


def start_server(host, folder):
    (folder / "server").mkdir(exist_ok=True)
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = "-ip=127.0.0.1 -dir=server -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=32"
    options += " -master.raftHashicorp -s3 -s3.config=s3.json -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
    ports = [f"-{part}.port={port}" for part, port in PORTS.items()]
    return host.start(tool("weed"), "server", *options.split(), *ports)


@pytest.fixture(autouse=True)
def no_socket_left_behind():
    yield
    for part, port in PORTS.items():
        Path(f"/tmp/seaweedfs-{part}-grpc-{port + 10000}.sock").unlink(missing_ok=True)


def test_a_run_survives_the_loss_of_its_machine(tmp_path):
    require()
    with Host("rented", {"rented": "127.0.0.1"}, tmp_path) as host:
        inherited = {name: value for name, value in host.environment.items() if not name.startswith(("AWS", "FSSPEC"))}
        host.environment = {name: value for name, value in inherited.items() if not name.lower().endswith("_proxy")}
        host.environment |= {
            "HOME": str(tmp_path),
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": "http://127.0.0.1:8704",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # so that the client reports a stopped server sooner
        }
        server = start_server(host, tmp_path)
        reference = uninterrupted()
        host.run(sys.executable, "-c", MAKE_BUCKET)
        assert host.run(sys.executable, "-c", CLAIM_TWICE) == "True False first"

        settings = (f"checkpoint.remote={URL}", "checkpoint.every=10")
        assert host.start(*WORKBENCH, "train", "tiny", "lost", *settings, "--devices=2", "--until=20").wait(300) == 0
        assert f"Step 20 is mirrored at {URL}." in host.log.read_text()
        assert host.start(sys.executable, "-c", KILLED_WHILE_UPLOADING, "resume", "lost").wait(300) == -signal.SIGKILL
        assert wb.Run.open(tmp_path / "lost").checkpoints[-1] >= 30
        shutil.rmtree(tmp_path / "lost")
        assert json.loads(host.run(*WORKBENCH, "fetch", URL, "looked-at", "--json"))["checkpoints"] == [20]

        wrong = host.start(*WORKBENCH, "fetch", URL, "refused", AWS_SECRET_ACCESS_KEY=f"{SECRET}-mistyped")
        assert wrong.wait(120) == 1
        assert f"Cannot list {URL} (PermissionError" in host.log.read_text()
        host.run(sys.executable, "-c", FLIP_A_BIT)
        assert host.start(*WORKBENCH, "fetch", URL, "run").wait(120) == 0
        assert "step 20 is damaged" in host.log.read_text()
        run = wb.Run.open(tmp_path / "run")
        assert run.checkpoints == [10]

        server.kill()
        server.wait()
        trainer = host.start(*WORKBENCH, "resume", "run", "--devices=4")
        eventually(lambda: run.status.state == "finished" and "Cannot" in describe_mirror(run.files), 300, 0.2)
        assert mirrored_step(run.files) == 10
        start_server(host, tmp_path)
        assert trainer.wait(200) == 0
        assert describe_mirror(run.files) == f"Step 60 is mirrored at {URL}."

        host.run(*WORKBENCH, "fetch", URL, "last")
        assert_same_losses(wb.Run.open(tmp_path / "last"), reference)
        assert wb.Run.open(tmp_path / "last").status.step == 60

    assert SECRET not in host.log.read_text()
    for file in (path for path in run.directory.rglob("*") if path.is_file()):
        assert SECRET.encode() not in file.read_bytes() and KEY.encode() not in file.read_bytes()
