"""Worker processes for decoding, which threads cannot spread over many cores because of the GIL.

Workers are forked, as a `DataLoader`'s are, so that they import nothing. Unlike those of `multiprocessing`,
they hold none of the parent's files and locks, exit even if it is killed, and fail only one call by dying.
"""

import atexit
import gc
import logging
import os
import pickle
import queue
import select
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn

import torch

from unlearn_core.hardware import count_usable_cpus

logger = logging.getLogger(__name__)

_PIPE_BYTES = 2**20
"""The parent takes the GIL once for each pipe buffer that it reads."""
_IDLE_TIMEOUT_SECONDS = 60
"""An idle worker then exits, to release the memory that it shares with its parent."""
_CALL_TIMEOUT_SECONDS = 600
"""A worker may have been forked while another thread held a lock that it needs."""


def count_processes() -> int:
    """Returns how many cores to decode on: all, unless `OMP_NUM_THREADS` limits them, as under Ray."""
    if sys.platform != "linux":  # where a fork is unsafe
        return 1
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else count_usable_cpus()


class _WorkerProcess:
    def __init__(self) -> None:
        import fcntl

        (request_reader, request_writer), (reply_reader, reply_writer) = os.pipe(), os.pipe()
        with suppress(OSError):  # each user has a quota
            fcntl.fcntl(reply_reader, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
            self._process_id = os.fork()
        if not self._process_id:
            _serve_calls(request_reader, reply_writer)
        os.close(request_reader)
        os.close(reply_writer)
        self._requests, self._replies = os.fdopen(request_writer, "wb"), os.fdopen(reply_reader, "rb")
        self._has_exited = False

    def is_running(self) -> bool:
        try:
            self._has_exited = self._has_exited or os.waitpid(self._process_id, os.WNOHANG)[0] != 0
        except ChildProcessError:
            self._has_exited = True
        return not self._has_exited

    def run_call[T](self, call: Callable[[], T]) -> T | None:
        """Returns the result of `call`, or None if it raised an exception or the worker died."""
        try:
            pickle.dump(call, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            if _wait_until_readable(self._replies.fileno(), _CALL_TIMEOUT_SECONDS):
                return pickle.load(self._replies)
        except (OSError, EOFError, ValueError, pickle.PickleError) as error:
            logger.info("A decoding process ended, so its parent repeats the call: %r", error)
        self.stop_process()
        return None

    def stop_process(self) -> None:
        if self.is_running():
            with suppress(OSError):
                os.kill(self._process_id, signal.SIGKILL)
                os.waitpid(self._process_id, 0)
            self._has_exited = True
        for file in (self._requests, self._replies):
            with suppress(OSError):
                file.close()


def _wait_until_readable(descriptor: int, timeout_seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(1000 * timeout_seconds))


def _serve_calls(request_descriptor: int, reply_descriptor: int) -> NoReturn:
    """Runs in a new worker, until its parent closes the pipe."""
    try:
        gc.freeze()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Inherited objects may still close their descriptors, so those numbers must stay taken.
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            if descriptor not in (2, request_descriptor, reply_descriptor):
                os.dup2(null_descriptor, descriptor)
        torch.set_num_threads(1)
        requests, replies = os.fdopen(request_descriptor, "rb"), os.fdopen(reply_descriptor, "wb")
        while _wait_until_readable(request_descriptor, _IDLE_TIMEOUT_SECONDS):
            call, result = pickle.load(requests), None
            with suppress(Exception):
                result = call()
            pickle.dump(result, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    finally:
        os._exit(0)


def _get_inherited_state() -> tuple[object, ...]:
    """Returns what a worker copies at its fork, and paths or credentials depend on."""
    return os.getpid(), os.getcwd(), dict(os.environ)  # noqa: PTH109


class _ProcessPool:
    def __init__(self) -> None:
        self._state, core_count = _get_inherited_state(), count_processes()
        # The extra workers keep the cores busy while some wait for a download.
        self._workers = [_WorkerProcess() for _ in range(core_count + core_count // 4)]
        self._idle_workers = queue.SimpleQueue[_WorkerProcess]()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._threads = ThreadPoolExecutor(len(self._workers), "decoding")

    def is_usable(self) -> bool:
        return self._state == _get_inherited_state() and all(worker.is_running() for worker in self._workers)

    def submit_call[T](self, call: Callable[[], T]) -> Future[T | None]:
        return self._threads.submit(self._run_call, call)

    def close(self) -> None:
        """Ends the workers, after the calls that have been submitted."""
        if self._state[0] == os.getpid():
            self._threads.shutdown()
            for worker in self._workers:
                worker.stop_process()

    def _run_call[T](self, call: Callable[[], T]) -> T | None:
        worker = self._idle_workers.get()
        try:
            return worker.run_call(call)
        finally:
            self._idle_workers.put(worker)


_pools: list[_ProcessPool] = []
_pool_lock = threading.Lock()


@atexit.register
def close_process_pool() -> None:
    """Ends this process's workers, if it has any."""
    while _pools:
        _pools.pop().close()


class ProcessCall[T]:
    """Starts the picklable `call` in a worker. Calls start in the order of their creation.

    If it fails there, or there is only one core, it runs in the thread that asks for its result. So it must
    be repeatable, and any exception is raised with its own traceback.
    """

    def __init__(self, call: Callable[[], T]) -> None:
        self._call, self._future = call, None
        if count_processes() > 1:
            with _pool_lock, suppress(OSError):  # a fork may fail for lack of memory
                if not (_pools and _pools[0].is_usable()):
                    close_process_pool()
                    _pools.append(_ProcessPool())
                self._future = _pools[0].submit_call(call)

    def wait_for_result(self) -> T:
        result = self._future.result() if self._future else None
        return self._call() if result is None else result

    def cancel(self) -> None:
        if self._future:
            self._future.cancel()
