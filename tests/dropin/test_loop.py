"""The same training as Opacus, from the same script."""

import collections
import gc
import os
import pickle

import opacus
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import dpadv
from dpadv import BatchMemoryManager, DPDataLoader, DPOptimizer, GradSampleModule, PrivacyEngine, PrivacyError
from dpadv.privacy.adaptive import AdaptiveBound
from tests import oracle
from tests.dropin.setting import classify, mlp, private, records, train

pytestmark = pytest.mark.filterwarnings("ignore:With a generator", "ignore:Secure RNG", "ignore:Full backward hook")

MODELS = {
    "cnn": lambda: (
        nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
        ),
        torch.randn(38, 2, 6, 6),
    ),
    "text": lambda: (
        nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Flatten(), nn.Linear(40, 3)),
        torch.randint(9, (38, 5)),
    ),
}


def script(library, name, make_optimizer, reduction="mean", accumulate=1, **options):
    torch.manual_seed(0)
    model, x = MODELS[name]()
    criterion = nn.CrossEntropyLoss(reduction=reduction)
    made = library.PrivacyEngine().make_private(
        module=model,
        optimizer=make_optimizer(model.parameters(), lr=0.02),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(x, torch.arange(38) % 3), batch_size=10),
        noise_multiplier=0.0,
        poisson_sampling=False,
        loss_reduction=reduction,
        **{"max_grad_norm": 3.0} | options,
    )
    wrapped, optimizer, loader, criterion = made[0], made[1], made[-1], made[2] if len(made) == 4 else criterion
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for _ in range(5 * accumulate):
        for index, (x, y) in enumerate(loader):
            criterion(wrapped(x), y).backward()
            if (index + 1) % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    return {name: param.detach().double() for name, param in model.named_parameters()}


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize(
    ("name", "make_optimizer", "options"),
    [
        ("cnn", lambda params, lr: optim.SGD(params, lr, momentum=0.9), {}),
        ("cnn", optim.AdamW, {"reduction": "sum"}),
        ("cnn", optim.RMSprop, {"grad_sample_mode": "functorch"}),
        ("cnn", optim.SGD, {"accumulate": 2}),
        ("cnn", optim.SGD, {"clipping": "per_layer", "max_grad_norm": [0.5, 0.1, 0.2, 0.3, 2, 0.7]}),
        ("text", optim.Adam, {}),
        ("text", optim.SGD, {"grad_sample_mode": "ghost"}),
    ],
)
def test_twenty_noiseless_steps_match_opacus(name, make_optimizer, options):
    ours, theirs = (script(library, name, make_optimizer, **options) for library in (dpadv, opacus))
    oracle.assert_same(ours, theirs, 2e-4)


def test_physical_batches_change_nothing():
    def run(limit):
        torch.manual_seed(0)
        engine = PrivacyEngine()
        model, optimizer, loader = private(
            engine=engine, noise_multiplier=1.0, noise_generator=torch.Generator().manual_seed(1)
        )
        with BatchMemoryManager(data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer) as pieces:
            assert max(len(x) for x, _ in pieces) <= limit
            train(model, optimizer, pieces, epochs=2)
        assert engine.accountant.history == [(1.0, 0.25, 8)]
        return model.state_dict()

    torch.testing.assert_close(run(5), run(48))


Pair = collections.namedtuple("Pair", "label name")


@pytest.mark.parametrize("workers", [0, 1])
def test_empty_batches_keep_their_structure_and_are_noised_counted_steps(workers):
    dataset = [{"x": torch.rand(6), "rest": Pair(i % 3, f"record {i}")} for i in range(30)]
    engine, plain = PrivacyEngine(), nn.Sequential(nn.Linear(6, 3))
    loader = DataLoader(dataset, num_workers=workers, persistent_workers=bool(workers))
    model, optimizer, loader = private(plain, engine=engine, loader=loader, noise_multiplier=1.0)
    sizes = []
    for batch in (batch for _ in range(2) for batch in loader):
        before = plain[0].weight.clone()
        train(model, optimizer, [(batch["x"], batch["rest"].label)])
        sizes.append(len(batch["x"]))
        assert batch["x"].shape[1:] == (6,) and len(batch["rest"].name) == sizes[-1]
        assert (plain[0].weight != before).all() and plain[0].weight.isfinite().all()
    assert 0 in sizes and len(engine.accountant) == len(sizes) == 60


def test_a_loader_that_is_read_one_batch_ahead_works():
    def ahead(loader):
        batches = iter(loader)
        current = next(batches)
        for following in batches:
            yield current
            current = following
        yield current

    engine = PrivacyEngine()
    model, optimizer, loader = private(engine=engine)
    train(model, optimizer, ahead(loader))
    assert len(engine.accountant) == 4


