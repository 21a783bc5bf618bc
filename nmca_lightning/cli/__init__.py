"""The ``nmca`` command."""
