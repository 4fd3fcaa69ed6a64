"""The `hp-ops` command."""
