"""Keep the pairs in the right languages: `python examples/clean_by_language.py SRC TGT OUT`.

The files' suffixes name the languages, as in train.de and train.en. It needs py3langid.
"""

import sys
from functools import partial
from pathlib import Path

import py3langid

from shardstream import Corpus, Filters, Writer


def matches_languages(source_language, target_language, sample):
    detected_source, _ = py3langid.classify(sample["src"])
    detected_target, _ = py3langid.classify(sample["tgt"])
    return detected_source == source_language and detected_target == target_language


def main(src, tgt, out):
    keep = partial(matches_languages, Path(src).suffix[1:], Path(tgt).suffix[1:])
    filters = Filters(keep=keep, copies=True, duplicates=True)
    with Writer(out, tokenizer="google-t5/t5-small", filters=filters, processes=2) as writer:
        writer.write_all(Corpus.parallel(src, tgt, skip_bad=True))
    print(f"kept {writer.manifest.samples}, left out {writer.manifest.filtered}")


if __name__ == "__main__":
    main(*sys.argv[1:])
