"""The figures of docs/results.md: accuracy and leakage of the shipped recipes, beside the paper's."""
