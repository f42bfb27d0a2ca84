"""Messages that are stored as text, so that people can read and write them."""

from pathlib import Path

from google.protobuf import text_format

from jax_kiln.protos import Message
from jax_kiln.support import files
from jax_kiln.support.errors import FailedPrecondition, InvalidArgument


def read(path: Path, kind: Message, newest_version: int) -> Message:
    """A file without a `format_version` has the first."""
    name = kind.DESCRIPTOR.name.lower()
    try:
        text = path.read_text("utf-8-sig")
        version = text_format.Parse(text, kind(), allow_unknown_field=True).format_version
        if version > newest_version:
            raise FailedPrecondition(
                f"{path} is from a newer kiln: it has format {version}, "
                f"and this kiln reads up to {newest_version}."
            )
        return text_format.Parse(text, kind())
    except (OSError, UnicodeError, RecursionError, text_format.ParseError) as error:
        raise InvalidArgument(f"{path} is not a {name} that kiln can read: {error}") from None


def write(path: Path, message: Message) -> None:
    files.write_atomically(path, text_format.MessageToString(message).encode())
