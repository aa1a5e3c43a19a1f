from tests.report.conftest import browser
from tests.store.conftest import blank_database, quick_database

__all__ = ["blank_database", "browser", "quick_database"]
