"""A collator in plain Python, written from docs/layouts.md, that shares no code with the layouts.

A sample is a dict of stored values. `specials` gives each token field's prefix and suffix.
"""

from dataclasses import dataclass, replace
from itertools import accumulate

from shardstream import BiEncoder, Causal, Fields, Pair, Preference, Prompt, Seq2Seq

IGNORED = -100


@dataclass
class ReferenceCollator:
    layout: object
    specials: dict
    pad_id: int
    eos_id: int | None  # if the stored ids include EOS
    max_length: int | None

    def collate(self, samples, row_count):
        """Return the expected batch as lists. Rows past the samples are blank."""
        method = {
            Seq2Seq: self.collate_seq2seq,
            Pair: self.collate_pair,
            BiEncoder: self.collate_bi_encoder,
            Causal: self.collate_causal,
            Preference: self.collate_preference,
            Prompt: self.collate_prompt,
            Fields: self.collate_fields,
        }[type(self.layout)]
        self.blank_count = row_count - len(samples)
        return method(samples)

    @property
    def limit(self):
        return self.max_length or 10**9

    def get_width(self, rows, shared_rows):
        layout = self.layout
        width = max(1, *map(len, rows))
        if layout.shapes:
            width = min(n for n in layout.shapes if n >= max(map(len, shared_rows)))
        if layout.padding == "max_length":
            width = self.max_length
        return width + -width % layout.pad_to_multiple_of

    def pad(self, rows, fill, shared_rows=None, side=None):
        width = self.get_width(rows, shared_rows or rows)
        rows = rows + [[]] * self.blank_count
        if (side or self.layout.padding_side) == "left":
            return [[fill] * (width - len(row)) + row for row in rows]
        return [row + [fill] * (width - len(row)) for row in rows]

    def make_mask(self, rows, shared_rows=None):
        return self.pad([[1] * len(row) for row in rows], 0, shared_rows)

    def get_scalars(self, samples, name):
        return [sample[name] for sample in samples] + [IGNORED] * self.blank_count

    def truncate(self, ids, length):
        if 0 < length < len(ids) and ids[-1] == self.eos_id:
            return [*ids[: length - 1], self.eos_id]
        return ids[:length]

    def make_row(self, sample, name):
        prefix, suffix = self.specials[name]
        return prefix + self.truncate(sample[name], self.limit - len(prefix + suffix)) + suffix

    def collate_seq2seq(self, samples):
        sources = [self.make_row(sample, "src") for sample in samples]
        targets = [self.make_row(sample, "tgt") for sample in samples]
        shared = sources + targets
        batch = {
            "input_ids": self.pad(sources, self.pad_id, shared),
            "attention_mask": self.make_mask(sources, shared),
            "labels": self.pad(targets, IGNORED, shared, "right"),
        }
        if self.layout.decoder_start_id is not None:
            padded = self.pad(targets, self.pad_id, shared, "right")
            batch["decoder_input_ids"] = [[self.layout.decoder_start_id, *r[:-1]] for r in padded]
        for sample, target, labels in zip(samples, targets, batch["labels"], strict=False):
            if "loss_mask" not in sample:
                continue
            prefix, suffix = self.specials["tgt"]
            flags = sample["loss_mask"][: len(target) - len(prefix + suffix)]
            if flags and sample["tgt"][-1] == self.eos_id:
                flags[-1] = sample["loss_mask"][-1]
            for column, flag in enumerate(flags, len(prefix)):
                if not flag:
                    labels[column] = IGNORED
        return batch

    def collate_pair(self, samples):
        """The layout's template is [101] A [102] B [103], with type 1 from B on."""
        rows, types, specials = [], [], []
        tags = self.specials["src"][0]
        for sample in samples:
            first_length = len(sample["src"])
            second_length = len(sample["tgt"])
            is_first_longer = first_length > second_length
            while first_length + second_length + len(tags) + 3 > self.limit:
                if (first_length, not is_first_longer) > (second_length, False):
                    first_length -= 1
                else:
                    second_length -= 1
            first = self.truncate(sample["src"], first_length)
            second = self.truncate(sample["tgt"], second_length)
            rows.append([101, *tags, *first, 102, *second, 103])
            types.append([0] * (len(tags + first) + 2) + [1] * (len(second) + 1))
            specials.append([1] * (1 + len(tags)) + [0] * len(first) + [1, *[0] * len(second), 1])
        return {
            "input_ids": self.pad(rows, self.pad_id),
            "attention_mask": self.make_mask(rows),
            "token_type_ids": self.pad(types, 0),
            "special_tokens_mask": self.pad(specials, 1),
            "labels": self.get_scalars(samples, "label"),
        }

    def collate_bi_encoder(self, samples):
        rows = {name: [self.make_row(s, name) for s in samples] for name in self.specials}
        shared = [row for field_rows in rows.values() for row in field_rows]
        batch = {}
        for name, field_rows in rows.items():
            batch[f"{name}_input_ids"] = self.pad(field_rows, self.pad_id, shared)
            batch[f"{name}_attention_mask"] = self.make_mask(field_rows, shared)
        return batch

    def collate_fields(self, samples):
        rows = {name: [self.make_row(s, name) for s in samples] for name in self.specials}
        shared = [row for field_rows in rows.values() for row in field_rows]
        batch = {"label": self.get_scalars(samples, "label")}
        for name, field_rows in rows.items():
            batch[name] = self.pad(field_rows, self.pad_id, shared)
            batch[f"{name}_lengths"] = list(map(len, field_rows)) + [0] * self.blank_count
        return batch

    def collate_prompt(self, samples):
        rows = []
        for sample in samples:
            name = next(iter(self.specials))
            ids = sample[name]
            if "loss_mask" in sample:
                ids = ids[: sample["loss_mask"].index(1, 1)]
            prefix = self.specials[name][0]
            separator = list(self.layout.separator)
            rows.append(prefix + ids[len(prefix + separator) - self.limit :] + separator)
        return {
            "input_ids": self.pad(rows, self.pad_id),
            "attention_mask": self.make_mask(rows),
            "label": [sample["label"] for sample in samples] + [0] * self.blank_count,
        }

    def make_causal_row(self, sample):
        """Return a sample's ids and labels."""
        if "loss_mask" in sample:
            prefix, suffix = self.specials["input_ids"]
            ids = prefix + sample["input_ids"] + suffix
            flags = [0] * len(prefix) + sample["loss_mask"] + [0] * len(suffix)
        else:
            prompt = self.specials["src"][0] + sample["src"] + list(self.layout.separator or ())
            response = sample["tgt"] + self.specials["tgt"][1]
            ids = prompt + response
            flags = [0] * len(prompt) + [1] * len(response)
        labels = [token if flag else IGNORED for token, flag in zip(ids, flags, strict=True)]
        return ids[: self.limit], labels[: self.limit]

    def collate_causal(self, samples):
        rows, labels = map(list, zip(*map(self.make_causal_row, samples), strict=True))
        if self.layout.pack:
            return self.pack(rows, labels)
        batch = {"input_ids": self.pad(rows, self.pad_id), "attention_mask": self.make_mask(rows)}
        if self.layout.padding_side == "left":
            batch["position_ids"] = self.pad([list(range(len(row))) for row in rows], 0)
            labels = [[IGNORED, *row[1:]] for row in labels]
        return batch | {"labels": self.pad(labels, IGNORED)}

    def pack(self, rows, labels):
        height = len(rows) + self.blank_count
        batch = {"input_ids": [[]], "labels": [[]], "position_ids": [[]]}
        for ids, row_labels in zip(rows, labels, strict=True):
            if len(batch["input_ids"][-1]) + len(ids) > self.max_length:
                for packed_rows in batch.values():
                    packed_rows.append([])
            batch["input_ids"][-1] += ids
            batch["labels"][-1] += [IGNORED, *row_labels[1:]]
            batch["position_ids"][-1] += range(len(ids))
        fills = {"input_ids": self.pad_id, "labels": IGNORED}
        for key, packed_rows in batch.items():
            packed_rows += [[] for _ in range(height - len(packed_rows))]
            for row in packed_rows:
                row += [fills.get(key, n) for n in range(self.max_length - len(row))]
        return batch

    def collate_preference(self, samples):
        prefix = self.specials["prompt"][0]
        rows, completions = [], []
        for side in ("chosen", "rejected"):
            suffix = self.specials[side][1]
            capacity = self.limit - len(prefix + suffix)
            for sample in samples:
                longest = max(len(sample["chosen"]), len(sample["rejected"]))
                prompt = list(sample["prompt"])
                min_length = min(self.limit // 2, capacity - 1)
                while len(prompt) + longest > capacity and len(prompt) > min_length:
                    # Ids that include special tokens lose their middle, and others their start.
                    del prompt[len(prompt) // 2 if self.eos_id else 0]
                prompt = prefix + prompt
                row = (prompt + sample[side] + suffix)[: self.limit]
                rows.append(row)
                completions.append([0] * len(prompt) + [1] * (len(row) - len(prompt)))
        self.blank_count = 0
        return {
            "input_ids": self.pad(rows, self.pad_id),
            "attention_mask": self.make_mask(rows),
            "completion_mask": self.pad(completions, 0),
        }


@dataclass
class PaddingFreeReference:
    """Joins the rows that `padded` makes of single samples. `batch` gives only the dimensions."""

    padded: ReferenceCollator
    batch: dict
    max_sample_count: int

    def collate(self, samples):
        layout = self.padded.layout
        collator = replace(self.padded, layout=replace(layout, padding_free=False))
        singles = [collator.collate([sample], 1) for sample in samples]
        method = {
            Seq2Seq: self.collate_seq2seq,
            Pair: self.collate_pair,
            BiEncoder: self.collate_bi_encoder,
            Causal: self.collate_causal,
            Preference: self.collate_preference,
        }[type(layout)]
        return method(singles)

    def pad_entries(self, values, fill):
        return values + [fill] * (self.max_sample_count - len(values))

    def join(self, key, rows, fill):
        tokens = [token for row in rows for token in row]
        return {key: [tokens + [fill] * (self.batch[key].shape[1] - len(tokens))]}

    def join_key(self, key, singles, fill):
        return self.join(key, [single[key][0] for single in singles], fill)

    def list_segment_lengths(self, prefix, rows):
        lengths = self.pad_entries([len(row) for row in rows], 0)
        while len(lengths) < len(self.batch[f"{prefix}cu_seq_lens_q"]) - 1:
            free_count = self.batch[f"{prefix}position_ids"].shape[1] - sum(lengths)
            lengths.append(min(free_count, self.batch[f"{prefix}max_length_q"]))
        return lengths

    def delimit(self, prefix, rows):
        lengths = self.list_segment_lengths(prefix, rows)
        max_length = self.batch[f"{prefix}max_length_q"]
        assert max(lengths) <= max_length
        bounds = list(accumulate(lengths, initial=0))
        return {
            f"{prefix}position_ids": [[index for length in lengths for index in range(length)]],
            f"{prefix}cu_seq_lens_q": bounds,
            f"{prefix}cu_seq_lens_k": bounds,
            f"{prefix}max_length_q": max_length,
            f"{prefix}max_length_k": max_length,
        }

    def join_side(self, prefix, rows):
        ids = self.join(f"{prefix}input_ids", rows, self.padded.pad_id)
        return ids | self.delimit(prefix, rows)

    def join_inputs(self, prefix, singles):
        return self.join_side(prefix, [single[f"{prefix}input_ids"][0] for single in singles])

    def join_decoder_inputs(self, rows):
        lengths = self.list_segment_lengths("", rows)
        indices = [index for index, length in enumerate(lengths) for _ in range(length)]
        return self.join_side("", rows) | {"seq_idx": [indices], "use_cache": False}

    def make_sample_mask(self, singles):
        return {"sample_mask": self.pad_entries([True] * len(singles), False)}

    def collate_seq2seq(self, singles):
        batch = self.join_inputs("", singles) | self.join_key("labels", singles, IGNORED)
        if "decoder_input_ids" in singles[0]:
            return batch | self.join_inputs("decoder_", singles)
        return batch | self.delimit("decoder_", [single["labels"][0] for single in singles])

    def collate_pair(self, singles):
        return {
            **self.join_inputs("", singles),
            **self.join_key("token_type_ids", singles, 0),
            **self.join_key("special_tokens_mask", singles, 1),
            **self.make_sample_mask(singles),
            "labels": self.pad_entries([single["labels"][0] for single in singles], IGNORED),
        }

    def collate_bi_encoder(self, singles):
        batch = self.make_sample_mask(singles)
        for name in self.padded.specials:
            batch |= self.join_inputs(f"{name}_", singles)
        return batch

    def collate_causal(self, singles):
        labels = [[IGNORED, *single["labels"][0][1:]] for single in singles]
        inputs = self.join_decoder_inputs([single["input_ids"][0] for single in singles])
        return inputs | self.join("labels", labels, IGNORED)

    def collate_preference(self, singles):
        rows = []
        positions = []
        completions = []
        prompt_lengths = []
        chosen_row_lengths = []
        for single in singles:
            chosen_length, rejected_length = map(sum, single["attention_mask"])
            chosen_ids, rejected_ids = single["input_ids"]
            prompt_length = single["completion_mask"][0].index(1)
            rows.append(chosen_ids[:chosen_length] + rejected_ids[prompt_length:rejected_length])
            positions += [*range(chosen_length), *range(prompt_length, rejected_length)]
            completions.append([0] * prompt_length + [1] * (len(rows[-1]) - prompt_length))
            prompt_lengths.append(prompt_length)
            chosen_row_lengths.append(chosen_length)
        batch = self.join_decoder_inputs(rows)
        batch["position_ids"][0][: len(positions)] = positions
        bounds = batch["cu_seq_lens_q"]
        for key, lengths in (("prompt_ends", prompt_lengths), ("chosen_ends", chosen_row_lengths)):
            ends = [start + length for start, length in zip(bounds, lengths, strict=False)]
            batch[key] = ends + bounds[len(ends) + 1 :]
        return batch | self.join("completion_mask", completions, 0) | self.make_sample_mask(singles)
