"""A thread for the collectives that no step should wait for."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any

from .cluster import Cluster


class Background:
    """Runs jobs in turn. Every rank must submit the same ones in the same order.

    Its thread is a daemon, unlike an executor's, as a failing job must not wait for it.
    """

    def __init__(self, cluster: Cluster) -> None:
        """Collective."""
        self.cluster = cluster.duplicate()  # for its jobs alone
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def __enter__(self) -> "Background":
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        """MPI must not end under a job. After an error on some ranks only, none could finish."""
        self._jobs.put(None)
        if raised is None or getattr(raised, "on_every_rank", False):
            self._thread.join()

    def _work(self) -> None:
        while entry := self._jobs.get():
            job, future = entry
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
