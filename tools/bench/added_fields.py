"""Adding a float to every pair, and reading with it. All figures compare CPU time."""

from tools.bench.corpus import generate_corpus
from tools.bench.harness import MAX_TOKENS, Bench, make_warm_job, report, run_warm_job

# The large dataset is this many copies of the corpus.
_COPIES = 10


def benchmark_added_fields(bench: Bench) -> None:
    corpus = bench.save("main", generate_corpus(bench.pairs))
    get_path = bench.directory.joinpath
    written = run_warm_job("fields", "write", corpus=corpus, out=get_path("large"), copies=_COPIES)
    run_warm_job("lance", "write_copies", corpus=corpus, out=get_path("lance"), copies=_COPIES)
    results = bench.measure_warm_medians(
        {
            "shardstream": make_warm_job("fields", "add_float", path=get_path("large")),
            "lance": make_warm_job("lance", "add_float", path=get_path("lance")),
        }
    )
    label = f"adding a float32 to {_COPIES * bench.pairs:,} pairs"
    seconds = results["shardstream"]["seconds"]
    lance_seconds = results["lance"]["seconds"]
    report(
        label, f"{seconds / written['seconds']:.1%} of writing them ({written['seconds']:.1f} s)"
    )
    report(
        label,
        f"{seconds / lance_seconds:.2f}x the time of Lance's `add_columns` ({seconds:.3f} s "
        f"against {lance_seconds:.3f} s)",
    )

    run_warm_job("fields", "write", corpus=corpus, out=get_path("small"), copies=1)
    rates = run_warm_job(
        "fields", "read", path=get_path("small"), max_tokens=MAX_TOKENS, rounds=2 * bench.rounds
    )
    for name, label in (("keep", "`keep=['score']`"), ("where", "`where='score >= 0'`")):
        report(f"reading with {label}", f"{rates[name] / rates['plain']:.2f}x the speed without")
