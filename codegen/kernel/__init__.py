"""The kernel IR that both back ends share: tiles over named axes."""
