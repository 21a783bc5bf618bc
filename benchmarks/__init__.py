"""The commands behind every figure in the docs."""

from sklearn.utils import _array_api

# cca-zoo 4.0.1 imports this private function by the name that it had before scikit-learn 1.10.
vars(_array_api).setdefault("device", getattr(_array_api, "array_device", None))
