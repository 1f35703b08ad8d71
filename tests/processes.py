"""Verbs in processes of their own, forked from one that has paid for importing TensorFlow."""

import gc
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tensorflow", "keras"])


def _run(verb, flags, env, log):
    gc.freeze()
    os.environ.update(env)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    sys.argv[1:] = flags
    runpy.run_module(f"pipelines.{verb}", run_name="__main__")


class Verb:
    def __init__(self, verb, *flags, env=None):
        self._log = tempfile.NamedTemporaryFile("r", encoding="utf-8")  # noqa: SIM115
        arguments = (verb, list(map(str, flags)), env or {}, self._log.name)
        self._process = _FORKS.Process(target=_run, args=arguments, daemon=True)
        self._process.start()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def wait_until(self, condition):
        while not condition():
            assert self._process.is_alive(), self._log.read()
            time.sleep(0.01)

    def finish(self):
        """The exit code and all that was printed."""
        self._process.join(timeout=900)
        self.kill()
        with self._log:
            output = self._log.read()
        assert "Traceback" not in output, output
        return self._process.exitcode, output


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
