"""Readers and writers of files.

A reader first scans each file and splits it into *spans* (scanning.py, spans.py). It then reads a span in *blocks* of
whole records (file_reader.py), which the format's `Layout` parses (layouts.py). To add a text format, subclass
`FileReader` and `Layout`, as jsonl_reader.py does.
"""
