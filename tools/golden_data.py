"""Write the inputs of `tools.golden_cases`: `python -m tools.golden_data DIRECTORY`.

It was run once, at f363d36. The states of every version refer to that copy.
"""

import io
import json
import random
import sys
import tarfile
from pathlib import Path
from typing import Any

from shardstream import Corpus, Vocabulary, Writer, learn_subwords

Record = dict[str, Any]


def _draw_ids(rng: random.Random, max_length: int = 13) -> list[int]:
    return [rng.randrange(10, 80) for _ in range(rng.randint(2, max_length))]


def _draw_pair(rng: random.Random) -> Record:
    scalars = {"label": rng.randrange(3), "score": rng.randrange(16) / 16}
    return {"src": _draw_ids(rng), "tgt": _draw_ids(rng), **scalars}


def _draw_mask(rng: random.Random, length: int) -> list[int]:
    first_learned = rng.randint(0, length)
    return [int(index >= first_learned) for index in range(length)]


def _draw_chat(rng: random.Random) -> Record:
    input_ids = _draw_ids(rng, 16)
    return {"input_ids": input_ids, "loss_mask": _draw_mask(rng, len(input_ids))}


def _draw_masked_pair(rng: random.Random) -> Record:
    target = _draw_ids(rng)
    return {"src": _draw_ids(rng), "tgt": target, "loss_mask": _draw_mask(rng, len(target))}


def _draw_preference(rng: random.Random) -> Record:
    sides = {name: _draw_ids(rng, 9) for name in ("prompt", "chosen", "rejected")}
    return {**sides, "score": rng.randrange(16) / 16}


def _draw_sentence(rng: random.Random) -> str:
    words = ["ab", "abc", "bad", "cab", "dab", "add", "baba", "cd"]
    return " ".join(rng.choices(words, k=rng.randint(1, 5)))


def _write_dataset(path: Path, records: list[Record], **options: Any) -> None:
    with Writer(path, block_samples=8, **options) as writer:
        for record in records:
            writer.write(record)


def _write_id_datasets(directory: Path, rng: random.Random) -> None:
    anchors = [_draw_ids(rng) for _ in range(40)]
    datasets = {
        "pairs": [_draw_pair(rng) for _ in range(97)],
        "more_pairs": [_draw_pair(rng) for _ in range(43)],
        "appended": [_draw_pair(rng) for _ in range(50)],
        "triplets": [
            {"src": rng.choice(anchors), "tgt": _draw_ids(rng), "negative": _draw_ids(rng)}
            for _ in range(97)
        ],
        "preferences": [_draw_preference(rng) for _ in range(60)],
        "chats": [_draw_chat(rng) for _ in range(70)],
        "kto": [{**_draw_chat(rng), "label": rng.randrange(2)} for _ in range(70)],
        "masked_pairs": [_draw_masked_pair(rng) for _ in range(70)],
    }
    for name, records in datasets.items():
        _write_dataset(directory / name, records, pad_id=1)
    appended = [_draw_pair(rng) for _ in range(30)]
    _write_dataset(directory / "appended", appended, pad_id=1, mode="append")


def _write_text(directory: Path, rng: random.Random) -> None:
    files = directory / "files"
    records = [{"src": _draw_sentence(rng), "tgt": _draw_sentence(rng)} for _ in range(80)]
    for side, name in (("src", "train.de"), ("tgt", "train.en")):
        (files / name).write_text("".join(record[side] + "\n" for record in records))
    for index in range(2):
        lines = [json.dumps(record) + "\n" for record in records[index::2]]
        (files / f"part-{index}.jsonl").write_text("".join(lines))
    learn_subwords(Corpus.records(records), files, size=14)
    vocabulary = Vocabulary()
    vocabulary.extend(word for record in records for word in record["src"].split())
    vocabulary.save(files / "vocabulary.json")
    _write_dataset(directory / "text", records, tokenizer=files / "tokenizer.model")


def _write_tars(directory: Path, rng: random.Random) -> None:
    for shard in range(2):
        with tarfile.open(directory / f"shard-{shard}.tar.gz", "w:gz") as archive:
            for index in range(30):
                data = json.dumps(_draw_pair(rng)).encode()
                member = tarfile.TarInfo(f"{shard}-{index}.json")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_data(directory: Path) -> None:
    rng = random.Random(0)
    (directory / "files").mkdir(parents=True)
    _write_id_datasets(directory, rng)
    _write_text(directory, rng)
    _write_tars(directory / "files", rng)


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
