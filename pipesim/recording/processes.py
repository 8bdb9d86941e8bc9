"""A program and all that it starts: how busy they are, and ending every one of them."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from pipesim.recording.hooks.protocol import FOLDER_VARIABLE

_GRACE_S, _POLL_S = 3.0, 0.02
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class UserProgram:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path):
        self._marker = environment[FOLDER_VARIABLE]
        with log.open("wb") as output:
            # In a session of its own, so that Ctrl-C reaches pipesim alone, which ends it in order.
            self._launcher = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._known = {psutil.Process(self._launcher.pid)}
        self._cpu_s: dict[int, float] = {}

    @property
    def exit_status(self) -> int | None:
        return self._launcher.poll()

    def _alive(self) -> list[psutil.Process]:
        """torchrun gives each worker a session, so they are followed by descent."""
        for process in list(self._known):
            with suppress(psutil.Error):
                self._known.update(process.children())
        alive = []
        for process in self._known:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        self._known = set(alive)
        return alive

    def cpu_s(self) -> float:
        for process in self._alive():
            with suppress(psutil.Error):
                self._cpu_s[process.pid] = sum(process.cpu_times()[:2])
        return sum(self._cpu_s.values())

    def signal_all(self, number: int) -> None:
        for process in self._alive():
            with suppress(psutil.Error):
                process.send_signal(number)

    def end(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
            self._adopt_orphans()
            if not self._alive():
                break
            self.signal_all(number)
            deadline_s = time.monotonic() + _GRACE_S
            while self._alive() and time.monotonic() < deadline_s:
                time.sleep(_POLL_S)
        self._launcher.poll()

    def _adopt_orphans(self) -> None:
        """Those whose parent has gone are still in the session, or have inherited the variable."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                in_session = os.getsid(process.pid) == self._launcher.pid
                if in_session or process.environ().get(FOLDER_VARIABLE) == self._marker:
                    self._known.add(process)


@contextmanager
def _handling(handler: Any, numbers: Sequence[int]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, each in earlier.items():
            signal.signal(number, each)


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP would end Python at once. In here they unwind it, as Ctrl-C does."""

    def unwind(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with _handling(unwind, [n for n in _ENDING_SIGNALS if signal.getsignal(n) == signal.SIG_DFL]):
        yield


@contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str], log: Path
) -> Iterator[UserProgram]:
    program = UserProgram(command, environment, log)
    try:
        yield program
    finally:
        with _handling(signal.SIG_IGN, _ENDING_SIGNALS):  # a second Ctrl-C must not cut this short
            program.end()
