"""The stored form of an executable. Nothing inside is looked at until the envelope checks out."""

import hashlib

from google.protobuf.message import DecodeError

from jax_kiln import protos
from jax_kiln.protos import Message
from jax_kiln.support.errors import DataLoss, FailedPrecondition, InvalidArgument

MAGIC = "kiln executable"
FORMAT_VERSION = 1

_START = protos.Envelope(magic=MAGIC).SerializeToString()


def seal(executable: Message) -> bytes:
    payload = executable.SerializeToString(deterministic=True)
    digest = hashlib.sha256(payload).digest()
    envelope = protos.Envelope(
        magic=MAGIC, format_version=FORMAT_VERSION, sha256=digest, executable=payload
    )
    return bytes(envelope.SerializeToString())


def is_envelope(data: bytes) -> bool:
    return data.startswith(_START)


def unseal(data: bytes) -> Message:
    if not is_envelope(data):
        raise InvalidArgument("These bytes are not a kiln executable.")
    try:
        envelope = protos.Envelope.FromString(data)
    except DecodeError:
        raise DataLoss("The kiln executable is damaged: it is cut short or garbled.") from None
    if envelope.format_version > FORMAT_VERSION:
        raise FailedPrecondition(
            f"The executable is from a newer kiln: it has format {envelope.format_version}, "
            f"and this kiln reads up to {FORMAT_VERSION}."
        )
    if hashlib.sha256(envelope.executable).digest() != envelope.sha256:
        raise DataLoss("The kiln executable is damaged: its checksum does not match.")
    return protos.Executable.FromString(envelope.executable)
