"""Differentially private, adversarially robust training for PyTorch."""
