"""The library's own tables: their columns, their migrations and the databases that hold them."""
