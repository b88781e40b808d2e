"""A real S3 server on loopback: SeaweedFS, which `make test` installs."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mtf_bert.storage import files
from tests.support.processes import free_addresses

BUCKET = "s3://bucket"
NO_CLOUD = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": "not-a-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
}
"""With these, no client asks a metadata address, or any machine but this one."""
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def _wait_until_writable(server):
    import s3fs

    system, deadline = s3fs.S3FileSystem(skip_instance_cache=True), time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(Exception):
            system.makedirs(BUCKET, exist_ok=True)
            return system.pipe_file(f"{BUCKET}/ready", bytes(1 << 16))
        time.sleep(0.3)
    pytest.fail("SeaweedFS did not start")


@contextlib.contextmanager
def serving(folder):
    """Points this process, and those that it starts, at a new server."""
    program = shutil.which("weed", path=f"{Path(sys.prefix, 's3/bin')}{os.pathsep}{os.environ['PATH']}")
    if not (program and importlib.util.find_spec("s3fs")):
        pytest.skip("needs the extra `s3`, and SeaweedFS, which `make test` installs with micromamba")
    import s3fs

    addresses = free_addresses(len(_PORTS))
    flags = [f"-{name}={address.partition(':')[2]}" for name, address in zip(_PORTS, addresses, strict=True)]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0", "-s3"]
    flags += [f"-dir={folder}", "-volume.max=0", "-master.volumeSizeLimitMB=1024", "-master.raftHashicorp"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (NO_CLOUD | {"AWS_ENDPOINT_URL": f"http://{addresses[0]}"}).items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = subprocess.Popen([program, "server", *flags], cwd=folder, **quiet)
        try:
            _wait_until_writable(server)
            yield
        finally:
            server.kill()
            server.wait()


def upload(folder, url):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            files.write(f"{url}/{path.relative_to(folder)}", path.read_bytes())
    return url


def download(url, folder):
    return shutil.move(files.local_copy(url), folder)
