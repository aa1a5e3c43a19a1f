from tests.deletion.conftest import clusters, command, layer

__all__ = ["clusters", "command", "layer"]
