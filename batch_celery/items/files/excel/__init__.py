"""Reads Excel workbooks. `workbook`, `cells` and `parts` need openpyxl, so they load only when a file is read."""
