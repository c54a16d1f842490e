"""WMT's XML has the column `document`."""

from shardstream import Corpus
from tests.support import read_corpus_rows


def make_document(attributes, *texts):
    sides = [
        f'<{tag} lang="{language}"><p>'
        + "".join(f'<seg id="{n}">{language} {text}</seg>' for n, text in enumerate(texts))
        + f"</p></{tag}>"
        for tag, language in (("src", "de"), ("ref", "en"))
    ]
    return f"<doc {attributes}>{''.join(sides)}</doc>"


def test_document_id_is_a_column_that_inference_lists_as_ignored(save_file):
    documents = make_document('id="007"', "a", "b") + make_document("", "c")
    file = save_file("a.xml", f"<dataset>{documents}</dataset>")
    corpus = Corpus.records(file, {"src": "de", "tgt": "en", "document": "document"})
    assert read_corpus_rows(corpus) == [
        ("de a", "en a", "007"),
        ("de b", "en b", "007"),
        ("de c", "en c", "2"),
    ]
    corpus = Corpus.records(file)
    assert read_corpus_rows(corpus)[0] == ("de a", "en a")
    assert corpus.get_provenance()["ignored"] == ["document"]
