"""Train all six directions of three languages from one copy of a corpus, and score each.

    python examples/multilingual.py eng=news.eng.txt deu=news.deu.txt fra=news.fra.txt --out run/

The files are parallel, as NTREX's are. Training starts on the directions from and into the first
language, and adds the others halfway. It needs transformers and sacrebleu.
"""

import argparse
from itertools import permutations
from pathlib import Path

import pyarrow as pa
import sacrebleu
import torch
from transformers import T5Config, T5ForConditionalGeneration

from shardstream import (
    Loader,
    Mix,
    Seq2Seq,
    ShardDataset,
    Source,
    SubwordSampling,
    Writer,
    collect_outputs,
    learn_subwords,
)
from shardstream.integrations.transformers import prepare_model


def write_dataset(files, out, size):
    """Store each sentence once, with a tokenizer that has a tag for each language."""
    lines = {name: Path(file).read_text("utf-8-sig").splitlines() for name, file in files.items()}
    table = pa.table(lines)
    tags = [f"<2{name}>" for name in files]
    learn_subwords([table], out / "vocabulary", kind="unigram", size=size, reserved=tags)
    with Writer(out / "data", tokenizer=dict.fromkeys(files, out / "vocabulary")) as writer:
        writer.write_table(table)
    return out / "data"


@torch.no_grad()
def compute_chrf(model, source, device):
    dataset = ShardDataset(source, max_tokens=4096, shuffle=False)

    def translate(batch):
        labels = batch.pop("labels")
        rows = model.generate(**batch, max_new_tokens=2 * labels.shape[1])
        return dataset.decode(rows), dataset.decode(labels)

    outputs = collect_outputs(Loader(dataset, device=device), translate)
    hypotheses, references = zip(*outputs, strict=True)
    return sacrebleu.corpus_chrf(hypotheses, [references]).score


def main(files, out, epochs=20, size=4000, width=128, held_out=100):
    dataset_path = write_dataset(files, Path(out), size)
    train = {}
    valid = {}
    for src, tgt in permutations(files, 2):
        source = Source(dataset_path, fields={"src": src, "tgt": tgt}, tags={"src": f"<2{tgt}>"})
        # Every direction holds out the same sentences.
        train[f"{src}-{tgt}"], valid[f"{src}-{tgt}"] = source.split(held_out)
    initial_weights = {name: float(next(iter(files)) in name.split("-")) for name in train}
    mix = Mix(
        train, weights=initial_weights, by="tokens", schedule={epochs // 2: dict.fromkeys(train, 1)}
    )
    layout = Seq2Seq(padding_free=True)  # `generate` takes padded batches, so only for training
    augment = SubwordSampling(alpha=0.5)
    dataset = ShardDataset(mix, layout=layout, max_tokens=2048, max_length=256, augment=augment)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"d_model": width, "d_ff": 2 * width, "d_kv": width // 4, "num_heads": 4}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=size, num_layers=2, **sizes, **ids))
    prepare_model(model, dataset)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 2e-3)
    loader = Loader(dataset, device=device)
    for epoch in range(epochs):
        for update in loader.updates():
            for batch in update:
                loss = model(**batch).loss
                (loss * batch.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}  loss {loss.item():.2f}", flush=True)
    for name, source in valid.items():
        print(f"{name}  chrF {compute_chrf(model.eval(), source, device):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("files", nargs="+", metavar="LANGUAGE=FILE")
    parser.add_argument("--out", required=True, help="output directory, which must be new")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()
    main(dict(item.split("=", 1) for item in args.files), args.out, args.epochs)
