"""Finds the training variant of a chat template among those that the trl package ships."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def find_training_template(source: str) -> Path | None:
    """Return trl's training variant of the template `source`, if trl is installed and has one."""
    # Importing trl would import torch.
    spec = find_spec("trl")
    if not spec or not spec.origin:
        return None
    for path in sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja")):
        if path.read_text("utf-8").strip() != source.strip():
            continue
        # A revision such as qwen3_v2 may share the training variant of qwen3.
        for stem in (path.stem, path.stem.rpartition("_v")[0]):
            training_path = path.with_stem(f"{stem}_training")
            if training_path.exists():
                return training_path
    return None
