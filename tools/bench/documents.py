"""Document context and text augmentation on real pairs, compared with plain reading."""

from itertools import islice

import numpy as np

from shardstream import Writer, add_fields
from tools.bench import real
from tools.bench.harness import Bench, report_speed, run_job

_PAIR_COUNT = 30_000
_DOCUMENT_SENTENCES = 20


def benchmark_documents(bench: Bench) -> None:
    if not real.get_data_directory():
        return
    files = real.extract_text_files("multi", bench.directory)
    model = real.learn_model(files, "bpe")
    with files["src"].open() as sources, files["tgt"].open() as targets:
        pairs = list(islice(zip(sources, targets, strict=True), _PAIR_COUNT))
    paths = {"path": bench.directory / "ids", "kept_path": bench.directory / "kept"}
    for path, keep_text in zip(paths.values(), ([], ["src"]), strict=True):
        with Writer(path, tokenizer=model, keep_text=keep_text) as writer:
            for source, target in pairs:
                writer.write({"src": source.strip(), "tgt": target.strip()})
        sample_count = writer.manifest.samples
        add_fields(path, {"document": np.arange(sample_count) // _DOCUMENT_SENTENCES})

    rates = run_job("documents", "read_epochs", rounds=bench.rounds, **paths)
    for name, rate in rates.items():
        if not name.startswith("plain"):
            baseline = f"plain {name.split()[0]}"
            report_speed(
                f"tokens read: {name}", {"rate": rate}, baseline, {"rate": rates[baseline]}
            )
