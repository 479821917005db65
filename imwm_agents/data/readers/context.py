"""The second argument of every reader."""

from contextlib import ExitStack
from dataclasses import dataclass


@dataclass(frozen=True)
class ReadContext:
    """What the caller requested, and the owner of the files that a reader opens."""

    image_key: str | None
    """The name of the image column. None selects the format's default, or else the only image column."""
    with_images: bool
    """False if the caller needs only actions and states, so that missing or unreadable images are no error."""
    exit_stack: ExitStack
    """Closes the reader's files when the caller's `with` block ends."""
