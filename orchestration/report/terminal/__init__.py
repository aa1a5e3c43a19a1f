"""The terminal output of the commands. User-supplied text is never interpreted as markup."""

from orchestration.report.terminal.commands import show_caches, show_methods, show_plan, show_status
from orchestration.report.terminal.results import show_results

__all__ = ["show_caches", "show_methods", "show_plan", "show_results", "show_status"]
