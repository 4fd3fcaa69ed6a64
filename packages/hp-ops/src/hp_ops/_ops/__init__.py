"""One folder an operator: `op.py`, a `<name>_backend.py` for each back end, and `cases.py`."""
