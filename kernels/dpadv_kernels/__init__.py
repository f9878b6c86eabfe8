"""The tensor operations of DP-SGD and PGD, each as a Triton kernel and a PyTorch version. See docs/kernels.md."""

from dpadv_kernels import contact_cases  # noqa: F401  (registers them)
from dpadv_kernels.allowance import rounding_allowance
from dpadv_kernels.backend import check_kernels
from dpadv_kernels.chacha import keystream, stream_state, uniform
from dpadv_kernels.clip import clip_factors
from dpadv_kernels.contact import KernelMismatch
from dpadv_kernels.dense import dense_sq_norms, dense_weighted_sum
from dpadv_kernels.direct import direct_sq_norms, outer_products
from dpadv_kernels.gram import gram_sq_norms
from dpadv_kernels.group_norm import WIDEST_GROUP, group_norm_backward, group_norm_forward
from dpadv_kernels.matmul import linear
from dpadv_kernels.noise import add_noise, normal
from dpadv_kernels.outer_sum import outer_weighted_sum
from dpadv_kernels.pairs import Window
from dpadv_kernels.project import project_step
from dpadv_kernels.standardised import (
    Jacobian,
    add_pulled_back,
    centred_filters,
    inverse_root_jacobian,
    standardised_dense_sq_norms,
    standardised_sq_norms,
)
from dpadv_kernels.step import SGD, Adam, noisy_step

__all__ = [
    "SGD",
    "WIDEST_GROUP",
    "Adam",
    "Jacobian",
    "KernelMismatch",
    "Window",
    "add_noise",
    "add_pulled_back",
    "centred_filters",
    "check_kernels",
    "clip_factors",
    "dense_sq_norms",
    "dense_weighted_sum",
    "direct_sq_norms",
    "gram_sq_norms",
    "group_norm_backward",
    "group_norm_forward",
    "inverse_root_jacobian",
    "keystream",
    "linear",
    "noisy_step",
    "normal",
    "outer_products",
    "outer_weighted_sum",
    "project_step",
    "rounding_allowance",
    "standardised_dense_sq_norms",
    "standardised_sq_norms",
    "stream_state",
    "uniform",
]
