"""Predictions as a CSV holds them: flat columns, and no text that a spreadsheet would run."""

import pyarrow as pa
import pyarrow.compute as pc

# Also after spaces, and in the full-width forms that some spreadsheets accept.
FORMULA_START = r"^(\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|[\t\r])"
PLAIN_NUMBER = r"^[+-]\d+(\.\d+)?$"


class CsvCells:
    def __init__(self) -> None:
        self.escaped = 0

    def flatten(self, table: pa.Table) -> pa.Table:
        columns: dict[str, pa.Array] = {}
        for name, chunks in zip(table.column_names, table.columns, strict=True):
            cells = chunks.combine_chunks()
            if pa.types.is_fixed_size_list(cells.type):
                values = cells.flatten().to_numpy().reshape(len(cells), -1)
                columns |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
            elif pa.types.is_list(cells.type):
                items = self._escape(cells.values.cast(pa.string()))
                lists = pa.ListArray.from_arrays(cells.offsets, items, mask=cells.is_null())
                columns[name] = pc.binary_join(lists, ";")
            else:
                columns[name] = self._escape(cells) if cells.type == pa.string() else cells
        return pa.table(columns)

    def _escape(self, cells: pa.Array) -> pa.Array:
        is_formula = pc.and_not(
            pc.match_substring_regex(cells, FORMULA_START),
            pc.match_substring_regex(cells, PLAIN_NUMBER),
        )
        self.escaped += is_formula.true_count
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)
