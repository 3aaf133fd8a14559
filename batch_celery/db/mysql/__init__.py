"""The long parts of the dialect of MariaDB and MySQL, and their drivers."""
