"""The whole audit of a run folder."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dpadv import __version__
from dpadv.audit.cache import Cache, fingerprint
from dpadv.audit.canaries import CanaryAudit, audit_gradient_canaries, audit_input_canaries, input_canary_count
from dpadv.audit.classifier import audit_membership
from dpadv.audit.epochs import audit_epoch
from dpadv.audit.intervals import CONFIDENCE
from dpadv.audit.legacy import legacy_faults
from dpadv.audit.options import DEFAULT_OPTIONS, AuditOptions
from dpadv.audit.report import audit_page
from dpadv.audit.report.samples import sample_images
from dpadv.audit.retraining import Retrainer, repeated_recipe
from dpadv.audit.robustness import audit_robustness
from dpadv.audit.verdict import judge
from dpadv.privacy.clipping import Clipping
from dpadv.training import Run, folder_lock, open_run, write_atomically, write_json
from dpadv.training.evaluation import PUBLIC_KEY
from dpadv.training.hardware import pick_device
from dpadv.training.records import file_sha256
from dpadv.training.run_data import Source, data_digest

Say = Callable[[str], None]

FORMAT_VERSION = 1
NOTICE = (
    "These figures are computed from the private training data and are not covered by ε. "
    "Do not release them with the model."
)


def quiet(message: str) -> None:
    """The `say` of a caller who wants no progress."""


def audit_run(
    directory: str | Path,
    options: AuditOptions = DEFAULT_OPTIONS,
    *,
    data: Source | None = None,
    build_model: Callable[[], nn.Module] | None = None,
    trust_code: bool = False,
    device: torch.device | str | None = None,
    say: Say = quiet,
) -> dict[str, Any]:
    """Audit a finished run, write audit.json and report.html in its confidential/, and return the figures.

    `data` is needed if the training data has moved or was passed in from Python. For a module that was
    passed to `Trainer`, `build_model` must return a new one as it was before training.
    """
    run, device = open_run(directory), pick_device(device)
    model = run.load_model(model=build_model() if build_model else None, trust_code=trust_code).to(device)
    loaded = run.load_data(data)
    run.check_starting_weights()
    work, figures, attack = run.folder.confidential / "audit", run.figures, run.recipe.attack.build()
    weights = file_sha256(run.folder.weights)
    scope = fingerprint(__version__, weights, data_digest(loaded), run.recipe.model_dump_json())
    options = replace(
        options,
        input_canaries=input_canary_count(loaded, options.input_canaries),
        gradient_canaries=options.gradient_canaries if run.recipe.private else 0,
    )

    with folder_lock(run.folder.confidential) as lock:
        cache = Cache(work / "cache", scope, lock)
        retrainer = Retrainer(repeated_recipe(run), loaded, work, scope, device, build_model, say is not quiet, lock)
        say(
            f"Models to train, each as slow as the run itself unless cached: {extra_trainings(options)} "
            f"({options.references} for --references, {int(bool(options.input_canaries))} for --input-canaries)"
        )
        epochs = [audit_epoch(probe) for probe in run.probes()]
        say(f"robustness: FGSM and PGD on {min(options.records, len(loaded.test)):,} test images, then AutoAttack")
        strong = replace(attack, restarts=max(options.restarts, attack.restarts))
        robustness = audit_robustness(
            model, loaded.test, strong, autoattack=options.autoattack, max_records=options.records, cache=cache
        )
        say(f"membership inference, with {options.references} reference models")
        membership = audit_membership(
            model,
            loaded.train,
            loaded.test,
            attack=partial(attack, key=PUBLIC_KEY),
            train_reference=retrainer.reference,
            references=options.references,
            max_records=options.records,
            paper_protocol=options.paper_protocol,
            cache=cache,
        )
        canaries = _canary_audits(run, retrainer, options, cache, say)
        promise = {"epsilon": figures["epsilon"], "delta": figures["delta"], "label_epsilon": run.recipe.label_epsilon}
        promise["earlier_training"] = bool(figures.get("earlier_steps"))
        verdict = judge(membership, robustness, canaries, **promise)
        verdict.findings[:0] = legacy_faults(run, loaded)
        audit = {
            "format_version": FORMAT_VERSION,
            "notice": NOTICE,
            "verdict": asdict(verdict),
            "run": {
                "folder": run.folder.root.resolve().name,
                "data": loaded.source or "data passed in from Python",
                "strategy": run.recipe.strategy,
                "train_records": len(loaded.train),
                "test_records": len(loaded.test),
                "classes": list(loaded.classes),
                "recipe": figures["recipe"],
                "weights_sha256": weights,
            },
            "options": asdict(options),
            "membership": asdict(membership),
            "epochs": [asdict(epoch) for epoch in epochs],
            "canaries": {kind: asdict(result) for kind, result in canaries.items()},
            "robustness": asdict(robustness),
        }
        page = audit_page(audit, sample_images(model, loaded.test, attack, loaded.classes))
        write_json(run.folder.confidential / "audit.json", audit, lock)
        write_atomically(run.folder.confidential / "report.html", page, lock)
    return audit


def extra_trainings(options: AuditOptions) -> int:
    return options.references + bool(options.input_canaries)


def _canary_audits(
    run: Run, retrainer: Retrainer, options: AuditOptions, cache: Cache, say: Say
) -> dict[str, CanaryAudit]:
    recipe, seed, audits = run.recipe, int(retrainer.scope, 16), {}
    assert recipe.delta is not None and recipe.batch_size is not None  # A finished run's recipe has them filled in.
    # The verdict quotes the larger bound, so the two share the error rate.
    confidence = 1 - (1 - CONFIDENCE) / (2 if options.gradient_canaries and options.input_canaries else 1)
    if options.gradient_canaries:
        say(f"{options.gradient_canaries:,} gradient canaries")
        audits["gradient"] = audit_gradient_canaries(
            **{name: run.figures[name] for name in ("noise_multiplier", "sample_rate", "steps", "delta")},
            clipping=Clipping(recipe.max_grad_norm, automatic=recipe.clipping == "automatic"),
            expected_batch_size=recipe.batch_size,
            claimed_epsilon=run.figures.get("own_epsilon", run.figures["epsilon"]),
            canaries=options.gradient_canaries,
            confidence=confidence,
            device=retrainer.device,
            seed=seed,
            cache=cache,
        )
    if options.input_canaries:
        say(f"{options.input_canaries:,} input canaries")
        audits["input"] = audit_input_canaries(
            retrainer.with_canaries,
            retrainer.data,
            canaries=options.input_canaries,
            delta=recipe.delta,
            confidence=confidence,
            seed=seed,
        )
    return audits
