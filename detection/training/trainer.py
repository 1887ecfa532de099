"""The training loop, and `train`, which starts a run or resumes one."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import minidl
from detection.batches.loader import Loader
from detection.console import progress, say
from detection.data.dataset import label_map
from detection.data.splits import TrainingData, split_for_training
from detection.errors import InputError
from detection.files import new_folder
from detection.inference.detector import Detector
from detection.metrics.analysis import Evaluation
from detection.metrics.evaluation import detect_all
from detection.models.network import Network
from detection.training import recipe
from detection.training.folder import LOSS_PREFIX, RUN_FILES, Row, Run, is_validated
from detection.training.recipe import Options
from detection.training.starting import LayerPlan, plan_layers, starting_point, with_given_names
from detection.training.step import Step, parameter_groups
from minidl import nn
from minidl.distributed import World, job

SHOW_LOSS_EVERY = 0.5  # seconds; reading the loss makes Python wait for the GPU
SLOW_SAVE = 2.0  # seconds; a slower `last` is not saved after every epoch
SAVE_TIME_FRACTION = 0.1  # of the run, for those

EpochCallback = Callable[[Row], object]


class Trainer:
    """Trains `network` for the epochs that `run` still lacks. Of several processes, only the first writes files."""

    def __init__(
        self, options: Options, run: Run, data: TrainingData, network: Network, plan: LayerPlan, world: World
    ) -> None:
        self.options = options
        self.run = run
        self.data = data
        self.plan = plan
        self.world = world
        self.network = network.train()
        network.architecture = network.architecture.with_head_options(**options.given("assignment", "box_loss"))
        plan.freeze(network)

        batch = options.batch or recipe.batch_size(len(data.train))
        images_per_update = batch * options.accumulate * world.size
        self.peak_lr = options.lr or recipe.peak_lr(network.architecture, images_per_update)
        self.loader = Loader(data.train, network, batch, seed=options.seed, world=world)
        self.step = Step(network, parameter_groups(network, plan.lr_scales), world, bool(options.cautious))

        self.best_evaluation: Evaluation | None = None  # kept for the plots
        self.last_saved_epoch = len(run.history)
        self.next_save_time = 0.0

    def fit(self, on_epoch: EpochCallback | None = None) -> None:
        """Trains, validates and saves, until the last epoch or an early stop."""
        self.say_what_is_trained()
        while len(self.run.history) < self.options.epochs and not self.is_out_of_patience():
            epoch = len(self.run.history)
            row = self.train_epoch(epoch)
            self.run.history.append(row)
            if row["epoch"] % self.options.validate_every == 0 or row["epoch"] == self.options.epochs:
                self.validate(row)
            if self.world.rank == 0:
                self.save(row)
            figures = f"  {accuracy(row)}" if is_validated(row) else ""
            say(f"epoch {row['epoch']}/{self.options.epochs}  loss {row['loss']:.3f}{figures}")
            if self.is_asked_to_stop(on_epoch, row):
                break
        if self.world.rank == 0:
            self.finish()

    def train_epoch(self, epoch: int) -> Row:
        """One pass over the training images. Returns its row of metrics.csv, as yet with no validation."""
        self.set_augmentation(epoch)
        num_batches = len(self.loader)
        total_steps = num_batches * self.options.epochs
        own_images = math.ceil(len(self.data.train) / self.world.size)
        losses = []
        shown_at = 0.0
        with progress(None, f"epoch {epoch + 1}/{self.options.epochs}", own_images) as bar, np.errstate(all="ignore"):
            for number, batch in enumerate(self.loader.epoch(epoch)):
                lr_fraction = recipe.lr_schedule(epoch * num_batches + number, total_steps, self.options.schedule)
                self.step.optimizer.lr = self.peak_lr * lr_fraction
                group = accumulation_group(number, num_batches, self.options.accumulate)
                parts = self.step.take(batch.images, batch.targets, batch.weight / len(group), number == group[-1])
                losses.append(parts * batch.weight)
                if time.monotonic() > shown_at + SHOW_LOSS_EVERY:
                    loss = float(parts.sum())
                    self.check_finite(epoch, loss)
                    bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                    shown_at = time.monotonic()
                bar.update(len(batch.images))
        self.average_norm_statistics()

        own_sums = np.sum([minidl.to_device(parts, "cpu") for parts in losses], axis=0, dtype=np.float64)
        means = np.sum(self.world.gather(own_sums), axis=0) / num_batches
        self.check_finite(epoch, means, *self.step.state_dict().values())
        row = {"epoch": epoch + 1, "loss": float(means.sum()), "lr": self.step.optimizer.lr}
        return row | {LOSS_PREFIX + name: float(mean) for name, mean in zip(self.step.loss_names, means, strict=True)}

    def set_augmentation(self, epoch: int) -> None:
        self.loader.augmentation = recipe.augmentation(self.options, self.network.architecture, epoch)
        self.loader.sizes = recipe.input_sizes(self.options, self.network.architecture, epoch)

    def average_norm_statistics(self) -> None:
        """Makes the processes agree: each has running statistics of its own images."""
        for module in self.network.modules() + self.step.ema.model.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.frozen:
                self.world.average(module.running_mean.data)
                self.world.average(module.running_var.data)

    def check_finite(self, epoch: int, *arrays: Any) -> None:
        if not all(map(minidl.is_finite, arrays)):
            raise InputError(
                f"the loss or the weights became NaN or infinite in epoch {epoch + 1}, and nothing from it was saved. "
                f"The learning rate ({self.peak_lr:.2g}) may be too high: try a tenth of it as `lr`. "
                "Damaged `weights` can do it too"
            )

    def validate(self, row: Row) -> None:
        """Adds the averaged weights' figures to `row`, which is the latest of the history."""
        evaluation = evaluate(self.step.ema.model, self.data, self.world)
        row.update(figures_of(evaluation))
        if row is self.run.best_row:
            self.best_evaluation = evaluation

    def is_out_of_patience(self) -> bool:
        return self.options.patience is not None and self.run.epochs_without_gain >= self.options.patience

    def is_asked_to_stop(self, on_epoch: EpochCallback | None, row: Row) -> bool:
        """Calls back in the first process, and tells every process whether the answer was True."""
        answer = on_epoch(dict(row)) if on_epoch and self.world.rank == 0 else None
        return any(self.world.gather(answer is True or answer is np.True_))

    def save(self, row: Row) -> None:
        """Writes the checkpoints and the metrics. `last` goes first, because resuming can make the others from it."""
        if time.monotonic() > self.next_save_time:
            self.save_last()
        if row is self.run.best_row:
            self.save_best()
        if self.run.history:
            self.run.write_metrics()

    def save_best(self) -> None:
        self.run.write_best(self.step.ema.model, self.plan, self.data.record)

    def save_last(self) -> None:
        started = time.monotonic()
        self.run.write_last(self.step.ema.model, self.step.state_dict(), self.plan, self.data.record)
        self.last_saved_epoch = len(self.run.history)
        seconds = time.monotonic() - started
        if seconds > SLOW_SAVE:  # gigabytes after each short epoch would be most of the run
            self.next_save_time = started + seconds / SAVE_TIME_FRACTION

    def say_what_is_trained(self) -> None:
        num_parameters = sum(parameter.data.size for parameter in self.network.parameters())
        width, height = self.network.architecture.size
        say(f"{num_parameters:,} parameters at {width}x{height}, in {self.run.out}")
        say(f"{len(self.data.train)} images to train on, and {len(self.data.val)} to validate on")

    def finish(self) -> None:
        """Completes the run's folder, and says how the run went."""
        run = self.run
        if self.last_saved_epoch < len(run.history):
            self.save_last()
        run.write_metrics()
        self.set_augmentation(0)
        run.write_batch_sheet(self.loader)
        if len(run.history) < self.options.epochs:
            no_gain = f"no gain since epoch {len(run.history) - run.epochs_without_gain}"
            cause = no_gain if self.is_out_of_patience() else "on_epoch returned True"
            say(f"stopped after epoch {len(run.history)}: {cause}")
        if not run.best.exists():
            say(f"there is no {run.best.name}: the latest weights are in {run.last}")
            return
        if self.best_evaluation is None:  # the best epoch came before the run was resumed
            self.best_evaluation = evaluate(Network.load(run.best).to(self.network.device), self.data, World())
        run.write_plots(self.best_evaluation)
        if run.best_row is run.start:
            say(f"no epoch beat the starting weights ({accuracy(run.best_row)}), so they are what {run.best} holds")
        else:
            say(f"best: epoch {run.best_row['epoch']}, mAP50 {run.best_row['voc12']:.3f}, in {run.best}")


