"""The calls of a `ForEach`. They turn items into results before the chunk loop writes and commits those."""
