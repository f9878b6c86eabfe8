import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from torchvision.datasets import MNIST

from dpadv.data import load_data, locate
from tests.data.test_splits import GREY, LABELS, make


def test_digits_is_built_in_and_always_split_alike():
    data = load_data("digits")
    assert (len(data.train), len(data.test), data.shape) == (1437, 360, (1, 8, 8))
    assert data.classes == tuple("0123456789") and data.source == "digits"
    assert data.train.images(slice(None)).max() == 1 and data.digest() == load_data("digits").digest()


@pytest.mark.parametrize("source", ["minst", "", "no/such.npz"])
def test_an_unknown_source_lists_the_choices(source):
    with pytest.raises(ValueError, match=r"unknown data.*digits, mnist"):
        locate(source)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder served on the loopback as MNIST's only mirror."""
    served = tmp_path / "served"
    served.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("DPADV_DATA", str(tmp_path / "home"))
        yield served
        server.shutdown()


def test_a_missing_set_is_downloaded_once(mirror, monkeypatch):
    resources = []
    for (name, _), array in zip(MNIST.resources, (GREY[:8], LABELS[:8], GREY[8:], LABELS[8:]), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (mirror / name).write_bytes(content := gzip.compress(header + array.astype(np.uint8).tobytes()))
        resources.append((name, hashlib.md5(content).hexdigest()))
    monkeypatch.setattr(MNIST, "resources", resources)
    assert load_data("mnist").digest() == make().digest()
    assert [file.name for file in (mirror.parent / "home").iterdir()] == ["mnist.npz"]
    for file in mirror.iterdir():
        file.unlink()
    assert load_data("mnist").digest() == make().digest()


def test_a_failed_download_says_what_to_do_and_leaves_nothing(mirror):
    with pytest.raises(ValueError, match=r"mnist is not at .* could not be downloaded.*DPADV_DATA"):
        load_data("mnist")
    assert list((mirror.parent / "home").iterdir()) == []
