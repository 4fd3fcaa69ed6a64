"""Where hp-ops keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # Unlike Path.home, expanduser does not raise in a container whose user has no home.
    return (chosen if chosen.is_absolute() else Path(os.path.expanduser("~/.cache"))) / "hp-ops"
