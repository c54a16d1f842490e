"""The encoder-decoder Transformer that the measurements train."""

from typing import Any

from torch import nn


class Transformer(nn.Module):
    """By default Transformer-base. It returns the mean loss of a batch's labels."""

    def __init__(
        self, vocabulary: int, width: int = 512, layers: int = 6, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(vocabulary, width)
        self.position_embedding = nn.Embedding(256, width)
        for table in (self.token_embedding, self.position_embedding):
            nn.init.normal_(table.weight, std=width**-0.5)
        self.transformer = nn.Transformer(
            width, max(width // 64, 2), layers, layers, 4 * width, dropout, batch_first=True
        )

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> Any:
        decoder_input_ids = nn.functional.pad(labels[:, :-1], (1, 0)).clamp(min=0)
        source, target = (
            (self.token_embedding(ids) + self.position_embedding.weight[: ids.shape[1]])
            * self.transformer.d_model**0.5
            for ids in (input_ids, decoder_input_ids)
        )
        hidden = self.transformer(
            source,
            target,
            tgt_mask=self.transformer.generate_square_subsequent_mask(
                decoder_input_ids.shape[1], decoder_input_ids.device
            ),
            tgt_is_causal=True,
            src_key_padding_mask=attention_mask == 0,
            memory_key_padding_mask=attention_mask == 0,
        )
        logits = hidden @ self.token_embedding.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
