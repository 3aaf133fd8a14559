"""The parts of `SqlReader`: paging by key, and the checks that no row is read twice."""
