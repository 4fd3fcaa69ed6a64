"""Keeps the passwords and tokens of a job's files out of its report, which people share."""

import re

_NAME = r"(?:token|apikey|secret|passw(?:or)?d|credentials?|webhook|(?<![a-z])(?:key|pwd|pass|auth))"
_BEFORE_A_SECRET = rf"{_NAME}[\"']?(?:=|: ?)|--[\w.-]{{0,60}}{_NAME} +(?!-)|Bearer +|\b\w{{1,20}}://"
_SECRET = re.compile(rf"({_BEFORE_A_SECRET})(?:\"[^\"]*\"|'[^']*'|[\"']?[^\s`'\"]+)", re.IGNORECASE)


def without_secrets(text: str) -> str:
    """Hides each value whose name suggests a secret, and each URL, since a password or a token may be part of it."""
    return _SECRET.sub(r"\1***", text)


def variable_value(value: object) -> str:
    """A variable may hold a secret under any name, so only a switch or a short number is shown."""
    text = str(value).lower()
    return text if re.fullmatch(r"true|false|-?[\d.]{1,7}", text) else "***"
