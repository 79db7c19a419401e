"""`check`: tests that replaying a function gives what running it gives."""

from moegraph.checking.checker import check
from moegraph.checking.report import Finding, Report

__all__ = ["Finding", "Report", "check"]
