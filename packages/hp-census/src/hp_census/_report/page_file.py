"""Writes the file that `--html` names. Only an earlier page is overwritten, and never with a half-written one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from hp_census._errors import CensusError

_OPENING = b"<!doctype html"


def checked(name: str) -> Path:
    """Check the path before the census runs, so that a mistake in it is reported at once."""
    page = Path(os.path.expanduser(name))
    with _explained(page):
        if not page.parent.is_dir():
            raise CensusError(f"--html: there is no folder {page.parent}")
        if page.is_dir():
            raise CensusError(f"--html: {page} is a folder")
        if page.is_file() and page.suffix.lower() not in (".html", ".htm"):  # A slip such as `--html train.yaml`.
            with page.open("rb") as file:
                if file.read(len(_OPENING)).lower() not in (b"", _OPENING):
                    raise CensusError(f"--html: {page} exists and is not an HTML page, so it is left alone")
    return page


def write(page: Path, text: str) -> None:
    with _explained(page):
        if page.is_symlink() or (page.exists() and not page.is_file()):  # Renaming would replace /dev/stdout.
            page.write_text(text, encoding="utf-8")
            return
        draft = page.with_name(f".hp-census-{os.getpid()}.tmp")
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(page)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _explained(page: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # The page went to a pipe whose reader has seen enough.
        raise
    except OSError as error:
        raise CensusError(f"--html: cannot write {page}: {error.strerror}") from None
