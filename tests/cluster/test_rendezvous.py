"""Who is admitted to a job. Everything here is on loopback."""

import contextlib
import json
import os
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.cluster import rendezvous
from mtf_bert.cluster.signing import Unsigned, signed, verified
from mtf_bert.layout.addresses import split_address
from mtf_bert.layout.launchers import Rank
from tests.support.processes import free_addresses


@contextlib.contextmanager
def hosting(size=2, seconds=60, is_named=True):
    """Gives process 0's outcome to come, and what joins it."""
    (address,) = free_addresses(1)

    def join(index=1, folder="run", terms=(), size=size):
        return rendezvous.join(Rank(index, size, address), folder, dict(terms), 60)

    join.address = address
    with ThreadPoolExecutor() as pool:
        join.later = lambda *given, **more: pool.submit(join, *given, **more)
        outcome = pool.submit(rendezvous.host, Rank(0, size, address), "run", is_named, {}, seconds)
        while not (outcome.done() or [*Path("run").glob(".secret-*")]):
            time.sleep(0.01)
        yield outcome, join


def test_strangers_who_come_first_are_refused_and_the_job_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(rendezvous, "SECONDS_AFTER_A_REFUSAL", 0)
    with hosting() as (first, join):
        (secret,) = Path("run").iterdir()
        assert stat.S_IMODE(secret.stat().st_mode) == 0o600
        with pytest.raises(UserError, match=r"(?s)can't read process 0's secret in elsewhere.*same run folder"):
            join(folder="elsewhere", terms={"--seed": "3"})
        time.sleep(0.2)
        for line in (b"GET / HTTP/1.0\n", b"\xff" * 99, None):
            with socket.create_connection(split_address(join.address)) as stranger, stranger.makefile("rb") as lines:
                invitation = json.loads(lines.readline())
                claim = {"index": 1, "size": 2, "terms": {}, "machine": {"host": "x"}, "nonce": "a"}
                stranger.sendall(line or signed(b"a guess", invitation["nonce"], claim).encode())
                stranger.shutdown(socket.SHUT_WR)
                assert invitation.keys() == {"secret", "nonce"} and lines.read() == b""
        assert join() == first.result() and first.result().service.startswith("127.0.0.1:")
    assert "refused a process at 127.0.0.1" in capsys.readouterr().err and os.listdir() == []


def test_processes_that_do_not_share_the_folder_all_end_soon_and_for_good(monkeypatch):
    monkeypatch.setattr(rendezvous, "SECONDS_AFTER_A_REFUSAL", 0.2)
    with hosting(3, seconds=600) as (first, join):
        outcomes = [first, join.later(1)]
        time.sleep(0.5)
        for outcome in [*outcomes, join.later(2, "elsewhere")]:
            assert "same run folder" in str(outcome.exception(30)) and outcome.exception().exit_code == 1


def test_a_process_0_that_does_not_know_the_secret_is_not_believed():
    Path("run").mkdir()
    Path("run/.secret-0a").write_bytes(b"left by another launch")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        joining = pool.submit(rendezvous.join, Rank(1, 2, address), "run", {}, 60)
        with listener.accept()[0] as connection, connection.makefile("rb") as lines:
            connection.sendall(b'{"secret": ".secret-0a", "nonce": "a"}\n')
            nonce = json.loads(lines.readline()[64:])["nonce"]
            connection.sendall(signed(b"a guess", nonce, {"service": address, "machines": []}).encode() + b"\n")
            assert isinstance(joining.exception(30), UserError)


def test_a_folder_that_the_user_did_not_name_is_process_0s():
    with hosting(is_named=False) as (_, join):
        assert join(folder=None).folder == "run"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"index": 1}, "two processes have the index"),
        ({"index": 2, "size": 4}, "--process_count is 4 on process 2"),
        ({"index": 2, "terms": {"--seed": "3"}}, "--seed is 3 on process 2"),
    ],
)
def test_a_mistake_is_told_to_all(second, message):
    with hosting(3) as (first, join):
        outcomes = [first, join.later(1)]
        time.sleep(0.5)
        for outcome in [*outcomes, join.later(**second)]:
            assert message in str(outcome.exception(30))


def test_a_process_that_waits_in_vain_says_for_whom_and_asks_for_no_restart():
    with hosting(seconds=0.1) as (first, join):
        assert "did not join" in str(first.exception()) and first.exception().exit_code == 1
    with pytest.raises(UserError, match="no answer from process 0") as caught:
        rendezvous.join(Rank(1, 2, join.address), "run", {}, 0.1)
    assert caught.value.exit_code == 1


@given(st.text(), st.text(), st.text())
def test_a_message_holds_only_for_its_own_use(value, use, other):
    message = signed(b"secret", use, value)
    assert verified(b"secret", use, message) == value
    for arguments in ((b"other", use, message), (b"secret", f"{use}x", message), (b"secret", use, other)):
        with pytest.raises(Unsigned):
            verified(*arguments)
