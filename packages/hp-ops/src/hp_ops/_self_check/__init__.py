"""Before `auto` trusts a back end with a kind of call, it compares a small case of that kind with the reference.

An operator's folder has a `small_case.py` with a function of the operator's name. That function takes `tokens` and
the call's arguments, with an `Operand` for each tensor, and returns the arguments of the small case. It shortens the
axes that follow the batch to about `tokens`, and keeps whatever selects a kernel. Calls are of one kind if they have
the same small case.
"""
