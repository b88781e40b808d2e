"""One trainer at a time in a folder on S3."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtf_bert import UserError, pretrain
from mtf_bert.reporting.monitor import Monitor
from mtf_bert.storage import files, lease
from mtf_bert.storage.run_folder import RunFolder


@pytest.fixture(autouse=True)
def _short_leases(monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 3.0)


def test_a_second_trainer_is_kept_out_until_the_first_lets_go(inputs, bucket):
    first = lease.Lease(bucket)
    with pytest.raises(UserError, match="another run is training"):
        pretrain(**inputs, output_dir=bucket)
    first.close()
    assert files.names_in(bucket) == []
    lease.Lease(bucket).close()


def test_a_killed_holders_lease_goes_to_just_one_of_those_that_wait(bucket):
    script = f"import os; from mtf_bert.storage.lease import Lease; Lease({bucket!r}); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9 and files.names_in(bucket) == [".lease-1"]
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(lease.Lease, bucket) for _ in range(4)]
    (winner,) = (each.result() for each in attempts if not each.exception())
    assert [type(each.exception()) for each in attempts if each.exception()] == [UserError] * 3
    winner.close()
    assert files.names_in(bucket) == []


def test_a_holder_that_stalled_through_two_takeovers_has_lost_its_lease(bucket):
    stalled = lease.Lease(bucket)
    assert stalled.is_held()
    files.write(f"{bucket}/.lease-3", "another's")  # whose holder removed the second
    assert not stalled.is_held()
    stalled.close()


def test_a_trainer_that_has_lost_its_lease_saves_nothing_more(inputs, bucket, monkeypatch):
    record = Monitor.record_steps

    def record_then_lose_it(monitor, *arguments):
        record(monitor, *arguments)
        files.write(f"{bucket}/.lease-2", "another's")

    monkeypatch.setattr(Monitor, "record_steps", record_then_lose_it)
    with pytest.raises(UserError, match="another run has taken over"):
        pretrain(**inputs, output_dir=bucket, save_checkpoints_steps=2)
    assert RunFolder(bucket).saved_step() == 0 and files.read(f"{bucket}/.lease-2") == b"another's"
