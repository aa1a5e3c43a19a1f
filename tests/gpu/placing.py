"""Moves the tests' models and data to a device."""

from dataclasses import replace

from tests.core.model_fixtures import ModelFixture


def move_rows(device, rows, resident=True):
    """Unless `resident`, the inputs stay in the host's memory, as large data does."""
    source = rows.source.to(device) if resident else rows.source
    return replace(rows, source=source, index=rows.index.to(device), y=rows.y.to(device))


def move_fixture(device, fixture, resident=True):
    train, validation = (
        replace(split, rows=move_rows(device, split.rows, resident), subclass=split.subclass.to(device))
        for split in (fixture.train, fixture.validation)
    )
    return ModelFixture(fixture.model.clone().to(device), train, validation)
