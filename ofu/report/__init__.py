"""Reading runs, comparing them, and drawing the report."""

from ofu.report.groups import group_runs
from ofu.report.page import write_report
from ofu.report.runs import find_runs

__all__ = ["find_runs", "group_runs", "write_report"]
