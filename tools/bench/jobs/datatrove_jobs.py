"""datatrove at its fastest: `str.split` in place of spaCy's tokenizer, and no compression."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.text import ngrams, simplify_text
from datatrove.utils.word_tokenizers import WhitespaceTokenizer

from tools.bench.jobs import Figures
from tools.bench.jobs.removal import NGRAM_WORDS, SHINGLE_WORDS, measure_removal


class _SplitTokenizer(WhitespaceTokenizer):
    """datatrove has removed the punctuation before it calls this."""

    def word_tokenize(self, text: str) -> list[str]:
        return text.split()


def remove_overlap(file: str, test_file: str, out: str) -> Figures:
    config = NGramsDecontConfig(n_grams=NGRAM_WORDS)
    step = NGramsDecontFilter(out, config, language=_SplitTokenizer())

    def run() -> None:
        # This is what NGramsDecontIndexer computes. That class needs lighteval, even for a file.
        hashes = set()
        for document in _create_reader(test_file)():
            words = step.tokenizer.word_tokenize(simplify_text(document.text, config.norm_config))
            hashes.update(map(step.hash_func, map(" ".join, ngrams(words, NGRAM_WORDS))))
        np.array(list(hashes), config.hash_config.np_descr).tofile(f"{out}/test.index.hashes")
        _run_stage(out, "filter", [_create_reader(file), step, _create_writer(out)])

    return measure_removal(run, file, partial(_read_kept_ids, out))


def remove_near_duplicates(file: str, out: str) -> Figures:
    config = minhash.MinhashConfig(n_grams=SHINGLE_WORDS)

    def run() -> None:
        step = minhash.MinhashDedupSignature(f"{out}/signatures", config, _SplitTokenizer())
        _run_stage(out, "signatures", [_create_reader(file), step])
        step = minhash.MinhashDedupBuckets(
            f"{out}/signatures", f"{out}/buckets", config=config, lines_to_buffer=10_000
        )
        _run_stage(out, "buckets", [step], config.num_buckets)
        step = minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/removed", config)
        _run_stage(out, "clusters", [step])
        step = minhash.MinhashDedupFilter(f"{out}/removed")
        _run_stage(out, "filter", [_create_reader(file), step, _create_writer(out)])

    return measure_removal(run, file, partial(_read_kept_ids, out))


def _create_reader(file: str) -> JsonlReader:
    return JsonlReader(str(Path(file).parent), glob_pattern=Path(file).name, add_file_path=False)


def _create_writer(out: str) -> JsonlWriter:
    return JsonlWriter(f"{out}/kept", compression=None)


def _run_stage(out: str, name: str, steps: list[Any], task_count: int = 1) -> None:
    logging_directory = f"{out}/logs/{name}"
    LocalPipelineExecutor(steps, task_count, workers=1, logging_dir=logging_directory).run()


def _read_kept_ids(out: str) -> Iterator[str]:
    for file in Path(out, "kept").iterdir():
        for line in file.read_bytes().splitlines():
            yield json.loads(line)["id"]
