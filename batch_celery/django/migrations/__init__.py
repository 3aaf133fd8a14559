"""One Django migration for each revision of the tables, so that `migrate --check` and `--plan` show what is due."""
