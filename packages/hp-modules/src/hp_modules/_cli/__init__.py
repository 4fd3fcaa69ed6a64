"""The `hp-modules` command."""
