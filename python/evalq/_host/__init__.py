"""The processes in which a worker runs users' Python. This package uses the standard library only."""