def accumulation_group(number: int, num_batches: int, accumulate: int) -> range:
    """The batches of an epoch whose gradients go into one update with those of batch `number`."""
    first = number - number % accumulate
    return range(first, min(first + accumulate, num_batches))


def evaluate(network: Network, data: TrainingData, world: World) -> Evaluation:
    """The network's detections on the validation images, matched with their ground truth."""
    return Evaluation(detect_all(Detector(network), data.val, world), data.val)


def figures_of(evaluation: Evaluation) -> Row:
    """The columns of metrics.csv that come from a validation."""
    figures = evaluation.figures()
    return {"voc07": figures["voc07"], "voc12": figures["voc12"], "coco": figures["coco"][0]}


def accuracy(row: Row) -> str:
    return f"mAP50 {row['voc12']:.3f}  mAP50-95 {row['coco']:.3f}"


def for_network(data: TrainingData, network: Network) -> TrainingData:
    """The data with its training labels numbered as the network's classes are."""
    label_map(network.names, data.val)  # refuses now what the first validation would
    return data._replace(train=data.train.with_names(network.names))


def begin(options: Options, claim_folder: Callable[[], Run], device: str, world: World) -> Trainer:
    """A Trainer at epoch 0. The folder is claimed only once everything has been checked."""
    if options.data is None:
        raise InputError("training needs `data` and `model`, or else `resume`")
    data = split_for_training(options.data, options.val, skip_bad=options.skip_bad)
    data = with_given_names(data, options)
    start = starting_point(options, data.train)
    network = start.network.to(device)
    data = for_network(data, network)

    evaluation = evaluate(network, data, world) if start.can_detect else None
    start_row = None if evaluation is None else {"epoch": 0, **figures_of(evaluation)}
    if start_row:
        say(f"the starting weights score {accuracy(start_row)}")
    plan = plan_layers(start, options, data, start_row["voc12"] if start_row else 0)
    options = recipe.for_new_run(options, network.architecture, plan.knew_classes, len(data.train), world.size)

    run = claim_folder()
    run.start = start_row
    trainer = Trainer(options, run, data, network, plan, world)
    trainer.best_evaluation = evaluation
    if world.rank == 0:
        run.write_options(options)
        if start_row:
            trainer.save(start_row)
        elif not isinstance(options.model, str | Path):  # options.json can't say how to make it again
            trainer.save_last()
    return trainer


