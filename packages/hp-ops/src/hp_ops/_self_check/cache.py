"""Verdicts on disk, one file each. A file that cannot be read or written only makes the check run again."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hp_ops._core.cache_folder import machine_folder

# Seconds. Compiling takes minutes on Ascend, and the ranks of a job give up on each other after half an hour.
PATIENCE = 900.0
# One unfinished check may be a job that was killed for another reason.
_MAX_UNFINISHED = 2


class Verdict(NamedTuple):
    fault: str | None
    lasts: bool = True  # False if the cause, such as a full device, says nothing of the kernel.


class Entry:
    """The file for one kind of call, on one back end and machine."""

    def __init__(self, kind: str, fingerprint: str) -> None:
        self._kind, self._key = kind, hashlib.sha256(f"{kind}\n{fingerprint}".encode()).hexdigest()
        self.path = machine_folder() / f"{self._key}.json"

    def verdict(self) -> Verdict | None:
        match self._read():
            case {"fault": None | str() as fault}:
                return Verdict(fault)
        return None

    def settle(self, trial: Callable[[], Verdict]) -> Verdict:
        """Run the trial and store its verdict. Ranks take turns, so that the first does the work for all."""
        import filelock  # This takes longer than reading every verdict of a warm cache.

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # Some file systems have no locks.
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock"), timeout=PATIENCE))
                stack.enter_context(self._count_unfinished())
            verdict = self.verdict() or trial()
            if verdict.lasts:
                self._write(fault=verdict.fault)
            return verdict

    @contextlib.contextmanager
    def _count_unfinished(self) -> Iterator[None]:
        """A kernel that kills the process leaves this count behind, so that a later run passes it over."""
        unfinished = self._read().get("unfinished")
        unfinished = unfinished if type(unfinished) is int else 0
        if unfinished >= _MAX_UNFINISHED:
            self._write(fault=f"the process died during this check, {unfinished} times")
        elif self.verdict() is None:
            self._write(unfinished=unfinished + 1)
        try:
            yield
        finally:
            if self.verdict() is None:
                self._write()

    def _read(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return {}
        return stored if isinstance(stored, dict) and stored.get("key") == self._key else {}

    def _write(self, **fields: object) -> None:
        # A reader that meets half a file takes it for no verdict, and then waits for the lock.
        with contextlib.suppress(OSError):
            self.path.write_text(json.dumps({"key": self._key, "kind": self._kind, **fields}), encoding="utf-8")
