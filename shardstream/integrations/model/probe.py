"""A check that a model computes a padding-free batch as it computes the padded batch."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardstream.format.schema import IGNORE_INDEX
from shardstream.integrations.model.segments import compute_positions, compute_segment_ids
from shardstream.integrations.packing import NOISE_FACTOR, draw_ids, get_tolerance

type Task = Literal["tokens", "seq2seq", "preference", "classes", "embeddings"]
# The ids of a text; of a source and a target; or of a prompt and two responses.
type Sample = tuple[Tensor, ...]

_LENGTHS = ((7, 4, 3), (9, 6, 5), (8, 5, 6))  # by sample and by part
_PART_COUNTS = {"seq2seq": 2, "preference": 3}
_PADDING_LENGTH = 3


@dataclass(frozen=True)
class Probe:
    """Runs `model` on three samples of random ids. It must be in evaluation mode."""

    model: Any
    task: Task
    device: torch.device

    def find_problem(self) -> str:
        """Return what the model does wrong, or ""."""
        samples, others = self._draw_samples()
        actual = self._run_padding_free(samples)
        expected = self._run_padded(samples)

        # With equal shapes, a leak shows even if it is far below the tolerance of the next test.
        changed = [others[0], samples[1], others[2]]
        if self.task == "preference":
            changed[1] = (samples[1][0], others[1][1], samples[1][2])
        leak = self._measure_change(actual, self._run_padding_free(changed))
        # In a mixture of experts, other samples change the rounding.
        noise = self._measure_change(expected, self._run_padded(changed))
        if leak > NOISE_FACTOR * noise + 1e-6:
            return "lets the samples of a row see each other"

        unbatched = [self._run_padded([sample]) for sample in samples]
        for name, values in expected.items():
            rows = [row for output in unbatched for row in output[name]]
            if name == "loss":
                rows = [torch.stack(rows).mean(0)]
            # The same samples without padding show the noise of different kernels.
            noise = self._measure_error(rows, values)
            tolerance = get_tolerance(self.model, values[0]) + NOISE_FACTOR * noise
            if not self._measure_error(actual[name], values) <= tolerance:
                return f"gives other {name} than for the same samples in a padded batch"
        return ""

    def _draw_samples(self) -> list[list[Sample]]:
        ids = draw_ids(self.model, (2, 3, 3, 9)).to(self.device)
        part_count = _PART_COUNTS.get(self.task, 1)
        return [
            [
                tuple(parts[index, : lengths[index]] for index in range(part_count))
                for parts, lengths in zip(variant, _LENGTHS, strict=True)
            ]
            for variant in ids
        ]

    def _measure_change(self, old: dict[str, list[Tensor]], new: dict[str, list[Tensor]]) -> float:
        """Return the largest relative change of the outputs of the second sample."""
        before = old["outputs"][1]
        after = new["outputs"][1]
        if self.task == "preference":  # only the rejected response must be unchanged
            before = before[-_LENGTHS[1][2] :]
            after = after[-_LENGTHS[1][2] :]
        return float((after - before).abs().max() / before.abs().max().clamp(min=self._min_norm))

    def _measure_error(self, actual: list[Tensor], expected: list[Tensor]) -> float:
        """Return the median relative error of the worst sample. Rounding can reroute MoE tokens."""
        errors = []
        for values, reference in zip(actual, expected, strict=True):
            if values.shape != reference.shape:
                return torch.inf
            norms = reference.norm(dim=-1).clamp(min=self._min_norm)
            token_errors = (values - reference).norm(dim=-1) / norms
            if self.task == "preference":  # the prompt and the chosen response are the majority
                errors.append(token_errors[-3:].median())
            errors.append(token_errors.median())
        return float(torch.stack(errors).max())

    @property
    def _min_norm(self) -> float:
        # A classifier's few logits can all be near 0, where a relative error means nothing.
        return 1.0 if self.task == "classes" else 1e-12

    def _run_padded(self, samples: list[Sample]) -> dict[str, list[Tensor]]:
        """Return, by name, a tensor of [tokens, features] for each sample."""
        rows = [sample[0] for sample in samples]
        if self.task == "preference":
            rows = [torch.cat([sample[0], sample[part]]) for sample in samples for part in (1, 2)]
        inputs = {
            "input_ids": pad_sequence(rows, True, self._get_config_value("pad_token_id") or 0),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True),
        }
        if self.task == "seq2seq":
            rows = [sample[1] for sample in samples]
            name, fill_value = self._get_target_input()
            inputs[name] = pad_sequence(rows, True, fill_value)
        tokens, outputs = self._run_model(inputs, len(samples), len(samples))
        if tokens is None:
            return outputs
        values = [tokens[index, : len(row)] for index, row in enumerate(rows)]
        if self.task == "preference":
            values = [
                torch.cat([values[2 * index], values[2 * index + 1][len(sample[0]) :]])
                for index, sample in enumerate(samples)
            ]
        return {"outputs": values, **outputs}

    def _run_padding_free(self, samples: list[Sample]) -> dict[str, list[Tensor]]:
        """Return the same as `_run_padded`, from a batch with an unused row and some padding."""
        if self.task == "seq2seq":
            rows = [sample[1] for sample in samples]
            inputs = _build_side([sample[0] for sample in samples])
            inputs |= {f"decoder_{name}": value for name, value in _build_side(rows).items()}
            inputs[self._get_target_input()[0]] = inputs.pop("decoder_input_ids")
        else:
            rows = [torch.cat(sample) for sample in samples]
            inputs = _build_side(rows)
            inputs["sample_mask"] = torch.arange(len(rows) + 1, device=self.device) < len(rows)
        if self.task == "preference":
            _add_shared_prompts(inputs, samples)
        tokens, outputs = self._run_model(inputs, len(samples), len(samples) + 1)
        if tokens is None:
            return outputs
        lengths = [len(row) for row in rows]
        return {"outputs": list(tokens[0, : sum(lengths)].split(lengths)), **outputs}  # type: ignore[no-untyped-call]

    def _get_config_value(self, name: str) -> Any:
        config = next(module.config for module in self.model.modules() if hasattr(module, "config"))
        return getattr(config, name, None)

    def _get_target_input(self) -> tuple[str, int]:
        """Return the key of the targets and its padding. `labels` also tests the model's shift."""
        has_start_id = self._get_config_value("decoder_start_token_id") is not None
        if has_start_id and self.model.get_output_embeddings() is not None:
            return "labels", IGNORE_INDEX
        return "decoder_input_ids", 0

    def _run_model(
        self, inputs: dict[str, Any], sample_count: int, row_count: int
    ) -> tuple[Tensor | None, dict[str, list[Tensor]]]:
        """Return the output by token, if there is one, and the other outputs by sample."""
        if self.task == "embeddings":
            output = self.model(inputs)
            embeddings = _split_rows(output["sentence_embedding"], sample_count, row_count)
            return output["token_embeddings"].float(), {"embeddings": embeddings}
        if self.task == "classes":
            output = self.model(**inputs, labels=self._make_labels(row_count), return_dict=True)
            logits = _split_rows(output.logits, sample_count, row_count)
            return None, {"outputs": logits, "loss": [output.loss.float().view(1, 1)]}
        output = self.model(**inputs, return_dict=True)
        tokens = output.get("logits", output.get("last_hidden_state"))
        if tokens is None or tokens.ndim != 3:
            raise TypeError("it returns no logits or hidden state for each token")
        return tokens.float(), {}

    def _make_labels(self, row_count: int) -> Tensor:
        class_count = self._get_config_value("num_labels")
        problem_type = self._get_config_value("problem_type")
        if class_count > 1 and problem_type in (None, "single_label_classification"):
            return torch.ones(row_count, dtype=torch.long, device=self.device)
        return torch.ones(row_count, class_count, device=self.device)


