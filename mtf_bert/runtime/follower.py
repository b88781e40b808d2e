"""A follower's whole life. `python -m` runs this module in the processes that a leader starts on its own machine."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
from typing import Any

from mtf_bert.messages import RESUME_FIX, DeviceLost, UserError, error_with_code, stop_by
from mtf_bert.runtime import tuning
from mtf_bert.runtime.group import Follower, Group
from mtf_bert.runtime.link import Link, Message
from mtf_bert.runtime.member import Member
from mtf_bert.signals import first_signal_to


def follow(link: Link, index: int, leader: str) -> Any:
    """Carries out commands until the leader ends the run. Returns the leader's result, or raises its error."""
    events: queue.SimpleQueue[Message] = queue.SimpleQueue()  # it is the one queue that a signal handler may use
    host, signalled, member = link.own_host, 0, None
    link.start(events.put, lambda why: events.put({"lost": why}))
    with first_signal_to(lambda number: events.put({"signal": number})):
        try:
            while not {"end", "lost"} & (event := events.get()).keys():
                if "signal" in event:
                    signalled = event["signal"]
                    link.send(event)
                else:
                    member = member or Member(index, host, link.send)
                    member.send(event)
                del event  # it may hold a large tensor
        finally:
            if member:
                member.leave_store()  # before the leader, which waits for this link to close, stops the store
            link.close()
            if member:
                member.close(patience=1)
    if "lost" in event:
        raise stop_by(signalled) if signalled else DeviceLost(f"{leader} is lost: {event['lost']}.\n{RESUME_FIX}")
    ending = event["end"]
    if "result" not in ending:
        raise stop_by(ending["signal"]) if "signal" in ending else error_with_code(ending["error"], ending["code"])
    return ending["result"]


def start_followers(group: Group, platform: str) -> None:
    """Starts the group's other processes on this machine. Each ends when its link closes, however the leader ends."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    for index in range(1, group.count):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, platform, str(index), str(theirs.fileno())]
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[theirs.fileno()])
        group.add(index, Follower(Link(ours), tuning.describe_machine(), child))


def _follow_parent(platform: str, index: str, descriptor: str) -> None:
    if platform == "cpu":
        tuning.keep_freed_memory()
    with contextlib.suppress(UserError, KeyboardInterrupt, SystemExit):  # the leader has the terminal
        follow(Link(socket.socket(fileno=int(descriptor))), int(index), "process 0")
    os._exit(0)


if __name__ == "__main__":
    _follow_parent(*sys.argv[1:])
