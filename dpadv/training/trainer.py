"""`Trainer`: one run from a recipe and data to a released model, surviving crashes on the way."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors.torch import save
from torch import Tensor, nn

from dpadv.data import Data, Split
from dpadv.devices import repeatable
from dpadv.privacy.accounting import calibrate_noise, compute_epsilon, history_epsilon
from dpadv.privacy.clipping import Clipping
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.provenance import end_custody, mark, spent_names
from dpadv.privacy.randomized_response import randomized_response
from dpadv.privacy.randomness import Secrets, secret_rng
from dpadv.privacy.spending import Spending
from dpadv.training.algorithm import dp_adv
from dpadv.training.baseline import without_privacy
from dpadv.training.batch_sizes import BatchSizes
from dpadv.training.checkpoint import (
    Checkpoint,
    Identity,
    architecture_digest,
    digest,
    on_host,
    save_checkpoint,
)
from dpadv.training.evaluation import PUBLIC_KEY, Evaluator
from dpadv.training.execution import Execution
from dpadv.training.feed import Feed, refuse_unkeyed_randomness
from dpadv.training.files import FolderLock, RunFolder, folder_lock, write_atomically, write_json
from dpadv.training.hardware import (
    BatchTooLarge,
    halved,
    kept_on,
    pick_device,
    records_per_batch,
    trains_in_bf16,
)
from dpadv.training.plan import make_plan
from dpadv.training.preparation import architecture, choose_memory_format, prepare_for_training, training_mode
from dpadv.training.progress import ProgressBar
from dpadv.training.ranks import Ranks
from dpadv.training.recipe import CUSTOM_MODEL, Recipe
from dpadv.training.release import labelled_weights, run_figures
from dpadv.training.run_data import Source, data_digest, data_for, overlap_in
from dpadv.training.runs import open_run
from dpadv.training.signals import held_signals
from dpadv.training.start import earlier_spending, resumed
from dpadv.training.state import TrainingState
from dpadv.training.weight_files import own_spending, trained_names


class Result(NamedTuple):
    model: nn.Module  # in eval mode, on the training device
    figures: dict[str, Any]  # what run.json holds


class Trainer:
    """Checks its arguments when made; `fit()` does the work.

    `data` is a `Data`, a name or path, or a (train, test) pair of Datasets or of (images, labels).
    A given `model` is trained in place. Without `out` nothing is written. Only a `seed` makes the run
    repeatable, and privacy then rests on its secrecy. Under torch.distributed, every rank makes the same calls.

    The recipe's ε is for the total: what dpadv has already spent on the starting weights counts towards it, and
    weights that leave no room are refused, unless the recipe says `pretrained_on_others`.

        model, figures = Trainer(Recipe.load("fast", "digits", epsilon=2.0), "digits", out="runs/a").fit()
    """

    def __init__(
        self,
        recipe: Recipe,
        data: Source,
        *,
        model: nn.Module | None = None,
        out: str | Path | None = None,
        seed: int | None = None,
        resume: bool = False,
        device: torch.device | str | None = None,
        progress: bool = False,
        physical_batch: int | None = None,
        checkpoint_seconds: float = 30.0,
        cuda_graphs: bool = True,
    ) -> None:
        if resume and out is None:
            raise ValueError("resume needs the folder of the run: pass `out`")
        if physical_batch is not None and physical_batch < 1:
            raise ValueError(f"physical_batch is {physical_batch}, but should be at least 1")
        if model is not None and hasattr(model, "to_standard_module"):  # what `make_private` returns
            model = cast(Any, model).to_standard_module()
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module  # the trainer reduces gradients itself, once a step
        self.device = pick_device(device)
        self._folder = None if out is None else RunFolder(Path(out).expanduser())
        self.data = data_for(data, self._folder if resume else None)
        # A run of 0.3 may be finished, and a reference model has a lone test image for form's sake.
        # Neither then gets test figures.
        self._overlap = overlap_in(self.data)
        if self._overlap and not (resume and self.data.legacy_fault) and len(self.data.test) > 1:
            raise self._overlap
        self.plan = make_plan(recipe if model is None else recipe.replace(model=CUSTOM_MODEL), len(self.data.train))
        self.recipe = self.plan.recipe
        if self.recipe.private:
            refuse_unkeyed_randomness(self.data.train)
        self._lock: FolderLock | None = None
        self._seed, self._resume, self._progress, self._checkpoint_seconds = seed, resume, progress, checkpoint_seconds
        bf16 = trains_in_bf16(self.recipe.precision, self.device)
        self._execution, self._started = Execution(self.device, bf16, cuda_graphs, seed is not None), False

        # The released weights still resemble the first ones. Were those drawn from a private run's seed,
        # anyone could test guesses of the seed against them.
        public_start = seed is not None and (self.recipe.private or self.recipe.label_epsilon is not None)
        with secret_rng(PUBLIC_KEY if public_start else Secrets(seed).key("initial weights"), self.device):
            self.model = architecture(self.recipe, self.data.shape, len(self.data.classes), model)
            self._weight_file = prepare_for_training(self.model, self.recipe)
            blank = torch.zeros(2, *self.data.shape, device=self.device)
            self._memory_format = choose_memory_format(self.model.to(self.device), blank, len(self.data.classes))
            with self._execution.autocast():
                suited = records_per_batch(self.model, blank, self.recipe)
        self._physical_batch = physical_batch or suited

    def fit(self) -> Result:
        if self._started:
            raise RuntimeError("this Trainer has run, and running again would spend more privacy: make a new one")
        self._started = True
        self._ranks = Ranks()
        self._state = TrainingState(self.model, self.plan)
        with ExitStack() as held, nullcontext() if self._seed is None else repeatable(self.device):
            self._begin(held)
            try:
                figures = self._ranks.from_leader(self._finished) or self._train_and_release()
                self.model.load_state_dict(self._state.released_model().state_dict())
            finally:  # an interrupted run has spent its steps too
                mark(self.model, self._spent(), self._trained(), trained_here=True)
        self.model.zero_grad()
        return Result(self.model.eval(), figures)

    def _begin(self, held: ExitStack) -> None:
        """Bring every rank to the same state and keys: rank 0's checkpoint, or its fresh start."""
        identified = self._folder is not None or self._seed is not None or self._ranks.size > 1
        recipe = self.recipe.model_dump(mode="json")
        identity = Identity(
            recipe=recipe,
            data=data_digest(self.data) if identified else "",
            architecture=architecture_digest(self.model),
            seed_check=None if self._seed is None else Secrets(self._seed).key("seed check")[0],
        )
        if any(other != identity for other in self._ranks.gather(identity)):
            raise ValueError("the ranks differ in recipe, data, model or seed: give each the same, and all of the data")
        if recipe["weights"]:  # so that an audit finds the file from any working folder
            identity = replace(
                identity, recipe=recipe | {"weights": os.path.abspath(os.path.expanduser(recipe["weights"]))}
            )
        self._start = start = self._ranks.from_leader(lambda: self._open(identity, held))
        end_custody(self.model)
        self._state.restore(start.tensors, start.steps_done)
        self._execution.history = start.history
        self._earlier = Spending.from_json(start.earlier or "")

        # Without a seed, 256 bits from the operating system stand in for one. They are never stored,
        # so a resumed run shares no key with what went before.
        seed = self._ranks.from_leader(
            lambda: int.from_bytes(Secrets().key("run")) if self._seed is None else self._seed
        )
        # Earlier spending changes σ, and one draw of noise at two scales could be cancelled.
        settings = json.dumps([recipe | {"weights": None}, start.noise_multiplier])
        context = settings, identity.architecture, start.starting_weights, identity.data
        self._secrets = Secrets(seed, *context)
        self._noisy_labels = start.tensors.get("labels")  # a second draw would spend label_epsilon again
        self._start = replace(start, tensors={})
        if self.recipe.label_epsilon is not None and self._noisy_labels is None:
            self._noisy_labels = randomized_response(
                self.data.train.labels,
                epsilon=self.recipe.label_epsilon,
                categories=len(self.data.classes),
                key=self._secrets.key("labels"),
            )

    def _open(self, identity: Identity, held: ExitStack) -> Checkpoint:
        if folder := self._folder:
            folder.check_available(self._resume)
        fresh = None if folder and folder.checkpoint.exists() else self._fresh_start(identity)
        if folder:
            folder.confidential.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = held.enter_context(folder_lock(folder.confidential))
            folder.check_available(self._resume)  # another process may have got here first
            if folder.checkpoint.exists():
                return resumed(folder, identity, self._weight_file)
        return fresh or self._fresh_start(identity)

    def _fresh_start(self, identity: Identity) -> Checkpoint:
        plan, file, noise_multiplier = self.plan, self._weight_file, None
        earlier = earlier_spending(self.model, file, plan)
        if self.recipe.private:
            noise_multiplier = calibrate_noise(
                epsilon=self.recipe.epsilon,
                delta=plan.delta,
                sample_rate=plan.sample_rate,
                steps=plan.steps,
                spent=earlier.history,
            )
        tensors = on_host(self._state.tensors())
        return Checkpoint(
            identity,
            digest(tensors),
            noise_multiplier,
            0,
            tensors,
            earlier=earlier.to_json(),
            trained=spent_names(self.model),
            weights_sha256=file.sha256 if file else None,
            recipe_origin=asdict(self.recipe.origin),
        )

    def _finished(self) -> dict[str, Any] | None:
        """The figures of a run that has ended before. Weights that have gone missing are written again."""
        if not (folder := self._folder) or not folder.figures.exists():
            return None
        run = open_run(folder.root)
        if self.recipe.pretrained_on_others and not run.recipe.pretrained_on_others:
            folder.figures.unlink()  # a run of 0.3.0 is being given the statement, and is released again with it
            return None
        if not folder.weights.exists():
            weights = on_host(self._state.released_model().state_dict())
            content = self._labelled(weights, run.figures)[0] if "weights_sha256" in run.figures else save(weights)
            write_atomically(folder.weights, content, self._lock)
        return open_run(folder.root).figures

    def _train_and_release(self) -> dict[str, Any]:
        ranks, state, folder = self._ranks, self._state, self._folder
        data = replace(
            self.data, train=kept_on(self.data.train, self.device), test=kept_on(self.data.test, self.device)
        )
        self._physical_batch = ranks.from_leader(lambda: self._physical_batch)
        train = data.train if self._noisy_labels is None else replace(data.train, labels=self._noisy_labels)
        images_at_once = self._physical_batch * self.recipe.multiplicity
        evaluator = Evaluator(self.device, self._memory_format, images_at_once, self._execution.replay)
        epsilon_after = self._epsilon_after if self.recipe.private and self._earlier.private else None
        with ProgressBar(self.plan, state.steps_done, epsilon_after, self._progress and ranks.leads) as bar:
            self._train(train, evaluator, data, bar)
        bar.say("evaluating")
        model = state.released_model()
        weights, attacks = on_host(model.state_dict()), (None, self.recipe.attack.build())
        figures = run_figures(
            self.plan,
            self.data,
            self._start,
            self._own_epsilon(self.plan.steps) if self.recipe.private else None,
            *(None if self._overlap else evaluator.accuracy(model, data.test, each, ranks) for each in attacks),
        )
        content, figures["weights_sha256"] = self._labelled(weights, figures)
        if folder:
            ranks.from_leader(lambda: write_atomically(folder.weights, content, self._lock))
            ranks.from_leader(lambda: write_json(folder.figures, figures, self._lock))
        return figures

    def _train(self, train: Split, evaluator: Evaluator, data: Data, bar: ProgressBar) -> None:
        ranks, state, folder = self._ranks, self._state, self._folder
        if folder:
            ranks.from_leader(lambda: write_json(folder.source, data.origin, self._lock))
        saved_at = self._save()
        training_mode(self.model, self.recipe)
        with held_signals(folder is not None) as signals:
            for _ in self._steps(train):
                state.finish_step()
                epoch, remainder = divmod(state.steps_done, self.plan.steps_per_epoch)
                if remainder == 0:
                    self._end_epoch(epoch, evaluator, data)
                bar.show(state.steps_done)
                # Ranks must save and stop together, whichever of them got the signal.
                overdue = time.monotonic() - saved_at >= self._checkpoint_seconds
                heard, due = zip(*ranks.gather((max(signals, default=0), overdue)), strict=True)
                if any(heard) or any(due) or state.steps_done == self.plan.steps:
                    saved_at = self._save()
                if any(heard):
                    signals.append(max(heard))
                    break

    def _steps(self, train: Split) -> Iterator[int]:
        """The steps that remain. One that runs out of memory is redone on the same sample, in smaller pieces."""
        state, execution, mechanism = self._state, self._execution, None
        if self._start.noise_multiplier is not None:
            mechanism = Mechanism(
                state.optimizer,
                noise_multiplier=self._start.noise_multiplier,
                clipping=Clipping(self.recipe.max_grad_norm, automatic=self.recipe.clipping == "automatic"),
                expected_batch_size=self.plan.batch_size,
                reuse_sums=True,
            )
        while steps := range(state.steps_done, self.plan.steps):
            one_shape = self.device.type == "cuda" or execution.bf16
            sizes = BatchSizes.for_run(self.plan, self._physical_batch, self._ranks.size, one_shape)
            feed = Feed(train, self._secrets, self._ranks, self.device, self._memory_format, sizes)
            try:
                if mechanism is None:
                    yield from without_privacy(self.model, state.optimizer, feed, self.plan, execution, steps)
                else:
                    yield from dp_adv(self.model, mechanism, feed, self.plan, execution, steps)
            except BatchTooLarge:
                self._physical_batch = halved(min(sizes.largest, self.plan.batch_size))
                if mechanism is not None:
                    mechanism.discard()

    def _end_epoch(self, epoch: int, evaluator: Evaluator, data: Data) -> None:
        if not torch.cat([param.detach().flatten() for param in self.model.parameters()]).isfinite().all():
            raise ValueError(f"training diverged in epoch {epoch}, and the weights are not finite: lower learning_rate")
        if folder := self._folder:
            model = self._state.released_model()
            self._ranks.from_leader(
                lambda: write_atomically(folder.probe(epoch), save(on_host(evaluator.probe(model, data))), self._lock)
            )
            training_mode(self.model, self.recipe)

    def _save(self) -> float:
        """Write a checkpoint, and return the time."""
        if folder := self._folder:
            tensors = self._state.tensors()
            if self._noisy_labels is not None:
                tensors["labels"] = self._noisy_labels
            steps_done, history = self._state.steps_done, self._execution.history
            checkpoint = replace(self._start, steps_done=steps_done, tensors=tensors, history=history)
            self._ranks.from_leader(lambda: save_checkpoint(folder.checkpoint, checkpoint, self._lock))
        return time.monotonic()

    def _own_epsilon(self, steps: int) -> float:
        assert self._start.noise_multiplier is not None
        return compute_epsilon(
            noise_multiplier=self._start.noise_multiplier,
            sample_rate=self.plan.sample_rate,
            steps=steps,
            delta=self.plan.delta,
        )

    def _epsilon_after(self, steps: int) -> float:
        """The total, with what the starting weights had cost."""
        assert self._start.noise_multiplier is not None
        own = self._start.noise_multiplier, self.plan.sample_rate, steps
        return history_epsilon([*self._earlier.history, own], self.plan.delta)

    def _spent(self) -> Spending:
        steps = min(self.plan.steps, self._state.steps_done + 1)  # a step may be half done
        own = own_spending(self.model.state_dict(), self._start.noise_multiplier, self.plan.sample_rate, steps)
        return self._earlier.plus(own)

    def _trained(self) -> set[str]:
        return {*self._start.trained, *trained_names(self.model, self._start.identity.recipe)}

    def _labelled(self, weights: dict[str, Tensor], figures: dict[str, Any]) -> tuple[bytes, str]:
        return labelled_weights(weights, figures, self._earlier, self._trained())
