"""What the trainers do around a step: hooks, padded views, compilation and losses by source."""
