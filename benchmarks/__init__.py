"""Every measured figure in the docs: ``python -m benchmarks TOPIC COMMAND``."""
