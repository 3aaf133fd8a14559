"""Reads Excel workbooks. Only `workbook`, `cells` and `parts` need openpyxl, and they load when a file is read."""
