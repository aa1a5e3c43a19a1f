"""User-defined methods that block or fail at a known point of a sweep."""

USER_METHODS_SOURCE = """
import os, pathlib, time
import torch
from unlearn_core.methods import GradientMethod, Method
from unlearn_core.training import distributed

SIGNALS = pathlib.Path({folder!r})

def wait():
    if (SIGNALS / "closed").exists() and distributed.get_rank() == 0:
        (SIGNALS / "pid").write_text(str(os.getpid()))
        (SIGNALS / "pid").replace(SIGNALS / "waiting")
    while (SIGNALS / "closed").exists():
        time.sleep(0.05)

class Gate(Method):
    reads = ()

    def run(self, task):
        wait()
        yield task.model

class GatedTraining(GradientMethod):
    '''Notes each pass that it really trains, and waits in its third.'''
    reads = ("retain",)

    def run(self, task):
        def loss(batch):
            if distributed.get_rank() == 0:
                with (SIGNALS / "passes").open("a") as log:
                    log.write(f"{{task.checkpointer.passes}} ")
            if task.checkpointer.passes == 3:
                wait()
            return task.model.loss(batch.x, batch.y)

        loop = self.loop(task)
        while True:
            loop.run(task.retain, loss)
            yield task.model

class Raises(Method):
    reads = ()

    def run(self, task):
        raise KeyError("on purpose")

class OutOfMemory(Method):
    reads = ()

    def run(self, task):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

class Dies(Method):
    reads = ()

    def run(self, task):
        if not (SIGNALS / "died").exists():
            (SIGNALS / "died").touch()
            os.kill(os.getpid(), 9)
        yield task.model
"""


def write_user_methods(directory):
    (directory / "own.py").write_text(USER_METHODS_SOURCE.format(folder=str(directory)))
