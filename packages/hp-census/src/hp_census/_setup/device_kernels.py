import contextlib


@contextlib.contextmanager
def kernels_of(job):
    yield {}