def restore(options: Options, run: Run, device: str, world: World) -> Trainer:
    """A Trainer in the state of the run's `last` checkpoint."""
    saved = run.read_last(options)
    data = split_for_training(options.data, options.val, skip_bad=options.skip_bad, record=saved.split)
    data = for_network(with_given_names(data, options), saved.network)
    # The average starts as a copy of the network, so the network holds the averaged weights until the Step is made.
    trainer = Trainer(options, run, data, saved.network.to(device), saved.plan, world)
    try:
        nn.copy_state(trainer.step.state_dict(), saved.state)
    except ValueError as error:
        raise InputError(f"the state of the run is damaged ({error})", run.last) from error
    last_is_best = run.best_row.get("epoch") == len(run.history)
    if world.rank == 0 and last_is_best and run.best_is_behind():
        trainer.save_best()
    say(f"resuming after epoch {len(run.history)} of {options.epochs}")
    return trainer


def resume_run(
    run: Run, keywords: dict[str, Any], device: str, world: World, until_done: contextlib.ExitStack
) -> Trainer:
    """A Trainer that goes on with a run. `keywords` may say where its data is now."""
    options = replace(run.read_options(), **keywords)
    options.check_data_is_stored()
    options.check_data_has_not_moved(given=keywords)
    if world.rank == 0:
        until_done.enter_context(run.owned())
    has_last, has_results = world.gather((run.last.exists(), run.has_results()))[0]
    if has_last:
        trainer = restore(options, run, device, world)
        if keywords and world.rank == 0:
            run.write_options(options)
        return trainer
    if has_results:
        raise InputError(
            f"it has no {run.last.name}, which holds the state to resume from. "
            f"To go on from its best weights, start a new run with {run.best} as `weights`",
            run.out,
        )
    say("the run was stopped before its first checkpoint, so it starts again")
    return begin(options, lambda: run, device, world)


def new_run(
    out: str | Path | None, options: Options, device: str, world: World, until_done: contextlib.ExitStack
) -> Trainer:
    """A Trainer for a new run, in `out` or else in the next free folder under runs/."""

    def claim_folder() -> Run:
        folder = new_folder(out, "train", RUN_FILES) if world.rank == 0 else None
        run = Run(world.gather(folder)[0])
        if world.rank == 0:
            until_done.enter_context(run.owned())
        return run

    return begin(options, claim_folder, device, world)


def train(
    *,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    device: str | None = None,
    on_epoch: EpochCallback | None = None,
    **keywords: Any,
) -> Run:
    """Trains a detector, and returns its Run. The other keywords are the flags of `minidl train`: see Options.

    `model` may also be an Architecture or a Network, `data` and `val` Datasets, and `augment` an Augmentation.
    `on_epoch` gets each epoch's row of metrics.csv once that is saved, and stops the run by returning True.
    """
    options = Options.from_keywords(keywords)
    if resume is not None:
        refused = [name for name in keywords if name not in ("data", "val")] + (["out"] if out else [])
        if refused:
            raise InputError(f"`resume` continues a run with its own options, so it takes no `{refused[0]}`")

    with job() as world, minidl.explained_errors(), contextlib.ExitStack() as until_done:
        if world.rank > 0:
            silence = until_done.enter_context(open(os.devnull, "w"))
            until_done.enter_context(contextlib.redirect_stderr(silence))
        device = world.select_device(device)
        if resume is None:
            trainer = new_run(out, options, device, world, until_done)
        else:
            trainer = resume_run(Run(Path(resume)), keywords, device, world, until_done)
        try:
            trainer.fit(on_epoch)
        except (KeyboardInterrupt, OSError):
            folder = str(trainer.run.out)
            say(f"stopped: continue with `minidl train --resume {folder}`, or train(resume={folder!r}) in Python")
            raise
    return trainer.run
