"""Reads and checks the provenance records of a manifest, of which each write adds one."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardstream.errors import InputError, OptionError, format_option
from shardstream.sources.concat import ConcatSource
from shardstream.text.chat import CHAT_SETTINGS, SPLIT_STOP_TOKEN
from shardstream.write.commit import Commit


def get_base_provenance(commit: Commit) -> Sequence[Mapping[str, Any]]:
    """Return the record of each earlier write to the dataset that `commit` appends to."""
    if not commit.base:
        return ()
    return commit.base.manifest.provenance


def check_chat_settings(settings_hash: str, commit: Commit) -> None:
    """Raise InputError if an earlier write rendered conversations with other settings."""
    for record in get_base_provenance(commit):
        # A write without conversations has no such key.
        if record.get("chat", settings_hash) != settings_hash:
            raise InputError(
                f"{commit.directory.name} was written with another chat template, template option "
                f"or {format_option('learn')}. Append with those of the first write, or write "
                "another dataset."
            )


def check_inherited_settings(settings_hash: str, provenance: Mapping[str, Any]) -> None:
    """Raise OptionError if an input's settings are not those that `provenance` already has."""
    if provenance.get("chat", settings_hash) != settings_hash:
        raise OptionError(
            "This input was written with another value of learn or of a template option than the "
            "samples before it.",
            remedy="Pass one value for all inputs, with Chat(learn=..., options=...).",
        )


def copy_chat_template(source: ConcatSource, provenance: dict[str, Any]) -> None:
    """Add the template that rendered the ids of `source` to `provenance`, for `prepare_model`."""
    for member in source.members:
        # A list of shards has no manifest.
        manifest = getattr(member.stored, "manifest", None)
        if not manifest:
            continue
        for record in manifest.provenance:
            for settings in record.get(CHAT_SETTINGS, ()):
                copied_settings = provenance.get(CHAT_SETTINGS, [])
                if settings not in copied_settings:
                    provenance[CHAT_SETTINGS] = [*copied_settings, settings]
            template = record.get("chat_template")
            recorded_template = provenance.get("chat_template")
            if not recorded_template:
                keys = ("chat", "chat_template", SPLIT_STOP_TOKEN)
                provenance.update({key: record[key] for key in keys if key in record})
            elif template and list(recorded_template["sources"]) != template["sources"]:
                raise InputError(
                    f"{member.directory.name} was written with another chat template than the "
                    "samples before it, and a model is saved with only one. Write all with the "
                    "same template, or keep them in separate datasets."
                )
