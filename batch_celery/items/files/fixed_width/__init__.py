"""What the reader and the writer of fixed-width files are built from."""
