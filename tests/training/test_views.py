import pytest
import torch
import torch.nn.functional as F

from dpadv.training import views
from dpadv.training.plan import make_plan
from dpadv_kernels import stream_state
from tests.training.helpers import steady_model, tiny_recipe


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_draws_every_reflected_crop_and_nothing_else(flip):
    image = torch.rand(1, 2, 5, 7)
    padded = F.pad(image, (2, 2, 2, 2), "reflect")[0]
    crops = [padded[:, top : top + 5, left : left + 7] for top in range(5) for left in range(5)]
    crops += [crop.flip(2) for crop in crops if flip]
    drawn = views.augment(image.expand(1000, -1, -1, -1), 2, flip)
    assert torch.equal(drawn.unique(dim=0), torch.stack(crops).unique(dim=0))


def test_augmentation_reads_nothing_back_from_the_device():
    assert views.augment(torch.empty(3, 2, 5, 7, device="meta"), 9, True).shape == (3, 2, 5, 7)


def test_the_training_radius_ramps_up():
    plan = make_plan(tiny_recipe(training_attack={"radius": 0.12, "steps": 4, "ramp": 0.5}), 24)
    x, y = torch.full((4, 3, 6, 6), 0.5), torch.zeros(4, dtype=torch.long)
    shares, stream = [torch.tensor(plan.radius_share_at(step)) for step in range(4)], stream_state(bytes(32), "cpu")
    radii = [(views.make_views(steady_model(), x, y, plan, share, stream) - 0.5).abs().max() for share in shares]
    assert radii == pytest.approx([0.04, 0.08, 0.12, 0.12], abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "precision", "dtype"),
    [
        ({"avx2": True}, None, torch.float32),
        ({"amx_bf16": True}, None, torch.bfloat16),
        ({"amx_bf16": True}, "fp32", torch.float32),
        ({"avx2": True}, "bf16", torch.bfloat16),
    ],
)
def test_the_attack_runs_in_bf16_on_hardware_that_has_it_unless_told(monkeypatch, flags, precision, dtype):
    assert "architecture" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    model, seen = steady_model(), set()
    model[0].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    x = torch.rand(4, 3, 6, 6)
    attacked = views.make_views(
        model,
        x,
        torch.zeros(4, dtype=torch.long),
        make_plan(tiny_recipe(precision=precision), 24),
        1.0,
        stream_state(bytes(32), "cpu"),
    )
    assert seen == {dtype} and attacked.dtype == torch.float32 and (attacked[:, 0] - x).abs().max() <= 0.05 + 1e-7
