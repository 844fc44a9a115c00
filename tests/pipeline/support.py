"""Pipelines whose stages are threads of the test process. They use real links, and start much more quickly."""

import threading
from concurrent.futures import Future

from headrace.comm.worker_main import WorkerContext
from headrace.core.errors import WorkerDiedError
from headrace.pipeline.stage_server import StageServer


class ThreadWorker:
    """A `Worker` that stands in for a `WorkerProcess`."""

    pid = 0

    def __init__(self, name):
        self.context = WorkerContext()
        self.is_alive = True
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def call(self, function, *arguments, in_background=False):
        future = Future()

        def run():
            try:
                if not self.is_alive:
                    raise WorkerDiedError("it was killed")
                future.set_result(function(self.context, *arguments))
            except Exception as error:
                future.set_exception(error)

        if in_background or not self.is_alive:
            run()
        else:
            self.context.submit(run)
        return future

    def detect_hangs(self, seconds):
        pass

    def kill(self):
        self.is_alive = False
        server = self.context._objects.get(StageServer)
        if server:
            server._server.close()
            server._close_links()
        self.context.submit(self._stop)

    def _stop(self):
        raise WorkerDiedError

    def _run(self):
        try:
            self.context.run_tasks()
        except WorkerDiedError:
            self.context._objects.clear()


def stage_objects(llm, cls):
    """Returns what each of a pipeline's threads has stored of this class."""
    return [stage.process.worker.context.get(cls) for stage in llm._service.stage_group.stages]
