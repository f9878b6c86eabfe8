"""Randomized response: local differential privacy for answers to a question with k choices."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import overload

import numpy as np
import torch
from numpy.typing import ArrayLike

from dpadv.privacy.randomness import Secrets, secret_uniforms

TWO_COINS = math.log(3)


@dataclass(frozen=True)
class Frequencies:
    """Each category's true share, with its interval. Being unbiased, an estimate can fall outside [0, 1].

    The last axis is the category. For a table, `estimate[question, category]`. `row_epsilon` is what publishing
    cost each person: the number of questions times the ε of one answer.
    """

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    row_epsilon: float


@overload
def randomized_response(
    answers: torch.Tensor, epsilon: float = ..., categories: int = ..., key: bytes | None = ...
) -> torch.Tensor: ...
@overload
def randomized_response(
    answers: ArrayLike, epsilon: float = ..., categories: int = ..., key: bytes | None = ...
) -> np.ndarray: ...
def randomized_response(
    answers: torch.Tensor | ArrayLike, epsilon: float = TWO_COINS, categories: int = 2, key: bytes | None = None
) -> torch.Tensor | np.ndarray:
    """Publish each answer (a boolean, or 0 to categories − 1) with ε-differential privacy.

    An answer is replaced by a uniform one with probability k / (e^ε + k − 1). The default is the two-coin
    scheme. A tensor comes back as a tensor and anything else as an array, in the same shape and, if it
    can hold every category, the same dtype. `epsilon` is for one answer, so a person's row in a table of
    ten questions costs 10 ε, and publishing an answer twice spends ε twice.

    The coins come from `key`, by default a fresh secret one: whoever knows it can tell which answers are true.

    >>> randomized_response([[True, False], [False, False], [True, True]]).shape  # three people, two questions
    (3, 2)
    """
    replace_rate = _replace_rate(epsilon, categories)
    truth = _category_numbers(answers, categories)
    key = Secrets().key("randomized response") if key is None else key
    coin, choice = secret_uniforms(key, 2 * truth.size).reshape(2, *truth.shape)
    # With <=, the coin's finite resolution can only replace more often, which is the private side.
    published = np.where(coin <= replace_rate, (choice * categories).astype(np.int64), truth)

    if isinstance(answers, torch.Tensor):
        every, result = torch.arange(categories), torch.from_numpy(published).to(answers.device)
        return result.to(answers.dtype) if torch.equal(every.to(answers.dtype).long(), every) else result
    dtype, numbers = np.asarray(answers).dtype, np.arange(categories)
    return published.astype(dtype) if np.array_equal(numbers.astype(dtype), numbers) else published


def estimate_frequencies(
    published: torch.Tensor | ArrayLike, epsilon: float = TWO_COINS, categories: int = 2, confidence: float = 0.95
) -> Frequencies:
    """Estimate the share of each true answer from the output of `randomized_response`.

    `published` has a row for each person: one answer, or a column for each question, which are estimated
    apart. `epsilon` and `categories` are those that it was published with. Each interval holds its true
    share with probability `confidence`: it is Clopper and Pearson's, put through the same correction.

    >>> found = estimate_frequencies([[1, 0], [1, 0], [1, 0], [0, 1]], epsilon=math.log(3))
    >>> found.estimate[:, 1].round(2).tolist(), round(found.row_epsilon, 2)
    ([1.0, 0.0], 2.2)
    """
    from scipy.stats import beta  # Slow to import, and training on randomized labels does not need it.

    replace_rate = _replace_rate(epsilon, categories)
    answers = _category_numbers(published, categories)
    if answers.size == len(np.atleast_1d(answers)):  # a single column is one question
        answers = answers.ravel()
    if answers.size == 0:
        raise ValueError("There are no answers, so no share can be estimated. Pass at least one published answer.")
    if replace_rate >= 1:
        raise ValueError(f"At epsilon={epsilon} every answer is a coin and says nothing. Use a larger epsilon.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence is {confidence!r}; it must lie between 0 and 1, such as 0.95.")
    people, questions, tail = len(answers), answers.size // len(answers), (1 - confidence) / 2
    counts = np.array([np.bincount(column, minlength=categories) for column in answers.reshape(people, -1).T])
    low = np.where(counts > 0, beta.ppf(tail, counts, people - counts + 1), 0)
    high = np.where(counts < people, beta.isf(tail, counts + 1, people - counts), 1)
    shares = np.stack([counts / people, low, high]).reshape(3, *answers.shape[1:], categories)
    estimate, low, high = (shares - replace_rate / categories) / (1 - replace_rate)
    return Frequencies(estimate, low, high, questions * epsilon)


def _replace_rate(epsilon: float, categories: int) -> float:
    if not isinstance(categories, Integral) or categories < 2:
        raise ValueError(f"categories is {categories!r}; it must be the number of possible answers, at least 2.")
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon is {epsilon!r}; it must be finite and not negative. ln 3 is the two-coin scheme.")
    odds_against = math.exp(-epsilon)  # e^ε itself would overflow.
    return categories * odds_against / (1 + (categories - 1) * odds_against)


def _category_numbers(answers: torch.Tensor | ArrayLike, categories: int) -> np.ndarray:
    values = answers.detach().cpu().double().numpy() if isinstance(answers, torch.Tensor) else np.asarray(answers)
    remedy = (
        f"Code each answer as a whole number from 0 to {categories - 1}, or set categories to the number of choices."
    )
    if values.dtype.kind not in "biuf":
        raise ValueError(f"The answers have dtype {values.dtype}, which is not a number or a boolean. {remedy}")
    if strays := np.count_nonzero(~np.isin(values, np.arange(categories))):
        raise ValueError(f"{strays} of the answers are in none of the {categories} categories. {remedy}")
    return values.astype(np.int64)
