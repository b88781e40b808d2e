"""How processes that a launcher started find one another, and are refused if they disagree."""

import errno
import queue
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

from mtf_bert.layout.addresses import join_address
from mtf_bert.messages import DeviceLost, UserError, quote
from mtf_bert.runtime import tuning
from mtf_bert.runtime.group import Follower, Group
from mtf_bert.runtime.link import Link, Message, listen

Terms = Mapping[str, Any]
"""All that the processes of a run must have in common, by names that the user knows."""

_PAUSE_SECONDS = 0.2
_GREETING_SECONDS = 10.0
_MOST_NAMED = 5
_UNSET = "at its default"


def join(host: str, port: int, index: int, count: int, terms: Terms, seconds: float) -> Link:
    """Connects a follower to its leader, which may start later."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection((host, port), _GREETING_SECONDS)
            if connection.getsockname() != connection.getpeername():  # TCP lets a socket call itself
                break
            connection.close()
        except OSError as error:
            if time.monotonic() >= deadline:
                raise DeviceLost(
                    f"no answer from process 0 at {join_address(host, port)} in {seconds:g} s "
                    f"({error.strerror or error}).\nCheck --coordinator, and that process 0 was started."
                ) from None
        time.sleep(_PAUSE_SECONDS)
    link = Link(connection)
    link.send({"index": index, "count": count, "terms": terms, "machine": tuning.describe_machine()})
    return link


def _listen(host: str, port: int, deadline: float) -> socket.socket:
    while True:
        try:
            return listen(host, port)
        except OSError as error:
            # A cluster's DNS may learn a new machine's name only some seconds after it starts.
            if not isinstance(error, socket.gaierror) and "Name or service" not in str(error):
                in_use = error.errno == errno.EADDRINUSE
                fix = "Choose another port with --coordinator" if in_use else "Give an address of process 0's machine"
                raise UserError(f"can't listen on {join_address(host, port)}: {error.strerror}. {fix}.") from None
            if time.monotonic() >= deadline:
                raise UserError(f"can't find the host {quote(host)}. Check --coordinator.") from None
        time.sleep(_PAUSE_SECONDS)


def _greet(connection: socket.socket, arrivals: queue.SimpleQueue[tuple[Link, Message]]) -> None:
    """Turns away whatever is not one of our processes, such as a health check."""
    link = Link(connection)
    try:
        greeting = link.greeting(_GREETING_SECONDS)
    except OSError:
        greeting = {}
    if greeting.keys() == {"index", "count", "terms", "machine"}:
        arrivals.put((link, greeting))
    else:
        link.close()


def gather(group: Group, host: str, port: int, terms: Terms, seconds: float) -> None:
    """Waits, as the leader, until every follower has joined the `group` on the same `terms`."""
    deadline, theirs = time.monotonic() + seconds, {}
    arrivals: queue.SimpleQueue[tuple[Link, Message]] = queue.SimpleQueue()
    with _listen(host, port, deadline) as listener:
        listener.settimeout(_PAUSE_SECONDS / 4)
        while absent := [index for index in range(1, group.count) if index not in theirs]:
            group.check()
            if not arrivals.empty():
                link, greeting = arrivals.get()
                _check_place(link, greeting, group.count, absent)
                group.add(greeting["index"], Follower(link, greeting["machine"]))
                theirs[greeting["index"]] = greeting["terms"]
            elif time.monotonic() >= deadline:
                raise DeviceLost(
                    f"{len(absent)} of {group.count} processes did not join at "
                    f"{join_address(*listener.getsockname()[:2])} in {seconds:g} s: process "
                    f"{', '.join(map(str, absent[:_MOST_NAMED]))}{', ...' * bool(absent[_MOST_NAMED:])}.\n"
                    "Check that all were started, and that their machines reach that address."
                )
            else:
                try:
                    threading.Thread(target=_greet, args=(listener.accept()[0], arrivals), daemon=True).start()
                except TimeoutError:
                    continue
    _check_terms(group, terms, theirs)


def _check_place(link: Link, greeting: Message, count: int, absent: list[int]) -> None:
    who = f"process {greeting['index']} ({greeting['machine']['host']})"
    if greeting["count"] != count:
        problem = f"--process_count is {greeting['count']} on {who}, and {count} on process 0. Give all the same."
    elif greeting["index"] not in absent:
        problem = f"two processes have the index of {who}. Give each its own --process_index."
    else:
        return
    link.send({"end": {"error": problem, "code": 1}})
    link.close()
    raise UserError(problem)


def _check_terms(group: Group, ours: Terms, theirs: Mapping[int, Terms]) -> None:
    differences = [
        f"{name} is {terms.get(name, _UNSET)} on {group.name(index)}, and {ours.get(name, _UNSET)} on process 0"
        for index, terms in sorted(theirs.items())
        for name in {**ours, **terms}
        if terms.get(name) != ours.get(name)
    ]
    if differences:
        listed = "".join(f"{each}.\n" for each in differences[:_MOST_NAMED])
        raise UserError(f"the processes differ.\n{listed}Start all with the same command, on the same files.")
