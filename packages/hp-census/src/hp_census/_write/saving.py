"""Saves a job's files, all or none of them."""

import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hp_census._errors import CensusError


def check_target(path: Path, overwrite: bool, content: bytes | None = None) -> None:
    """Raise CensusError unless the file may be written. One that holds `content` already loses nothing."""
    if not str(path).isprintable():
        raise CensusError(f"--write: the name {str(path)!r} has a control character")
    try:
        if not path.parent.is_dir():
            raise CensusError(f"--write: there is no folder {path.parent}")
        if not path.exists() and not path.is_symlink():
            return
        if not path.is_file():
            raise CensusError(f"--write: {path} is not a plain file")
        if not overwrite and not _holds(path, content):
            raise CensusError(f"--write: {path} exists, and is left alone: give another name, or add --overwrite")
    except OSError as error:
        raise CensusError(f"--write: cannot write {path}: {error.strerror}") from None


def save(files: Mapping[Path, bytes], overwrite: bool, *, like: Path | None) -> None:
    """A file that is replaced keeps its permissions. If the first file is new, it gets those of `like`."""
    for path, content in files.items():
        check_target(path, overwrite, content)
    first = path = next(iter(files))
    moved: list[tuple[Path, Path]] = []  # Each file that is in its place, with where its old content waits.
    folders: list[Path] = []
    try:
        for path, content in files.items():
            if _holds(path, content):
                continue
            real = path.resolve()  # A link stays a link.
            folders.append(folder := Path(tempfile.mkdtemp(prefix=".hp-census-", dir=real.parent)))
            (folder / "new").write_bytes(content)
            if real.exists():
                shutil.copy2(real, folder / "old")
                shutil.copymode(real, folder / "new")
            elif path == first and like is not None:
                (folder / "new").chmod(stat.S_IMODE(like.stat().st_mode) | stat.S_IWUSR)
            os.replace(folder / "new", real)
            moved.append((real, folder / "old"))
    except BaseException as error:
        for real, old in moved:
            if old.exists():
                os.replace(old, real)
            else:
                real.unlink()
        if isinstance(error, OSError):
            raise CensusError(f"--write: cannot write {path}: {error.strerror}") from None
        raise
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def _holds(path: Path, content: bytes | None) -> bool:
    if content is None or not path.is_file():
        return False
    return path.stat().st_size == len(content) and path.read_bytes() == content
