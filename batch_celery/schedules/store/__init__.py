"""All of the SQL of schedules. The lock order is: cursor, instance, execution, due time."""
