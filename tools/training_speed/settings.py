"""What the trainers of both sides are built from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from tools.training_speed.workloads import build_model, get_workload, wrap_encoder

# By mode: the `mode` of `torch.compile`.
COMPILE_MODES = {"eager": None, "compiled": "default", "graphs": "reduce-overhead"}


@dataclass(frozen=True)
class Settings:
    workload: str
    mode: str
    max_tokens: int
    step_count: int
    is_tiny: bool
    data_directory: Path
    output_directory: Path

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.data_directory / "tokenizer")

    @cached_property
    def token_counts(self) -> np.ndarray:
        """By sample: its real tokens. A preference's prompt counts once for each response."""
        return np.load(self.data_directory / "token_counts.npy")

    @property
    def max_length(self) -> int:
        return get_workload(self.workload, self.is_tiny).max_length

    def build_model(self) -> Any:
        model = build_model(self.workload, self.tokenizer, self.is_tiny)
        if self.workload == "bi_encoder":
            return wrap_encoder(model, self.tokenizer, self.output_directory / "encoder")
        return model

    def get_training_arguments(self) -> dict[str, Any]:
        """Return the settings for speed that both sides get."""
        compile_mode = COMPILE_MODES[self.mode]
        return {
            "output_dir": str(self.output_directory),
            "max_steps": self.step_count,
            "bf16": torch.cuda.is_available(),
            "optim": "adamw_torch_fused",
            "activation_checkpointing": False,
            "torch_compile": compile_mode is not None,
            "torch_compile_mode": compile_mode,
            # This filter waits for the GPU at each step.
            "logging_nan_inf_filter": False,
            "logging_strategy": "no",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
