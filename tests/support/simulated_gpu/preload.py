"""Importing this from a warm parent gives its children the simulated GPU."""

from tests.support import preload  # noqa: F401
