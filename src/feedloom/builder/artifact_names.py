"""Names for built-in artifacts of which one configuration may declare several, with different settings."""

import json

import mmh3

from feedloom.builder.artifact import Artifact


def name_by_settings[A: Artifact](artifact: A, ignored_settings: tuple[str, ...] = ()) -> A:
    """Return `artifact` with a hash of its non-default settings appended to its name, if it has any."""
    settings = artifact.model_dump(mode="json", exclude={*ignored_settings}, exclude_defaults=True)
    if not settings:
        return artifact
    suffix = mmh3.hash(json.dumps(settings, sort_keys=True), signed=False)
    return artifact.model_copy(update={"name": f"{artifact.name}-{suffix:08x}"})
