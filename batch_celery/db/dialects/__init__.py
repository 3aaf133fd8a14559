"""The differences between databases."""

MYSQL = ("mysql", "mariadb")
