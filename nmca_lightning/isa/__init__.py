"""Independent Subspace Analysis (Szabó, Póczos and Lőrincz), whose equations are cited by number.

Below ``estimator``, signals are (components, rows) arrays, so that each component is contiguous.
Nothing is re-exported: the sources and the Amari index load without scikit-learn.
"""
