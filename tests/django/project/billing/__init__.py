"""The project's one app. It has no migrations: `migrate --run-syncdb` makes its tables."""
