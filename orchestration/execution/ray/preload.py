"""Imported by each worker of a private Ray as it starts, on a machine with no GPU.

The modules live as long as the worker, so collecting garbage among them only costs a fifth more time.
"""

import gc
from importlib import import_module

gc.disable()
try:
    import_module("orchestration.execution.ray.trainable")
    import_module("unlearn_core.torch_private").preload_optimizer_imports()
finally:
    gc.freeze()
    gc.enable()
