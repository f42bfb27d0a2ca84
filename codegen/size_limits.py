"""Which numbers in a kernel both back ends take out of its code, so that other sizes share it."""

SHORTEST = 17
"""A shorter axis is part of what a kernel is, and not one of its sizes."""
LARGEST = 2**31 - 1
LARGEST_COUNT = 1 << 22
"""Of constants in arithmetic. Above it, maths functions and hashes have numbers of their own."""
