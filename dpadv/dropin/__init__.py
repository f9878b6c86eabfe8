"""The Opacus-style API. Its names are exported from `dpadv`."""
