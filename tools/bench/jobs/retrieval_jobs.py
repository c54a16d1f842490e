"""shardstream's side of the suite `retrieval`. All rates are by CPU time."""

import tempfile
import time

from shardstream import BiEncoder, Corpus, ShardDataset, Writer
from tools.bench.jobs import Figures, measure_cpu_rate

_EPOCH_COUNT = 10
_BATCH_SIZE = 64


def write(file: str, tokenizer: str, pairs: int, out: str) -> Figures:
    def write_corpus(corpus: Corpus) -> None:
        with Writer(out, mode="overwrite", tokenizer=tokenizer) as writer:
            writer.write_all(corpus)

    # This imports the tokenizer's modules, which the peer's time excludes too.
    write_corpus(Corpus.records([{"src": "a", "tgt": "b"}]))
    return measure_cpu_rate(lambda: write_corpus(Corpus.records(file)), pairs)


def read(path: str, negative_count: int) -> Figures:
    """Return the tokens a second from the lists, and from one epoch's draws as fixed columns."""
    layout = BiEncoder(negative_count=negative_count, label="scores")
    lists = ShardDataset(path, layout=layout, batch_size=_BATCH_SIZE)
    token_count = 0
    with tempfile.TemporaryDirectory() as directory:
        with Writer(directory, padding="keep") as writer:
            for batch in lists:
                names = [key.removesuffix("_input_ids") for key in batch if "input_ids" in key]
                for row, scores in enumerate(batch["labels"].numpy()):
                    sample = {}
                    for name in names:
                        mask = batch[f"{name}_attention_mask"][row].numpy() == 1
                        sample[name] = batch[f"{name}_input_ids"][row].numpy()[mask]
                    token_count += sum(map(len, sample.values()))
                    writer.write(sample | {"scores": scores})
        columns = ShardDataset(directory, layout=BiEncoder(label="scores"), batch_size=_BATCH_SIZE)
        seconds = {"lists": 0.0, "columns": 0.0}
        for _ in range(_EPOCH_COUNT):
            for name, dataset in (("lists", lists), ("columns", columns)):
                start = time.process_time()
                for _ in dataset:
                    pass
                seconds[name] += time.process_time() - start
    return {name: _EPOCH_COUNT * token_count / value for name, value in seconds.items()}
