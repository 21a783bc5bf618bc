"""Numerical solvers: rows or moments in, a dataclass out. None imports Lightning."""
