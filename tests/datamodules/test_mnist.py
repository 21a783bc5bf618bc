import struct
from unittest import mock
from urllib.error import URLError

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

from nmca_lightning import SharedComponents, load
from nmca_lightning.datamodules import NoisyMNIST
from nmca_lightning.encoders import Backbone
from nmca_lightning.errors import InputError
from nmca_lightning.models import CCA, DCCA
from nmca_lightning.training.trainers import fit_quietly


@pytest.fixture(autouse=True)
def fetch():
    """Stands in for the network, which is down."""
    target = "torchvision.datasets.mnist.download_and_extract_archive"
    with mock.patch(target, side_effect=URLError("no route")) as fake:
        yield fake


def write_mnist(root, images, labels, n_train):
    folder = root / "MNIST" / "raw"
    folder.mkdir(parents=True)
    for part, rows in (("train", slice(n_train)), ("t10k", slice(n_train, None))):
        count = len(labels[rows])
        header = struct.pack(">4i", 2051, count, 28, 28)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(header + images[rows].tobytes())
        header = struct.pack(">2i", 2049, count)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(header + labels[rows].tobytes())


@pytest.fixture
def bars(tmp_path):
    """300 images of a level bar, each of its own brightness or length, with arbitrary labels."""
    images = np.zeros((300, 28, 28), np.uint8)
    for number, image in enumerate(images):
        image[13:15, 3 + number // 150 : 25 - number // 150] = 100 + number % 150
    labels = np.random.default_rng(0).integers(5, size=300).astype(np.uint8)
    write_mnist(tmp_path, images, labels, 240)
    return images / 255, labels


def pairs(data):
    return np.array([row_id.split(":") for row_id in data.data.row_ids], int)


def test_pairs_are_two_images_of_one_digit_from_one_part(tmp_path, bars, fetch):
    images, labels = bars
    data = NoisyMNIST(tmp_path, max_angle=0, noise=0)
    numbers = pairs(data)
    for view, own in zip(data.data.views, numbers.T, strict=True):
        np.testing.assert_allclose(view[:, 0], images[own], atol=1e-5)
        np.testing.assert_array_equal(labels[own], data.data.labels)
    assert np.all(numbers[:, 0] != numbers[:, 1])
    train, val, test = (set(numbers[rows].ravel()) for rows in vars(data.split).values())
    assert (len(train), len(val), test) == (200, 40, set(range(240, 300)))
    assert train | val == set(range(240))
    fetch.assert_not_called()


def test_angles_and_noise_span_their_ranges_and_follow_the_seed(tmp_path, bars):
    data = NoisyMNIST(tmp_path)
    rotated, noisy = (view[:, 0] for view in data.data.views)
    # The right half of a bar points along its angle.
    centres = np.array([ndimage.center_of_mass(image[:, 14:]) for image in rotated])
    angles = np.degrees(np.arctan2(centres[:, 0] - 13.5, centres[:, 1] + 0.5))
    np.testing.assert_allclose(np.quantile(angles, [0, 0.25, 1]), [-45, -22, 45], atol=5)
    np.testing.assert_allclose(np.quantile(noisy[:, :10], [0, 0.3, 1]), [0, 0.3, 1], atol=0.01)
    assert noisy.max() == 1
    assert np.all(noisy >= bars[0][pairs(data)[:, 1]] - 1e-6)
    for seed, same in ((0, True), (1, False)):
        again = NoisyMNIST(tmp_path, seed=seed).data.views
        assert [*map(np.array_equal, again, data.data.views)] == [same] * 2


def test_an_image_with_no_partner_in_its_part_is_left_out(tmp_path):
    labels = np.array([0] * 30 + [0, 0, 7], np.uint8)
    write_mnist(tmp_path, np.zeros((33, 28, 28), np.uint8), labels, 30)
    data = NoisyMNIST(tmp_path)
    assert pairs(data)[data.split.test].tolist() == [[30, 31], [31, 30]]


@pytest.mark.parametrize("failure", [URLError("no route"), ConnectionResetError("no route")])
def test_a_failed_download_is_one_line_that_says_where_the_files_go(tmp_path, fetch, failure):
    fetch.side_effect = failure
    with pytest.raises(InputError, match=r"^Cannot download MNIST .*no route.*MNIST.raw$"):
        NoisyMNIST(tmp_path).load()
    fetch.reset_mock()
    with pytest.raises(InputError, match="MNIST is missing"):
        NoisyMNIST(tmp_path, download=False).load()
    fetch.assert_not_called()


@pytest.mark.parametrize("length", [0, 6, 1000])
def test_a_truncated_file_is_refused(tmp_path, bars, length):
    path = tmp_path / "MNIST/raw/t10k-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="damaged"):
        NoisyMNIST(tmp_path).load()


@pytest.mark.parametrize("encoder", ["auto", ["backbone", "mlp"]])
def test_images_and_vectors_mix_and_reload(encoder):
    rng = np.random.default_rng(0)
    level = rng.normal(size=(60, 1))
    views = [level[..., None] + rng.normal(size=(60, 8, 8)), level + rng.normal(0, 0.1, (60, 4))]
    options = {"encoder": encoder}, {"max_steps": 5}
    fit = SharedComponents(1, "dcca", 0, *options).fit(views)
    assert all(abs(np.corrcoef(own.T, level.T)[0, 1]) > 0.5 for own in fit.transform(views))
    fit.model_.save("model.ckpt")
    again = load("model.ckpt")([torch.as_tensor(view) for view in views])
    np.testing.assert_allclose(again[0].detach(), fit.transform(views)[0], atol=1e-5)


def test_an_untrained_backbone_tells_images_apart_in_eval_mode():
    model = DCCA([(3, 32, 32), 4], 1, encoder=[Backbone("mobilenet_v3_small"), "mlp"]).eval()
    assert model([torch.randn(20, 3, 32, 32), None])[0].std() > 1e-4


def test_convolutions_beat_linear_cca_on_real_digits(tmp_path, real_data):
    table = np.loadtxt(real_data / "mnist_5k" / "mnist_5k.csv.gz", np.uint8, delimiter=",")
    table = np.random.default_rng(0).permutation(table)
    write_mnist(tmp_path, table[:, :-1], table[:, -1], 4000)
    data, accuracy = NoisyMNIST(tmp_path), {}
    train, test, labels = data.split.train, data.split.test, data.data.labels
    for kind in (CCA, DCCA):
        model = kind(data.view_shapes, 10)
        fit_quietly(model, data, max_steps=200)
        own = model([data.data.views[0], None])[0].detach()
        classifier = LogisticRegression(max_iter=1000).fit(own[train], labels[train])
        accuracy[kind] = classifier.score(own[test], labels[test])
    assert accuracy[DCCA] > accuracy[CCA] + 0.08
