"""Any model, unmodified, in an Opacus-style loop."""

import copy
import io
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpadv import PGD, GradSampleModule, ModuleValidator, PrivacyError
from tests import oracle, zoo
from tests.dropin.setting import classify, clipped_sum, mlp, private, records, train

FAST = pytest.mark.filterwarnings("error::dpadv.gradients.SlowPathWarning")
SLOW = pytest.mark.filterwarnings("ignore::dpadv.gradients.SlowPathWarning")


def check(model, loss, *batch, **options):
    bound, expected = oracle.clip_half(oracle.example_grads(model, loss, *batch))
    oracle.assert_same(clipped_sum(model, loss, *batch, max_grad_norm=bound, **options), expected, 1e-3)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=FAST if name in zoo.FAST else SLOW) for name in zoo.FAST | zoo.SLOW]
)
def test_equals_the_oracle(name):
    model, inputs, targets = zoo.build(name)
    check(model, lambda m, *b: zoo.loss(m(*b[:-1]), b[-1]), *inputs, targets)


@pytest.mark.parametrize("build", [zoo.gpt2_model, zoo.bert_model, zoo.lora_model])
@FAST
def test_a_hugging_face_models_own_loss_is_taken_for_each_example(build):
    def own_loss(model, ids, mask, labels):
        count = {"num_items_in_batch": (labels != -100).sum()} if isinstance(model, GradSampleModule) else {}
        return model(input_ids=ids, attention_mask=mask, labels=labels, **count).loss

    check(build(), own_loss, *zoo.text_batch())


def test_two_views_and_two_backward_passes_are_clipped_once():
    def trades(model, x, y):
        clean = model(x)
        if isinstance(model, GradSampleModule):
            F.cross_entropy(clean, y).backward(retain_graph=True)
        first = 0 if isinstance(model, GradSampleModule) else F.cross_entropy(clean, y)
        return first + 6 * F.kl_div(model(x.flip(1)).log_softmax(1), clean.softmax(1), reduction="batchmean")

    check(mlp(), trades, *records(10).tensors)


@pytest.mark.parametrize("size", [1, 3, 4, 7])
@FAST
def test_a_shared_mask_is_not_split_when_the_batch_happens_to_match(size):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    mask, x = nn.Transformer.generate_square_subsequent_mask(4).isinf(), torch.randn(size, 4, 8)
    check(layer, lambda m, x, y: zoo.loss(m(x, src_mask=mask), y), x, torch.randn(size, 1))


def test_a_shared_argument_can_be_declared():
    model = zoo.Net(lambda m, x, table: m.a(x) * table.sum(), a=nn.Linear(3, 2))
    table, batch = torch.rand(4), (torch.randn(4, 3), torch.randn(4, 1))
    check(model, lambda m, x, y: zoo.loss(m(x, table.to(x)), y), *batch, shared_arguments=[1])


@FAST
def test_batch_first_false_with_a_recurrent_state():
    def loss(model, x, h, y):
        out, state = model(x.transpose(0, 1), h.transpose(0, 1))
        return zoo.loss(torch.cat([out, state]).transpose(0, 1), y)

    check(nn.GRU(3, 4, 2), loss, torch.randn(5, 5, 3), torch.randn(5, 2, 4), torch.randn(5, 1), batch_first=False)


@dataclass
class Result:
    logits: torch.Tensor
    name: str


@pytest.mark.parametrize("size", [0, 1, 2, 5])
@pytest.mark.parametrize(
    "shape_output",
    [
        lambda out: out,
        lambda out: out.reshape(-1, 2),
        lambda out: out.transpose(0, 1),
        lambda out: out.sum((1, 2), keepdim=True).squeeze(),
        lambda out: out.argmax(2),
        lambda out: {"a": out[:, 0], "b": [None, out.flatten()]},
    ],
)
def test_outputs_are_laid_out_as_the_plain_model_has_them(shape_output, size):
    plain = zoo.Net(lambda m, x: shape_output(m.a(x)), a=nn.Linear(4, 2))
    x = torch.randn(size, 3, 4)
    torch.testing.assert_close(GradSampleModule(copy.deepcopy(plain))(x), plain(x), allow_subclasses=True)


@FAST
def test_dataclass_outputs_and_strings_that_are_only_passed_along():
    model = GradSampleModule(zoo.Net(lambda m, batch: Result(m.a(batch["x"]), "r"), a=nn.Linear(4, 2)))
    result = model({"x": torch.ones(3, 4), "id": ["a", "b", "c"]})
    assert (result.logits.shape, result.name) == ((3, 2), "r")


@SLOW
def test_a_python_list_with_an_item_for_each_example_is_split():
    plain = zoo.Net(lambda m, x, words: m.a(x) * torch.tensor([[len(word)] for word in words]), a=nn.Linear(4, 2))
    inputs = torch.randn(3, 4), ["a", "bb", "cccc"]
    torch.testing.assert_close(GradSampleModule(copy.deepcopy(plain))(*inputs), plain(*inputs))


def test_an_output_that_relates_examples_is_refused():
    model = GradSampleModule(zoo.Net(lambda m, x: m.a(x) @ m.a(x).T, a=nn.Linear(4, 2)))
    with pytest.raises(PrivacyError, match="relates examples"):
        model(torch.randn(5, 4))


@pytest.mark.parametrize("name", ["conv2d", "checkpoint"])
@pytest.mark.parametrize("training", [True, False])
@SLOW
def test_input_gradients_are_the_plain_models_and_record_nothing(name, training):
    plain, (x,), y = zoo.build(name)
    model = GradSampleModule(copy.deepcopy(plain)).train(training)
    ours, theirs = (torch.autograd.grad(zoo.loss(m(x.requires_grad_()), y), x)[0] for m in (model, plain))
    torch.testing.assert_close(ours, theirs)
    assert not model.private_model.run.tape.calls


