"""A check that the installed version of a library still has the private names that we use."""

from operator import attrgetter
lazy from importlib.metadata import version
lazy from platform import python_version


def check_private_names(library: str, owner: object, *names: str) -> None:
    """Raise `ImportError` unless `owner` has every attribute in `names`. Call this at import.

    Dependencies have no upper version bounds, so a release can remove a private name. Without
    this check, an override of a removed method would silently never be called.

    `library` is the distribution's name, as pip knows it, or "python" for the standard library.
    `owner` is one of its modules, classes or instances. A name may be a dotted path, such as
    `"Trainer._run_epoch"`. If `owner` is a class, the attributes that its own methods assign to
    `self` count too.
    """
    instance_attributes = getattr(owner, "__static_attributes__", ())
    for name in names:
        if name in instance_attributes:
            continue
        try:
            attrgetter(name)(owner)
        except AttributeError as error:
            owner_name = getattr(owner, "__name__", type(owner).__name__)
            library_version = python_version() if library == "python" else version(library)
            raise ImportError(
                f"{library} {library_version} has no {owner_name}.{name}, which shardstream "
                f"requires. Upgrade shardstream, or install another version of {library}."
            ) from error
