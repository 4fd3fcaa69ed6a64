"""Where hp-ops keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # Unlike Path.home, expanduser does not raise in a container whose user has no home.
    return (chosen if chosen.is_absolute() else Path(os.path.expanduser("~/.cache"))) / "hp-ops"


def machine_folder() -> Path:
    """Where the self-check's verdicts and the results of `hp-ops tune` are."""
    return Path(os.environ.get("HP_OPS_CHECK_CACHE") or cache_folder() / "checks")
