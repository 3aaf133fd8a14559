"""All of the pipelines' SQL, and the formats of the JSON in their rows."""
