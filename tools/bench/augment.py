"""Augmentations, on real sentence pairs."""

from functools import partial

from shardstream import Corpus, Writer
from tools.bench import real
from tools.bench.harness import (
    MAX_TOKENS,
    Bench,
    make_warm_job,
    report,
    report_speed,
    run_warm_job,
)


def benchmark_augment(bench: Bench) -> None:
    if not real.get_data_directory():
        return
    files = real.extract_text_files("multi", bench.directory)
    for kind, alpha in (("unigram", 0.2), ("bpe", 0.1)):
        model = real.learn_model(files, kind)
        path = bench.directory / kind
        with Writer(path, tokenizer=model) as writer:
            writer.write_all(Corpus.parallel(files["src"], files["tgt"]))
        options = {"path": path, "max_tokens": MAX_TOKENS}
        read = partial(make_warm_job, "augment", "read_epoch", **options)
        # This epoch also runs the lazy imports.
        figures = run_warm_job("augment", "measure_padding", augmentation="subwords", **options)
        peer_options = {"model": model, "alpha": alpha, "src": files["src"], "tgt": files["tgt"]}
        peer = make_warm_job(
            "augment", "read_sentencepiece_epoch", max_tokens=MAX_TOKENS, **peer_options
        )
        results = bench.measure_medians({"peer": peer, "subwords": read(augmentation="subwords")})
        label = f"subword sampling, {kind}"
        report_speed(label, results["subwords"], "SentencePiece", results["peer"])
        report(
            label, f"{figures['padding']:.1%} padding, {figures['budget']:.1%} of the budget used"
        )
    results = bench.measure_medians(
        {name: read(augmentation=name) for name in ("none", "spans", "function")}
    )
    report_speed("span corruption", results["spans"], "no augmentation", results["none"])
    report_speed(
        "a function that does nothing", results["function"], "no augmentation", results["none"]
    )
