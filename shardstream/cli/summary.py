"""The summary of a manifest that `write` and `info` print."""

import json
from typing import Any

from shardstream.cli.output import format_size, print_rows
from shardstream.format.schema import LEARNED_TOKENS_KEY, LOSS_MASK
lazy from shardstream.encode.chat import DROPPED_REASONING
lazy from shardstream.format.manifest import Manifest

# Other filters are described by their key.
_FILTER_DESCRIPTIONS = {"copy": "with equal sides", "where": "that fail the condition"}
_MAX_LISTED_RECORDS = 10
_MAX_LISTED_KEYS = 50


def print_summary(manifest: Manifest, as_json: bool) -> None:
    """Print the summary of `manifest`, as JSON if `as_json` and otherwise as a table."""
    summary = summarize_manifest(manifest)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    sample_count = summary["samples"]
    bytes_per_sample = summary["bytes"] / sample_count
    rows = [
        ("samples", f"{sample_count:,}"),
        ("shards", f"{summary['shards']:,}"),
        ("size", f"{format_size(summary['bytes'])} ({format_size(bytes_per_sample)} a sample)"),
    ]
    for name, metadata in summary["fields"].items():
        rows.append((name, _format_field(metadata, sample_count)))
    if "learned_tokens" in summary:
        rows.append(("learned", _format_learned_tokens(summary)))
    for reason, count in summary["filtered"].items():
        description = _FILTER_DESCRIPTIONS.get(reason, reason.replace("_", " "))
        rows.append(("left out", f"{count:,} {description}"))
    # The provenance has one entry per write. Only the latest is printed.
    if "chat" in summary["provenance"][-1]:
        rows += _format_chat_notes(summary["provenance"][-1])
    for corpus in summary["provenance"][-1].get("corpora", ()):
        rows += _format_corpus(corpus)
    print_rows(rows)


def summarize_manifest(manifest: Manifest) -> dict[str, Any]:
    """Return the summary of `manifest` that `--json` prints."""
    fields = {}
    value_counts = {entry.field: entry.samples for entry in manifest.added_fields}
    for field in (*manifest.schema.fields, *value_counts):
        metadata = field.to_json()
        del metadata["name"]
        if field in value_counts:
            metadata["added_to_samples"] = value_counts[field]
        elif field.kind == "tokens":
            metadata["tokens"] = manifest.tokens[field.name]
        if field.name in manifest.unknown:
            metadata["unknown_rate"] = manifest.unknown[field.name] / max(metadata["tokens"], 1)
        if field.tokenizer:
            # The schema holds the key of the stored tokenizer, which means nothing to a user.
            metadata["tokenizer"] = manifest.tokenizers[field.tokenizer].name
        fields[field.name] = metadata
    summary: dict[str, Any] = {
        "samples": manifest.samples,
        "shards": len(manifest.shards),
        "blocks": sum(shard.blocks for shard in manifest.shards),
        "bytes": sum(shard.bytes for shard in manifest.shards),
        "fields": fields,
    }
    if LEARNED_TOKENS_KEY in manifest.tokens:
        summary["learned_tokens"] = manifest.tokens[LEARNED_TOKENS_KEY]
    summary["filtered"] = manifest.filtered
    summary["provenance"] = manifest.provenance
    return summary


def _format_learned_tokens(summary: dict[str, Any]) -> str:
    learned_count = summary["learned_tokens"]
    mask_length = summary["fields"].get(LOSS_MASK, {}).get("tokens") or 1
    return f"{learned_count:,} tokens ({learned_count / mask_length:.0%})"


def _format_field(metadata: dict[str, Any], sample_count: int) -> str:
    if "tokens" in metadata:
        token_count = metadata["tokens"]
        parts = [f"{token_count:,} tokens ({token_count / sample_count:.1f} a sample)"]
    else:
        parts = [metadata["kind"]]
    if "is_list" in metadata:
        parts.append("a list of texts")
    if "unknown_rate" in metadata:
        parts.append(f"{metadata['unknown_rate']:.2%} unknown")
    value_count = metadata.get("added_to_samples")
    if value_count == sample_count:
        parts.append("added")
    elif value_count:
        parts.append(f"added, missing in {sample_count - value_count:,} samples")
    for key, value in metadata.items():
        if key in ("kind", "tokens", "unknown_rate", "unk_id", "added_to_samples", "is_list"):
            continue
        # Sequences are printed in brackets, as in the JSON output.
        printed_value = list(value) if isinstance(value, tuple) else value
        parts.append(f"{key.replace('_', ' ')} {printed_value}")
    return ", ".join(parts)


def _format_chat_notes(provenance: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the table rows for what the chat template did in the write of `provenance`."""
    rows = []
    dropped_count = provenance.get(DROPPED_REASONING)
    if dropped_count:
        text = f"dropped by the template in {dropped_count:,} earlier turns; --split-turns keeps it"
        rows.append(("reasoning", text))
    if "ignored" in provenance:
        rows.append(("ignored", _format_keys(provenance["ignored"])))
    token = provenance.get("split_stop_token")
    if token:
        text = f"{token} is several ids, so generation cannot stop at it"
        rows.append(("stop token", f"{text}; pass --add-special-token '{token}'"))
    return rows


def _format_keys(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_LISTED_KEYS])
    if len(names) > _MAX_LISTED_KEYS:
        text += ", and more, of which --json lists up to 1,000"
    return text


def _format_corpus(corpus: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the table rows for the provenance record of one corpus."""
    rows = []
    if "columns" in corpus:
        for columns in (corpus["columns"], *corpus.get("other_columns", ())):
            assignments = [f"{name}={column}" for name, column in columns.items()]
            rows.append(("columns", ", ".join(assignments)))
    ignored_keys = corpus.get("ignored")
    if ignored_keys:
        rows.append(("ignored", _format_keys(ignored_keys)))
    bad_locations = corpus.get("bad")
    if bad_locations:
        text = "; ".join(bad_locations[:_MAX_LISTED_RECORDS])
        if len(bad_locations) > _MAX_LISTED_RECORDS:
            text += "; and more, of which --json lists up to 1,000"
        rows.append(("bad records", text))
    return rows
