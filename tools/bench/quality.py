"""Figures that do not depend on time: padding, the fill of packed rows, and a mix's shares."""

from tools.bench import real
from tools.bench.corpus import generate_corpus
from tools.bench.features import write_dataset, write_mixes
from tools.bench.harness import MAX_TOKENS, Bench, report, run_warm_job


def benchmark_batch_quality(bench: Bench) -> None:
    get_path = bench.directory.joinpath
    table = generate_corpus(bench.pairs).to_table()
    pairs_path = write_dataset(get_path("pairs"), table)
    for max_tokens in (MAX_TOKENS, 25_000):
        figures = run_warm_job(
            "shardstream", "measure_quality", path=pairs_path, max_tokens=max_tokens
        )
        report(
            f"`max_tokens={max_tokens}`",
            f"padding {figures['padding']:.1%}; budget used {figures['budget']:.1%}; "
            f"{figures['shuffle']:.2f}x a perfect shuffle's distance from the corpus's mix",
        )

    fills = [("sentence pairs", pairs_path, width) for width in (512, 2048)]
    if real.write_gsm8k(get_path("gsm8k")):
        fills.append(("GSM8K", get_path("gsm8k"), 2048))
    for name, path, width in fills:
        options = {"source": path, "max_length": width, "batch_size": 8}
        plain = run_warm_job("features", "measure_fill", mixed=False, **options)["fill"]
        mixed = run_warm_job("features", "measure_fill", mixed=True, **options)["fill"]
        report(f"packed rows of {width:,}, {name}", f"{plain:.2%} full; {mixed:.2%} in a `Mix`")

    for name, (source, mix) in write_mixes(bench.directory, table).items():
        figures = run_warm_job(
            "features", "measure_mix_quality", source=source, mix=mix, max_tokens=MAX_TOKENS
        )
        report(
            f"`Mix`, {name}",
            f"a tenth off by {100 * figures['tenth']:.1f} points; "
            f"{figures['shared']:.2%} of copies share a batch; "
            f"padding {figures['padding']:.1%}; budget used {figures['budget']:.0%}",
        )
