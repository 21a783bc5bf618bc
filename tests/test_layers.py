"""Imports run one way, through the layers that docs/contributing.md lists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TABLE = re.findall(
    r"^\| (\d+) \| (.*?) \|", (ROOT / "docs/contributing.md").read_text("utf-8"), re.M
)
LAYERS = {name: int(layer) for layer, names in TABLE for name in re.findall(r"`(\w+)`", names)}
PARTS = {
    path.stem: "".join(file.read_text("utf-8") for file in [*path.rglob("*.py")] or [path])
    for path in (ROOT / "nmca_lightning").iterdir()
    if not path.name.startswith("__") and (path.suffix == ".py" or (path / "__init__.py").exists())
}


@pytest.mark.parametrize("name", PARTS)
def test_a_package_imports_only_from_earlier_layers(name):
    used = set(re.findall(r"from nmca_lightning(?:\.| import )(_?[a-z]\w+)", PARTS[name])) - {name}
    assert not {other for other in used if LAYERS[other] >= LAYERS[name]}
    assert LAYERS[name] >= 9 or not re.search(r"(from|import) lightning", PARTS[name])
