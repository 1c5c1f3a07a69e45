"""Processes that the server starts for work that only a Python package can do. Not a public API."""
