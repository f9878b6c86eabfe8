import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from dpadv.models import BUILT_IN, build_model, load_starting_weights
from dpadv.models.cnn import SoftThreshold
from dpadv.models.wide_resnet import StandardisedConv2d


def small_factory(num_classes, in_channels):
    return nn.Sequential(nn.Conv2d(in_channels, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, num_classes))


def needy_factory(depth): ...


@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 8, 8), (3, 24, 37), (2, 5, 70)])
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("pixel_threshold", [None, 0.5])
def test_built_in_models_take_any_size_and_treat_rows_alone(name, shape, pixel_threshold):
    model, x = build_model(name, shape, 7, pixel_threshold=pixel_threshold).train(), torch.rand(3, *shape)
    assert model.rowwise and not list(model.buffers())
    torch.testing.assert_close(model(x)[1:2], model(x[1:2]), atol=1e-4, rtol=1e-4)
    assert model(x).shape == (3, 7)


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("paper-cnn", (1, 28, 28), 20 * 26 + 50 * 501 + 500 * 2451 + 10 * 501),
        ("tanh-cnn", (1, 28, 28), 26_010),
        ("deep-tanh-cnn", (3, 32, 32), 550_570),
        ("wrn-16-4", (3, 32, 32), 2_748_890),
    ],
)
def test_the_published_numbers_of_weights(name, shape, count):
    assert sum(p.numel() for p in build_model(name, shape, 10).parameters()) == count


def test_large_images_do_not_grow_the_model():
    sizes = [sum(p.numel() for p in build_model("tanh-cnn", (3, s, s), 10).parameters()) for s in (64, 224)]
    assert sizes[0] == sizes[1]


def test_standardised_filters_ignore_shift_and_scale():
    conv, x = StandardisedConv2d(3, 4, 3), torch.rand(2, 3, 6, 6)
    conv.weight.data.normal_()
    before = conv(x)
    conv.weight.data.mul_(5).add_(2)
    torch.testing.assert_close(conv(x), before, atol=1e-4, rtol=0)


def test_a_factory_gets_the_arguments_that_it_names():
    assert build_model(f"{__name__}:small_factory", (3, 8, 8), 5)(torch.rand(2, 3, 8, 8)).shape == (2, 5)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet19", "unknown model 'resnet19'"),
        ("fasterrcnn_resnet50_fpn", "unknown model"),
        ("no_such_module:make", "No module named"),
        (f"{__name__}:absent", "has no attribute"),
        (f"{__name__}:needy_factory", "missing a required argument"),
        ("os:getpid", "returned a int"),
    ],
)
def test_bad_names_are_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        build_model(name, (3, 8, 8), 5)


def test_public_torchvision_weights_load_under_a_new_head(tmp_path):
    public = torchvision.models.shufflenet_v2_x0_5().eval()
    save_file(public.state_dict(), tmp_path / "public.safetensors")
    model = build_model("shufflenet_v2_x0_5", (1, 32, 32), 3).eval()
    head = model.fc.weight.clone()
    load_starting_weights(model, tmp_path / "public.safetensors")
    assert torch.equal(model.fc.weight, head)
    public.fc, x = model.fc, torch.rand(2, 1, 32, 32)
    scaled = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(x.expand(-1, 3, -1, -1))
    assert torch.equal(model(x), public(scaled))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"0.weight": torch.zeros(2, 1, 3, 3)}, r"shape \(2, 1, 3, 3\) for '0.weight'"),
        ({"3.bias": None}, "nothing for '3.bias'"),
        ({"extra": torch.zeros(1)}, "'extra', which the model lacks"),
    ],
)
def test_weights_for_another_model_are_refused(tmp_path, changes, cause):
    model = small_factory(5, 3)
    save_file({k: v for k, v in (model.state_dict() | changes).items() if v is not None}, tmp_path / "w")
    with pytest.raises(ValueError, match=cause):
        load_starting_weights(model, tmp_path / "w")


def test_a_pickle_is_not_loaded(tmp_path):
    model = small_factory(5, 3)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    with pytest.raises(ValueError, match="not a readable safetensors file"):
        load_starting_weights(model, tmp_path / "w.pt")


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 9, 7)])
def test_the_mirrored_model_is_the_mean_of_the_smooth_one_on_an_image_and_its_mirror(shape):
    mirrored, smooth = build_model("mirrored-cnn", shape, 5), build_model("smooth-cnn", shape, 5)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(mirrored.parameters()), smooth.parameters())
    x = torch.rand(3, *shape)
    torch.testing.assert_close(mirrored(x), (smooth(x) + smooth(x.flip(-1))) / 2)
    assert mirrored(x[:0]).shape == (0, 5)


def test_the_doubled_model_is_the_deep_one_at_twice_the_contrast():
    doubled, deep = (build_model(name, (3, 8, 8), 5) for name in ("deep-tanh-cnn-x2", "deep-tanh-cnn"))
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(doubled.parameters()), deep.parameters())
    x = torch.rand(3, 3, 8, 8)
    torch.testing.assert_close(doubled(x), deep(2 * x - 0.5))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_pixel_threshold_changes_the_scaling_and_no_weights(name):
    plain, thresholded = build_model(name, (1, 8, 8), 3), build_model(name, (1, 8, 8), 3, pixel_threshold=0.3)
    thresholded.load_state_dict(plain.state_dict())
    black_and_white = (torch.rand(4, 1, 8, 8, generator=torch.Generator().manual_seed(0)) > 0.5).float()
    greys = torch.where(black_and_white == 1, 0.7, 0.02)
    torch.testing.assert_close(thresholded(greys), plain(black_and_white), atol=0.01, rtol=0)
    assert not torch.allclose(plain(greys), plain(black_and_white), atol=1e-3)


@pytest.mark.parametrize("level", [0.25, 0.5])
def test_a_pixel_threshold_leaves_an_attack_its_gradient(level):
    pixels = torch.linspace(0, level + 0.5, 256, requires_grad=True)
    SoftThreshold(level)(pixels).sum().backward()
    assert (pixels.grad > 0).all()


def test_a_pixel_threshold_is_refused_for_other_models():
    with pytest.raises(ValueError, match="pixel_threshold applies to the built-in models only"):
        build_model("resnet18", (3, 8, 8), 5, pixel_threshold=0.5)