def test_the_parts_work_without_an_engine():
    plain, dataset = mlp(), records(10)
    bound, expected = oracle.clip_half(oracle.example_grads(plain, classify, *dataset.tensors))
    model, accountant = GradSampleModule(plain), dpadv.RDPAccountant()
    optimizer = DPOptimizer(
        optim.SGD(plain.parameters()), noise_multiplier=0, max_grad_norm=bound, expected_batch_size=4
    )
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(sample_rate=1.0))
    for x, y in DPDataLoader(dataset, sample_rate=1.0):
        optimizer.signal_skip_step()
        train(model, optimizer, [(x[:3], y[:3]), (x[3:], y[3:])])
    oracle.assert_same({name: 4 * param.grad for name, param in plain.named_parameters()}, expected, 1e-4)
    assert accountant.history == [(0.0, 1.0, 1)]

    with pytest.raises(PrivacyError, match="several backward passes"):
        classify(model, x, y).backward(), classify(model, x, y).backward(), optimizer.step()
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(PrivacyError, match="no private model"):
        optimizer.step()


def test_the_model_may_be_wrapped_after_the_optimizer_is_made():
    plain = mlp()
    optimizer = DPOptimizer(optim.SGD(plain.parameters()), noise_multiplier=0, max_grad_norm=1, expected_batch_size=4)
    loss = classify(GradSampleModule(plain), *records(4).tensors)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    assert plain[0].weight.grad.any()


def test_a_copy_of_a_private_loader_is_another_runs():
    model, optimizer, loader = private()
    train(model, optimizer, loader)
    twin = pickle.loads(pickle.dumps(loader))
    with pytest.raises(PrivacyError, match="did not hand out"):
        train(model, optimizer, twin)
    train(*private(loader=twin))


ADAPTIVE = {
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.3,
    "max_clipbound": 99,
    "min_clipbound": 1e-3,
}


def test_adaptive_clipping_finds_the_quantile_and_pays_for_it():
    plain, dataset, engine = mlp(), records(200), PrivacyEngine()
    median = oracle.norms(oracle.example_grads(plain, classify, *dataset.tensors)).median().item()
    frozen = optim.SGD(plain.parameters(), lr=0)
    options = {"clipping": "adaptive", "unclipped_num_std": 1.0, "noise_multiplier": 1.6, "max_grad_norm": 0.1}
    model, optimizer, loader = private(plain, dataset, 200, engine, optimizer=frozen, **ADAPTIVE, **options)
    train(model, optimizer, loader, epochs=40)
    assert optimizer.max_grad_norm == pytest.approx(median, rel=0.03)
    assert engine.accountant.history == [(1.6, 1.0, 40)]
    assert optimizer._mechanism.noise_multiplier**-2 + 2.0**-2 == pytest.approx(1.6**-2)
    rule = AdaptiveBound(unclipped_num_std=3.0, **ADAPTIVE)
    moves = torch.tensor([rule.next_bound(1.0, torch.tensor(0.0), 30, bytes([i]) * 32) for i in range(256)]).log()
    assert moves.std().item() == pytest.approx(0.3 * 3 / 30, rel=0.15)


def test_automatic_clipping_normalises():
    plain = mlp()
    train(*private(plain, records(1), 1, clipping="automatic", max_grad_norm=50.0))
    assert 49 < oracle.flat(param.grad for param in plain.parameters()).norm() < 50


def live_tensors():
    return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())


def test_memory_does_not_grow_over_a_thousand_steps_or_after_exceptions():
    model, optimizer, loader = private(dataset=records(1000), batch_size=10, noise_multiplier=1.0)

    def fail_midway():
        with pytest.raises(KeyError):
            for batch in loader:
                classify(model, *batch).backward()
                raise KeyError

    fail_midway()
    train(model, optimizer, loader)
    gc.collect()
    before = live_tensors()
    gc.disable()  # activations must go at once, not whenever the collector runs
    try:
        train(model, optimizer, loader, epochs=10)
        assert live_tensors() <= before
    finally:
        gc.enable()
    for _ in range(20):
        fail_midway()
    train(model, optimizer, loader)
    gc.collect()
    assert live_tensors() <= before


def one_rank(rank, folder, wrap):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    results = {}
    for case, (count, noise) in {"exact": (9, 0.0), "empty share": (1, 0.0), "noise": (9, 3.0)}.items():
        torch.manual_seed(0)
        dataset, plain = records(count), nn.Linear(6, 3000 if noise else 3)
        plain.bias.data += rank  # the wrapper must bring the ranks together
        train(*private(wrap(plain), dataset, count, noise_multiplier=noise, max_grad_norm=0.5), epochs=3)
        results[case] = plain.state_dict() | {"grad": plain.weight.grad}
    torch.save(results, f"{folder}/{rank}.pt")
    dist.barrier()
    os._exit(0)


@pytest.mark.parametrize("wrap", [dpadv.DPDDP, nn.parallel.DistributedDataParallel])
def test_two_ranks_equal_one_process_and_add_the_noise_once(tmp_path, wrap, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.multiprocessing.start_processes(one_rank, (tmp_path, wrap), nprocs=2, start_method="fork")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for case, count in {"exact": 9, "empty share": 1}.items():
        torch.manual_seed(0)
        dataset, plain = records(count), nn.Linear(6, 3)
        train(*private(plain, dataset, count, max_grad_norm=0.5), epochs=3)
        torch.testing.assert_close(first[case]["weight"], plain.weight.detach())
    assert first["noise"]["grad"].std().item() == pytest.approx(3 * 0.5 / 9, rel=0.03)
