"""Runs jobs in another process, so that one which kills or hangs it costs only itself."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")


class Crash(Exception):
    """The job raised, or its process died or stopped answering."""


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # what compilers print must not mix with a report on standard output
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, function(*arguments)))
        except Exception as error:
            connection.send((False, f"{type(error).__name__}: {error}"))


class Worker:
    """A fresh process follows every crash, because a device that has faulted fails all that comes after."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            started = context.Process(target=_serve, args=(theirs,), daemon=True)
            started.start()
            theirs.close()
            self._running = started, ours
        process, connection = self._running
        try:
            connection.send((function, arguments))
            answered = connection.poll(self._timeout)
            succeeded, answer = connection.recv() if answered else (False, f"no answer in {self._timeout:g} s")
        except (EOFError, ConnectionError):
            process.join(10)
            code = process.exitcode or 0
            succeeded, answer = (
                False,
                f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}",
            )
        if not succeeded:
            self.close(patience=0)
            raise Crash(answer)
        return cast(_Result, answer)

    def close(self, patience: float = 5) -> None:
        """Give the process so many seconds to end by itself: a killed one leaves its semaphores behind."""
        if self._running is not None:
            process, connection = self._running
            connection.close()
            process.join(patience)
            process.kill()
            process.join()
            self._running = None
