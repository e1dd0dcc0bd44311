"""The command line as a real process. Each is forked from one that has done the slow imports."""

import contextlib
import multiprocessing
import os
import re
import runpy
import sys

from toolrail.demo import clerk

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pytest", "toolrail.server", "toolrail.demo.clerk"])


def _run(folder, args, env, out):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = args
    # The clerk writes at a pace for people to read.
    clerk._SECONDS_A_WORD = 0.002
    with open(out.fileno(), "w", closefd=False) as lines, contextlib.redirect_stdout(lines):
        runpy.run_module("toolrail", run_name="__main__")


@contextlib.contextmanager
def started(folder, *args, **variables):
    """A process of the command line, and the URL that it prints."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("TOOLRAIL_")}
    ours, theirs = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(
        target=_run, args=(folder, [*args, "--port", "0"], env | variables, theirs)
    )
    with theirs:
        process.start()
    with ours, open(ours.fileno(), closefd=False) as lines:
        try:
            urls = (found[0] for line in lines if (found := re.search(r"http\S+", line)))
            yield process, next(urls)
        finally:
            process.kill()
            process.join()


def exit_code(process):
    process.join(60)
    return process.exitcode
