"""Admits a job's processes, before JAX joins them.

Process 0 puts a secret in the run folder, and each other process proves that it can read it. That keeps strangers out,
and shows that all share the folder. Each connection carries three lines, and is then closed.
"""

import contextlib
import errno
import hashlib
import ipaddress
import json
import queue
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mtf_bert.cluster.signing import Unsigned, signed, verified
from mtf_bert.layout.addresses import join_address, split_address
from mtf_bert.layout.launchers import Rank
from mtf_bert.messages import UserError, printable, quote, warn
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import SECRET_STEM
from mtf_bert.xla import tuning

Terms = Mapping[str, Any]
"""All that the processes of a run must have in common, by names that the user knows."""

SECONDS_AFTER_A_REFUSAL = 20.0
"""A refused process with this job's own command most likely lacks the folder. Process 0 then waits only this long."""
_PAUSE_SECONDS, _LINE_SECONDS = 0.1, 20.0
_LONGEST_LINE = 1 << 22
_MOST_NAMED = 5
_UNSET = "at its default"
_CANNOT_READ = "cannot read the secret"
_SHARE_IT = "Every process needs the same run folder: put --output_dir on a shared file system or an object store."


class Meeting(NamedTuple):
    secret: bytes
    service: str
    """Address of JAX's service."""
    machines: list[Mapping[str, Any]]
    folder: str


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_LINE_SECONDS)
        self.connection, self.nonce = connection, secrets.token_hex(16)

    def send(self, line: str) -> None:
        with contextlib.suppress(OSError):  # whoever reads next finds that out
            self.connection.sendall(line.encode() + b"\n")

    def receive(self) -> str:
        with self.connection.makefile("rb") as lines:
            return lines.readline(_LONGEST_LINE).decode(errors="replace").rstrip("\n")


def _refusal_of(size: int, terms: Terms) -> str:
    """Returns the line of a process that can't read the secret. It tells which job that process was started for."""
    job = [size, sorted(each for each in terms.items() if each[0] != "--output_dir")]
    return f"{_CANNOT_READ} {hashlib.sha256(json.dumps(job).encode()).hexdigest()}"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=_family(host)) as free:
        return free.getsockname()[1]


def own_host_towards(address: str) -> str:
    """Returns this machine's address on its route to another. No packet is sent."""
    host, port = split_address(address)
    with socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return probe.getsockname()[0]


def _listen(address: str, deadline: float) -> socket.socket:
    host, port = split_address(address)
    while True:
        try:
            found = host if ":" in host else socket.gethostbyname(host)
            if _is_loopback(found) and host.lower() not in (found, "localhost"):
                found = ""  # Debian gives a machine's own name as 127.0.1.1, and other machines know it by another
            return socket.create_server((found, port), family=_family(host), backlog=1024)
        except socket.gaierror:  # a cluster's DNS may learn a new machine's name only some seconds after it starts
            if time.monotonic() >= deadline:
                raise UserError(f"can't find the host {quote(host)}. Check --coordinator.") from None
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            fix = "Choose another port with --coordinator" if in_use else "Give an address of process 0's machine"
            raise UserError(f"can't listen on {address}: {error.strerror}. {fix}.") from None
        time.sleep(_PAUSE_SECONDS)


@contextlib.contextmanager
def _secret_in(folder: str) -> Iterator[tuple[str, bytes]]:
    """Yields a new secret and the name of its file. Afterwards the folder is as it was."""
    name, secret, is_new = SECRET_STEM + secrets.token_hex(8), secrets.token_bytes(32), not files.exists(folder)
    files.make_folder(folder)
    try:
        files.create(files.join(folder, name), secret, 0o600)
        yield name, secret
    finally:
        files.remove(files.join(folder, name))
        if is_new:
            files.remove_empty_folder(folder)


class _Refused(NamedTuple):
    origin: str
    has_our_command: bool


class _Host:
    def __init__(self, rank: Rank, terms: Terms, secret: bytes, invitation: Mapping[str, str]) -> None:
        self._size, self._secret, self._invitation = rank.size, secret, invitation
        self._arrivals: queue.SimpleQueue[tuple[_Peer, dict[str, Any]] | _Refused] = queue.SimpleQueue()
        self._own_refusal = _refusal_of(rank.size, terms)
        self.admitted: dict[int, tuple[_Peer, dict[str, Any]]] = {}
        self._refused: str | None = None

    def _greet(self, connection: socket.socket, origin: str) -> None:
        """Whatever is not mtf-bert at all, such as a health check, is turned away in silence."""
        peer, line = _Peer(connection), ""
        peer.send(json.dumps({**self._invitation, "nonce": peer.nonce}))
        try:
            line = peer.receive()
            self._arrivals.put((peer, verified(self._secret, peer.nonce, line)))
        except (OSError, Unsigned):
            connection.close()
            if line.startswith(_CANNOT_READ):
                self._arrivals.put(_Refused(origin, line == self._own_refusal))

    def answer(self, peer: _Peer, greeting: Mapping[str, Any], answer: Mapping[str, Any]) -> None:
        peer.send(signed(self._secret, greeting["nonce"], answer))
        peer.connection.close()

    def _admit(self, peer: _Peer, greeting: dict[str, Any]) -> None:
        who = f"process {greeting['index']} ({greeting['machine']['host']})"
        if greeting["size"] != self._size:
            problem = f"--process_count is {greeting['size']} on {who}, and {self._size} on process 0. Make them equal."
        elif greeting["index"] in self.admitted:
            problem = f"two processes have the index of {who}. Give each its own --process_index."
        else:
            self.admitted[greeting["index"]] = peer, greeting
            return
        self.answer(peer, greeting, {"error": problem})
        raise UserError(problem)

    def wait_for_all(self, listener: socket.socket, seconds: float, deadline: float) -> None:
        listener.settimeout(_PAUSE_SECONDS / 4)
        while absent := [index for index in range(1, self._size) if index not in self.admitted]:
            if self._arrivals.empty():
                if time.monotonic() >= deadline:
                    raise self._absence(absent, join_address(*listener.getsockname()[:2]), seconds)
                with contextlib.suppress(TimeoutError):
                    connection, (origin, *_) = listener.accept()
                    threading.Thread(target=self._greet, args=(connection, origin), daemon=True).start()
            elif isinstance(arrival := self._arrivals.get(), _Refused):
                warn(f"refused a process at {arrival.origin}, which can't read the secret in the run folder.")
                if arrival.has_our_command:
                    self._refused, deadline = arrival.origin, min(deadline, time.monotonic() + SECONDS_AFTER_A_REFUSAL)
            else:
                self._admit(*arrival)

    def _absence(self, absent: list[int], address: str, seconds: float) -> UserError:
        names = ", ".join(map(str, absent[:_MOST_NAMED])) + (", ..." if absent[_MOST_NAMED:] else "")
        if self._refused:
            return UserError(f"process {names} did not join, and one at {self._refused} was refused.\n{_SHARE_IT}")
        return UserError(
            f"{len(absent)} of {self._size} processes did not join at {address} in {seconds:g} s: process {names}.\n"
            "Check that all were started, and that their machines reach that address."
        )


