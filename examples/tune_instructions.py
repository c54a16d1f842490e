"""Instruction tuning without padding: `python examples/tune_instructions.py DATASET [MODEL]`.

Write the dataset with the model's tokenizer, and with --chat or --separator.
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from shardstream import Causal, Loader, ShardDataset
from shardstream.integrations.transformers import prepare_model


def main(path, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    dataset = ShardDataset(path, layout=Causal(padding_free=True), max_length=512, max_tokens=1024)
    model = AutoModelForCausalLM.from_pretrained(name).train()
    prepare_model(model, dataset)
    if torch.cuda.is_available():
        model = torch.compile(model.cuda(), dynamic=False, mode="reduce-overhead")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for step, update in enumerate(Loader(dataset, device=model.device).updates()):
        for batch in update:
            loss = model(**batch).loss  # over the responses; no sample sees another
            (loss * batch.loss_weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} of {len(dataset)}: {len(batch.indices)} samples, loss {loss:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
