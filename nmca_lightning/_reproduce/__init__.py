"""The paper's experiments, as tables of trials that are run once and kept."""
