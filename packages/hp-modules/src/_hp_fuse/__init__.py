"""The `hp-fuse` command. It lies outside `hp_modules`, because importing that package imports torch."""

from _hp_fuse.import_hook import after_import

__all__ = ["after_import"]
