"""The built-in data sets.

MNIST is by LeCun, Cortes and Burges; Fashion-MNIST by Xiao, Rasul and Vollgraf; CIFAR-10 by
Krizhevsky; the digits by Alpaydin and Kaynak, as shipped with scikit-learn.
"""

import os
import socket
import tempfile
from http.client import HTTPException
from pathlib import Path

import numpy as np

from dpadv.data.npz import load_npz
from dpadv.data.splits import Data

_TORCHVISION_NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
_CLASSES = {
    "fashion-mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(","),  # noqa: SIM905
    "cifar10": ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
}
_DIGITS_TEST_SIZE = 360
_SILENCE_SECONDS = 30


def data_home() -> Path:
    """`$DPADV_DATA`, or else `dpadv` in the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("DPADV_DATA") or cache / "dpadv").expanduser()


def load_named(name: str) -> Data:
    if name == "digits":
        return _digits()
    path = data_home() / f"{name}.npz"
    if not path.exists():
        _download(name, path)
    return load_npz(path, _CLASSES.get(name))


def _digits() -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))  # this generator's stream never changes
    test, train = order[:_DIGITS_TEST_SIZE], order[_DIGITS_TEST_SIZE:]
    images = digits.images / 16
    return Data.from_tensors(images[train], digits.target[train], images[test], digits.target[test])


def _download(name: str, path: Path) -> None:
    import torchvision

    fetch = getattr(torchvision.datasets, _TORCHVISION_NAMES[name])
    path.parent.mkdir(parents=True, exist_ok=True)
    usual_timeout = socket.getdefaulttimeout()
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        socket.setdefaulttimeout(_SILENCE_SECONDS)  # torchvision sets none, and would wait for ever
        try:
            train, test = fetch(scratch, train=True, download=True), fetch(scratch, train=False)
        except (OSError, RuntimeError, HTTPException) as error:
            raise ValueError(
                f"{name} is not at {path} and could not be downloaded ({str(error).strip().splitlines()[-1]}): "
                f"connect to the network, or set DPADV_DATA to a folder that holds {path.name}"
            ) from error
        finally:
            socket.setdefaulttimeout(usual_timeout)
        whole = Path(scratch) / path.name
        np.savez(whole, x_train=train.data, y_train=train.targets, x_test=test.data, y_test=test.targets)
        whole.replace(path)