def _check_terms(ours: Terms, greetings: list[dict[str, Any]]) -> None:
    differences = [
        f"{name} is {each['terms'].get(name, _UNSET)} on process {each['index']} ({each['machine']['host']}), "
        f"and {ours.get(name, _UNSET)} on process 0"
        for each in greetings
        for name in {**ours, **each["terms"]}
        if each["terms"].get(name) != ours.get(name)
    ]
    if differences:
        listed = "".join(f"{each}.\n" for each in differences[:_MOST_NAMED])
        raise UserError(f"the processes differ.\n{listed}Start all with the same command, on the same files.")


def host(rank: Rank, folder: str, is_named: bool, terms: Terms, seconds: float) -> Meeting:
    """Waits, as process 0, for all the others. They are told the `folder` only if the user did not name it."""
    assert rank.coordinator
    deadline = time.monotonic() + seconds
    with _listen(rank.coordinator, deadline) as listener, _secret_in(folder) as (name, secret):
        door = _Host(rank, terms, secret, {"secret": name} if is_named else {"secret": name, "folder": folder})
        answer: dict[str, Any] = {"error": "process 0 ended before all had joined."}
        try:
            door.wait_for_all(listener, seconds, deadline)
            peers, greetings = map(list, zip(*(door.admitted[index] for index in range(1, rank.size)), strict=True))
            _check_terms(terms, greetings)
            reached_at = min((peer.connection.getsockname()[0] for peer in peers), key=_is_loopback)
            machines = [tuning.describe_machine(), *(each["machine"] for each in greetings)]
            answer = {"service": join_address(reached_at, free_port(reached_at)), "machines": machines}
        except UserError as error:
            answer = {"error": str(error)}
            raise
        finally:
            for peer, greeting in door.admitted.values():
                door.answer(peer, greeting, answer)
    return Meeting(secret, answer["service"], answer["machines"], folder)


def _connect(address: str, seconds: float) -> socket.socket:
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection(split_address(address), _LINE_SECONDS)
            if connection.getsockname() != connection.getpeername():  # TCP lets a socket call itself
                return connection
            connection.close()
        except OSError as error:
            if time.monotonic() >= deadline:
                raise UserError(
                    f"no answer from process 0 at {address} in {seconds:g} s ({error.strerror or error}).\n"
                    "Check --coordinator, and that process 0 was started."
                ) from None
        time.sleep(_PAUSE_SECONDS)


def _invitation(peer: _Peer, address: str) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        found = json.loads(peer.receive())
        if re.fullmatch(rf"{re.escape(SECRET_STEM)}[0-9a-f]+", found["secret"]) and found["nonce"].isalnum():
            return found
    raise UserError(f"what answers at {address} is not process 0 of this version of mtf-bert. Check --coordinator.")


def join(rank: Rank, folder: str | None, terms: Terms, seconds: float) -> Meeting:
    """Joins process 0, which may start later."""
    address = rank.coordinator
    assert address
    with _connect(address, seconds) as connection:
        peer = _Peer(connection)
        invitation = _invitation(peer, address)
        folder = folder or str(invitation.get("folder", ""))
        try:
            secret = files.read(files.join(folder, invitation["secret"]))
        except (UserError, OSError):
            peer.send(_refusal_of(rank.size, terms))
            where = printable(folder, 200) or "a run folder, and has no --output_dir"
            problem = f"process {rank.index} was refused, since it can't read process 0's secret in {where}"
            raise UserError(f"{problem}.\n{_SHARE_IT}") from None
        greeting = {"index": rank.index, "size": rank.size, "terms": terms, "machine": tuning.describe_machine()}
        peer.send(signed(secret, invitation["nonce"], greeting | {"nonce": peer.nonce}))
        connection.settimeout(seconds + _LINE_SECONDS)
        try:
            answer = verified(secret, peer.nonce, peer.receive())
        except (OSError, Unsigned):
            raise UserError(f"process 0 at {address} ended, or fell silent, before all had joined.") from None
    if "error" in answer:
        raise UserError(answer["error"])
    return Meeting(secret, answer["service"], answer["machines"], folder)
