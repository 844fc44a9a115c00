"""How the engine gets a plan run: it submits the plan, and takes the result from a future."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from headrace.core.plan import BlockStorage, ExecutorStatus, Runner, StepPlan, StepResult
from headrace.core.state import BlockKind


class InlineExecutor:
    """An `Executor` that runs each plan on the caller's thread, so its futures are done when they are returned."""

    max_concurrent_batches = 1

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    @property
    def storage(self) -> BlockStorage:
        return self.runner.blocks

    def submit(self, plan: StepPlan) -> Future[StepResult]:
        future: Future[StepResult] = Future()
        try:
            future.set_result(self.runner.run(plan))
        except Exception as error:
            future.set_exception(error)
        return future

    def submit_read(self, kind: BlockKind, blocks: Sequence[int]) -> Future[Iterable[memoryview]]:
        future: Future[Iterable[memoryview]] = Future()
        future.set_result(self.storage.read(kind, blocks))
        return future

    def poll(self) -> ExecutorStatus:
        return "ready"