def _split_rows(values: Tensor, sample_count: int, row_count: int) -> list[Tensor]:
    if len(values) != row_count:
        raise ValueError(f"it returns {len(values)} rows for a batch of {row_count}")
    return list(values[:sample_count, None].float())


def _build_side(rows: list[Tensor]) -> dict[str, Any]:
    input_ids = torch.cat([*rows, rows[0][:_PADDING_LENGTH]])
    lengths = [len(row) for row in rows]
    bounds = input_ids.new_tensor([0, *lengths, 0, _PADDING_LENGTH, 0]).cumsum(0).int()
    return {
        "input_ids": input_ids[None],
        "position_ids": compute_positions(bounds, len(input_ids))[None],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


def _add_shared_prompts(inputs: dict[str, Any], samples: list[Sample]) -> None:
    bounds = inputs["cu_seq_lens_q"]
    prompt_ends = bounds[1:].clone()
    chosen_ends = bounds[1:].clone()
    for index, (prompt, chosen, _) in enumerate(samples):
        prompt_ends[index] = bounds[index] + len(prompt)
        chosen_ends[index] = prompt_ends[index] + len(chosen)
        inputs["position_ids"][0, chosen_ends[index] : bounds[index + 1]] -= len(chosen)
    inputs["prompt_ends"] = prompt_ends
    inputs["chosen_ends"] = chosen_ends
    inputs["seq_idx"] = compute_segment_ids(bounds, inputs["input_ids"].shape[1]).int()[None]
