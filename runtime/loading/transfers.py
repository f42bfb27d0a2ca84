"""Spells out each exchange as the pieces that one device sends to another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln import protos
from jax_kiln.protos import Message
from jax_kiln.runtime.loading.collectives import Collective, find_collective

_NOBODY = -1
_FIRST_LENT_BINDING = 2


class Transfer(NamedTuple):
    """A `kiln_transfer`."""

    sender: int
    receiver: int
    lent_binding: int
    source_offset: int
    target_offset: int
    nbytes: int
    collective: Collective | None = None


def _sends(exchange: Message, device_count: int) -> Iterator[Transfer]:
    senders = {n: each.replica_ids[0] for each in exchange.groups for n in each.replica_ids[1:]}
    for receiver in range(device_count):
        yield Transfer(senders.get(receiver, _NOBODY), receiver, 0, 0, 0, exchange.part_bytes)


def _within_group(exchange: Message, group: Sequence[int]) -> Iterator[Transfer]:
    size = exchange.part_bytes
    whole = exchange.whole_bytes if exchange.HasField("whole_bytes") else size * len(group)
    starts = [min(n * size, whole - size) for n in range(len(group))]
    for m, receiver in enumerate(group):
        # Each begins with itself, so that the devices do not all read from the same one at once.
        for n in (*range(m, len(group)), *range(m)):
            if exchange.pattern == protos.Exchange.ALL_TO_ALL:
                binding = (_FIRST_LENT_BINDING + n) * exchange.lends
                yield Transfer(group[n], receiver, binding, starts[m], n * size, size)
            else:
                overlap = min(n * size - starts[n], size)
                yield Transfer(group[n], receiver, 0, overlap, starts[n] + overlap, size - overlap)


def transfers_of(exchange: Message, device_count: int) -> Iterator[Transfer]:
    if exchange.pattern == protos.Exchange.SEND:
        return _sends(exchange, device_count)
    return (x for group in exchange.groups for x in _within_group(exchange, group.replica_ids))


class Part(NamedTuple):
    """One device's transfers, as places in the list of all, and where each exchange's begin."""

    transfers: list[int]
    first_transfers: list[int]
    skipped_launches: set[int]
    """By their first bindings. A collective has done their work."""


def _with_collectives(
    exchanges: Sequence[Message], processes: Sequence[int]
) -> Iterator[list[Transfer]]:
    """Each exchange's transfers, where NCCL takes what it can of the groups that span processes."""
    finished = set[int]()
    for exchange in exchanges:
        spanning = (x.replica_ids for x in exchange.groups if _spans(x.replica_ids, processes))
        found = (find_collective(exchange, group) for group in spanning if group[0] not in finished)
        shares = {member: each for each in found if each for member in each.members}
        taken, pieces = finished | set(shares), transfers_of(exchange, len(processes))
        yield [
            *(x for x in pieces if x.receiver not in taken),
            *(Transfer(n, n, 0, 0, 0, 0, collective) for n, collective in shares.items()),
        ]
        reducing = {n for n, each in shares.items() if each.reduces}
        finished = reducing if exchange.reduction.replaces_next else set()


def _spans(group: Sequence[int], processes: Sequence[int]) -> bool:
    return len({processes[member] for member in group}) > 1


def plan_transfers(
    exchanges: Sequence[Message], processes: Sequence[int], local: Sequence[int], has_nccl: bool
) -> tuple[list[Transfer], list[Part]]:
    """The transfers that the `local` devices take part in, and each one's part.

    `processes` has the process of each of the program's devices.
    """
    transfers, parts = list[Transfer](), {number: Part([], [0], set()) for number in local}
    plain = (transfers_of(exchange, len(processes)) for exchange in exchanges)
    planned = _with_collectives(exchanges, processes) if has_nccl else plain
    for exchange, everyones in zip(exchanges, planned, strict=True):
        first = len(transfers)
        transfers += (x for x in everyones if x.sender in parts or x.receiver in parts)
        places = range(first, len(transfers))
        # A device receives first, since it is about to read what it copies.
        for place in places:
            if part := parts.get((x := transfers[place]).receiver):
                part.transfers.append(place)
                if x.collective and x.collective.reduces:
                    part.skipped_launches.add(exchange.reduction.fold_binding)
        for place in places:
            if (x := transfers[place]).sender != x.receiver and (part := parts.get(x.sender)):
                part.transfers.append(place)
        for part in parts.values():
            part.first_transfers.append(len(part.transfers))
    return transfers, list(parts.values())
