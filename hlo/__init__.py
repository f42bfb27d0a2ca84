"""The HLO intermediate representation: usable without the compiler."""
