"""How the engine gets a plan run: it submits the plan, and takes the result from a future."""

from concurrent.futures import Future

from headrace.core.plan import BlockStorage, Runner, StepPlan, StepResult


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
