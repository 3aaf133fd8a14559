"""An input file, wherever it is: on a disk, behind an fsspec URL, in a zip, or already open.

A reader keeps its `Storage` settings. Once its step runs, `InputFiles` turns its path into an `InputFile` for each
file. That opens as an `OpenFile`, which gives the bytes of one version or fails.
"""
