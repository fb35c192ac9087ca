"""A script that runs one command, and ends every process that the command started.

Killing the command's process group is not enough, since agents start their tools in sessions of their own. On
Linux, this process therefore adopts the command's orphans, and kills them too.

Its argument is a socket to the training script, which carries lines of JSON. The script sends the command.
This process answers with the command's pid and later its exit code, or with an errno. When the script shuts
the socket, or dies, the command is stopped. Only the standard library may be imported here.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

_GRACE_SECONDS = 2  # between SIGTERM and SIGKILL
_PR_SET_CHILD_SUBREAPER = 36


def _supervise(socket: int) -> None:
    def report(**fields: object) -> None:
        with suppress(OSError):  # The script may have died.
            os.write(socket, json.dumps(fields).encode() + b"\n")

    with open(socket, "rb", closefd=False) as lines:
        request = lines.readline()
    if not request.endswith(b"\n"):
        return
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        command = subprocess.Popen(**json.loads(request), start_new_session=True)
    except OSError as error:
        return report(errno=error.errno, filename=error.filename)
    signal.signal(signal.SIGTERM, lambda *_: _signal_group(command.pid, signal.SIGKILL))
    report(pid=command.pid)
    threading.Thread(target=_stop_on_hangup, args=(socket, command.pid), daemon=True).start()

    pid, status = os.wait()
    while pid != command.pid:  # An adopted orphan has ended.
        pid, status = os.wait()
    _signal_group(command.pid, signal.SIGKILL)
    _kill_orphans()
    report(exit_code=os.waitstatus_to_exitcode(status))


def _stop_on_hangup(socket: int, group: int) -> None:
    with suppress(OSError):
        os.read(socket, 1)
    _signal_group(group, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    _signal_group(group, signal.SIGKILL)


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _kill_orphans() -> None:
    """Kill this process's children until it has none. The death of each hands over that one's children."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            killed = [pid for pid in _children() if _kill(pid)]
            if not killed:  # The rest belong to another user, as after sudo.
                return
            for pid in killed:
                os.waitpid(pid, 0)


def _kill(pid: int) -> bool:
    with suppress(PermissionError):
        os.kill(pid, signal.SIGKILL)
        return True
    return False


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        # The line reads "pid (name) state parent ...", and the name may hold anything.
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(pid))
    return children


if __name__ == "__main__":
    _supervise(int(sys.argv[1]))
