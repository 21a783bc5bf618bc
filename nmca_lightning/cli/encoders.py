"""``nmca encoders``."""

from nmca_lightning.encoders.registry import BUILT_IN, plugins


def run() -> None:
    for name, kind in BUILT_IN.items():
        print(f"{name:14}{str(kind.__doc__).splitlines()[0]}")
    for point in plugins():
        print(f"{point.name:14}{point.value}")
