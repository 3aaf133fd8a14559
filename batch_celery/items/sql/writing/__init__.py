"""The parts of `TableWriter` and `OrmWriter`: converting values, upserts, and generated ids."""
