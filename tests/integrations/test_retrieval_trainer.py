"""Drawn negatives and their scores, against the trainer of sentence-transformers."""

import pytest
from sentence_transformers.sentence_transformer import losses

from shardstream import BiEncoder, Corpus, Mix, ShardDataset, Source
from tests.programs import trainer_parity as parity
from tests.support import write_corpus

SAMPLE_COUNT = 12


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retrieval")
    parity.write_inputs(directory)
    parity.write_retrieval_input(directory)
    tokenizer = parity.make_tokenizer(has_template=True)
    records = parity.make_retrieval_records()[:SAMPLE_COUNT]
    positives = [{"query": record["query"], "pos": record["pos"]} for record in records]
    write_corpus(directory / "positives", Corpus.records(positives), tokenizer=tokenizer)
    return directory


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize(
    "loss", [losses.DistillKLDivLoss, losses.MarginMSELoss, losses.MultipleNegativesRankingLoss]
)
def test_loss_and_gradients_equal_the_base_trainer(directory, loss, padding_free):
    has_scores = loss is not losses.MultipleNegativesRankingLoss

    def open_dataset():
        source = Source(directory / "lists", indices=range(SAMPLE_COUNT))
        if not has_scores:
            sources = {"lists": source, "positives": directory / "positives"}
            source = Mix(sources, one_source_per_batch=True)
        label = "scores" if has_scores else None
        layout = BiEncoder(negative_count=3, label=label, padding_free=padding_free)
        return ShardDataset(source, layout=layout, batch_size=6, max_tokens=64)

    row_batches = parity.check_retrieval_parity(directory, open_dataset, loss)
    if not has_scores:
        assert {len(rows[0]) for rows in row_batches} == {2, 5}
