"""New TensorFlow processes, forked from one that has imported it and run nothing."""

import multiprocessing
from contextlib import contextmanager

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow", "keras"])
_PATIENCE_SECONDS = 240


@contextmanager
def started(function, *arguments):
    """Run `function(connection, *arguments)` in a new process, and yield the connection's other end."""
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=function, args=(theirs, *arguments))
    with theirs:
        process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def answer(connection):
    assert connection.poll(_PATIENCE_SECONDS), "the process gave no answer"
    return connection.recv()
