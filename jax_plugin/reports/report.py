"""What `explain` returns: its data, with the ways to show and save that."""

import dataclasses
import json
import os
from pathlib import Path

from jax_kiln.reports.data import ReportData
from jax_kiln.reports.page import for_notebook, to_page
from jax_kiln.reports.table import to_table
from jax_kiln.support import files

FORMAT_VERSION = 1


class Report(ReportData):
    def __str__(self) -> str:
        return to_table(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return for_notebook(self)

    def to_html(self) -> str:
        return to_page(self)

    def to_json(self) -> str:
        fields = {name: x for name, x in dataclasses.asdict(self).items() if name != "graphs"}
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON if the name ends in .json, and else as a page."""
        is_json = Path(path).suffix.lower() == ".json"
        files.write_atomically(Path(path), (self.to_json() if is_json else self.to_html()).encode())