def test_attacks_inside_the_loop_leave_only_the_training_gradient():
    def adversarial(model, x, y):
        x = PGD(0.1, 0.05, 2, random_start=False)(model, x, y).requires_grad_()
        classify(model, x, y).backward()  # as some attack libraries do
        model.zero_grad()
        return classify(model, (x + 0.1 * x.grad.sign()).detach(), y)

    check(mlp(), adversarial, *records(10).tensors)


@FAST
def test_autocast():
    def loss(model, x, y):
        with torch.autocast("cpu", enabled=x.dtype == torch.float32):
            return zoo.loss(model(x).to(x.dtype), y)

    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))
    batch = torch.randn(6, 2, 5, 5), torch.randn(6, 1)
    bound, expected = oracle.clip_half(oracle.example_grads(model, loss, *batch))
    oracle.assert_same(clipped_sum(model, loss, *batch, max_grad_norm=bound), expected, 0.03)  # 8 bits a value


def test_frozen_parameters_stay_until_they_are_unfrozen():
    plain = mlp()
    plain[0].requires_grad_(False)
    model, optimizer, loader = private(plain, noise_multiplier=1.0)
    before = plain[0].weight.clone()
    train(model, optimizer, loader)
    assert torch.equal(plain[0].weight, before)
    plain[0].requires_grad_(True)
    optimizer.noise_multiplier = 0.0
    train(model, optimizer, loader)
    assert not torch.equal(plain[0].weight, before)


def test_the_original_module_and_its_parts_are_private_too():
    def by_parts(model, x, y):
        plain = getattr(model, "_module", model)
        return F.cross_entropy(plain.body(x), y)

    check(zoo.Net(None, body=mlp()), by_parts, *records(10).tensors)


def test_a_compiled_model_is_accepted():
    plain, batch = mlp(), records(10)
    expected = clipped_sum(plain, classify, *batch.tensors)
    train(*private(torch.compile(plain, backend="eager"), batch, 10))
    oracle.assert_same({name: 10 * param.grad for name, param in plain.named_parameters()}, expected, 1e-5)


def test_state_dicts_copies_and_pickles():
    plain, x = mlp(), torch.ones(2, 6)
    model = GradSampleModule(plain)
    other = mlp()
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), model(x))
    model.load_state_dict({f"_module.{name}": 2 * value for name, value in other.state_dict().items()})
    assert torch.equal(plain[0].weight, 2 * other[0].weight)
    parent = nn.ModuleDict({"net": model})
    parent.load_state_dict(nn.ModuleDict({"net": other}).state_dict())
    assert list(parent.state_dict()) == [f"net.{name}" for name in other.state_dict()]

    torch.save(plain, file := io.BytesIO())
    file.seek(0)
    twin = copy.deepcopy(model)
    twin(x).mean().backward()
    assert twin.per_example_grads()["2.bias"].shape == (2, 3) and not model.private_model.run.tape.calls
    for ordinary in (copy.deepcopy(plain), torch.load(file, weights_only=False), model.to_standard_module()):
        ordinary(x).sum().backward()
        assert ordinary[2].bias.grad.eq(2).all()


def test_the_loss_prints_and_saves_like_any_tensor():
    loss = GradSampleModule(mlp())(torch.ones(2, 6)).mean()
    assert f"{loss:.3f}" == f"{loss.item():.3f}" and repr(loss).startswith("tensor(")
    torch.save(loss, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file) == loss
    assert copy.deepcopy(loss.detach()) == loss


def test_fix_replaces_a_layer_that_is_registered_twice_by_one():
    fixed = ModuleValidator.fix(nn.Sequential(*[nn.BatchNorm2d(4)] * 2))
    assert type(fixed[0]) is nn.GroupNorm and fixed[0] is fixed[1]


def test_fix_replaces_batch_norm_and_leaves_attention_alone():
    model = nn.ModuleList([nn.BatchNorm2d(48), nn.InstanceNorm1d(3, track_running_stats=True)])
    model.append(nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True))
    assert len(ModuleValidator.validate(model)) == 2
    fixed, x = ModuleValidator.fix(model), torch.randn(3, 4, 8)
    assert ModuleValidator.is_valid(fixed) and not ModuleValidator.is_valid(model)
    assert fixed[0].num_groups == 16 and not list(fixed.buffers())
    assert torch.equal(fixed[2](x), model[2](x))


@pytest.mark.parametrize("error", [KeyError, RuntimeError, AttributeError])
@FAST
def test_a_models_own_error_is_seen_and_does_not_choose_a_slower_route(error):
    faults = [error("once")]

    def forward(m, x):
        if faults:
            raise faults.pop()
        return m.a(x)

    made = private(zoo.Net(forward, a=nn.Linear(6, 3)), batch_size=48)
    with pytest.raises(error, match="once"):
        train(*made)
    train(*made)


def test_a_bug_met_while_finding_the_layout_is_seen():
    model = GradSampleModule(zoo.Net(lambda m, x, mask: m.a(x) * {1: mask}[len(x)], a=nn.Linear(4, 2)))
    with pytest.raises(KeyError):
        model(torch.ones(3, 4), torch.ones(3, 1))


def test_an_inputs_gradient_has_the_inputs_layout():
    model, x = GradSampleModule(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())), torch.rand(5, 3, 6, 6)
    assert torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0].is_contiguous()
