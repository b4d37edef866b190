"""Checkpoints of a split model for ``transformers.Trainer``. This is the one module that imports ``transformers``."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import save_fsdp_optimizer
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from ._changes import temporarily
from ._split.delta import delta, go_back_to
from ._split.masked_optimizer import MaskedOptimizer
from ._split.model_split import splits_in

__all__ = ["DeltaCheckpoints"]

_DELTA_NAME = "delta.safetensors"


class DeltaCheckpoints(Trainer):
    """A mixin for ``Trainer`` and its subclasses, whose checkpoints then hold ``fp.delta(model)`` and not the model.

    Write ``class Trainer(DeltaCheckpoints, trl.SFTTrainer): ...``, or use this class in the place of ``Trainer``. Each
    checkpoint and each ``save_model`` writes ``delta.safetensors``. Resuming, going back to an earlier checkpoint and
    ``load_best_model_at_end`` give exactly the model that was saved. The model must be split, and may be quantised.
    """

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        is_split = isinstance(model, nn.Module) and bool(splits_in(model))
        leaves = [each for each in model.parameters() if each.requires_grad] if is_split else []
        values = [leaf.data for leaf in leaves]
        # Trainer refuses a quantised model unless this flag says that it has adapters.
        attributes = vars(model) if is_split else {}
        attributes.setdefault("_hf_peft_config_loaded", False)
        with temporarily([(attributes, "_hf_peft_config_loaded", True)]):
            super().__init__(model, *args, **kwargs)
        # On a quantised model, TRL rounds what trains to bfloat16. That suits an adapter, which starts near zero. A
        # slice has the size of a weight, and would lose most steps. And its ``peft_config=`` freezes all but the
        # adapter.
        for leaf, exact in zip(leaves, values, strict=True):
            leaf.requires_grad_()
            if leaf.itemsize < exact.itemsize:
                leaf.data = exact.to(leaf.device)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As ``Trainer.train``. It raises at once, and not at the first checkpoint, if the model is not split."""
        if not splits_in(self._model):
            raise ValueError(
                "model is not split, so DeltaCheckpoints could not save it. Call fp.split(model, ...) first."
            )
        return super().train(*args, **kwargs)

    @property
    def _model(self) -> nn.Module:
        assert self.model is not None
        return self.model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the delta, the tokenizer and the arguments. Call it on every rank."""
        tensors = delta(self._model)
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir or ".")
            folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, folder / _DELTA_NAME)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        path = Path(resume_from_checkpoint, _DELTA_NAME)
        if not path.is_file():
            raise FileNotFoundError(
                f"{resume_from_checkpoint} has no {_DELTA_NAME}. Resume from it with the trainer class that saved it. "
                "On several machines that share no disk, pass save_on_each_node=True."
            )
        go_back_to(self._model, load_file(path))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        assert self.state.best_model_checkpoint is not None
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    # Under FSDP2, Trainer saves the whole model beside the optimizer, and leaves out a MaskedOptimizer's selection.

    def _has_masked_optimizer(self) -> bool:
        return isinstance(getattr(self.optimizer, "optimizer", self.optimizer), MaskedOptimizer)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.is_fsdp_enabled:
            return super()._save_optimizer_and_scheduler(output_dir)
        assert self.optimizer is not None
        assert self.lr_scheduler is not None
        states = {SCHEDULER_NAME: self.lr_scheduler.state_dict()}
        if self._has_masked_optimizer():  # every rank has all of its state
            states[OPTIMIZER_NAME] = self.optimizer.state_dict()
        else:
            save_fsdp_optimizer(
                self.accelerator.state.fsdp_plugin, self.accelerator, self.optimizer, self.model, output_dir
            )
        for name, state in states.items() if self.args.should_save else ():
            torch.save(state, Path(output_dir, name))
        return None

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        is_sharded = self.is_fsdp_enabled and not self._has_masked_optimizer()
        with temporarily([(vars(self), "is_fsdp_enabled", is_sharded)]):
            super()._load_optimizer_and_scheduler(checkpoint)
