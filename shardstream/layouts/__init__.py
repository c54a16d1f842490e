"""The built-in layouts, and the names by which `layout=` selects them."""

from collections.abc import Callable
from functools import partial

from shardstream.batch.layout import Layout
from shardstream.errors import check_choice
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.layouts.causal import Causal
from shardstream.layouts.fields import Fields
from shardstream.layouts.pair import Pair
from shardstream.layouts.preference import Preference
from shardstream.layouts.prompt import Prompt
from shardstream.layouts.seq2seq import Seq2Seq

_LAYOUTS_BY_NAME: dict[str, Callable[[], Layout]] = {
    "seq2seq": Seq2Seq,
    "pair": Pair,
    "bi_encoder": BiEncoder,
    "causal": Causal,
    "packed": partial(Causal, pack=True),
    "concatenated": partial(Causal, pack="concatenate"),
    "preference": Preference,
    "prompt": Prompt,
    "fields": Fields,
}


def resolve_layout(layout: str | Layout) -> Layout:
    """Return `layout` itself or, for a name, that built-in layout with its defaults."""
    if isinstance(layout, Layout):
        return layout
    check_choice("layout", layout, _LAYOUTS_BY_NAME)
    return _LAYOUTS_BY_NAME[layout]()
