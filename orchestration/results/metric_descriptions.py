"""The label, unit and column of each metric, as a run saves them in its sweep's directory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Self

from orchestration.store.sweeps import SweepDirectory
from unlearn_core.metrics.info import MetricInfo

_FILE_NAME = "metrics.json"


class MetricDescriptions:
    """The `MetricInfo` of each metric in a sweep's results, shared by all report formats."""

    def __init__(self, infos: Iterable[MetricInfo]) -> None:
        self._infos = {info.name: info for info in infos}

    @classmethod
    def from_registry(cls) -> Self:
        """Returns the descriptions that the registered metrics and audits give. This imports torch."""
        from unlearn_core.pipeline.evaluation import describe_metrics

        return cls(describe_metrics().values())

    @classmethod
    def from_directory(cls, sweep_directory: SweepDirectory) -> Self:
        """Reads the descriptions in `sweep_directory`, falling back to the registered ones."""
        field_names = {field.name for field in fields(MetricInfo)}  # a later release may have saved more
        with suppress(KeyError, TypeError, AttributeError):
            entries = (sweep_directory.read(_FILE_NAME) or {})["metrics"]
            return cls(
                MetricInfo(**{key: entry[key] for key in field_names & entry.keys()}) for entry in entries
            )
        return cls.from_registry()

    def write(self, sweep_directory: SweepDirectory) -> None:
        """Writes the descriptions to `sweep_directory`."""
        sweep_directory.write(_FILE_NAME, {"metrics": [asdict(info) for info in self]})

    def __iter__(self) -> Iterator[MetricInfo]:
        return iter(self._infos.values())

    def get_info(self, name: str) -> MetricInfo:
        """Returns the description of the metric `name`, or a default one if it is not registered."""
        return self._infos.get(name) or MetricInfo(name, name, "number", "as retrained")

    def get_main_columns(self) -> list[MetricInfo]:
        """Returns the metrics that have a column in the main tables, from left to right."""
        return sorted((info for info in self if info.column is not None), key=lambda info: info.column or 0)
