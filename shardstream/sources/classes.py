"""Comparing and renumbering class ids, which each dataset assigns independently."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardstream.errors import OptionError, format_option
from shardstream.format.schema import LABEL
from shardstream.sources.view import MemberSource, View


def check_labels(labels: Sequence[str], expected: Sequence[str] | Mapping[int, str]) -> None:
    """Raise `OptionError` unless every id in `labels` stands for the same class in `expected`.

    Args:
        labels: A dataset's `labels`. They are empty if it stores plain numbers, which always pass.
        expected: The training set's `labels`, or a model's `config.id2label`.
    """
    if not isinstance(expected, Mapping):
        expected = dict(enumerate(expected))
    for class_id, name in enumerate(labels):
        if expected.get(class_id) != name:
            expected_names = [expected[key] for key in sorted(expected)]
            raise OptionError(
                f"The dataset's class {class_id} is {name!r}: its classes are "
                f"{list(labels)!r:.200}, expected {expected_names!r:.200}. Read it with the "
                "training set's classes, as in Source(url, labels=train.labels), or write it with "
                f"{format_option('labels=train.labels', flag='--labels TRAINING_DATASET')}."
            )


def check_same_classes(views: Sequence[MemberSource], name: str) -> None:
    """Raise if the `views` that have classes in the field `name` number them differently."""
    names_by_classes = {}
    for view in views:
        field = view.schema.get(name)
        if field and field.labels:
            names_by_classes[field.labels] = view.directory.name
    if len(names_by_classes) > 1:
        (classes, directory), (other_classes, other_directory), *_ = names_by_classes.items()
        all_classes = list(dict.fromkeys(label for labels in names_by_classes for label in labels))
        argument = f"{all_classes!r:.200}"
        if name != LABEL:
            argument = f"{{{name!r}: {argument}}}"
        raise OptionError(
            f"{directory} and {other_directory} cannot be read together: the classes of {name!r} "
            f"are {list(classes)!r:.200} in one and {list(other_classes)!r:.200} in the other, so "
            f"their ids differ. Read each as Source(url, labels={argument})."
        )


def renumber_classes(view: View, name: str, classes: Sequence[str]) -> View:
    """Return `view` with each class of the field `name` numbered by its index in `classes`."""
    field = view.schema.get(name)
    if not field or (classes and not field.labels):
        raise OptionError(
            f"labels lists classes for {name!r}, but {view.directory.name} has no classes in a "
            f"field of that name. It holds {view.schema.describe()}. Name a field that has "
            "classes, or write the dataset with "
            f"{format_option('label', 'COLUMN')} and "
            f"{format_option('labels=CLASSES', flag='--labels CLASSES')}."
        )
    if tuple(classes) == field.labels:
        return view
    ids = {label: class_id for class_id, label in enumerate(classes)}
    # -1 marks a stored class that is not in `classes`.
    new_ids = np.array([ids.get(label, -1) for label in field.labels])
    # A class may be left out if the view selects no sample that has it.
    if new_ids.min() < 0:
        old_ids = np.concatenate([columns[name] for columns in view.read_scalars([name])])
        for old_id in np.unique(old_ids[view.get_selection()]).tolist():
            if new_ids[old_id] < 0:
                label = field.labels[old_id]
                raise OptionError(
                    f"{view.directory.name} has samples of the class {label!r}, which is not in "
                    f"labels={list(classes)!r:.200}. Add the class, or leave those samples out "
                    f'with where="{name} != {label!r}".'
                )
    return view.with_classes(name, tuple(classes), new_ids)
